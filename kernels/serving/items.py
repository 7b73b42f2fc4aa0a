"""An item is one tile of rows against one run of keys. The scheduler posts it to the others."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..lib import ptx
from ..lib.channel import Mailbox
from ..lib.hardware import WARP_ROWS
from ..lib.integers import at_most, divide
from .geometry import Geometry, Request, Span
from .plan import Plan


class Piece(NamedTuple):
    """Which part of its rows' keys an item covers, and where the parts' results meet."""

    pieces: Int32  # 1 if the keys are not split
    piece: Int32
    first_row: Int32  # in the scratch memory, which holds row 0 of every piece, then row 1, ...
    counter: Int32
    helps: Int32  # whether it waits for the other pieces, to take a part of the merge

    @staticmethod
    def whole() -> "Piece":
        return Piece(Int32(1), *(Int32(0) for _ in range(4)))


class Item(NamedTuple):
    blocks: Int32  # 0 after the last item
    origin: Int32  # the first key of block 0, counted within the request
    keys: Int32  # the request's
    seen: Int32  # keys that the tile's first query sees, window aside
    request: Int32
    kv_head: Int32
    query_start: Int32  # the tile's first query, as a row of Q
    queries: Int32  # in the tile
    key_start: Int32  # the request's first key, as a row of a packed K
    sole: Int32  # whether no other tile of the request reads these keys

    @staticmethod
    def of(
        geometry: Geometry, request: Request, kv_head: Int32, row_block: Int32, span: Span
    ) -> "Item":
        first = row_block * geometry.plan.tile_queries
        return Item(
            blocks=span.blocks,
            origin=span.origin,
            keys=request.keys,
            seen=geometry.keys_seen(request, first),
            request=request.number,
            kv_head=kv_head,
            query_start=request.query_start + first,
            queries=at_most(request.queries - first, geometry.plan.tile_queries),
            key_start=request.key_start,
            sole=Int32(request.queries <= geometry.plan.tile_queries),
        )


@dataclass(frozen=True)
class ItemRows:
    """An item's rows, as a source of key blocks needs to know them."""

    plan: Plan
    item: Item

    def top(self, warp: Int32) -> Int32:
        return warp * WARP_ROWS

    def end(self, row: Int32) -> Int32:
        """A row of padding copies the tile's last query."""
        if not self.plan.causal:
            return self.item.keys
        return self.item.seen + at_most(divide(row, self.plan.group)[0], self.item.queries - 1)


@dataclass(frozen=True)
class ItemRing:
    """One warp's end of the ring of items."""

    mailbox: Mailbox

    def post(self, item: Item, piece: Piece) -> None:
        self.mailbox.post(*item, *piece)

    def post_end(self) -> None:
        self.mailbox.post(Int32(0))

    def following(self) -> "ItemRing":
        """To look at the item after this one, which stays in the ring."""
        channel = self.mailbox.channel
        channel = replace(channel, position=ptx.variable(channel.position[0] + 1))
        return replace(self, mailbox=replace(self.mailbox, channel=channel))

    def wait(self) -> Boolean:
        """Wait for the next item. Returns false if there are no more."""
        self.mailbox.channel.wait()
        return self.mailbox.read(0)[0] > 0

    def item(self) -> Item:
        return Item(*self.mailbox.read(0, len(Item._fields)))

    def piece(self) -> Piece:
        return Piece(*self.mailbox.read(len(Item._fields), len(Piece._fields)))

    def release(self) -> None:
        cute.arch.sync_warp()
        self.mailbox.channel.release()
