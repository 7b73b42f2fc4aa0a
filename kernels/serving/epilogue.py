"""Writes a finished tile. Each warp stores its own 16 rows.

The rows after a request's last belong to the next request, and TMA cannot be told to stop there.
So a warp turns its rows around in shared memory, and stores them 16 bytes a lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..hopper import ptx
from ..hopper.geometry import divide
from ..hopper.plan import WARP_ROWS
from .geometry import byte_offset
from .instructions import load_shared, store_global
from .items import Item
from .masks import own_rows
from .plan import PANEL_COLUMNS, ROW_BYTES, Plan

PANEL_BYTES = WARP_ROWS * ROW_BYTES
PANEL_WORDS = PANEL_BYTES // (32 * 4)  # that one lane holds


@dataclass(frozen=True)
class Outputs:
    """Addresses of a tile's rows in O and LSE."""

    plan: Plan
    mO: cute.Tensor  # (position, head, column)
    mLSE: Any  # (head, position), or None

    def has(self, item: Item, row: Int32) -> Boolean:
        return row < item.queries * self.plan.group

    def head(self, item: Item, row: Int32) -> Int32:
        return item.kv_head * self.plan.group + divide(row, self.plan.group)[1]

    def address(self, item: Item, row: Int32) -> Int64:
        place = (self._query(item, row), self.head(item, row))
        return self.mO.iterator.toint() + byte_offset(self.mO, place)

    def store_lse(self, item: Item, row: Int32, lse: Float32, when: Boolean) -> None:
        if self.plan.lse:
            place = (self.head(item, row), self._query(item, row))
            store_global(self.mLSE.iterator.toint() + byte_offset(self.mLSE, place), [lse], when)

    def _query(self, item: Item, row: Int32) -> Int32:
        return item.query_start + divide(row, self.plan.group)[0]


@dataclass(frozen=True)
class Epilogue:
    plan: Plan
    shared: cute.Pointer
    warp: Int32  # among the consumers' warps
    outputs: Outputs

    def store(self, item: Item, values: Sequence[Float32], lse: Sequence[Float32]) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        words = [ptx.pack(*values[i : i + 2], plan.output_dtype) for i in range(0, len(values), 2)]  # type: ignore[call-arg]
        if plan.store_panels:
            self._store_staged(item, words)
        else:
            self._store_direct(item, words)
        for row, value in zip(own_rows(self.warp), lse, strict=True):
            self.outputs.store_lse(item, row, value, self.outputs.has(item, row) & (lane & 3 == 0))

    def lane(self, item: Item) -> Int32:
        return cute.arch.lane_idx()

    def _store_staged(self, item: Item, words: Sequence[Int32]) -> None:
        plan, lane = self.plan, self.lane(item)
        start = self.shared.toint() + plan.offset("O") + self.warp * plan.store_panels * PANEL_BYTES
        rows = [4 * turn + (lane >> 3) for turn in range(WARP_ROWS // 4)]
        present = [self.outputs.has(item, self.warp * WARP_ROWS + row) for row in rows]
        targets = [self.outputs.address(item, self.warp * WARP_ROWS + row) for row in rows]
        for first in range(0, plan.panels("O"), plan.store_panels):
            panels = range(first, min(first + plan.store_panels, plan.panels("O")))
            cute.arch.sync_warp()
            for word in range(first * PANEL_WORDS, min(panels.stop * PANEL_WORDS, len(words)), 4):
                place = ptx.swizzled(lane & 15, word % PANEL_WORDS // 2 + (lane >> 4))
                panel_start = start + (word // PANEL_WORDS - first) * PANEL_BYTES
                ptx.store_matrices(panel_start + place, words[word : word + 4])
            cute.arch.sync_warp()
            chunks = [
                (panel, turn, load_shared(start + (panel - first) * PANEL_BYTES + place))
                for panel in panels
                for turn, place in enumerate(ptx.swizzled(row, lane & 7) for row in rows)
            ]
            for panel, turn, chunk in chunks:
                when, left = present[turn], plan.head_dim_v - panel * PANEL_COLUMNS
                if left < PANEL_COLUMNS:
                    when &= 8 * (lane & 7) < left
                store_global(targets[turn] + 16 * (lane & 7) + panel * ROW_BYTES, chunk, when)

    def _store_direct(self, item: Item, words: Sequence[Int32]) -> None:
        for index, row in enumerate(own_rows(self.warp)):
            target = self.outputs.address(item, row) + 4 * (cute.arch.lane_idx() & 3)
            for step in range(self.plan.head_dim_v // 8):
                word = words[2 * step + index]
                store_global(target + 16 * step, [word], self.outputs.has(item, row))
