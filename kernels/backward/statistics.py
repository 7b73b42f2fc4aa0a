"""Works out a chunk's statistics, which takes one warpgroup."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import ELEMENT_BYTES, FLOAT_BYTES, LOG2_E, ROW_BYTES, WARP_THREADS
from ..lib.integers import address_of
from ..lib.memory import load_or_zero, store_global
from ..lib.products import element_type
from .geometry import Layout, Place, Scratch
from .plan import PREPARE_THREADS, Chunks
from .scores import statistic_index

ROW_LANES = 8  # each reads 16 bytes of a row at a time
ROWS_AT_ONCE = PREPARE_THREADS // ROW_LANES


class Sources(NamedTuple):
    mO: cute.Tensor
    mDO: cute.Tensor
    mLSE: cute.Tensor
    mDLSE: cute.Tensor
    has_dlse: Int32


def across(value: Float32, *distances: int) -> Float32:
    for distance in distances:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def _load_float_or_zero(address: Int64, when: Boolean) -> Float32:
    code = "mov.b32 {$w0}, 0; @go ld.global.nc.f32 {$w0}, [{$r0}];"
    return ptx.guarded(code, when, address, results=[Float32])


@dataclass(frozen=True)
class Statistician:
    plan: Chunks
    layout: Layout
    sources: Sources
    scratch: Scratch

    def write(self, place: Place, chunk: Int32, thread: Int32) -> list[tuple[Float32, Float32]]:
        """Returns the statistics of the thread's rows too."""
        plan, which = self.plan, thread & 7
        rows = [(thread >> 3) + first for first in range(0, plan.tile_m, ROWS_AT_ONCE)]
        found = self._work_out(place, rows)
        start = self.scratch.statistics + Int64(chunk) * plan.statistics_bytes
        for row, (offset, delta) in zip(rows, found, strict=True):
            index = which * plan.tile_m + statistic_index(row)
            value = ptx.select(which == 0, offset, delta)
            store_global(start + Int64(index * FLOAT_BYTES), [value], which < 2)
        return found

    @cute.jit
    def prefetch(self, place: Place) -> None:
        """One warp brings what a dense chunk needs into L2."""
        request, first = place.request, place.block * self.plan.tile_m
        end = cute.min(first + self.plan.tile_m, request.queries)
        for query in cutlass.range(first + cute.arch.lane_idx(), end, WARP_THREADS, unroll=1):
            self._prefetch_row(place, query)

    def _prefetch_row(self, place: Place, query: Int32) -> None:
        code = "prefetch.global.L2 [{$r0}];"
        ptx.run(code, address_of(self.sources.mLSE, place.request.number, place.head, query))
        for tensor in self.sources[:2]:
            start = self.layout.row_address(tensor, place.request, query, place.head)
            for offset in range(0, self.plan.head_dim_v * ELEMENT_BYTES, ROW_BYTES):
                ptx.run(code, start + offset)

    def _work_out(self, place: Place, rows: Sequence[Int32]) -> list[tuple[Float32, Float32]]:
        """For each row: -LSE in log2 units, and delta, which is dO.O less dLSE.

        A row that is past the end, or that sees nothing, gets -inf and 0.
        """
        request, head, sources = place.request, place.head, self.sources
        loaded: list[tuple[Any, ...]] = []
        for row in rows:
            query = place.block * self.plan.tile_m + row
            there, position = (query >= 0) & (query < request.queries), request.query_start + query
            at = (head, position) if self.plan.packed else (request.number, head, position)
            lse = _load_float_or_zero(address_of(sources.mLSE, *at), there)
            has_dlse = there & (sources.has_dlse != 0)
            dlse = _load_float_or_zero(address_of(sources.mDLSE, *at), has_dlse)
            starts = (self.layout.row_address(x, request, position, head) for x in sources[:2])
            loaded.append((there, lse, dlse, *(self._load(start, there) for start in starts)))
        found = []
        for there, lse, dlse, o, do in loaded:
            terms = (a * b for a, b in zip(self._floats(o), self._floats(do), strict=True))
            delta = across(reduce(add, terms), 1, 2, 4) - dlse
            blank = ~there | (lse == Float32.inf) | (lse == -Float32.inf)
            offset = ptx.select(blank, Float32(-Float32.inf), lse * -LOG2_E)
            found.append((offset, ptx.select(blank, Float32(0), delta)))
        return found

    def _load(self, start: Int64, there: Any) -> list[Int32]:
        column, size = 8 * (cute.arch.lane_idx() & 7), self.plan.head_dim_v
        return [
            word
            for first in range(0, size, 8 * ROW_LANES)
            for word in load_or_zero(
                start + Int64(2 * column), 2 * first, there & (column < size - first), "nc"
            )
        ]

    def _floats(self, words: Sequence[Int32]) -> list[Float32]:
        held = cute.make_rmem_tensor(len(words), Int32)
        for index, word in enumerate(words):
            held[index] = word
        halves = cute.recast_tensor(held, element_type(self.plan.dtype))
        return [halves[index].to(Float32) for index in range(2 * len(words))]
