"""Writes a finished tile. Each warp stores its own 16 rows.

The rows after a request's last belong to the next request, and TMA cannot be told to stop there.
So a warp turns its rows around in shared memory, and stores them 16 bytes a lane. With
`box_stores`, a warp whose rows are all in the request leaves that to TMA.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, ROW_BYTES, WARP_PANEL_BYTES, WARP_ROWS
from ..lib.integers import address_of, at_most, divide
from ..lib.memory import load_shared, store_global
from ..lib.softmax import own_rows
from ..lib.staging import PANEL_WORDS, stage, store_rows
from ..lib.tma import store_box
from .items import Item
from .plan import Plan

Work = Callable[[], None]


@dataclass(frozen=True)
class Outputs:
    """Addresses of a tile's rows in O and LSE."""

    plan: Plan
    mO: cute.Tensor  # (position, head, column)
    mLSE: Any  # (head, position), or None
    o_map: Int64

    def has(self, item: Item, row: Int32) -> Boolean:
        return row < item.queries * self.plan.group

    def head(self, item: Item, row: Int32) -> Int32:
        return item.kv_head * self.plan.group + divide(row, self.plan.group)[1]

    def address(self, item: Item, row: Int32) -> Int64:
        return address_of(self.mO, self._query(item, row), self.head(item, row))

    def store_box(self, item: Item, row: Int32, column: int, source: Int32) -> None:
        store_box(self.o_map, (column, self.head(item, row), self._query(item, row)), source)

    def store_lse(self, item: Item, row: Int32, lse: Float32, when: Boolean) -> None:
        if self.plan.lse:
            place = (self.head(item, row), self._query(item, row))
            store_global(address_of(self.mLSE, *place), [lse], when)

    def _query(self, item: Item, row: Int32) -> Int32:
        return item.query_start + divide(row, self.plan.group)[0]


@dataclass(frozen=True)
class Epilogue:
    plan: Plan
    shared: cute.Pointer
    warp: Int32  # among the consumers' warps
    outputs: Outputs

    def store(
        self,
        item: Item,
        values: Sequence[Float32],
        lse: Sequence[Float32],
        meanwhile: Work = lambda: None,
    ) -> None:
        """`meanwhile` is other work, which runs once the values are out of its way."""
        plan, lane = self.plan, cute.arch.lane_idx()
        words = ptx.pack_all(values, plan.output_dtype)
        if plan.box_stores:
            self._store_boxes(item, words, meanwhile)
        else:
            (self._store_staged if plan.store_panels else self._store_direct)(item, words)
            meanwhile()
        for row, value in zip(own_rows(self.warp * WARP_ROWS), lse, strict=True):
            self.outputs.store_lse(item, row, value, self.outputs.has(item, row) & (lane & 3 == 0))

    def drain(self) -> None:
        """Wait until TMA has read the staging buffer."""
        if self.plan.box_stores:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()

    def lane(self, item: Item) -> Int32:
        return cute.arch.lane_idx()

    @property
    def room(self) -> Int32:
        """This warp's part of the staging buffer."""
        start = self.shared.toint() + self.plan.offset("staging")
        return start + self.warp * self.plan.store_panels * WARP_PANEL_BYTES

    def _store_boxes(self, item: Item, words: Sequence[Int32], meanwhile: Work) -> None:
        plan, panels = self.plan, self.plan.panels("O")
        for first in range(0, panels, plan.store_panels):
            staged = range(first, min(first + plan.store_panels, panels))
            self.drain()
            own = words[first * PANEL_WORDS : staged.stop * PANEL_WORDS]
            stage(self.room, own, self.lane(item))
            if first == 0:
                meanwhile()
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            self._send(item, first, len(staged))

    @cute.jit
    def _send(self, item: Item, first: cutlass.Constexpr, panels: cutlass.Constexpr) -> None:
        top, lane = self.warp * WARP_ROWS, self.lane(item)
        rows = at_most(item.queries * self.plan.group - top, WARP_ROWS)
        if rows == WARP_ROWS:
            with cute.arch.elect_one():
                for panel in cutlass.range_constexpr(panels):
                    source = self.room + panel * WARP_PANEL_BYTES
                    self.outputs.store_box(item, top, (first + panel) * PANEL_COLUMNS, source)
            cute.arch.cp_async_bulk_commit_group()
        else:
            for done in cutlass.range(0, rows, 4, unroll=1):
                self._send_row(item, done + (lane >> 3), lane & 7, first, panels)

    def _send_row(self, item: Item, row: Int32, chunk: Int32, first: int, panels: int) -> None:
        """Eight lanes store a row of each staged panel."""
        in_tile = self.warp * WARP_ROWS + row
        target = self.outputs.address(item, in_tile) + Int64(16 * chunk)
        for panel in range(panels):
            values = load_shared(self.room + panel * WARP_PANEL_BYTES + ptx.swizzled(row, chunk))
            when = self.outputs.has(item, in_tile)
            if (left := self.plan.head_dim_v - (first + panel) * PANEL_COLUMNS) < PANEL_COLUMNS:
                when &= 8 * chunk < left
            store_global(target + (first + panel) * ROW_BYTES, values, when)

    def _store_staged(self, item: Item, words: Sequence[Int32]) -> None:
        plan, address = self.plan, partial(self.outputs.address, item)
        rows = self.warp * WARP_ROWS, item.queries * plan.group
        lane = self.lane(item)
        store_rows(self.room, plan.store_panels, words, plan.head_dim_v, *rows, address, lane)

    def _store_direct(self, item: Item, words: Sequence[Int32]) -> None:
        for index, row in enumerate(own_rows(self.warp * WARP_ROWS)):
            target = self.outputs.address(item, row) + 4 * (cute.arch.lane_idx() & 3)
            for step in range(self.plan.head_dim_v // 8):
                word = words[2 * step + index]
                store_global(target + 16 * step, [word], self.outputs.has(item, row))
