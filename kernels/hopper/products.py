"""QK and PV on the dense kernel's buffers."""

from dataclasses import dataclass
from typing import Any, Self

import cutlass.cute as cute
from cutlass import Int32

from ..lib import products as lib
from ..lib.hardware import WARPGROUP_ROWS
from .plan import Plan


@dataclass(frozen=True)
class DenseProducts(lib.Products):
    qk: cute.TiledMma
    plan: Plan
    queries: cute.Tensor
    sK: cute.Tensor
    keys: cute.Tensor

    @classmethod
    def create(cls, plan: Plan, shared: cute.Pointer, consumer: Int32, **more: Any) -> Self:
        sQ, sK, sV = (lib.ring(plan, shared, name, plan.dtype) for name in ("queries", "K", "V"))
        qk = lib.product(plan.dtype, plan.tile_n, plan.q_in_registers)
        pv = lib.product(plan.dtype, plan.head_dim, True, transposes="B")
        if plan.q_in_registers:
            queries = lib.register_a(qk, plan.head_dim)
        elif plan.strips:
            queries = lib.shared_a(qk, sQ[None, None, consumer])
        else:
            queries = lib.shared_a(qk, lib.rows_of(sQ[None, None, 0], WARPGROUP_ROWS, consumer))
        keys, values = lib.shared_b(qk, sK), lib.shared_b(pv, lib.transposed(sV))
        if plan.keep_addresses:
            keys, values = lib.kept_descriptors(keys), lib.kept_descriptors(values)
            queries = queries if plan.q_in_registers else lib.kept_descriptors(queries)
        probabilities, output = lib.register_a(pv, plan.tile_n), lib.accumulator(pv, plan.head_dim)
        return cls(plan, pv, values, probabilities, output, qk, queries, sK, keys, **more)

    @property
    def current_queries(self) -> cute.Tensor:
        return self.queries

    def load_queries(self, shared: cute.Pointer, warp: Int32) -> None:
        """With `q_in_registers`, fetch the rows of consumer warp `warp`."""
        plan = self.plan
        if not plan.q_in_registers:
            return
        if plan.strips:
            shared += (warp >> 2) * plan.slot_bytes("queries")
            warp &= 3
        start, lane = shared.toint() + plan.offset("queries"), cute.arch.lane_idx()
        lib.load_register_a(self.queries, start, plan.panel_bytes("queries"), warp, lane)

    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        plan, qk, keys = self.plan, self.qk, self.keys[None, None, None, slot]
        columns = plan.tile_n // 2 if half else plan.tile_n
        if half:
            qk = lib.product(plan.dtype, columns, plan.q_in_registers)
            keys = lib.shared_b(qk, lib.rows_of(self.sK[None, None, slot], columns, 0))
        scores = lib.accumulator(qk, columns)
        lib.issue(qk, scores, self.current_queries, keys, add=False)
        return scores
