"""Why a plan cannot run, with the arithmetic and a way out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fa4opt.core.cards import SM90
from fa4opt.knobs import Knob, spell

from .pipeline import Pipeline
from .polynomial import EXP2_ERROR
from .roles import CtaPlan

# For addresses, counters and softmax state. On an H100 at b8s8192, configs left with 16 or 24 ran
# 40% slower than their neighbours.
OTHER_REGISTERS = 28
LAZY_THRESHOLD = 6  # a thread sums up to 48 weights a row, and 2^6 is the first power above that


def head_size_problems(kernel: str, step: int, *sizes: int) -> Iterator[str]:
    """TMA moves rows of whole 16-byte chunks, which sets the step."""
    for size in sizes:
        if size not in range(32, 257, step):
            yield (
                f"the {kernel} kernel takes head sizes from 32 to 256 in steps of {step}, "
                f"not {size}"
            )


def fits_shared(plan: CtaPlan) -> bool:
    return plan.shared_bytes <= SM90.shared_bytes


def shared_problems(plan: CtaPlan, knobs: Sequence[Knob], *names: str) -> Iterator[str]:
    """`names` are the knobs that take room, in the order in which to give them up."""
    if not fits_shared(plan):
        yield (
            f"at head size {plan.columns('K')}, {_settings(plan, knobs, names)} need "
            f"{plan.shared_bytes // 1024} KiB of shared memory; sm_90a has "
            f"{SM90.shared_bytes // 1024}. {_way_out(plan, fits_shared, knobs, names)}"
        )


def register_problems(
    plan: CtaPlan, others: int, knobs: Sequence[Knob], *names: str
) -> Iterator[str]:
    def fits(plan: CtaPlan) -> bool:
        return plan.fragment_registers + others <= plan.consumer_registers

    if not fits(plan):
        yield (
            f"at head size {plan.columns('K')}, {_settings(plan, knobs, names)} need "
            f"{plan.fragment_registers} registers for fragments and {others} for the rest; a "
            f"consumer has {plan.consumer_registers} with producer_registers="
            f"{plan.producer_registers}. {_way_out(plan, fits, knobs, names)}"
        )


def pipeline_problems(plan: Pipeline, knobs: Sequence[Knob]) -> Iterator[str]:
    """The limits of the main loop, in any kernel that uses it."""
    of_shared = ("chain_tiles", "q_stages", "kv_stages", "store_columns", "tile_n")
    yield from shared_problems(plan, knobs, *of_shared)
    of_registers = ("q_in_registers", "early_exps", "tile_m", "tile_n")
    yield from register_problems(plan, OTHER_REGISTERS, knobs, *of_registers)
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


def _settings(plan: CtaPlan, knobs: Sequence[Knob], names: Sequence[str]) -> str:
    used = (each.name for each in knobs if each.name in ("tile_m", *names))
    return " ".join(f"{name}={spell(value)}" for name in used if (value := getattr(plan, name)))


def _way_out(
    plan: CtaPlan, fits: Callable[[CtaPlan], bool], knobs: Sequence[Knob], names: Sequence[str]
) -> str:
    """The largest value of one knob that would fit. A single stage is a last resort."""
    values = {knob.name: knob.values[::-1] for knob in knobs}
    options = [(name, value) for name in names for value in values.get(name, ())]
    for name, value in sorted(options, key=lambda option: option == ("kv_stages", 1)):
        change: dict[str, Any] = {name: value}
        if fits(replace(plan, **change)):
            return f"Try {name}={spell(value)}."
    return f"Lower more than one of {', '.join(name for name in names if name in values)}."
