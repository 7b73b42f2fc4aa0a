"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator, Sequence

from fa4opt.knobs import Config, Knob, spell
from fa4opt.workloads.wide_heads import HALF, WIDE_HEAD

from ..lib.limits import head_size_problems, pipeline_problems
from .plan import Plan

MAX_GROUP = 128
WIDEST_FOR_ONE = 192


def invariant_settings(head_dim: int, head_dim_v: int) -> Config:
    """The knobs that decide a row's bits. Batch-invariant mode fixes them, so that every config
    gives the same bits, and no row's rescaling depends on the rows beside it."""
    widest = max(head_dim, head_dim_v)
    return {
        "tile_n": 128 if widest <= 128 else 32 if widest == WIDE_HEAD else 64,
        "rescale_threshold": 0,
        "exp_emu_ratio": 0,
    }


def problems(plan: Plan, kernel: str, knobs: Sequence[Knob]) -> Iterator[str]:
    step = 16 // plan.element_bytes("K")
    if plan.head_dim != WIDE_HEAD or plan.element_bytes("K") != 2:
        yield from head_size_problems(kernel, step, plan.head_dim, plan.head_dim_v)
    else:
        for problem in head_size_problems(kernel, step, plan.head_dim_v):
            yield f"{problem}, for V. Heads of {WIDE_HEAD} run as two calls, each with dv{HALF}"
    if plan.group > MAX_GROUP:
        yield f"the {kernel} kernel takes up to {MAX_GROUP} heads to a KV head, not {plan.group}"
    if plan.group > plan.tile_m:
        yield f"tile_m={plan.tile_m} cannot hold a query's {plan.group} heads. Try tile_m=128."
    if plan.resident_ctas > 1 and plan.head_dim_v > WIDEST_FOR_ONE:
        yield (
            f"tile_m=64 starts with 128 registers a thread, and PV at head size {plan.head_dim_v} "
            "cannot be assembled in those. Try tile_m=128."
        )
    for name, value in invariant_settings(plan.head_dim, plan.head_dim_v).items():
        if plan.batch_invariant and getattr(plan, name) != value:
            yield f"batch-invariant mode fixes {name}. Try {name}={spell(value)}."
    yield from pipeline_problems(plan, knobs)
