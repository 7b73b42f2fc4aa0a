"""Tensor-core products of one warpgroup: their operands, and the two of a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from fa4opt.core.dtypes import DTYPES

from . import ptx
from .hardware import ROW_BYTES, SWIZZLE_PERIOD, WARP_ROWS, WARPGROUP_ROWS
from .memory import load_matrices
from .pipeline import Pipeline
from .shared import SharedMemory


def element_type(dtype: str) -> Any:
    return getattr(cutlass, DTYPES[dtype].cutlass)


def buffer_layout(dtype: str, rows: int, columns: int, slots: int) -> cute.ComposedLayout:
    """(row, column, slot): each slot is a run of swizzled panels."""
    kind = warpgroup.SmemLayoutAtomKind.K_SW128
    atom = warpgroup.make_smem_layout_atom(kind, element_type(dtype))
    return cute.tile_to_shape(atom, (rows, columns, slots), order=(0, 1, 2))


def buffer(dtype: str, start: cute.Pointer, rows: int, columns: int, slots: int) -> cute.Tensor:
    layout = buffer_layout(dtype, rows, columns, slots)
    pointer = ptx.aligned(start, element_type(dtype), SWIZZLE_PERIOD)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


def ring(plan: SharedMemory, shared: cute.Pointer, name: str, dtype: str) -> cute.Tensor:
    """A ring's whole panels, with their bytes read as `dtype`."""
    columns = plan.panels(name) * ROW_BYTES // DTYPES[dtype].bytes
    return buffer(dtype, shared + plan.offset(name), plan.rows(name), columns, plan.stages(name))


def transposed(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=[1, 0, 2]))


def rows_of(tensor: cute.Tensor, count: int, part: Int32 | int) -> cute.Tensor:
    """One part of `count` rows, of a block or of each slot of a ring."""
    _, columns, *slots = cute.product_each(tensor.shape)
    return cute.local_tile(tensor, (count, columns), (part, 0, *(None for _ in slots)))


def product(dtype: str, columns: int, a_in_registers: bool, transposes: str = "") -> cute.TiledMma:
    """A WGMMA of 64 rows. It can transpose its operand "A" or "B", if that has 16 bits."""
    a, b = (OperandMajorMode.MN if name == transposes else OperandMajorMode.K for name in "AB")
    kind, shape = element_type(dtype), (WARPGROUP_ROWS, columns)
    source = warpgroup.OperandSource.RMEM if a_in_registers else warpgroup.OperandSource.SMEM
    return make_trivial_tiled_mma(kind, kind, a, b, Float32, (1, 1, 1), shape, a_source=source)


def shared_a(mma: cute.TiledMma, tensor: cute.Tensor) -> cute.Tensor:
    return mma.make_fragment_A(mma.get_slice(0).partition_A(tensor))


def shared_b(mma: cute.TiledMma, tensor: cute.Tensor) -> cute.Tensor:
    """A descriptor does not say how wide its operand is, so it serves a narrower product too."""
    return mma.make_fragment_B(mma.get_slice(0).partition_B(tensor))


def register_a(mma: cute.TiledMma, columns: int) -> cute.Tensor:
    return mma.make_fragment_A(mma.partition_shape_A((WARPGROUP_ROWS, columns)))


def accumulator(mma: cute.TiledMma, columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_C((WARPGROUP_ROWS, columns)), Float32)


def load_register_a(
    a: cute.Tensor, start: Int32, panel_bytes: int, warp: Int32, lane: Int32
) -> None:
    """Fetch a warp's 16 rows of the block at `start`, 32 bytes of each at a time."""
    words = cute.recast_tensor(a, Int32)
    for step in range(cute.size(words) // 4):
        panel = start + step // 4 * panel_bytes
        place = ptx.swizzled(warp * WARP_ROWS + (lane & 15), 2 * (step % 4) + (lane >> 4))
        for index, word in enumerate(load_matrices(panel + place)):
            words[4 * step + index] = word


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
    steps: Sequence[int] = (),
    parts: int = 1,
) -> None:
    """Start `total (+)= a @ b` as one asynchronous group.

    A step sums over 32 bytes, and `steps` lists those of `a`, if not all are wanted. Each step of
    `b` meets `parts` of them.
    """
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for index, step in enumerate(steps or range(cute.size(a, mode=[2]))):
        atom.set(warpgroup.Field.ACCUMULATE, index > 0 or add)
        cute.gemm(atom, total, a[None, None, step], b[None, None, step // parts], total)
    warpgroup.commit_group()


class Overwriting:
    """For products whose first PV overwrites the output, which spares clearing each register."""

    filled: cute.Tensor  # whether a PV of this tile has written the output yet

    def clear_output(self: Any) -> None:
        self.filled[0] = Int32(0)

    def issue_pv(self: Any, slot: Int32) -> None:
        values = self.values[None, None, None, slot]
        issue(self.pv, self.output, self.probabilities, values, add=self.filled[0] != 0)
        self.filled[0] = Int32(1)


@dataclass(frozen=True)
class Products(ABC):
    """QK and PV. A kernel says where its operands lie, and so how QK is issued."""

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

    def clear_output(self) -> None:
        self.output.fill(0.0)

    def keep_probabilities(self, weights: cute.Tensor | Sequence[Float32]) -> None:
        """An accumulator and an A operand order a thread's elements alike, so pairs just pack.
        Keys past the end of `weights` get none."""
        words = cute.recast_tensor(self.probabilities, Int32)
        count = len(weights) if isinstance(weights, Sequence) else cute.size(weights)
        words.fill(0)
        for i in range(count // 2):
            words[i] = ptx.pack(weights[2 * i], weights[2 * i + 1], self.plan.dtype)
