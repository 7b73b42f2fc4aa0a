"""The five tensor-core products of one consumer warpgroup, and the registers they use.

All are transposed: a consumer's 64 keys are the rows, and the queries are the columns. So P and
dS come out as the register operands that dV and dK need, and a chunk can have any height.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from ..hopper import ptx
from ..hopper.plan import WARPGROUP_ROWS
from ..hopper.products import buffer, element_type, issue, product
from .instructions import store_transposed
from .plan import PANEL_COLUMNS, ROW_BYTES, TILE_KEYS, Plan

STREAMED = {"K": "Q", "V": "dO"}  # the operand that has the same columns


def _accumulator(mma: cute.TiledMma, columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_C((WARPGROUP_ROWS, columns)), Float32)


def _transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=[1, 0, 2]))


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
            columns = plan.columns(name)
            return _accumulator(product(plan, columns, OperandMajorMode.MN, True), columns)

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
        mma = product(plan, plan.tile_m, OperandMajorMode.K, False)
        shape = (WARPGROUP_ROWS, plan.panels(name) * PANEL_COLUMNS)
        mine = cute.local_tile(self._ring(name)[None, None, own_slot], shape, (self.consumer, 0))
        held = mma.make_fragment_A(mma.get_slice(0).partition_A(mine))
        ring = mma.make_fragment_B(mma.get_slice(0).partition_B(self._ring(STREAMED[name])))
        scores = _accumulator(mma, plan.tile_m)
        issue(mma, scores, held, ring[None, None, None, slot], False, plan.columns(name) // 16)
        return scores

    def issue_gradient(self, name: str, words: Sequence[Int32], slot: Int32) -> None:
        """Add to dV from P and a slot of dO, or to dK from dS and a slot of Q."""
        plan = self.plan
        mma = product(plan, plan.columns(name), OperandMajorMode.MN, True)
        weights = mma.make_fragment_A(mma.partition_shape_A((WARPGROUP_ROWS, plan.tile_m)))
        for index, word in enumerate(words):
            cute.recast_tensor(weights, Int32)[index] = word
        # A descriptor does not say how wide its operand is, so the panels' serves fewer columns.
        padded = product(plan, plan.panels(name) * PANEL_COLUMNS, OperandMajorMode.MN, True)
        ring = _transposed(self._ring(STREAMED[name]))
        ring = padded.make_fragment_B(padded.get_slice(0).partition_B(ring))
        issue(mma, self.gradients[name], weights, ring[None, None, None, slot], True)

    def share_ds(self, words: Sequence[Int32], slot: Int32) -> None:
        """Write dS with a row for each query. Each consumer's keys are one panel of the slot."""
        plan, lane = self.plan, cute.arch.lane_idx()
        panel = self.ds_slot(slot).toint() + self.consumer * (plan.tile_m * ROW_BYTES)
        row, chunk = (lane & 7) + (lane >> 4) * 8, 2 * (self.warp & 3) + ((lane >> 3) & 1)
        start = panel + ptx.swizzled(row, chunk)
        for step in range(plan.tile_m // 16):
            store_transposed(start + step * 16 * ROW_BYTES, words[4 * step : 4 * step + 4])

    def issue_dq(self, k_slot: Int32, slot: Int32) -> list[cute.Tensor]:
        """This consumer's part of dQ, over both consumers' keys. Each panel is one group."""
        plan, dtype = self.plan, element_type(self.plan)
        majors = (OperandMajorMode.MN, OperandMajorMode.K)
        shape = (WARPGROUP_ROWS, plan.dq_queries)
        mma = make_trivial_tiled_mma(dtype, dtype, *majors, Float32, (1, 1, 1), shape)
        first_panel = self.consumer * plan.dq_panels if plan.shares_panels else 0
        half = 0 if plan.shares_panels else self.consumer
        sDS = buffer(plan, self.ds_slot(slot), plan.tile_m, TILE_KEYS, 1)[None, None, 0]
        sDS = cute.local_tile(sDS, (plan.dq_queries, TILE_KEYS), (half, 0))
        sKt = _transposed(self._ring("K"))[None, None, k_slot]
        panels = [_accumulator(mma, plan.dq_queries) for _ in range(plan.dq_panels)]
        for index, panel in enumerate(panels):
            columns = cute.local_tile(sKt, (PANEL_COLUMNS, TILE_KEYS), (first_panel + index, 0))
            a = mma.make_fragment_A(mma.get_slice(0).partition_A(columns))
            issue(mma, panel, a, mma.make_fragment_B(mma.get_slice(0).partition_B(sDS)), False)
        return panels

    def ds_slot(self, slot: Int32) -> cute.Pointer:
        return self.shared + (self.plan.offset("dS") + slot * self.plan.slot_bytes("dS"))

    def _ring(self, name: str) -> cute.Tensor:
        plan, start = self.plan, self.shared + self.plan.offset(name)
        columns = plan.panels(name) * PANEL_COLUMNS
        return buffer(plan, start, plan.rows(name), columns, plan.stages(name))
