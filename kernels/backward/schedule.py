"""The order of the tiles and of the chunks to finish, and the ring that announces each tile.

Tiles go out by ticket, and a tile only ever waits for tiles with earlier tickets. So the kernel
cannot deadlock, however few of its CTAs are running.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..lib import ptx
from ..lib.channel import Mailbox
from ..lib.integers import divide, divide_up
from .geometry import Geometry, Place, Request
from .plan import TILE_KEYS


class Teams(NamedTuple):
    """How many tiles a team of heads has."""

    usual: Int32
    last: Int32


@dataclass(frozen=True)
class Order:
    """Heads run in teams, whose queries and sums stay in L2 together.

    A team takes the first block of all its heads, then the second, and so on. Under a causal mask
    that starts the long tiles first. It also spaces out the tiles that add to the same sums.
    """

    geometry: Geometry
    teams: Teams
    of_keys: bool  # whether the blocks are tiles of keys, or chunks of queries

    @property
    def count(self) -> Int32:
        """Of the tickets. In a packed batch, some lie past the end of their request."""
        geometry, sizes = self.geometry, self.geometry.sizes
        if geometry.plan.packed:
            return self._heads * geometry.first_slot(self._starts, self._rows, sizes.requests)
        rows = sizes.key_rows if self.of_keys else sizes.query_rows
        return self._heads * sizes.requests * divide_up(rows, self._rows)

    def place(self, ticket: Int32) -> Place:
        geometry, sizes, heads = self.geometry, self.geometry.sizes, self._heads
        if geometry.plan.packed:
            number = geometry.owner(self._starts, self._rows, divide(ticket, heads)[0])
            first, end = (geometry.first_slot(self._starts, self._rows, number + i) for i in (0, 1))
            request = geometry.request(number)
            rank = ticket - first * heads
            return Place(request, *self._in_teams(rank, sizes.kv_heads, request.keys, end - first))
        blocks = divide_up(sizes.key_rows if self.of_keys else sizes.query_rows, self._rows)
        all_kv_heads = sizes.requests * sizes.kv_heads
        flat_head, block = self._in_teams(ticket, all_kv_heads, sizes.key_rows, blocks)
        number, head = divide(flat_head, heads)
        return Place(geometry.request(number), head, block)

    def exists(self, place: Place) -> Boolean:
        rows = place.request.keys if self.of_keys else place.request.queries
        return (place.head >= 0) & (place.block < divide_up(rows, self._rows))

    def _in_teams(
        self, rank: Int32, kv_heads: Int32, keys: Int32, blocks: Int32
    ) -> tuple[Int32, Int32]:
        """The head and block of a rank. Teams count from the end, so only the first is short.

        Rows before the first request's start have negative ranks, and get a negative head.
        """
        one, members = Int32(1), 1 if self.of_keys else self.geometry.group
        tiles = cute.max(divide_up(keys, TILE_KEYS), one)
        usual = cute.max(divide(self.teams.usual, tiles)[0], one)
        last = usual if self.geometry.plan.packed else divide(self.teams.last, tiles)[0]
        others = cute.max(kv_heads - cute.max(last, usual), Int32(0))  # the last team's first head
        ahead = others - 1 - divide(rank, members * blocks)[0]
        end = others - divide(cute.max(ahead, Int32(0)), usual)[0] * usual
        first = ptx.select(ahead < 0, others, cute.max(end - usual, Int32(0))) * members
        end = ptx.select(ahead < 0, kv_heads, end) * members
        block, member = divide(rank - first * blocks, end - first)
        return ptx.select(rank < 0, Int32(-1), first + member), block

    @property
    def _heads(self) -> Int32:
        return self.geometry.sizes.kv_heads if self.of_keys else self.geometry.sizes.heads

    @property
    def _rows(self) -> int:
        return TILE_KEYS if self.of_keys else self.geometry.plan.tile_m

    @property
    def _starts(self) -> cute.Tensor:
        sizes = self.geometry.sizes
        return sizes.key_starts if self.of_keys else sizes.query_starts


@dataclass(frozen=True)
class TileRing:
    """The loader posts each tile here, for the consumers and the adders."""

    mailbox: Mailbox
    geometry: Geometry
    splits: Any  # a `Splits`, if the plan has them

    def post(self, tile: Place, *split_ticket: Int32) -> None:
        self.mailbox.post(tile.head, tile.block, *tile.request, *split_ticket)

    def post_end(self) -> None:
        self.mailbox.post(Int32(-1))

    def wait(self) -> Boolean:
        """Whether there is another tile."""
        self.mailbox.channel.wait()
        return self.mailbox.read(0)[0] >= 0

    def read(self) -> Place:
        if self.geometry.plan.packed:
            request = Request(*self.mailbox.read(2, len(Request._fields)))
        else:
            request = self.geometry.request(*self.mailbox.read(2))
        part = self.splits and self.splits.part(*self.mailbox.read(2 + len(Request._fields)))
        return Place(request, *self.mailbox.read(0, 2), part)  # type: ignore[call-arg]

    def release(self) -> None:
        self.mailbox.channel.release()
