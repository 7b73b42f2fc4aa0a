"""QK and PV for head sizes that need not fill their panels, and for a ring of Q."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from ..lib import products as lib
from ..lib.channel import Channel
from ..lib.hardware import PANEL_COLUMNS, WARPGROUP_ROWS, ceil_div
from .plan import Plan


@dataclass(frozen=True)
class RaggedProducts(lib.Products):
    plan: Plan
    q: Channel
    consumer: Int32

    @staticmethod
    def create(plan: Plan, q: Channel, consumer: Int32) -> "RaggedProducts":
        padded, pv = (
            lib.product(plan.dtype, columns, True, transposes="B")
            for columns in (plan.panels("V") * PANEL_COLUMNS, plan.output_columns)
        )
        values = lib.shared_b(padded, lib.transposed(lib.ring(plan, q.shared, "V", plan.dtype)))
        fragments = lib.register_a(pv, plan.tile_n), lib.accumulator(pv, plan.output_columns)
        return RaggedProducts(plan, pv, values, *fragments, q, consumer)

    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        plan, keys = self.plan, self.plan.tile_n // (2 if half else 1)
        qk = lib.product(plan.dtype, keys, False)
        sQ, sK = (lib.ring(plan, self.q.shared, name, plan.dtype) for name in "QK")
        sQ, sK = lib.rows_of(sQ, WARPGROUP_ROWS, self.consumer), lib.rows_of(sK, keys, 0)
        a = lib.shared_a(qk, sQ)[None, None, None, self.q.slot]
        b = lib.shared_b(qk, sK)[None, None, None, slot]
        scores = lib.accumulator(qk, keys)
        lib.issue(qk, scores, a, b, add=False, steps=range(ceil_div(plan.head_dim, 16)))
        return scores
