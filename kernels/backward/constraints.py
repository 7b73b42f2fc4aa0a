"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.knobs import spell

from ..hopper.constraints import SHARED_LIMIT
from ..serving.constraints import HEAD_DIMS
from .knobs import KNOBS
from .plan import Plan

OTHER_REGISTERS = 24  # ptxas puts no operand of a product in the first 24


def check(plan: Plan) -> None:
    for problem in _problems(plan):
        raise BadInput(problem)


def fits_shared(plan: Plan) -> bool:
    return plan.shared_bytes <= SHARED_LIMIT


def fits_registers(plan: Plan) -> bool:
    return plan.fragment_registers + OTHER_REGISTERS <= plan.consumer_registers


def _problems(plan: Plan) -> Iterator[str]:
    for size in (plan.head_dim, plan.head_dim_v):
        if size not in HEAD_DIMS:
            yield f"the backward kernel takes head sizes from 32 to 256 in steps of 8, not {size}"
    if not fits_registers(plan):
        yield (
            f"tile_m={plan.tile_m} at head size {plan.head_dim} needs {plan.fragment_registers} "
            f"registers for fragments and {OTHER_REGISTERS} for the rest; a consumer has "
            f"{plan.consumer_registers} with producer_registers={plan.producer_registers}. "
            + (_way_out(plan, fits_registers, "tile_m"))
        )
    if not fits_shared(plan):
        yield (
            f"tile_m={plan.tile_m} with these stages needs {plan.shared_bytes // 1024} KiB of "
            f"shared memory at head size {plan.head_dim}; sm_90a has {SHARED_LIMIT // 1024}. "
            + _way_out(
                plan,
                fits_shared,
                "k_stages",
                "ds_stages",
                "stage_sums",
                "do_stages",
                "stage_dq",
                "tile_m",
            )
        )


def _way_out(plan: Plan, fits: Callable[[Plan], bool], *names: str) -> str:
    """The largest value of one knob that would fit."""
    values = {knob.name: knob.values[::-1] for knob in KNOBS}
    for name in names:
        for value in values[name]:
            change: dict[str, Any] = {name: value}
            if fits(replace(plan, **change)):
                return f"Try {name}={spell(value)}."
    if plan.makes_dv and fits(replace(plan, makes_dv=False)):
        return "Try dv_apart=on."
    return f"Lower more than one of {', '.join(names)}."
