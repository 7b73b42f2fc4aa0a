"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config

from ..hopper.constraints import pipeline_problems
from ..serving import constraints as serving
from .knobs import KNOBS
from .plan import E4M3_LARGEST, E4M3_TOP_EXPONENT, Plan

HEAD_DIMS = range(32, 257, 16)  # TMA moves rows of whole 16-byte chunks


def invariant_settings(head_dim: int, head_dim_v: int) -> Config:
    return serving.invariant_settings(head_dim, head_dim_v) | {"pv_type": "fp16"}


def check(plan: Plan) -> None:
    for problem in _problems(plan):
        raise BadInput(problem)


def _problems(plan: Plan) -> Iterator[str]:
    for size in (plan.head_dim, plan.head_dim_v):
        if size not in HEAD_DIMS:
            yield f"the fp8 kernel takes head sizes from 32 to 256 in steps of 16, not {size}"
    yield from serving.group_problems(plan, "fp8")
    if plan.narrow and plan.lazy:
        yield (
            "lazy_max=on needs room for weights far above a row's maximum, and e4m3 has none. "
            "Try lazy_max=off."
        )
    if plan.weight_offset < 0:
        yield (
            f"with rescale_threshold={plan.rescale_threshold}, P reaches "
            f"{2**plan.rescale_threshold}, and e4m3 ends at {E4M3_LARGEST}. "
            f"Try rescale_threshold={E4M3_TOP_EXPONENT // 4}, or pv_type=fp16."
        )
    fixed = invariant_settings(plan.head_dim, plan.head_dim_v)
    yield from serving.invariance_problems(plan, fixed)
    yield from pipeline_problems(plan, KNOBS)
