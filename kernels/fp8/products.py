"""QK in e4m3, and PV in fp16 or e4m3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import products as lib
from ..lib.channel import Channel
from ..lib.hardware import WARPGROUP_ROWS
from .instructions import narrow_floats
from .plan import Plan


def _keys(plan: Plan, shared: cute.Pointer, qk: cute.TiledMma, count: int) -> cute.Tensor:
    """The first `count` keys of each slot, as QK's operand."""
    return lib.shared_b(qk, lib.rows_of(lib.ring(plan, shared, "K", "fp8"), count, 0))


@dataclass(frozen=True)
class Fp8Products(lib.Products):
    plan: Plan
    q: Channel
    warp: Int32  # among the consumers' warps
    keys: cute.Tensor
    queries: Any  # with `q_in_registers`, their fragments

    @staticmethod
    def create(plan: Plan, q: Channel, warp: Int32) -> "Fp8Products":
        sV, transposes = lib.ring(plan, q.shared, "converted", plan.dtype), ""
        if not plan.narrow:
            sV, transposes = lib.transposed(sV), "B"
        pv = padded = lib.product(plan.dtype, plan.pv_columns, True, transposes)
        if plan.pv_columns == plan.output_columns:
            padded = lib.product(plan.dtype, 64 * plan.panels("O"), True, transposes)
        qk = lib.product("fp8", plan.tile_n, True)
        values, keys = lib.shared_b(padded, sV), _keys(plan, q.shared, qk, plan.tile_n)
        if plan.keep_addresses:
            keys, values = lib.kept_descriptors(keys), lib.kept_descriptors(values)
        fragments = lib.register_a(pv, plan.tile_n), lib.accumulator(pv, plan.output_columns)
        queries = lib.register_a(qk, 32 * plan.query_steps) if plan.q_in_registers else None
        return Fp8Products(plan, pv, values, *fragments, q, warp, keys, queries)

    def load_queries(self, lane: Int32) -> None:
        lib.load_register_a(self.queries, self.q.data, self.plan.panel_bytes("Q"), self.warp, lane)

    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        plan, shared = self.plan, self.q.shared
        keys = plan.tile_n // (2 if half else 1)
        qk, a = lib.product("fp8", keys, plan.q_in_registers), self.queries
        if not plan.q_in_registers:
            sQ = lib.rows_of(lib.ring(plan, shared, "Q", "fp8"), WARPGROUP_ROWS, self.warp >> 2)
            a = lib.shared_a(qk, sQ)[None, None, None, self.q.slot]
        b = (_keys(plan, shared, qk, keys) if half else self.keys)[None, None, None, slot]
        # The remainders of split queries go first, since a large sum would drop their low bits.
        parts = plan.element_bytes("Q")
        steps = sorted(range(plan.query_steps), key=lambda step: -(step % parts))
        scores = lib.accumulator(qk, keys)
        lib.issue(qk, scores, a, b, add=False, steps=steps, parts=parts)
        return scores

    def keep_probabilities(self, weights: cute.Tensor | Sequence[Float32]) -> None:
        """In e4m3, a register takes a row's four weights among 16 keys, which is the order that
        the converter gives V."""
        if not self.plan.narrow:
            super().keep_probabilities(weights)
            return
        words = cute.recast_tensor(self.probabilities, Int32)
        words.fill(0)
        for i in range(cute.size(weights) // 4):
            first = 8 * (i // 2) + 2 * (i % 2)
            words[i] = narrow_floats([weights[first + offset] for offset in (0, 1, 4, 5)])
