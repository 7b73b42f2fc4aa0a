"""The launch ahead of the tiles. A CTA works out one chunk's statistics, and zeroes counters."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from ..lib import ptx
from ..lib.entry import Entry, fake_words
from ..lib.hardware import FLOAT_BYTES, LOG2_E
from ..lib.integers import address_of, divide, divide_up
from ..lib.memory import load_or_zero, store_global
from ..lib.products import element_type
from .arguments import Fakes, measure
from .folding import term_word
from .geometry import Layout, Place, Scratch, Sizes
from .plan import PREPARE_THREADS, PREPARE_WARPS, TERMS_BYTES, Preparation
from .scores import statistic_index

ROW_LANES = 8  # each reads 16 bytes of a row at a time
ROWS_AT_ONCE = PREPARE_THREADS // ROW_LANES


def _across(value: Float32, *distances: int) -> Float32:
    for distance in distances:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def _load_float_or_zero(address: Int64, when: Boolean) -> Float32:
    code = "mov.b32 {$w0}, 0; @go ld.global.nc.f32 {$w0}, [{$r0}];"
    return ptx.guarded(code, when, address, results=[Float32])


class Prepare(Entry[Preparation]):
    symbol = "backward"

    def fake_arguments(self) -> tuple[Any, ...]:
        fakes = Fakes.create(self.plan)
        rows = fakes.operand("dO"), fakes.operand("dO"), fakes.lse(), fakes.lse()
        sizes = (fakes.heads, cute.sym_int())
        of_sinks = (fake_words(Float32, size) if self.plan.sinks else None for size in sizes)
        return *rows, *of_sinks, fakes.starts(), *fakes.scratch(), Int32(1), Float32(1)

    @cute.jit
    def __call__(
        self,
        mO: cute.Tensor,
        mDO: cute.Tensor,
        mLSE: cute.Tensor,
        mDLSE: cute.Tensor,
        sinks: cute.Tensor | None,
        sink_terms: cute.Tensor | None,
        query_starts: cute.Tensor | None,
        statistics: cute.Tensor,
        sums: cute.Tensor,
        counters: cute.Tensor,
        has_dlse: Int32,
        scale: Float32,
        stream: Any,
    ) -> None:
        sizes = measure(mO, mO, statistics, Int32(0), query_starts, query_starts)
        scratch = Scratch(*(each.iterator.toint() for each in (statistics, sums, counters)))
        tensors, unit = (mO, mDO, mLSE, mDLSE, sinks, sink_terms), 1 / (scale * LOG2_E)
        self.prepare(*tensors, sizes, scratch, has_dlse, counters.shape[0], unit).launch(
            grid=(sizes.heads * sizes.head_chunks, 1, 1),
            block=(PREPARE_THREADS, 1, 1),
            stream=stream,
            use_pdl=self._runs_beside_maps,
        )

    @cute.kernel
    def prepare(
        self,
        mO: cute.Tensor,
        mDO: cute.Tensor,
        mLSE: cute.Tensor,
        mDLSE: cute.Tensor,
        sinks: Any,
        sink_terms: cute.Tensor | None,
        sizes: Sizes,
        scratch: Scratch,
        has_dlse: Int32,
        counters: Int32,
        unit: Float32,
    ) -> None:
        if const_expr(self.plan.early_launch):
            cute.arch.griddepcontrol_launch_dependents()
        layout = Layout(self.plan, sizes)
        # The first requests go last, so that the next launch finds their dO in L2.
        slot, head = divide(cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0], sizes.heads)
        chunk, place = head * sizes.head_chunks + slot, self._place(layout, slot, head)
        rows = self._statistics(layout, place, (mO, mDO), (mLSE, mDLSE), has_dlse)
        if const_expr(self.plan.fold_statistics):
            self._write_terms(scratch, chunk, rows, unit)
        else:
            self._write(scratch, chunk, rows)
        if const_expr(self.plan.sinks):
            self._write_sink_terms(sink_terms, chunk, sinks[head], rows)
        parts, ctas = divide_up(counters, PREPARE_THREADS), cute.arch.grid_dim()[0]
        for part in cutlass.range(cute.arch.block_idx()[0], parts, ctas, unroll=1):
            word = part * PREPARE_THREADS + cute.arch.thread_idx()[0]
            store_global(scratch.counter(word), [Int32(0)], word < counters)
        if const_expr(self._runs_beside_maps):
            cute.arch.griddepcontrol_wait()  # the next launch waits only for this one

    @property
    def _runs_beside_maps(self) -> bool:
        return self.plan.packed and self.plan.early_launch

    def _place(self, layout: Layout, slot: Int32, head: Int32) -> Place:
        sizes, tile_m = layout.sizes, self.plan.tile_m
        if self.plan.packed:
            number = layout.owner(sizes.query_starts, tile_m, slot)
            block = slot - layout.first_slot(sizes.query_starts, tile_m, number)
        else:
            number, block = divide(slot, divide_up(sizes.query_rows, tile_m))
        return Place(layout.request(number), head, block)

    def _rows(self) -> list[Int32]:
        own = cute.arch.thread_idx()[0] >> 3
        return [own + first for first in range(0, self.plan.tile_m, ROWS_AT_ONCE)]

    def _statistics(
        self, layout: Layout, place: Place, outputs: Any, lses: Any, has_dlse: Int32
    ) -> list[tuple[Float32, Float32]]:
        """For each of the thread's rows: -LSE in log2 units, and delta, which is dO.O less dLSE.

        A row that is past the end, or that sees nothing, gets -inf and 0.
        """
        request, head = place.request, place.head
        loaded: list[tuple[Any, ...]] = []
        for row in self._rows():
            query = place.block * self.plan.tile_m + row
            there, position = (query >= 0) & (query < request.queries), request.query_start + query
            at = (head, position) if self.plan.packed else (request.number, head, position)
            lse, dlse = (
                _load_float_or_zero(address_of(tensor, *at), when)
                for tensor, when in zip(lses, (there, there & (has_dlse != 0)), strict=True)
            )
            starts = (layout.row_address(tensor, request, position, head) for tensor in outputs)
            loaded.append((there, lse, dlse, *(self._load(start, there) for start in starts)))
        rows = []
        for there, lse, dlse, o, do in loaded:
            terms = (a * b for a, b in zip(self._floats(o), self._floats(do), strict=True))
            delta = _across(reduce(add, terms), 1, 2, 4) - dlse
            blank = ~there | (lse == Float32.inf) | (lse == -Float32.inf)
            offset = ptx.select(blank, Float32(-Float32.inf), lse * -LOG2_E)
            rows.append((offset, ptx.select(blank, Float32(0), delta)))
        return rows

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

    def _write(
        self, scratch: Scratch, chunk: Int32, rows: Sequence[tuple[Float32, Float32]]
    ) -> None:
        plan, thread = self.plan, cute.arch.thread_idx()[0]
        start, which = scratch.statistics + Int64(chunk) * plan.statistics_bytes, thread & 7
        for row, (offset, delta) in zip(self._rows(), rows, strict=True):
            index = which * plan.tile_m + statistic_index(row)
            value = ptx.select(which == 0, offset, delta)
            store_global(start + Int64(index * FLOAT_BYTES), [value], which < 2)

    def _write_terms(
        self, scratch: Scratch, chunk: Int32, rows: Sequence[tuple[Float32, Float32]], unit: Float32
    ) -> None:
        """Four lanes each write a word of a row."""
        index = cute.arch.thread_idx()[0] & 7
        start = scratch.statistics + Int64(chunk) * self.plan.statistics_bytes
        for row, (offset, delta) in zip(self._rows(), rows, strict=True):
            word = term_word(offset, delta, unit, index)
            store_global(start + Int64(row * TERMS_BYTES + 4 * index), [word], index < 4)

    def _write_sink_terms(
        self, terms: cute.Tensor, chunk: Int32, sink: Float32, rows: Sequence[Any]
    ) -> None:
        """A sink is a key whose value is zero. The host adds up each warp's term."""
        total = reduce(add, (-ptx.exp2(sink * LOG2_E + offset) * delta for offset, delta in rows))
        index = Int64(chunk) * PREPARE_WARPS + Int64(cute.arch.warp_idx())
        target = terms.iterator.toint() + index * FLOAT_BYTES
        store_global(target, [_across(total, 8, 16)], cute.arch.lane_idx() == 0)
