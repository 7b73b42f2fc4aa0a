"""Finds keys in the cache: through a request's page table, or in a query's list of chosen keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from fa4opt.workloads.features import PAGE_SCALE_BYTES, ROTARY_CHANNELS

from ..lib import ptx
from ..lib.integers import address_of, divide_up
from .divisor import Divisor
from .instructions import load_word
from .plan import Plan
from .schedule import Blocks, shift_of

NO_KEY = -1
PAST_THE_END = -(2**30)


class Cache(NamedTuple):
    """Both tensors are (pages, page size, channels), and may be the same one."""

    latent: Any  # its first channels count, and the scales that follow them
    rotary: Any  # its last channels count
    table: Any  # each request's pages, or each query's chosen keys
    page_size: Divisor


class Place(NamedTuple):
    entry: Int32  # of the table
    row: Int32  # in the page, or with chosen keys the cache's number; PAST_THE_END at the end

    @property
    def exists(self) -> Boolean:
        return self.row != PAST_THE_END


def rotary_bytes(plan: Plan) -> int:
    return ROTARY_CHANNELS * (1 if plan.fp8 and not plan.row_scales else 2)


def rotary_offset(plan: Plan, cache: Cache) -> Int32:
    """In bytes, from the start of a row."""
    return cache.rotary.shape[2] * (cache.rotary.element_type.width // 8) - rotary_bytes(plan)


@dataclass(frozen=True)
class Places:
    """Where one key of each of the next few blocks lies. That hides the table's latency."""

    plan: Plan
    caches: tuple[Cache, ...]
    blocks: Blocks
    key: Int32  # within a block
    queue: cute.Tensor

    @staticmethod
    def start(plan: Plan, caches: Any, blocks: Blocks, key: Int32, depth: int) -> "Places":
        places = Places(plan, caches, blocks, key, cute.make_rmem_tensor(2 * depth, Int32))
        for index in range(depth):
            places._look_up(index)
        return places

    def ahead(self, index: int) -> Place:
        return Place(self.queue[2 * index], self.queue[2 * index + 1])

    def pop(self) -> Place:
        first, depth = self.ahead(0), cute.size(self.queue) // 2
        for index in range(2 * depth - 2):
            self.queue[index] = self.queue[index + 2]
        self._look_up(depth - 1)
        return first

    def address(self, place: Place, second: Boolean) -> tuple[Int64, Boolean]:
        """Of the key's latent channels or of its `second` part, and whether there is such a key.
        That part is its rotary channels, or its scales if the page has those at its end."""
        found = [self._within(cache, place, second) for cache in self.caches]
        if self.plan.extra:
            return tuple(ptx.select(place.row == 0, *each) for each in zip(*found, strict=True))
        return found[0]

    def _within(self, cache: Cache, place: Place, second: Boolean) -> tuple[Int64, Boolean]:
        zero, (page, row) = Int32(0), place
        pages, page_size, width = cache.latent.shape
        if self.plan.chosen:
            page, row = cache.page_size.into(place.entry)
        present = (place.entry >= 0) & (place.row >= 0) & (page < pages)
        page, row = ptx.select(present, page, zero), ptx.select(present, row, zero)
        other = address_of(cache.rotary, page, row) + Int64(rotary_offset(self.plan, cache))
        if self.plan.page_scales:
            offset = page_size * width + row * PAGE_SCALE_BYTES
            other = address_of(cache.latent, page) + Int64(offset)
        return ptx.select(second, other, address_of(cache.latent, page, row)), present

    def _look_up(self, index: int) -> None:
        """No load is waited for here."""
        plan, cache = self.plan, self.caches[0]
        exists, block, source, keys, extra = self.blocks.next()
        start, shift = block * plan.tile_n, shift_of(plan, keys, block)
        if plan.chosen:
            entry, row = start + self.key, Int32(0)
            wanted = entry < keys
        elif plan.boxed:  # TMA gives zeros for the rows before a page's first
            entry, row = cache.page_size.into(start)
            wanted, row = keys > 0, row - shift
        else:
            entry, row = cache.page_size.into(start + self.key - shift)
            wanted = self.key >= shift
        address = address_of(cache.table, source, entry)
        if plan.extra:
            entry -= divide_up(keys, plan.tile_n) * plan.tile_n
            row, wanted = Int32(entry >= 0), wanted | ((entry >= 0) & (entry < extra))
            address = ptx.select(row == 0, address, address_of(self.caches[1].table, source, entry))
        self.queue[2 * index] = load_word(address, exists & wanted, NO_KEY)
        self.queue[2 * index + 1] = ptx.select(exists, row, Int32(PAST_THE_END))
