"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Knob
from fa4opt.workloads.dense import Shape

from .knobs import KNOBS
from .plan import Pipeline, Plan
from .polynomial import EXP2_ERROR

HEAD_DIMS = (64, 128, 256)
SHARED_LIMIT = 227 * 1024
# For addresses, counters and softmax state. On an H100 at b8s8192, configs left with 16 or 24 ran
# 40% slower than their neighbours.
OTHER_REGISTERS = 28
LAZY_THRESHOLD = 6  # a thread sums up to 48 weights a row, and 2^6 is the first power above that
MAX_TILES = 2**30  # ranks are 32-bit, with room to step past the end


def check(shape: Shape, plan: Plan, tiles: int) -> None:
    if shape.head_dim not in HEAD_DIMS:
        raise BadInput(f"the hopper kernel takes head sizes 64, 128 and 256, not {shape.head_dim}")
    if tiles > MAX_TILES:
        raise BadInput(f"{shape.key} makes {tiles} tiles; the hopper kernel takes {MAX_TILES}")
    if problem := _first_problem(plan):
        raise BadInput(problem)


@lru_cache(maxsize=1024)
def _first_problem(plan: Plan) -> str | None:
    """A model asks about the same plan at every new length."""
    return next(_problems(plan), None)


def _problems(plan: Plan) -> Iterator[str]:
    if plan.store_columns > plan.head_dim:
        yield (
            f"store_columns={plan.store_columns} is more than the head size. "
            f"Try store_columns={plan.head_dim}."
        )
    yield from pipeline_problems(plan, KNOBS)
    if plan.cluster > 1 and not plan.strips and (plan.causal or plan.tile_order != "linear"):
        yield (
            "a cluster's CTAs must need the same keys at the same time, which takes strips=on, "
            "or else tile_order=linear and no causal mask. Try cluster=1."
        )
    if plan.cluster > 1 and plan.tile_order == "paired":
        yield "tile_order=paired would give a cluster's CTAs different keys. Try cluster=1."
    if plan.tile_order == "paired" and plan.persistence == "off":
        yield (
            "tile_order=paired gives a CTA two tiles, and persistence=off gives it one. "
            "Try persistence=static."
        )


def pipeline_problems(plan: Pipeline, knobs: Sequence[Knob]) -> Iterator[str]:
    """The limits of the main loop, in any kernel that uses it."""
    if not _fits_shared(plan):
        yield (
            f"tile_m={plan.tile_m} and tile_n={plan.tile_n} with kv_stages={plan.kv_stages} and "
            f"store_columns={plan.store_columns} need {plan.shared_bytes // 1024} KiB of shared "
            f"memory at head size {plan.head_dim}; sm_90a has {SHARED_LIMIT // 1024}."
            + _way_out(
                plan,
                knobs,
                _fits_shared,
                "chain_tiles",
                "q_stages",
                "kv_stages",
                "store_columns",
                "tile_n",
            )
        )
    if not _fits_registers(plan):
        yield (
            f"tile_n={plan.tile_n} at head size {plan.head_dim} needs {plan.fragment_registers} "
            f"registers for fragments and {OTHER_REGISTERS} for the rest; a consumer has "
            f"{plan.consumer_registers} with tile_m={plan.tile_m} and "
            f"producer_registers={plan.producer_registers}."
            + _way_out(
                plan, knobs, _fits_registers, "q_in_registers", "early_exps", "tile_m", "tile_n"
            )
        )
    if plan.lazy and plan.rescale_threshold < LAZY_THRESHOLD:
        yield (
            f"lazy_max=on does a block again when {plan.tile_n // 4} weights sum to more than "
            f"2^{plan.rescale_threshold}, which most would. Try rescale_threshold=8."
        )
    if plan.exp_emu_ratio and plan.exp_emu_degree == 2 and (plan.lse or plan.dtype == "fp16"):
        yield (
            f"exp_emu_degree=2 errs by up to {EXP2_ERROR[2]:.1e}, which is too coarse for "
            f"{'LSE' if plan.lse else 'fp16'}. Try exp_emu_degree=3."
        )


def _fits_shared(plan: Pipeline) -> bool:
    return plan.shared_bytes <= SHARED_LIMIT


def _fits_registers(plan: Pipeline) -> bool:
    return plan.fragment_registers + OTHER_REGISTERS <= plan.consumer_registers


def _way_out(
    plan: Pipeline, knobs: Sequence[Knob], fits: Callable[[Pipeline], bool], *names: str
) -> str:
    """The largest value of one knob that would fit. A single stage is a last resort."""
    values = {knob.name: knob.values[::-1] for knob in knobs}
    options = [(name, value) for name in names for value in values.get(name, ())]
    for name, value in sorted(options, key=lambda option: option == ("kv_stages", 1)):
        if fits(replace(plan, **{name: value})):  # type: ignore[arg-type]
            return f" Try {name}={'off' if value is False else value}."
    return f" Lower more than one of {', '.join(name for name in names if name in values)}."
