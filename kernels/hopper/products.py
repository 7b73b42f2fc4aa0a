"""The two tensor-core products of one consumer warpgroup, and the registers they use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fa4opt.core.dtypes import DTYPES

from . import ptx
from .plan import BUFFERS, WARP_ROWS, WARPGROUP_ROWS, Pipeline, Plan, Typed

SWIZZLE_COLUMNS = 64  # 128 bytes


def element_type(plan: Typed) -> Any:
    return getattr(cutlass, DTYPES[plan.dtype].cutlass)


def buffer_layout(plan: Typed, rows: int, columns: int, slots: int) -> cute.ComposedLayout:
    """(row, column, slot): each slot is a run of swizzled panels of `rows` x 64."""
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, element_type(plan))
    return cute.tile_to_shape(atom, (rows, columns, slots), order=(0, 1, 2))


def buffer(plan: Typed, start: cute.Pointer, rows: int, columns: int, slots: int) -> cute.Tensor:
    layout = buffer_layout(plan, rows, columns, slots)
    pointer = cute.recast_ptr(ptx.aligned(start, element_type(plan), 1024), layout.inner)
    return cute.make_tensor(pointer, layout.outer)


def operand_buffers(plan: Plan, shared: cute.Pointer) -> tuple[cute.Tensor, ...]:
    parts = plan.q_buffers * plan.tile_m // plan.q_rows
    sQ = buffer(plan, shared + BUFFERS, plan.q_rows, plan.head_dim, parts)
    sK = buffer(plan, shared + plan.k_offset, plan.tile_n, plan.head_dim, plan.kv_stages)
    sV = buffer(plan, shared + plan.v_offset, plan.tile_n, plan.head_dim, plan.kv_stages)
    return sQ, sK, sV


def product(plan: Typed, columns: int, b_major: Any, a_in_registers: bool) -> cute.TiledMma:
    """A WGMMA of 64 rows and `columns` columns."""
    dtype, source = element_type(plan), warpgroup.OperandSource
    return make_trivial_tiled_mma(
        dtype,
        dtype,
        OperandMajorMode.K,
        b_major,
        Float32,
        atom_layout_mnk=(1, 1, 1),
        tiler_mn=(WARPGROUP_ROWS, columns),
        a_source=source.RMEM if a_in_registers else source.SMEM,
    )


def kept_descriptors(fragment: cute.Tensor) -> cute.Tensor:
    """The same operand in shared memory, whose first descriptor stays in two registers."""
    bits = tcgen05.smem_descriptor_to_int(fragment.iterator)
    low, high = (Int64(Uint32(ptx.kept(Int32(half)))) for half in (bits, bits >> 32))
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(low | (high << 32)), fragment.layout)


def issue(
    mma: cute.TiledMma,
    total: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    add: bool | Boolean,
    steps: int = 0,
) -> None:
    """Start `total (+)= a @ b` as one asynchronous group, over all of K or `steps` x 16 of it."""
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for step in range(steps or cute.size(b, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, step > 0 or add)
        cute.gemm(atom, total, a[None, None, step], b[None, None, step], total)
    warpgroup.commit_group()


@dataclass(frozen=True)
class Products(ABC):
    """A kernel says where its operands lie, and so how QK is issued."""

    plan: Pipeline
    pv: cute.TiledMma
    values: cute.Tensor
    probabilities: cute.Tensor
    output: cute.Tensor

    @abstractmethod
    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        """Scores for the block's keys, or for the first half of them."""

    def issue_pv(self, slot: Int32) -> None:
        values = self.values[None, None, None, slot]
        issue(self.pv, self.output, self.probabilities, values, add=True)

    def wait(self, leave: int = 0) -> None:
        """Block until all but the newest `leave` products are done."""
        warpgroup.wait_group(leave)

    def keep_probabilities(self, weights: cute.Tensor | Sequence[Float32]) -> None:
        """An accumulator and an A operand order a thread's elements alike, so pairs just pack.
        Keys past the end of `weights` get none."""
        words = cute.recast_tensor(self.probabilities, Int32)
        count = len(weights) if isinstance(weights, Sequence) else cute.size(weights)
        words.fill(0)
        for i in range(count // 2):
            words[i] = ptx.pack(weights[2 * i], weights[2 * i + 1], self.plan.dtype)


@dataclass(frozen=True)
class DenseProducts(Products):
    qk: cute.TiledMma
    plan: Plan
    queries: cute.Tensor
    sK: cute.Tensor
    keys: cute.Tensor

    @classmethod
    def create(cls, plan: Plan, shared: cute.Pointer, consumer: Int32, **more: Any) -> Self:
        sQ, sK, sV = operand_buffers(plan, shared)
        sVt = cute.make_tensor(sV.iterator, cute.select(sV.layout, mode=[1, 0, 2]))
        qk = product(plan, plan.tile_n, OperandMajorMode.K, plan.q_in_registers)
        pv = product(plan, plan.head_dim, OperandMajorMode.MN, True)
        rows = (WARPGROUP_ROWS, plan.head_dim)
        if plan.q_in_registers:
            queries = qk.make_fragment_A(qk.partition_shape_A(rows))
        elif plan.strips:
            queries = qk.make_fragment_A(qk.get_slice(0).partition_A(sQ[None, None, consumer]))
        else:
            mine = cute.local_tile(sQ[None, None, 0], rows, (consumer, 0))
            queries = qk.make_fragment_A(qk.get_slice(0).partition_A(mine))
        keys = qk.make_fragment_B(qk.get_slice(0).partition_B(sK))
        values = pv.make_fragment_B(pv.get_slice(0).partition_B(sVt))
        if plan.keep_addresses:
            keys, values = kept_descriptors(keys), kept_descriptors(values)
            queries = queries if plan.q_in_registers else kept_descriptors(queries)
        return cls(
            plan=plan,
            qk=qk,
            pv=pv,
            queries=queries,
            sK=sK,
            keys=keys,
            values=values,
            probabilities=pv.make_fragment_A(pv.partition_shape_A((WARPGROUP_ROWS, plan.tile_n))),
            output=cute.make_rmem_tensor(pv.partition_shape_C(rows), Float32),
            **more,
        )

    @property
    def current_queries(self) -> cute.Tensor:
        return self.queries

    def clear_output(self) -> None:
        self.output.fill(0.0)

    def load_queries(self, shared: cute.Pointer, warp: Int32) -> None:
        """With `q_in_registers`, fetch the rows of consumer warp `warp`, 16 columns at a time."""
        if not self.plan.q_in_registers:
            return
        lane = cute.arch.lane_idx()
        if self.plan.strips:
            shared += (warp >> 2) * (self.plan.q_bytes // self.plan.consumers)
            warp &= 3
        words = cute.recast_tensor(self.queries, Int32)
        for step in range(self.plan.head_dim // 16):
            panel = shared.toint() + (BUFFERS + step // 4 * self.plan.q_rows * 128)
            place = ptx.swizzled(warp * WARP_ROWS + (lane & 15), 2 * (step % 4) + (lane >> 4))
            for index, word in enumerate(ptx.load_matrices(panel + place)):
                words[4 * step + index] = word

    def issue_qk(self, slot: Int32, half: bool = False) -> cute.Tensor:
        plan, qk, keys = self.plan, self.qk, self.keys[None, None, None, slot]
        columns = plan.tile_n // 2 if half else plan.tile_n
        if half:
            qk = product(plan, columns, OperandMajorMode.K, plan.q_in_registers)
            front = cute.local_tile(self.sK[None, None, slot], (columns, plan.head_dim), (0, 0))
            keys = qk.make_fragment_B(qk.get_slice(0).partition_B(front))
        scores = cute.make_rmem_tensor(qk.partition_shape_C((WARPGROUP_ROWS, columns)), Float32)
        issue(qk, scores, self.current_queries, keys, add=False)
        return scores
