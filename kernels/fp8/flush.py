"""Keeps the accumulator of an e4m3 PV small, since that product drops the low bits of a large sum.

A flush moves the leading bits of O to shared memory as bf16, and leaves the exact remainder in
the accumulator. So it rounds nothing, and needs half the memory of a second float32 accumulator.
It uses the warp's part of the buffer through which the finished O will leave.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import ptx
from ..lib.memory import load_shared, store_shared
from ..lib.softmax import ROWS
from .instructions import unpack_bf16
from .plan import Plan

CHUNK_VALUES = 8  # of a thread, in 16 bytes


@dataclass(frozen=True)
class Flusher:
    plan: Plan
    room: Int32
    output: cute.Tensor
    flushed_max: cute.Tensor  # each row's `row_max` at the latest flush
    factors: cute.Tensor  # what the flushed part must be multiplied by, since `row_max` moved

    @staticmethod
    def create(plan: Plan, room: Int32, output: cute.Tensor) -> "Flusher":
        flushed_max, factors = (cute.make_rmem_tensor(len(ROWS), Float32) for _ in range(2))
        flushed_max.fill(0.0)
        return Flusher(plan, room, output, flushed_max, factors)

    @cute.jit
    def after(self, blocks: Int32, row_max: cute.Tensor) -> None:
        """Flush if that is due, now that O holds this many blocks."""
        if blocks & (self.plan.flush_blocks - 1) == 0:
            self.follow(row_max)
            self.take_back(blocks)
            self._put_away()

    def follow(self, row_max: cute.Tensor) -> None:
        for row in ROWS:
            self.factors[row] = ptx.exp2(self.flushed_max[row] - row_max[row])
            self.flushed_max[row] = row_max[row]

    @cute.jit
    def take_back(self, blocks: Int32) -> None:
        """Make O whole again, if any of its blocks was flushed. `follow` comes first."""
        if blocks > self.plan.flush_blocks:
            self._add_flushed()

    def _add_flushed(self) -> None:
        for first, address in self._chunks():
            values = [value for word in load_shared(address) for value in unpack_bf16(word)]
            for i, value in enumerate(values, first):
                self.output[i] = ptx.fma(value, self.factors[i // 2 % 2], self.output[i])

    def _put_away(self) -> None:
        output = self.output
        for first, address in self._chunks():
            words = ptx.pack_all([output[first + i] for i in range(CHUNK_VALUES)], "bf16")
            store_shared(address, words)
            values = [value for word in words for value in unpack_bf16(word)]
            for i, value in enumerate(values, first):
                output[i] -= value

    def _chunks(self) -> Iterator[tuple[int, Int32]]:
        own = self.room + 16 * cute.arch.lane_idx()
        for index, first in enumerate(range(0, cute.size(self.output), CHUNK_VALUES)):
            yield first, own + 32 * 16 * index
