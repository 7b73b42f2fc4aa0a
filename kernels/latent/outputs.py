"""Where a tile's results go: to O and LSE, or to scratch memory if its keys are split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import ELEMENT_BYTES, FLOAT_BYTES, LOG2_E
from ..lib.integers import address_of, at_least, divide
from ..lib.memory import store_global
from .plan import PARTIAL_FLOATS, Plan


class Tile(NamedTuple):
    """What the consumers know of an item."""

    blocks: Int32  # 0 or less after the last
    query_start: Int32
    first_row: Int32
    rows: Int32
    pieces: Int32
    piece: Int32
    counter: Int32  # its first piece has twice this place in the scratch memory


class Results(NamedTuple):
    mO: Any
    mLSE: Any  # (batch, heads, queries), and empty if it is not wanted
    sinks: Any
    scratch: Any
    counters: Any


@dataclass(frozen=True)
class Outputs:
    plan: Plan
    results: Results

    def address(self, tile: Tile, row: Int32, channel: Int32) -> Int64:
        start = address_of(self.results.mO, *self._query_and_head(tile, row))
        return start + Int64(ELEMENT_BYTES * channel)

    def store_lse(self, tile: Tile, row: Int32, lse: Float32, when: Boolean) -> None:
        mLSE, (query, head) = self.results.mLSE, self._query_and_head(tile, row)
        request, query = divide(query, at_least(mLSE.shape[2], 1))
        store_global(address_of(mLSE, request, head, query), [lse], when & (mLSE.shape[0] > 0))

    def beside_sink(self, tile: Tile, row: Int32, lse: Float32) -> Float32:
        """The share of a row's weight that its keys have."""
        sink = self.results.sinks[self._query_and_head(tile, row)[1]]
        share = cute.arch.rcp_approx(1.0 + ptx.exp2((sink - lse) * LOG2_E))
        return ptx.select(lse == -math.inf, Float32(0), share)

    def partial(self, tile: Tile, piece: Int32, row: Int32, column: Int32 | int) -> Int64:
        index = ((2 * tile.counter + piece) * self.plan.tile_m + row) * PARTIAL_FLOATS + column
        return self.results.scratch.iterator.toint() + Int64(FLOAT_BYTES * index)

    def _query_and_head(self, tile: Tile, row: Int32) -> tuple[Int32, Int32]:
        query, head = divide(tile.first_row + row, self.plan.heads)
        return tile.query_start + query, head

    def store_sixteen(self, start: Int64, words: Sequence[Int32], when: Boolean) -> None:
        """Four lanes hold 16 channels, each a pair of the first eight and a pair of the last.
        Neighbours swap one, so that a store fills a whole sector."""
        lane = cute.arch.lane_idx()
        odd = lane & 1 == 1
        other = cute.arch.shuffle_sync_bfly(ptx.select(odd, *words), 1)
        mine = [ptx.select(odd, other, words[0]), ptx.select(odd, words[1], other)]
        store_global(start + Int64(16 * (lane & 1) + 4 * (lane & 2)), mine, when)
