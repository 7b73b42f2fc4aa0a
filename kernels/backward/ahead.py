"""Lets the tiles of a dense call work out the statistics of heads that come later.

A launch that only reads O and dO leaves the tensor cores idle, so it is left with the first heads.
The tiles of each KV head share out the chunks of the one that is `lead` after it, and count
themselves in. That is at least a team later, so a tile still waits only for earlier tickets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..lib.hardware import WARPGROUP_THREADS
from ..lib.integers import divide, divide_up
from .geometry import Geometry, Place
from .instructions import count_up, order_proxies, wait_for_count
from .plan import CONSUMERS, TILE_KEYS, Plan
from .statistics import Statistician

NAP = 100  # nanoseconds between looks at a counter


@dataclass(frozen=True)
class Ahead:
    plan: Plan
    geometry: Geometry
    statistician: Statistician
    lead: Int32  # in KV heads, counted over all requests

    @cute.jit
    def wait(self, tile: Place) -> None:
        """The loader waits until the tile's own statistics are there."""
        if self._head(tile) >= self.lead:
            wait_for_count(self._ready(self._head(tile)), self._tiles, NAP, self.plan.bounded_waits)
            order_proxies()

    def prefetch(self, tile: Place) -> None:
        """The loader calls this while the tile before this one ends."""
        self._for_chunks(tile, Int32(0), 1, self.statistician.prefetch)

    def prepare(self, tile: Place, consumer: Int32) -> None:
        thread = cute.arch.thread_idx()[0] & (WARPGROUP_THREADS - 1)

        def write(place: Place) -> None:
            self.statistician.write(place, self.geometry.chunk(*place[:3]), thread)

        self._for_chunks(tile, consumer, CONSUMERS, write)

    @cute.jit
    def announce(self, tile: Place) -> None:
        """An adder calls this once both consumers have done the tile's first step. The release
        takes a trip to L2, for which they need not wait."""
        if self._prepares(tile):
            with cute.arch.elect_one():
                count_up(self._ready(self._head(tile) + self.lead))

    @cute.jit
    def _for_chunks(
        self, tile: Place, first: Int32, every: cutlass.Constexpr, do: Callable[[Place], Any]
    ) -> None:
        """For the tile's chunk number `first`, and `every` after that."""
        geometry, sizes = self.geometry, self.geometry.sizes
        if self._prepares(tile):
            number, kv_head = divide(self._head(tile) + self.lead, sizes.kv_heads)
            chunks = divide_up(sizes.query_rows, self.plan.tile_m) * geometry.group
            start = tile.block + first * self._tiles
            for index in cutlass.range(start, chunks, every * self._tiles, unroll=1):
                block, member = divide(index, geometry.group)
                do(Place(geometry.request(number), kv_head * geometry.group + member, block))

    def _prepares(self, tile: Place) -> Boolean:
        sizes = self.geometry.sizes
        has_later = self._head(tile) + self.lead < sizes.requests * sizes.kv_heads
        return has_later if tile.part is None else has_later & (tile.part.number == 0)

    def _head(self, tile: Place) -> Int32:
        return tile.request.number * self.geometry.sizes.kv_heads + tile.head

    @property
    def _tiles(self) -> Int32:
        """Of each KV head."""
        return divide_up(self.geometry.sizes.key_rows, TILE_KEYS)

    def _ready(self, head: Int32) -> Int64:
        """The count of the tiles that have done their share. These follow the chunks' counters."""
        sizes = self.geometry.sizes
        return self.statistician.scratch.visits(sizes.heads * sizes.head_chunks + head)
