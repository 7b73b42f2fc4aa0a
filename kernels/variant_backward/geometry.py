"""Who meets whom, where a list gives each tile's blocks of queries."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from ..backward import geometry as backward
from ..backward.geometry import Place, Visit
from ..backward.plan import TILE_KEYS
from ..lib.integers import at_most, divide, divide_up
from ..variant.instructions import listed
from .plan import Plan


class Lists(NamedTuple):
    """What the host makes of a survey. Each has a slot for each tile of keys."""

    entries: Any  # by slot and KV head, or by slot alone: the blocks of queries in falling order
    counts: Any
    earlier: Any  # for each block of queries, how many of the slots before this one list it
    first_slots: Any  # by request


@dataclass(frozen=True)
class Geometry(backward.Geometry):
    plan: Plan

    @property
    def lists(self) -> Lists:
        return self.sizes.added.lists

    def steps(self, tile: Place) -> Int32:
        return cute.arch.make_warp_uniform(super().steps(tile))

    def visit(self, tile: Place, step: Int32) -> Visit:
        head, entry = self.entry(tile, step)
        return Visit(head, entry >> 1)

    def entry(self, tile: Place, step: Int32) -> tuple[Int32, Int32]:
        """A step's query head, and its entry."""
        head, block = super().visit(tile, step)
        return head, self._read(self.lists.entries, self._slot(tile), tile.head, -1 - block)

    def _query_blocks(self, tile: Place) -> tuple[Int32, Int32]:
        """A list stands for a range that ends at 0, so a step need not know its length."""
        return -self._read(self.lists.counts, self._slot(tile), tile.head), Int32(0)

    def earlier_visitors(self, tile: Place, block: Int32) -> Int32:
        return self._between(
            self._first_slot(tile.request.number), self._slot(tile), tile.head, block
        )

    def visitors(self, chunk: Place) -> Int32:
        first, end = (self._first_slot(chunk.request.number + i) for i in (0, 1))
        return self._between(first, end, divide(chunk.head, self.group)[0], chunk.block)

    def _between(self, first: Int32, end: Int32, kv_head: Int32, block: Int32) -> Int32:
        before = (self._read(self.lists.earlier, slot, kv_head, block) for slot in (end, first))
        return cute.arch.make_warp_uniform(next(before) - next(before))

    def _first_slot(self, number: Int32) -> Int32:
        if self.plan.packed:
            return listed(self.lists.first_slots, number)
        return number * divide_up(self.sizes.key_rows, TILE_KEYS)

    def _slot(self, tile: Place) -> Int32:
        return self._first_slot(tile.request.number) + tile.block

    def _read(self, table: cute.Tensor, slot: Int32, head: Int32, *block: Int32) -> Int32:
        """The tables are contiguous, and small enough to be indexed in 32 bits. The subgroups of
        a KV head share its lists."""
        kv_head = divide(head, self.sizes.subgroups)[0] if self.plan.has_subgroups else head
        index = slot * table.shape[1] + at_most(kv_head, table.shape[1] - 1)
        return listed(table, index * table.shape[2] + block[0] if block else index)
