"""The five tensor-core products of one consumer warpgroup, and the registers they use.

All are transposed: a consumer's 64 keys are the rows, and the queries are the columns. So P and
dS come out as the register operands that dV and dK need, and a chunk can have any height.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ..lib import products as lib
from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, ROW_BYTES, WARPGROUP_ROWS
from ..lib.memory import store_matrices
from .plan import TILE_KEYS, Plan

STREAMED = {"K": "Q", "V": "dO"}  # the operand that has the same columns


@dataclass(frozen=True)
class Products:
    plan: Plan
    shared: cute.Pointer
    consumer: Int32
    warp: Int32  # among the consumers' warps
    dk: Any  # each of these two is a tensor in registers, or None
    dv: Any

    @staticmethod
    def create(plan: Plan, shared: cute.Pointer, warp: Int32) -> "Products":
        def gradient(name: str) -> cute.Tensor:
            columns = plan.summed(name)
            return lib.accumulator(lib.product(plan.dtype, columns, True, "B"), columns)

        dk, dv = gradient("K") if plan.makes_dk else None, gradient("V") if plan.makes_dv else None
        return Products(plan, shared, warp >> 2, warp, dk, dv)

    @property
    def gradients(self) -> dict[str, cute.Tensor]:
        return {name: each for name, each in (("V", self.dv), ("K", self.dk)) if each is not None}

    def clear(self) -> None:
        for gradient in self.gradients.values():
            gradient.fill(0.0)

    def issue_scores(self, name: str, own_slot: Int32, slot: Int32) -> cute.Tensor:
        """S from a slot of "K" and one of Q, or dP from a slot of "V" and one of dO."""
        plan = self.plan
        mma = lib.product(plan.dtype, plan.tile_m, False)
        mine = lib.rows_of(self._ring(name)[None, None, own_slot], WARPGROUP_ROWS, self.consumer)
        held, ring = lib.shared_a(mma, mine), lib.shared_b(mma, self._ring(STREAMED[name]))
        scores, steps = lib.accumulator(mma, plan.tile_m), range(plan.summed(name) // 16)
        lib.issue(mma, scores, held, ring[None, None, None, slot], False, steps)
        return scores

    def issue_gradient(self, name: str, words: Sequence[Int32], slot: Int32) -> None:
        """Add to dV from P and a slot of dO, or to dK from dS and a slot of Q."""
        plan = self.plan
        mma = lib.product(plan.dtype, plan.summed(name), True, transposes="B")
        weights = lib.register_a(mma, plan.tile_m)
        for index, word in enumerate(words):
            cute.recast_tensor(weights, Int32)[index] = word
        padded = lib.product(plan.dtype, plan.panels(name) * PANEL_COLUMNS, True, transposes="B")
        ring = lib.shared_b(padded, lib.transposed(self._ring(STREAMED[name])))
        lib.issue(mma, self.gradients[name], weights, ring[None, None, None, slot], True)

    def share_ds(self, words: Sequence[Int32], slot: Int32) -> None:
        """Write dS with a row for each query. Each consumer's keys are one panel of the slot."""
        plan, lane = self.plan, cute.arch.lane_idx()
        panel = self.ds_slot(slot).toint() + self.consumer * (plan.tile_m * ROW_BYTES)
        row, chunk = (lane & 7) + (lane >> 4) * 8, 2 * (self.warp & 3) + ((lane >> 3) & 1)
        start = panel + ptx.swizzled(row, chunk)
        for step in range(plan.tile_m // 16):
            store_matrices(start + step * 16 * ROW_BYTES, words[4 * step :][:4], transposed=True)

    def issue_dq(self, k_slot: Int32, slot: Int32) -> list[cute.Tensor]:
        """This consumer's part of dQ, over both consumers' keys. Each panel is one group."""
        plan = self.plan
        mma = lib.product(plan.dtype, plan.dq_queries, False, transposes="A")
        first_panel = self.consumer * plan.dq_panels if plan.shares_panels else 0
        half = 0 if plan.shares_panels else self.consumer
        sDS = lib.buffer(plan.dtype, self.ds_slot(slot), plan.tile_m, TILE_KEYS, 1)[None, None, 0]
        sDS = lib.rows_of(sDS, plan.dq_queries, half)
        sKt = lib.transposed(self._ring("K"))[None, None, k_slot]
        panels = [lib.accumulator(mma, plan.dq_queries) for _ in range(plan.dq_panels)]
        for index, panel in enumerate(panels):
            a = lib.shared_a(mma, lib.rows_of(sKt, PANEL_COLUMNS, first_panel + index))
            lib.issue(mma, panel, a, lib.shared_b(mma, sDS), False)
        return panels

    def ds_slot(self, slot: Int32) -> cute.Pointer:
        return self.shared + (self.plan.offset("dS") + slot * self.plan.slot_bytes("dS"))

    def _ring(self, name: str) -> cute.Tensor:
        return lib.ring(self.plan, self.shared, name, self.plan.dtype)
