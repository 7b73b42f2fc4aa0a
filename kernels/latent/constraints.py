"""Refuses what cannot run, before anything is compiled."""

from collections.abc import Iterator

from ..lib.hardware import WARPGROUP_ROWS
from ..lib.limits import shared_problems
from .knobs import KNOBS
from .plan import LATENT_PANELS, Plan

MAX_HEADS = 128
SCORER_OTHERS = 32  # registers beside its fragments
PRODUCER_OTHERS = 32


def problems(plan: Plan) -> Iterator[str]:
    if plan.heads > MAX_HEADS:
        yield f"the latent kernel takes up to {MAX_HEADS} heads, not {plan.heads}"
    if plan.narrow and plan.tile_n != WARPGROUP_ROWS:
        yield f"tile_m={plan.tile_m} puts the keys on WGMMA's M axis. Try tile_n={WARPGROUP_ROWS}."
    if plan.late_post and plan.p_stages < 2:
        yield "late_post=on holds one block of P while it makes the next. Try p_stages=2."
    if plan.packed and plan.row_scales and plan.rescale_threshold > 8:
        yield "weights times scales would pass fp16's range. Try rescale_threshold=8."
    if plan.q_register_panels >= plan.query_panels:
        yield f"Q has {plan.query_panels} panels, and one stays. Lower q_register_panels."
    yield from shared_problems(plan, KNOBS, "kv_stages", "p_stages", "tile_n")
    if plan.fragment_registers + SCORER_OTHERS > plan.scorer_registers:
        yield (
            f"the scorer needs {plan.fragment_registers} registers for fragments and "
            f"{SCORER_OTHERS} for the rest, and has {plan.scorer_registers}. Lower "
            "q_register_panels or producer_registers."
        )
    held = (
        plan.tile_n // 8 * (LATENT_PANELS + plan.rotary + 2 * plan.row_scales)
        if plan.widened
        else 0
    )
    if held + PRODUCER_OTHERS > plan.producer_registers:
        yield (
            f"the producer holds a block in {held} registers, and needs {PRODUCER_OTHERS} for the "
            "rest. Raise producer_registers."
        )
