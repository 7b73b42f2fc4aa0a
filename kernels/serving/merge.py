"""Joins the pieces of a tile whose keys were split, in the same launch.

Each piece writes its O and LSE to scratch memory and counts itself in. The last to arrive merges
them all, in the order of their keys. So nobody waits, and the bits do not depend on who is last.
Many pieces are merged in two rounds, so that no SM has to read them all.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from ..lib import ptx
from ..lib.hardware import ELEMENT_BYTES, LOG2_E, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS
from ..lib.integers import at_most, divide, divide_up
from ..lib.memory import FOUR_RESULTS, FOUR_ZEROS, atomic, store_global
from ..lib.softmax import LOWEST, own_rows
from .epilogue import Outputs
from .items import Item, Piece
from .plan import ARRIVALS, MAX_CONSUMERS, QUEUES, Plan

# Pieces that a thread reads at once. Each round is a trip to L2, at the very end of the launch.
AT_ONCE = (4, 12, 20)
# With many rows and few pieces, it reads several rows at once: pieces, and then rows.
ROWS_AT_ONCE = ((3, 6), (6, 3))


class Round(NamedTuple):
    """Pieces that are merged together. The results of a first round count as further pieces."""

    first: Int32
    count: Int32
    result: Int32  # the piece that it makes, unless it is the last round
    is_last: Boolean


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


def _empty_state() -> cute.Tensor:
    """Four columns of O, the largest LSE, and the sum of the weights."""
    state = cute.make_rmem_tensor(6, Float32)
    state.fill(0.0)
    state[4] = Float32(LOWEST)
    return state


def _add(state: cute.Tensor, pieces: list[Any]) -> None:
    lses = [piece[4] for piece in pieces]
    largest = reduce(cute.arch.fmax, lses, state[4])
    factor = ptx.exp2((state[4] - largest) * LOG2_E)
    weights = [ptx.exp2((lse - largest) * LOG2_E) for lse in lses]
    for column in range(4):
        total = state[column] * factor
        for weight, piece in zip(weights, pieces, strict=True):
            total = ptx.fma(weight, piece[column], total)
        state[column] = total
    state[4], state[5] = largest, ptx.fma(state[5], factor, sum(weights[1:], weights[0]))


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
        group, member = divide(piece.piece, piece.fan)
        first, is_last = piece.piece - member, piece.fan == piece.pieces
        count, counter = at_most(piece.fan, piece.pieces - first), piece.counter + first
        while count > 0:
            warpgroup_barrier(self.warp >> 2)
            complete = self._report(counter, count) == count
            if complete:
                self._merge(item, piece, Round(first, count, piece.pieces + group, is_last))
            count = ptx.select(complete & ~is_last, divide_up(piece.pieces, piece.fan), Int32(0))
            first, counter, is_last = piece.pieces, piece.counter + 1, Boolean(True)

    @cute.jit
    def _report(self, number: Int32, count: Int32) -> Int32:
        """Count this piece in, and return how many are done. The last clears the counter."""
        consumer = self.warp >> 2
        done = ptx.shared_words(self.shared + ARRIVALS + 4 * consumer, 1)
        if warpgroup_thread() == 0:
            counter = self.counters.iterator + (QUEUES + number * MAX_CONSUMERS + consumer)
            total = atomic("add", counter.toint(), Int32(1), "acq_rel") + 1
            store_global(counter.toint(), [Int32(0)], total == count)
            done[0] = total
        warpgroup_barrier(consumer)
        return done[0]

    @cute.jit
    def _merge(self, item: Item, piece: Piece, round: Round) -> None:
        many = self._quads(item) > WARPGROUP_THREADS
        if many & (round.count <= ROWS_AT_ONCE[0][0]):
            self._merge_rows(item, piece, round, *ROWS_AT_ONCE[0])
        elif many & (round.count <= ROWS_AT_ONCE[1][0]):
            self._merge_rows(item, piece, round, *ROWS_AT_ONCE[1])
        elif round.count <= AT_ONCE[0]:
            self._merge_rows(item, piece, round, AT_ONCE[0], 1)
        elif round.count <= AT_ONCE[1]:
            self._merge_rows(item, piece, round, AT_ONCE[1], 1)
        else:
            self._merge_rows(item, piece, round, AT_ONCE[2], 1)

    def _quads(self, item: Item) -> Int32:
        """In this warpgroup's rows. A quad is four columns of a row."""
        rows = item.queries * self.plan.group - (self.warp >> 2) * WARPGROUP_ROWS
        return at_most(rows, WARPGROUP_ROWS) * (self.plan.head_dim_v // 4)

    @cute.jit
    def _merge_rows(
        self,
        item: Item,
        piece: Piece,
        round: Round,
        pieces: cutlass.Constexpr,
        quads: cutlass.Constexpr,
    ) -> None:
        """A thread reads `quads` quads of `pieces` pieces at a time."""
        end, step = self._quads(item), WARPGROUP_THREADS
        for index in cutlass.range(warpgroup_thread(), end, quads * step, unroll=1):
            if const_expr(pieces == AT_ONCE[-1]):
                state = _empty_state()
                for done in cutlass.range(0, round.count, pieces, unroll=1):
                    _add(state, self._load(piece, round, index, done, pieces, round.count - done))
                self._store(state, item, piece, round, index, Boolean(True))
            else:
                self._merge_at_once(item, piece, round, index, pieces, quads)

    def _merge_at_once(
        self, item: Item, piece: Piece, round: Round, index: Int32, pieces: int, quads: int
    ) -> None:
        indices = [index + each * WARPGROUP_THREADS for each in range(quads)]
        present = [Boolean(True), *(each < self._quads(item) for each in indices[1:])]
        loaded = [
            self._load(piece, round, each, 0, pieces, ptx.select(there, round.count, Int32(0)))
            for each, there in zip(indices, present, strict=True)
        ]
        for each, there, values in zip(indices, present, loaded, strict=True):
            _add(state := _empty_state(), values)
            self._store(state, item, piece, round, each, there)

    def _place(self, index: Int32) -> tuple[Int32, Int32]:
        """A quad's row in the tile, and its number in the row."""
        row, part = divide(index, self.plan.head_dim_v // 4)
        return (self.warp >> 2) * WARPGROUP_ROWS + row, part

    def _load(
        self, piece: Piece, round: Round, index: Int32, done: Any, count: int, left: Int32
    ) -> list[Any]:
        plan, (row, part) = self.plan, self._place(index)
        start, stride = self._address(piece, round.first + done, row), 4 * plan.partial_floats
        places = start + 16 * part, start + 4 * plan.head_dim_v
        return [_load_piece(*places, step * stride, step < left) for step in range(count)]

    @cute.jit
    def _store(
        self, state: Any, item: Item, piece: Piece, round: Round, index: Int32, when: Boolean
    ) -> None:
        total, (row, part) = state[5], self._place(index)
        normalizer = ptx.select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
        values = [state[i] * normalizer for i in range(4)]
        lse = ptx.fma(ptx.log2(total), Float32(math.log(2)), state[4])
        if round.is_last:
            words = ptx.pack_all(values, self.plan.output_dtype)
            store_global(self.outputs.address(item, row) + 4 * ELEMENT_BYTES * part, words, when)
            self.outputs.store_lse(item, row, lse, when & (part == 0))
        else:
            start = self._address(piece, round.result, row)
            store_global(start + 16 * part, values, when)
            store_global(start + 4 * self.plan.head_dim_v, [lse], when & (part == 0))

    def _address(self, piece: Piece, number: Int32, row: Int32) -> Int64:
        slots = ptx.select(piece.fan == piece.pieces, piece.pieces, 2 * piece.pieces - 2)
        index = piece.first_row + row * slots + number
        return self.scratch.iterator.toint() + Int64(index) * (4 * self.plan.partial_floats)
