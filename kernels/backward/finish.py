"""Turns complete sums into dQ, while they are still in L2.

One spare warp does this beside the main loop, and the consumers join in when the tiles run out.
No tile ever waits for it. A ticket buys one consumer's part of one chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from ..lib import ptx
from ..lib.hardware import ELEMENT_BYTES, PANEL_COLUMNS, WARP_THREADS
from ..lib.integers import divide, divide_up
from ..lib.memory import load_or_zero, load_shared, store_global
from ..lib.tma import copy_bulk
from .geometry import Geometry, Place, Scratch
from .instructions import discard_line, draw_ticket, order_proxies, transpose, wait_for_count
from .plan import CONSUMERS, FINISH_TICKETS, STRIP_BYTES, STRIP_QUERIES, Plan
from .schedule import Order

NAP = 400  # nanoseconds between looks at a counter
LINE_BYTES = 128


@dataclass(frozen=True)
class Finisher:
    plan: Plan
    geometry: Geometry
    scratch: Scratch
    order: Order
    mDQ: cute.Tensor
    scale: Float32
    roomy: bool  # whether the warp has the registers to load a whole panel at once
    staging: Any = None  # a channel that brings the sums to shared memory

    @cute.jit
    def run(self) -> None:
        ticket = self._draw()
        while ticket < CONSUMERS * self.order.count:
            rank, part = divide(ticket, CONSUMERS)
            place = self.order.place(rank)
            if self.order.exists(place):
                self._finish(self._as_completed(place), part)
            ticket = self._draw()

    def _draw(self) -> Int32:
        return draw_ticket(self.scratch.counter(FINISH_TICKETS))

    def _as_completed(self, place: Place) -> Place:
        """With no mask, the last queries are complete first."""
        if self.plan.causal:
            return place
        last = divide_up(place.request.queries, self.plan.tile_m) - 1
        return place._replace(block=last - place.block)

    @cute.jit
    def _finish(self, place: Place, part: Int32) -> None:
        plan, geometry = self.plan, self.geometry
        chunk, visitors = geometry.chunk(*place[:3]), geometry.visitors(place)
        wait_for_count(self.scratch.visits(chunk), visitors, NAP, plan.bounded_waits)
        strips = plan.dq_queries // STRIP_QUERIES
        at_once = strips if const_expr(self.roomy) else 1
        source = self.scratch.sums + Int64(CONSUMERS * chunk + part) * plan.part_bytes
        if const_expr(self.staging is not None):
            self._stage(source)
        for done in cutlass.range(0, plan.dq_panels * strips, at_once, unroll=1):
            self._convert(place, part, source, done, at_once, visitors > 0)
        if const_expr(plan.discard_sums and not self.roomy):
            cute.arch.sync_warp()
            own, step = LINE_BYTES * cute.arch.lane_idx(), LINE_BYTES * WARP_THREADS
            for at in cutlass.range(own, plan.part_bytes, step, unroll=1):
                discard_line(source + Int64(at))

    def _stage(self, source: Int64) -> None:
        """The warp has used all that it read from the slot, so it needs no release."""
        channel, size = self.staging, self.plan.part_bytes
        order_proxies()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(channel.full, size)
            copy_bulk(channel.data, source, size, channel.full.toint())
        channel.wait()
        channel.advance()

    def _load(self, source: Int64, start: Int32, offset: int, seen: Boolean) -> Sequence[Int32]:
        """The sums of a chunk that no tile visited were never written, and count as zeros."""
        if self.staging is None:
            return load_or_zero(source + Int64(start), offset, seen, "cg")
        words = load_shared(self.staging.data + start + offset)
        return [ptx.select(seen, word, Int32(0)) for word in words]

    def _convert(
        self, place: Place, part: Int32, source: Int64, done: Int32, count: int, seen: Boolean
    ) -> None:
        """A lane loads the floats that the transposition turns into 16 adjacent columns."""
        plan, lane, request = self.plan, cute.arch.lane_idx(), place.request
        start = done * STRIP_BYTES + (lane >> 3) * 4 * LINE_BYTES
        offsets = [[s * STRIP_BYTES + k * LINE_BYTES for k in range(4)] for s in range(count)]
        own = start + 16 * (lane & 7)
        loaded = [[self._load(source, own, at, seen) for at in strip] for strip in offsets]
        for index, strip in enumerate(loaded):
            halves = [[self._turn(four[half : half + 2]) for four in strip] for half in (0, 2)]
            panel, row = divide(done + index, plan.dq_queries // STRIP_QUERIES)
            query = place.block * plan.tile_m + row * STRIP_QUERIES + (lane >> 2)
            if plan.shares_panels:
                panel += part * plan.dq_panels
            else:
                query += part * plan.dq_queries
            column = panel * PANEL_COLUMNS + 16 * (lane & 3)
            position = request.query_start + query
            target = self.geometry.row_address(self.mDQ, request, position, place.head)
            for half, words in enumerate(halves):
                when, first = query < request.queries, column + 8 * half
                if plan.head_dim % PANEL_COLUMNS:
                    when &= first < plan.head_dim
                store_global(target + Int64(first * ELEMENT_BYTES), words, when, plan.evict_first)

    def _turn(self, pair: Any) -> Int32:
        low, high = (word.bitcast(Float32) * self.scale for word in pair)
        return transpose(ptx.pack(low, high, self.plan.dtype))
