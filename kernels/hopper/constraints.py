"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator

from ..lib.limits import pipeline_problems
from .knobs import KNOBS
from .plan import Plan

HEAD_DIMS = (64, 128, 256)


def problems(plan: Plan) -> Iterator[str]:
    if plan.head_dim not in HEAD_DIMS:
        yield f"the hopper kernel takes head sizes 64, 128 and 256, not {plan.head_dim}"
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
