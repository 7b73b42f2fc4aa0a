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
from ..lib.integers import divide, divide_up
from ..lib.memory import store_global
from .arguments import Fakes, measure
from .geometry import Layout, Place, Scratch, Sizes
from .plan import PREPARE_THREADS, PREPARE_WARPS, Preparation
from .statistics import Sources, Statistician, across


class Prepare(Entry[Preparation]):
    symbol = "backward"

    def fake_arguments(self) -> tuple[Any, ...]:
        fakes = Fakes.create(self.plan)
        rows = fakes.operand("dO"), fakes.operand("dO"), fakes.lse(), fakes.lse()
        sizes = (fakes.heads, cute.sym_int())
        of_sinks = (fake_words(Float32, size) if self.plan.sinks else None for size in sizes)
        return *rows, *of_sinks, fakes.starts(), *fakes.scratch(), *[Int32(1)] * 3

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
        heads: Int32,
        slots: Int32,
        stream: Any,
    ) -> None:
        """It takes the first `slots` chunks of each of the first `heads`."""
        sizes = measure(mO, mO, statistics, Int32(0), query_starts, query_starts)
        scratch = Scratch(*(each.iterator.toint() for each in (statistics, sums, counters)))
        sources = Sources(mO, mDO, mLSE, mDLSE, has_dlse)
        self.prepare(sources, sinks, sink_terms, sizes, scratch, heads, counters.shape[0]).launch(
            grid=(heads * slots, 1, 1), block=(PREPARE_THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def prepare(
        self,
        sources: Sources,
        sinks: Any,
        sink_terms: cute.Tensor | None,
        sizes: Sizes,
        scratch: Scratch,
        heads: Int32,
        counters: Int32,
    ) -> None:
        if const_expr(self.plan.early_launch):
            cute.arch.griddepcontrol_launch_dependents()
        layout, thread = Layout(self.plan, sizes), cute.arch.thread_idx()[0]
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        # The first requests go last, so that the next launch finds their dO in L2.
        slot, head = divide(ctas - 1 - cta, heads)
        chunk, place = head * sizes.head_chunks + slot, self._place(layout, slot, head)
        rows = Statistician(self.plan, layout, sources, scratch).write(place, chunk, thread)
        if const_expr(self.plan.sinks):
            self._write_sink_terms(sink_terms, chunk, sinks[head], rows)
        for part in cutlass.range(cta, divide_up(counters, PREPARE_THREADS), ctas, unroll=1):
            word = part * PREPARE_THREADS + thread
            store_global(scratch.counter(word), [Int32(0)], Boolean(word < counters))

    def _place(self, layout: Layout, slot: Int32, head: Int32) -> Place:
        sizes, tile_m = layout.sizes, self.plan.tile_m
        if self.plan.packed:
            number = layout.owner(sizes.query_starts, tile_m, slot)
            block = slot - layout.first_slot(sizes.query_starts, tile_m, number)
        else:
            number, block = divide(slot, divide_up(sizes.query_rows, tile_m))
        return Place(layout.request(number), head, block)

    def _write_sink_terms(
        self, terms: cute.Tensor, chunk: Int32, sink: Float32, rows: Sequence[Any]
    ) -> None:
        """A sink is a key whose value is zero. The host adds up each warp's term."""
        total = reduce(add, (-ptx.exp2(sink * LOG2_E + offset) * delta for offset, delta in rows))
        index = Int64(chunk) * PREPARE_WARPS + Int64(cute.arch.warp_idx())
        target = terms.iterator.toint() + index * FLOAT_BYTES
        store_global(target, [across(total, 8, 16)], cute.arch.lane_idx() == 0)
