"""QK in e4m3, and PV in fp16 or e4m3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float16, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from ..hopper import ptx
from ..hopper.channel import Channel
from ..hopper.plan import WARP_ROWS, WARPGROUP_ROWS
from ..hopper.products import Products, kept_descriptors
from ..serving.plan import ROW_BYTES
from .instructions import narrow_floats
from .plan import Plan


def _ring(plan: Plan, shared: cute.Pointer, name: str, dtype: Any) -> cute.Tensor:
    """(row, column, slot), with the ring's bytes read as `dtype`."""
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    columns = plan.panels(name) * ROW_BYTES * 8 // dtype.width
    shape = (plan.rows(name), columns, plan.stages(name))
    layout = cute.tile_to_shape(atom, shape, order=(0, 1, 2))
    start = ptx.aligned(shared + plan.offset(name), dtype, 1024)
    return cute.make_tensor(cute.recast_ptr(start, layout.inner), layout.outer)


def _product(dtype: Any, columns: int, a_in_registers: bool) -> cute.TiledMma:
    """A WGMMA of 64 rows. In fp16 it transposes its second operand."""
    source = warpgroup.OperandSource
    return make_trivial_tiled_mma(
        dtype,
        dtype,
        OperandMajorMode.K,
        OperandMajorMode.MN if dtype is Float16 else OperandMajorMode.K,
        Float32,
        atom_layout_mnk=(1, 1, 1),
        tiler_mn=(WARPGROUP_ROWS, columns),
        a_source=source.RMEM if a_in_registers else source.SMEM,
    )


def _keys(plan: Plan, shared: cute.Pointer, qk: cute.TiledMma, count: int) -> cute.Tensor:
    """The first `count` keys of each slot, as QK's operand."""
    box = (count, plan.panels("K") * ROW_BYTES)
    sK = cute.local_tile(_ring(plan, shared, "K", Float8E4M3FN), box, (0, 0, None))
    return qk.make_fragment_B(qk.get_slice(0).partition_B(sK))


def _issue(
    mma: cute.TiledMma, total: cute.Tensor, terms: Sequence[tuple[Any, Any]], add: bool
) -> None:
    """Start `total (+)=` the sum of the terms' products, as one asynchronous group."""
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for index, (a, b) in enumerate(terms):
        atom.set(warpgroup.Field.ACCUMULATE, add or index > 0)
        cute.gemm(atom, total, a, b, total)
    warpgroup.commit_group()


@dataclass(frozen=True)
class Fp8Products(Products):
    plan: Plan
    q: Channel
    warp: Int32  # among the consumers' warps
    keys: cute.Tensor
    queries: Any  # with `q_in_registers`, their fragments

    @staticmethod
    def create(plan: Plan, q: Channel, warp: Int32) -> "Fp8Products":
        dtype = Float8E4M3FN if plan.narrow else Float16
        sV = _ring(plan, q.shared, "converted", dtype)
        if not plan.narrow:
            sV = cute.make_tensor(sV.iterator, cute.select(sV.layout, mode=[1, 0, 2]))
        pv = _product(dtype, plan.pv_columns, True)
        # A descriptor does not say how wide its operand is, so the panels' serves a narrower PV.
        whole = plan.pv_columns == plan.output_columns
        padded = _product(dtype, 64 * plan.panels("O"), True) if whole else pv
        output = pv.partition_shape_C((WARPGROUP_ROWS, plan.output_columns))
        qk = _product(Float8E4M3FN, plan.tile_n, True)
        queries = qk.partition_shape_A((WARPGROUP_ROWS, 32 * plan.query_steps))
        values = padded.make_fragment_B(padded.get_slice(0).partition_B(sV))
        keys = _keys(plan, q.shared, qk, plan.tile_n)
        if plan.keep_addresses:
            keys, values = kept_descriptors(keys), kept_descriptors(values)
        return Fp8Products(
            plan=plan,
            pv=pv,
            keys=keys,
            values=values,
            probabilities=pv.make_fragment_A(pv.partition_shape_A((WARPGROUP_ROWS, plan.tile_n))),
            output=cute.make_rmem_tensor(output, Float32),
            q=q,
            warp=warp,
            queries=qk.make_fragment_A(queries) if plan.q_in_registers else None,
        )

    def load_queries(self, lane: Int32) -> None:
        """Fetch this warp's rows into registers, 32 bytes of each at a time."""
        plan = self.plan
        start = self.q.shared.toint() + plan.offset("Q") + self.q.slot * plan.slot_bytes("Q")
        words = cute.recast_tensor(self.queries, Int32)
        for step in range(plan.query_steps):
            panel = start + step // 4 * plan.tile_m * ROW_BYTES
            place = ptx.swizzled(self.warp * WARP_ROWS + (lane & 15), 2 * (step % 4) + (lane >> 4))
            for index, word in enumerate(ptx.load_matrices(panel + place)):
                words[4 * step + index] = word

    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        plan, shared = self.plan, self.q.shared
        keys = plan.tile_n // (2 if half else 1)
        qk, a = _product(Float8E4M3FN, keys, plan.q_in_registers), self.queries
        if not plan.q_in_registers:
            rows = (WARPGROUP_ROWS, plan.panels("Q") * ROW_BYTES)
            sQ = cute.local_tile(
                _ring(plan, shared, "Q", Float8E4M3FN), rows, (self.warp >> 2, 0, None)
            )
            a = qk.make_fragment_A(qk.get_slice(0).partition_A(sQ))[None, None, None, self.q.slot]
        b = (_keys(plan, shared, qk, keys) if half else self.keys)[None, None, None, slot]
        # The remainders of split queries go first, since a large sum would drop their low bits.
        parts = plan.element_bytes("Q")
        steps = sorted(range(plan.query_steps), key=lambda step: -(step % parts))
        terms = [(a[None, None, step], b[None, None, step // parts]) for step in steps]
        scores = cute.make_rmem_tensor(qk.partition_shape_C((WARPGROUP_ROWS, keys)), Float32)
        _issue(qk, scores, terms, add=False)
        return scores

    def issue_pv(self, slot: Int32) -> None:
        a, b = self.probabilities, self.values[None, None, None, slot]
        steps = range(cute.size(a, mode=[2]))
        _issue(self.pv, self.output, [(a[None, None, i], b[None, None, i]) for i in steps], True)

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
