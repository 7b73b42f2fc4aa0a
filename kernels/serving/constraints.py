"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, spell

from ..hopper.constraints import pipeline_problems
from .knobs import KNOBS
from .plan import Plan

HEAD_DIMS = range(32, 257, 8)
MAX_GROUP = 128
WIDEST_FOR_ONE = 192


def invariant_settings(head_dim: int, head_dim_v: int) -> Config:
    """The knobs that decide a row's bits. Batch-invariant mode fixes them, so that every config
    gives the same bits, and no row's rescaling depends on the rows beside it."""
    return {
        "tile_n": 128 if max(head_dim, head_dim_v) <= 128 else 64,
        "rescale_threshold": 0,
        "exp_emu_ratio": 0,
    }


def check(plan: Plan) -> None:
    for problem in _problems(plan):
        raise BadInput(problem)


def _problems(plan: Plan) -> Iterator[str]:
    for size in (plan.head_dim, plan.head_dim_v):
        if size not in HEAD_DIMS:
            yield f"the serving kernel takes head sizes from 32 to 256 in steps of 8, not {size}"
    yield from group_problems(plan, "serving")
    if plan.consumers == 1 and plan.head_dim_v > WIDEST_FOR_ONE:
        yield (
            f"tile_m=64 starts with 128 registers a thread, and PV at head size {plan.head_dim_v} "
            "cannot be assembled in those. Try tile_m=128."
        )
    yield from invariance_problems(plan, invariant_settings(plan.head_dim, plan.head_dim_v))
    yield from pipeline_problems(plan, KNOBS)


def group_problems(plan: Plan, kernel: str) -> Iterator[str]:
    if plan.group > MAX_GROUP:
        yield f"the {kernel} kernel takes up to {MAX_GROUP} heads to a KV head, not {plan.group}"
    if plan.group > plan.tile_m:
        yield f"tile_m={plan.tile_m} cannot hold a query's {plan.group} heads. Try tile_m=128."


def invariance_problems(plan: Plan, fixed: Config) -> Iterator[str]:
    for name, value in fixed.items():
        if plan.batch_invariant and getattr(plan, name) != value:
            yield f"batch-invariant mode fixes {name}. Try {name}={spell(value)}."
