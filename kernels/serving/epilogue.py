"""Writes a finished tile. Each warp stores its own 16 rows.

The rows after a request's last belong to the next request, and TMA cannot be told to stop there.
So a warp turns its rows around in shared memory, and stores them 16 bytes a lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import WARP_PANEL_BYTES, WARP_ROWS
from ..lib.integers import address_of, divide
from ..lib.memory import store_global
from ..lib.softmax import own_rows
from ..lib.staging import store_rows
from .items import Item
from .plan import Plan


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
        return address_of(self.mO, self._query(item, row), self.head(item, row))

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

    def store(self, item: Item, values: Sequence[Float32], lse: Sequence[Float32]) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        words = ptx.pack_all(values, plan.output_dtype)
        if plan.store_panels:
            self._store_staged(item, words)
        else:
            self._store_direct(item, words)
        for row, value in zip(own_rows(self.warp * WARP_ROWS), lse, strict=True):
            self.outputs.store_lse(item, row, value, self.outputs.has(item, row) & (lane & 3 == 0))

    def lane(self, item: Item) -> Int32:
        return cute.arch.lane_idx()

    @property
    def room(self) -> Int32:
        """This warp's part of the staging buffer."""
        start = self.shared.toint() + self.plan.offset("staging")
        return start + self.warp * self.plan.store_panels * WARP_PANEL_BYTES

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
