"""Loads Q, K and V into shared memory. Each has a warp of its own, since a paged block takes many
copies. Key blocks run from last to first, so the ones that need a mask come first."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..lib import ptx
from ..lib.channel import Channel
from ..lib.hardware import ROW_BYTES, ceil_div
from ..lib.integers import address_of, divide
from ..lib.tma import EVICT_FIRST, EVICT_NORMAL, OUTSIDE, copy_box
from .geometry import Geometry
from .items import Item
from .plan import Plan

AT_ONCE = 4  # addresses


@dataclass(frozen=True)
class Loader(ABC):
    """Fills the ring of "Q", "K" or "V" for one item after another."""

    plan: Plan
    geometry: Geometry
    channel: Channel
    source: Any  # the address of a tensor map, or the tensor itself for cp.async

    @property
    def name(self) -> str:
        return self.channel.name

    def start(self, item: Item) -> None:  # noqa: B027 (most need nothing)
        """Called before an item's first `fill`."""

    @abstractmethod
    def fill(self, item: Item, step: Int32) -> None:
        """Wait for a slot, and start loading the item's block that is `step` before its last."""

    def _first_key(self, item: Item, step: Int32) -> Int32:
        return item.origin + (item.blocks - 1 - step) * self.plan.tile_n

    def _wanted(self, item: Item, key: Int32, keys: int) -> Boolean:
        """Whether the tile sees any of `keys` keys from `key` on. Others are never read: pages
        outside a request's length or window may have been freed."""
        end = item.seen + item.queries - 1 if self.plan.causal else item.keys
        return (key < end) & (key + keys > self.geometry.first_key(item.seen))

    def _page(self, item: Item, key: Int32, keys: int) -> tuple[Int32, Int32]:
        """The page and row of those keys. The page is OUTSIDE if they are not wanted."""
        entry, row = divide(key, self.geometry.sizes.key_rows)
        return self._look_up(item.request, entry, self._wanted(item, key, keys)), row

    @cute.jit
    def _look_up(self, request: Int32, entry: Int32, wanted: Boolean) -> Int32:
        page = Int32(OUTSIDE)
        if wanted:
            page = self.geometry.indices.page_table[request, entry]
        return page

    def _expect(self, rows: int) -> None:
        self.channel.acquire()
        plan, name = self.plan, self.name
        size = plan.panels(name) * rows * plan.box_columns(name) * plan.element_bytes(name)
        self.channel.expect(size)

    def _copy(self, item: Item, slot_row: Int32 | int, *place: Int32) -> None:
        """Start one TMA copy a panel. `place` is the box's coordinates after the column."""
        plan, policy = self.plan, Int64(EVICT_NORMAL)
        if plan.evict_first and self.name != "Q":
            policy = ptx.select(item.sole != 0, Int64(EVICT_FIRST), policy)
        start, full = self.channel.data + slot_row * ROW_BYTES, self.channel.full.toint()
        with cute.arch.elect_one():
            for panel in range(plan.panels(self.name)):
                target = start + panel * plan.panel_bytes(self.name)
                column = panel * plan.panel_columns(self.name)
                copy_box(target, self.source, (column, *place), full, policy)


@dataclass(frozen=True)
class QueryLoader(Loader):
    """A box holds all the query heads of a KV head, for each of several queries."""

    def fill(self, item: Item, step: Int32) -> None:
        plan = self.plan
        self._expect(plan.tile_queries * plan.group)
        for first in range(0, plan.tile_queries, plan.box_queries):
            row = ptx.select(first < item.queries, item.query_start + first, Int32(OUTSIDE))
            self._copy(item, first * plan.group, item.kv_head * plan.group, row)
        self.channel.advance()


@dataclass(frozen=True)
class PackedLoader(Loader):
    """Keys that lie in a row, in a packed tensor."""

    def fill(self, item: Item, step: Int32) -> None:
        plan = self.plan
        self._expect(plan.tile_n)
        for first in range(0, plan.tile_n, plan.box_rows):
            key = self._first_key(item, step) + first
            wanted = self._wanted(item, key, plan.box_rows)
            row = ptx.select(wanted, item.key_start + key, Int32(OUTSIDE))
            self._copy(item, first, row, item.kv_head)
        self.channel.advance()


@dataclass(frozen=True)
class PageLoader(Loader):
    """One TMA box for each page, or part of a page.

    Each lane looks up one box, so a trip to the page table serves several blocks. The next trip
    starts when those begin, which keeps its latency out of the way.
    """

    places: cute.Tensor  # this lane's page and row, then its next page and row

    @property
    def boxes(self) -> int:
        return self.plan.tile_n // self.plan.box_rows

    def start(self, item: Item) -> None:
        self._fetch(item, Int32(0))

    @cute.jit
    def fill(self, item: Item, step: Int32) -> None:
        steps = 32 // self.boxes
        turn = divide(step, steps)[1]
        if turn == 0:
            self._refill(item, step + steps)
        self._expect(self.plan.tile_n)
        for box in cutlass.range(self.boxes, unroll=2 - self.boxes % 2):
            page = cute.arch.shuffle_sync(self.places[0], turn * self.boxes + box)
            row = cute.arch.shuffle_sync(self.places[1], turn * self.boxes + box)
            self._copy(item, box * self.plan.box_rows, row, item.kv_head, page)
        self.channel.advance()

    def _refill(self, item: Item, step: Int32) -> None:
        self.places[0], self.places[1] = self.places[2], self.places[3]
        self._fetch(item, step)

    def _fetch(self, item: Item, step: Int32) -> None:
        later, box = divide(cute.arch.lane_idx(), self.boxes)
        key = self._first_key(item, step + later) + box * self.plan.box_rows
        key = ptx.select(step + later < item.blocks, key, item.keys)
        self.places[2], self.places[3] = self._page(item, key, self.plan.box_rows)


@dataclass(frozen=True)
class CopyLoader(Loader):
    """cp.async, for pages that are too small for TMA.

    Each lane looks up one key in 32, a block ahead. `copy_lanes` lanes then copy a key together,
    and go through the keys that they found. One warp must keep up with the tensor core, so all that
    can be is done before the slot is free.
    """

    places: cute.Tensor  # a page for each of this lane's keys

    def start(self, item: Item) -> None:
        self._fetch(item, Int32(0))

    def fill(self, item: Item, step: Int32) -> None:
        found = [self._address(item, step, index) for index in range(cute.size(self.places))]
        self._fetch(item, step + 1)
        self.channel.acquire()
        for index, address in enumerate(found):
            self._copy_keys(32 * index, address)
        # Each lane counts itself in, once its copies have landed.
        ptx.run(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{$r0}];", self.channel.full.toint()
        )
        self.channel.advance()

    def _own(self) -> tuple[Int32, Int32]:
        """This lane's row in a copy, and its chunk. Under the swizzle, eight neighbouring lanes
        write to different banks if their rows are `copy_lanes` apart."""
        lanes = self.plan.copy_lanes
        row, chunk = divide(cute.arch.lane_idx(), lanes)
        eighth, member = divide(row & 7, 8 // lanes)
        return (row & ~7) + member * lanes + eighth, chunk

    def _key(self, item: Item, step: Int32, index: int) -> Int32:
        row, turn = self._own()
        return self._first_key(item, step) + 32 * index + 32 // self.plan.copy_lanes * turn + row

    def _address(self, item: Item, step: Int32, index: int) -> Int64:
        """Of one of this lane's keys. It is negative if the key is not to be read."""
        page, tensor = self.places[index], self.source
        row = divide(self._key(item, step, index), self.geometry.sizes.key_rows)[1]
        present = (page >= 0) & (page < tensor.shape[0])
        return ptx.select(present, address_of(tensor, page, row, item.kv_head), Int64(-(2**32)))

    def _copy_keys(self, first: int, found: Int64) -> None:
        """Copy the 32 keys from the block's row `first` on. A copy holds on to its address for a
        while, so several are worked out at once."""
        plan, lanes, lane = self.plan, self.plan.copy_lanes, cute.arch.lane_idx()
        keys, chunk = range(0, min(32, plan.tile_n - first), 32 // lanes), lane & (lanes - 1)
        for some in (keys[i : i + AT_ONCE] for i in range(0, len(keys), AT_ONCE)):
            sources = [_from_neighbour(found, key * lanes // 32, lanes, 16 * chunk) for key in some]
            ptx.fence_after([source for source, _ in sources])
            for key, source in zip(some, sources, strict=True):
                self._copy_key(first + key, *source)

    def _copy_key(self, row: int, source: Int64, present: Boolean) -> None:
        plan, lanes, (own_row, own) = self.plan, self.plan.copy_lanes, self._own()
        chunks = plan.columns(self.name) * plan.element_bytes(self.name) // 16
        for first in range(0, 8 * plan.panels(self.name), lanes):
            place = ptx.swizzled(row % 8 + own_row, first % 8 + own)
            panel = self.channel.data + first // 8 * plan.panel_bytes(self.name)
            wanted = present if first + lanes <= chunks else present & (own < chunks - first)
            _copy_or_zero(panel + place + row // 8 * 8 * ROW_BYTES, source + 16 * first, wanted)

    def _fetch(self, item: Item, step: Int32) -> None:
        for index in range(cute.size(self.places)):
            key = ptx.select(step < item.blocks, self._key(item, step, index), item.keys)
            self.places[index] = self._page(item, key, 1)[0]


def _from_neighbour(address: Int64, lane: int, lanes: int, offset: Int32) -> tuple[Int64, Boolean]:
    """The address that one of each `lanes` lanes has, plus `offset`, and whether it is one."""
    shuffles = "".join(
        f" shfl.sync.idx.b32 {half}, {half}, {lane}, {(32 - lanes) << 8 | 31}, 0xffffffff;"
        for half in ("low", "high")
    )
    code = (
        "{ .reg .b32 low, high; mov.b64 { low, high }, {$r0};" + shuffles + " mov.b32 {$w1}, high;"
        " add.cc.u32 low, low, {$r1}; addc.u32 high, high, 0; mov.b64 {$w0}, { low, high }; }"
    )
    source, high = ptx.run(code, address, offset, results=[Int64, Int32])
    return source, high >= 0


def _copy_or_zero(target: Int32, source: Int64, present: Boolean) -> None:
    """Start copying 16 bytes to shared memory, or zeros if they are not `present`."""
    size = ptx.select(present, Int32(16), Int32(0))
    ptx.run("cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};", target, source, size)


def key_loader(geometry: Geometry, channel: Channel, source: Any) -> Loader:
    """The loader of K or V that suits the layout."""
    plan = geometry.plan
    if plan.box_rows and not plan.paged:
        return PackedLoader(plan, geometry, channel, source)
    kind, places = (PageLoader, 4) if plan.box_rows else (CopyLoader, ceil_div(plan.tile_n, 32))
    return kind(plan, geometry, channel, source, cute.make_rmem_tensor(places, Int32))
