"""Lays tiles' key blocks end to end, and cuts them into equal shares, wherever the cuts fall.

A team of neighbouring CTAs takes each share together. Its members have neighbouring tiles of one
request, so they read the same pages at the same time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from ..lib.hardware import WARP_THREADS, WARPGROUP_ROWS
from ..lib.integers import at_least, at_most, divide, divide_up, warp_running_sum, warp_sum
from .geometry import Geometry, Request, Span
from .items import Item, Piece
from .plan import MAX_HELPERS
from .policy import Policy


def pick(requests: Request, weights: Int32, place: Int32) -> tuple[Request, Int32]:
    """The lanes' weights lie end to end. Returns the request at `place`, and how far in that is."""
    ends = warp_running_sum(weights)
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(ends <= place))
    request = Request(*(cute.arch.shuffle_sync(field, lane) for field in requests))
    return request, place - cute.arch.shuffle_sync(ends - weights, lane)


def in_teams(count: Int32, team: Int32) -> tuple[Int32, Int32]:
    """`divmod` by a team's size, with a shift: the first load waits for this arithmetic."""
    return count >> cute.arch.popc(team - 1), count & (team - 1)


def share_blocks(
    geometry: Geometry, policy: Policy, request: Request, tiles: Int32, team: Int32
) -> Int32:
    """What a request's last `tiles` tiles add to the shares of one member of a team."""
    length = geometry.whole_span(request).blocks + policy.item_blocks
    return in_teams(tiles + (team - 1), team)[0] * length


class Cut(NamedTuple):
    team: Int32
    blocks: Int32  # of all shares together, for one member of a team
    size: Int32  # blocks in each
    shares: Int32
    rows: Int32  # of scratch memory, for each piece
    first_row: Int32  # of scratch memory
    first_counter: Int32
    merge_rows: Int32  # with more rows of pieces than this for a warpgroup, a merge has helpers

    @property
    def tickets(self) -> Int32:
        return self.shares * self.team


@dataclass(frozen=True)
class Shares:
    geometry: Geometry
    policy: Policy
    cut: Cut

    @cute.jit
    def work(
        self,
        ticket: Int32,
        draw: Callable[[], Int32],
        tiles_of: Callable[[Request], Int32],
        post: Callable[[Item, Piece], None],
    ) -> None:
        """`tiles_of` says how many of a request's last tiles are in the shares.

        Tickets only rise, so the search for a request goes on from where it last stopped.
        """
        geometry, cut = self.geometry, self.cut
        first, before = Int32(0), Int32(0)  # of the 32 requests in hand, and the blocks before them
        while ticket < cut.tickets:
            share, member = in_teams(ticket, cut.team)
            place = share * cut.size
            end = at_most(place + cut.size, cut.blocks)
            while place < end:
                requests = geometry.request(first + cute.arch.lane_idx())
                weights = share_blocks(
                    geometry, self.policy, requests, tiles_of(requests), cut.team
                )
                after = before + warp_sum(weights)
                if place >= after:
                    first, before = first + WARP_THREADS, after
                else:
                    request, within = pick(requests, weights, place - before)
                    blocks = geometry.whole_span(request).blocks
                    turn, block = divide(within, blocks + self.policy.item_blocks)
                    start = place - block + self.policy.item_blocks
                    place = at_most(start + blocks, end)
                    left = tiles_of(request) - (turn * cut.team + member)
                    if (start < end) & (left > 0):
                        post(*self._piece(request, left, start, share, member))
            ticket = draw()

    def _piece(
        self, request: Request, left: Int32, start: Int32, share: Int32, member: Int32
    ) -> tuple[Item, Piece]:
        """A share's part of the tile that is `left` from its request's end, and lies at `start`."""
        geometry, plan, cut = self.geometry, self.geometry.plan, self.cut
        span = geometry.whole_span(request)
        later_heads, row_block = divide(left - 1, geometry.row_blocks(request))
        block = at_least(share * cut.size - start, 0)
        stop = at_most((share + 1) * cut.size - start, span.blocks)
        if plan.splits_tiles:
            stop = at_most(stop, at_least(geometry.tile_span(request, row_block).blocks, block + 1))
        part = Span(span.origin + block * plan.tile_n, stop - block)
        kv_head = geometry.sizes.kv_heads - 1 - later_heads
        item = Item.of(geometry, request, kv_head, row_block, part)

        first_share = divide(start, cut.size)[0]
        pieces = divide(start + span.blocks - 1, cut.size)[0] - first_share + 1
        # Tiles that are split start in different shares, so twice that leaves each its room.
        slot, number = member * cut.shares + first_share, share - first_share
        places = cut.first_row + 2 * slot * cut.rows, cut.first_counter + slot
        # Only the pieces that end their shares are done at about the same time.
        ends_share = start + span.blocks >= at_most((share + 1) * cut.size, cut.blocks)
        rows = at_most(item.queries * plan.group, WARPGROUP_ROWS)
        helps = ends_share & (number < MAX_HELPERS) & (rows * pieces > cut.merge_rows)
        return item, Piece(pieces, number, *places, Int32(helps))


def cut_into(size: Int32, blocks: Int32, team: Int32, *rest: Int32) -> Cut:
    return Cut(team, blocks, size, divide_up(blocks, size), *rest)
