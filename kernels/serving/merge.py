"""Joins the pieces of a tile whose keys were split, in the same launch.

Each piece writes its O and LSE to scratch memory and counts itself in. The last to arrive merges
them all, in the order of their keys, so the bits do not depend on who is last.

One SM takes a microsecond to read a tall piece. So where there are many, the first few are helpers:
they wait for the rest, and then share out the rows. A helper that has waited too long withdraws,
so the kernel ends however few of its CTAs run at once.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from ..lib import ptx
from ..lib.hardware import (
    ELEMENT_BYTES,
    LOG2_E,
    WARP_ROWS,
    WARP_THREADS,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
)
from ..lib.integers import at_least, at_most, divide, divide_up
from ..lib.memory import FOUR_RESULTS, FOUR_ZEROS, atomic, store_global
from ..lib.softmax import LOWEST, own_rows
from .epilogue import Outputs
from .items import Item, Piece
from .plan import ARRIVALS, MAX_CONSUMERS, MAX_SHARES, QUEUES, Plan

# Pieces that a thread reads at once. Each round is a trip to L2, at the very end of the launch.
AT_ONCE = (4, 12, 20)
# With many rows and few pieces, it reads several rows at once: pieces, and then rows.
ROWS_AT_ONCE = ((3, 6), (6, 3))
# A counter's low bits count the pieces that are done. Each helper has one of the bits above those.
COUNT_BITS = MAX_SHARES.bit_length()
PATIENCE = 32  # looks at the counter, of over half a microsecond each


class Quads(NamedTuple):
    """A run of a warpgroup's quads. A quad is four columns of a row."""

    first: Int32
    end: Int32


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


def _wait_or_withdraw(counter: Int64, state: Int32, pieces: Int32, own: Int32) -> Int32:
    """The counter once all pieces are in, or 0 if the helper has taken its bit back before that."""
    code = (
        "{ .reg .pred p; .reg .b32 seen, count, tries, without, found;"
        " mov.b32 seen, {$r1}; mov.b32 tries, 0;"
        f" LOOK: and.b32 count, seen, {2**COUNT_BITS - 1}; setp.eq.b32 p, count, {{$r2}};"
        " @p bra DONE; ld.acquire.gpu.global.b32 found, [{$r0}];"
        f" add.u32 tries, tries, 1; setp.gt.u32 p, tries, {PATIENCE};"
        " sub.u32 without, seen, {$r3};"
        " @p atom.acq_rel.gpu.global.cas.b32 found, [{$r0}], seen, without;"
        " setp.eq.and.b32 p, found, seen, p; mov.b32 seen, found; @!p bra LOOK;"
        " mov.b32 seen, 0; DONE: mov.b32 {$w0}, seen; }"
    )
    return ptx.run(code, counter, state, pieces, own, results=[Int32])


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
    def finish(self, item: Item, piece: Piece) -> None:
        """Count this piece in, and merge whatever falls to it."""
        counter = self.counters.iterator.toint() + 4 * Int64(self._counter(piece))
        own = ptx.select(piece.helps != 0, Int32(1) << (COUNT_BITS + piece.piece), Int32(0))
        warpgroup_barrier(self.warp >> 2)
        state = self._report(counter, piece.pieces, own)
        if state != 0:
            helpers = state >> COUNT_BITS
            count = at_least(cute.arch.popc(helpers), 1)
            rank = cute.arch.popc(helpers & ((own >> COUNT_BITS) - 1))
            quads = self._quads(item)
            size = divide_up(quads, count * WARP_THREADS) * WARP_THREADS
            self._leave(counter, count)
            self._merge(item, piece, Quads(rank * size, at_most((rank + 1) * size, quads)))

    def _counter(self, piece: Piece) -> Int32:
        """Its place among the words. The next word counts the helpers that have left."""
        return QUEUES + 2 * (piece.counter * MAX_CONSUMERS + (self.warp >> 2))

    @cute.jit
    def _report(self, counter: Int64, pieces: Int32, own: Int32) -> Int32:
        """Returns the counter's last value if this piece is to merge, and else 0."""
        consumer = self.warp >> 2
        told = ptx.shared_words(self.shared + ARRIVALS + 4 * consumer, 1)
        if warpgroup_thread() == 0:
            state = atomic("add", counter, own + 1, "acq_rel") + own + 1
            if own != 0:
                state = _wait_or_withdraw(counter, state, pieces, own)
            # With no helpers, the last to arrive merges all.
            merges = (state == pieces) | ((state & own) != 0)
            told[0] = ptx.select(merges, state, Int32(0))
        warpgroup_barrier(consumer)
        return told[0]

    @cute.jit
    def _leave(self, counter: Int64, helpers: Int32) -> None:
        """The last helper to have seen the counter clears it."""
        if warpgroup_thread() == WARPGROUP_THREADS - 1:
            is_last = helpers == 1
            if ~is_last:
                is_last = atomic("inc", counter + 4, helpers - 1) == helpers - 1
            store_global(counter, [Int32(0)], is_last)

    @cute.jit
    def _merge(self, item: Item, piece: Piece, quads: Quads) -> None:
        """Every way gives the same bits, so it does not matter who helps."""
        many = quads.end - quads.first > WARPGROUP_THREADS
        if many & (piece.pieces <= ROWS_AT_ONCE[0][0]):
            self._merge_rows(item, piece, quads, *ROWS_AT_ONCE[0])
        elif many & (piece.pieces <= ROWS_AT_ONCE[1][0]):
            self._merge_rows(item, piece, quads, *ROWS_AT_ONCE[1])
        elif piece.pieces <= AT_ONCE[0]:
            self._merge_rows(item, piece, quads, AT_ONCE[0], 1)
        elif piece.pieces <= AT_ONCE[1]:
            self._merge_rows(item, piece, quads, AT_ONCE[1], 1)
        else:
            self._merge_rows(item, piece, quads, AT_ONCE[2], 1)

    def _quads(self, item: Item) -> Int32:
        rows = item.queries * self.plan.group - (self.warp >> 2) * WARPGROUP_ROWS
        return at_most(rows, WARPGROUP_ROWS) * (self.plan.head_dim_v // 4)

    @cute.jit
    def _merge_rows(
        self,
        item: Item,
        piece: Piece,
        quads: Quads,
        pieces: cutlass.Constexpr,
        each: cutlass.Constexpr,
    ) -> None:
        """A thread reads `each` quads of `pieces` pieces at a time."""
        first = quads.first + warpgroup_thread()
        for index in cutlass.range(first, quads.end, each * WARPGROUP_THREADS, unroll=1):
            if const_expr(pieces == AT_ONCE[-1]):
                state = _empty_state()
                for done in cutlass.range(0, piece.pieces, pieces, unroll=1):
                    _add(state, self._load(piece, index, done, pieces, piece.pieces - done))
                self._store(state, item, index, Boolean(True))
            else:
                self._merge_at_once(item, piece, Quads(index, quads.end), pieces, each)

    def _merge_at_once(
        self, item: Item, piece: Piece, quads: Quads, pieces: int, count: int
    ) -> None:
        indices = [quads.first + each * WARPGROUP_THREADS for each in range(count)]
        present = [Boolean(True), *(each < quads.end for each in indices[1:])]
        loaded = [
            self._load(piece, each, 0, pieces, ptx.select(there, piece.pieces, Int32(0)))
            for each, there in zip(indices, present, strict=True)
        ]
        for each, there, values in zip(indices, present, loaded, strict=True):
            _add(state := _empty_state(), values)
            self._store(state, item, each, there)

    def _place(self, index: Int32) -> tuple[Int32, Int32]:
        """A quad's row in the tile, and its number in the row."""
        row, part = divide(index, self.plan.head_dim_v // 4)
        return (self.warp >> 2) * WARPGROUP_ROWS + row, part

    def _load(self, piece: Piece, index: Int32, done: Any, count: int, left: Int32) -> list[Any]:
        plan, (row, part) = self.plan, self._place(index)
        start, stride = self._address(piece, done, row), 4 * plan.partial_floats
        places = start + 16 * part, start + 4 * plan.head_dim_v
        return [_load_piece(*places, step * stride, step < left) for step in range(count)]

    def _store(self, state: Any, item: Item, index: Int32, when: Boolean) -> None:
        total, (row, part) = state[5], self._place(index)
        normalizer = ptx.select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
        words = ptx.pack_all([state[i] * normalizer for i in range(4)], self.plan.output_dtype)
        store_global(self.outputs.address(item, row) + 4 * ELEMENT_BYTES * part, words, when)
        lse = ptx.fma(ptx.log2(total), Float32(math.log(2)), state[4])
        self.outputs.store_lse(item, row, lse, when & (part == 0))

    def _address(self, piece: Piece, number: Any, row: Int32) -> Int64:
        index = piece.first_row + row * piece.pieces + number
        return self.scratch.iterator.toint() + Int64(index) * (4 * self.plan.partial_floats)
