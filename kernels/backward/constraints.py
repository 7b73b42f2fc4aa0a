"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator

from ..lib.limits import head_size_problems, register_problems, shared_problems
from .knobs import KNOBS
from .plan import Plan

OTHER_REGISTERS = 24  # ptxas puts no operand of a product in the first 24
_TAKE_ROOM = ("k_stages", "ds_stages", "stage_sums", "do_stages", "stage_dq", "tile_m", "dv_apart")


def problems(plan: Plan) -> Iterator[str]:
    yield from head_size_problems("backward", 8, plan.head_dim, plan.head_dim_v)
    if plan.fold_statistics and plan.capped:
        yield "LSE cannot be taken from the scores before their cap. Try fold_statistics=off."
    yield from register_problems(plan, OTHER_REGISTERS, KNOBS, "tile_m", "dv_apart")
    yield from shared_problems(plan, KNOBS, *_TAKE_ROOM)
