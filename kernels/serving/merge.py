"""Joins the pieces of a tile whose keys were split, in the same launch.

Each piece writes its O and LSE to scratch memory and counts itself in. The last to arrive merges
them all, in the order of their keys. So nobody waits, and the bits do not depend on who is last.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import ELEMENT_BYTES, LOG2_E, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS
from ..lib.integers import at_most, divide
from ..lib.memory import FOUR_RESULTS, FOUR_ZEROS, atomic, store_global
from ..lib.softmax import LOWEST, own_rows
from .epilogue import Outputs
from .items import Item, Piece
from .plan import ARRIVALS, MAX_CONSUMERS, QUEUES, Plan

# Pieces that a thread reads at once. Each round is a trip to L2, at the very end of the launch.
AT_ONCE = (4, 12, 20)


def warpgroup_barrier(consumer: Int32) -> None:
    """The named barriers before these are the consumers' turns."""
    barrier = 1 + MAX_CONSUMERS + consumer
    cute.arch.barrier(barrier_id=barrier, number_of_threads=WARPGROUP_THREADS)


def warpgroup_thread() -> Int32:
    return cute.arch.thread_idx()[0] & (WARPGROUP_THREADS - 1)


def _load_piece(values: Int64, lse: Int64, offset: int, when: Boolean) -> Any:
    """Read four floats and an LSE from L2, where another SM's writes can be seen.

    Both addresses are `offset` bytes further on. Unless `when`, the result is zeros and -inf.
    ptxas keeps volatile loads in order. It would put others off until the first have landed.
    """
    code = (
        f"{FOUR_ZEROS}mov.b32 {{$w4}}, 0xff800000;"
        f" @go ld.volatile.global.v4.f32 {FOUR_RESULTS}, [{{$r0}}+{offset}];"
        f" @go ld.volatile.global.f32 {{$w4}}, [{{$r1}}+{offset}];"
    )
    return ptx.guarded(code, when, values, lse, results=[Float32] * 5)


@dataclass(frozen=True)
class Merge:
    plan: Plan
    shared: cute.Pointer
    warp: Int32  # among the consumers' warps
    outputs: Outputs
    scratch: cute.Tensor
    counters: cute.Tensor

    def deposit(self, item: Item, piece: Piece, values: Any, lse: Any) -> None:
        """Write this piece's rows of O and LSE."""
        quarter = cute.arch.lane_idx() & 3
        for index, row in enumerate(own_rows(self.warp * WARP_ROWS)):
            start, present = self._address(piece, piece.piece, row), self.outputs.has(item, row)
            for step in range(self.plan.head_dim_v // 8):
                pair = values[4 * step + 2 * index : 4 * step + 2 * index + 2]
                store_global(start + 8 * quarter + 32 * step, pair, present)
            store_global(start + 4 * self.plan.head_dim_v, [lse[index]], present & (quarter == 0))

    @cute.jit
    def finish_if_last(self, item: Item, piece: Piece) -> None:
        warpgroup_barrier(self.warp >> 2)
        if self._report(piece) == piece.pieces:
            if piece.pieces <= AT_ONCE[0]:
                self._merge_rows(item, piece, AT_ONCE[0])
            elif piece.pieces <= AT_ONCE[1]:
                self._merge_rows(item, piece, AT_ONCE[1])
            else:
                self._merge_rows(item, piece, AT_ONCE[2])

    @cute.jit
    def _report(self, piece: Piece) -> Int32:
        """Count this piece in, and return how many are done. The last clears the counter."""
        consumer = self.warp >> 2
        done = ptx.shared_words(self.shared + ARRIVALS + 4 * consumer, 1)
        if warpgroup_thread() == 0:
            counter = self.counters.iterator + (QUEUES + piece.counter * MAX_CONSUMERS + consumer)
            total = atomic("add", counter.toint(), Int32(1), "acq_rel") + 1
            store_global(counter.toint(), [Int32(0)], total == piece.pieces)
            done[0] = total
        warpgroup_barrier(consumer)
        return done[0]

    @cute.jit
    def _merge_rows(self, item: Item, piece: Piece, at_once: cutlass.Constexpr) -> None:
        """A thread takes four columns of a row at a time."""
        first_row, parts = (self.warp >> 2) * WARPGROUP_ROWS, self.plan.head_dim_v // 4
        rows = at_most(item.queries * self.plan.group - first_row, WARPGROUP_ROWS)
        for index in cutlass.range(warpgroup_thread(), rows * parts, WARPGROUP_THREADS, unroll=1):
            row, part = divide(index, parts)
            state = cute.make_rmem_tensor(6, Float32)  # four of O, the largest LSE, and the sum
            state.fill(0.0)
            state[4] = Float32(LOWEST)
            for first in cutlass.range(0, piece.pieces, at_once, unroll=1):
                self._add_pieces(state, piece, first, at_once, first_row + row, part)
            self._store(state, item, first_row + row, part)

    def _add_pieces(
        self, state: cute.Tensor, piece: Piece, first: Int32, count: int, row: Int32, part: Int32
    ) -> None:
        plan, start, left = self.plan, self._address(piece, first, row), piece.pieces - first
        places, stride = (start + 16 * part, start + 4 * plan.head_dim_v), 4 * plan.partial_floats
        values = [_load_piece(*places, step * stride, step < left) for step in range(count)]
        lses = [value[4] for value in values]
        largest = reduce(cute.arch.fmax, lses, state[4])
        factor = ptx.exp2((state[4] - largest) * LOG2_E)
        weights = [ptx.exp2((lse - largest) * LOG2_E) for lse in lses]
        for column in range(4):
            total = state[column] * factor
            for weight, value in zip(weights, values, strict=True):
                total = ptx.fma(weight, value[column], total)
            state[column] = total
        state[4], state[5] = largest, ptx.fma(state[5], factor, sum(weights[1:], weights[0]))

    def _store(self, state: cute.Tensor, item: Item, row: Int32, part: Int32) -> None:
        total, always = state[5], Boolean(True)
        normalizer = ptx.select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
        words = ptx.pack_all([state[i] * normalizer for i in range(4)], self.plan.output_dtype)
        store_global(self.outputs.address(item, row) + 4 * ELEMENT_BYTES * part, words, always)
        lse = ptx.fma(ptx.log2(total), Float32(math.log(2)), state[4])
        self.outputs.store_lse(item, row, lse, part == 0)

    def _address(self, piece: Piece, number: Int32, row: Int32) -> Int64:
        index = piece.first_row + row * piece.pieces + number
        return self.scratch.iterator.toint() + Int64(index) * (4 * self.plan.partial_floats)
