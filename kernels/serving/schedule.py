"""Decides what a CTA works on, from the lengths in device memory. One warp does this.

There are two queues. The key blocks of all requests with few queries are laid end to end and cut
into equal shares, wherever the cuts fall; this work is bound by memory. The other requests are cut
into tiles of queries, longest request first; this work is bound by the tensor core. In a mixed
batch some CTAs start on each queue, so that memory and the tensor cores are busy at once.

Every CTA works all this out for itself, 32 requests at a time, so nothing is planned in advance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from fa4opt.workloads.attention import MAX_DECODE_QUERIES
from fa4opt.workloads.requests import MAX_LENGTH

from ..lib import ptx
from ..lib.channel import Channel
from ..lib.hardware import WARP_THREADS
from ..lib.integers import (
    at_least,
    at_most,
    divide,
    divide_up,
    warp_max,
    warp_running_sum,
    warp_sum,
)
from ..lib.memory import atomic
from .geometry import Geometry, Request, Span
from .items import Item, ItemRing, Piece
from .plan import MAX_SHARES, Plan

LEAST_SHARE_KEYS = 128  # a shorter piece costs more to merge than it saves
LONG_PREFIX_KEYS = 1024
NO_LEVEL = 2**30
MOST_LANE_BLOCKS = 2.0**25  # in the shares of every 32nd request, so that 32 bits count them all


class Policy(NamedTuple):
    """The run-time knobs."""

    team: Int32  # KV heads that neighbouring CTAs read side by side; a power of two
    share_keys: Int32  # the longest share in a mixed batch
    share_ctas: Int32  # the most CTAs that start on shares, in a mixed batch
    share_cost: Float32  # of a block of a share, over one of a tile
    l2_bytes: Int32  # of K and V, in the heads whose tiles run together
    scratch_rows: Int32

    def teams(self, count: Int32) -> tuple[Int32, Int32]:
        """`divmod` by the team's size, with a shift: the first load waits for this arithmetic."""
        return count >> cute.arch.popc(self.team - 1), count & (self.team - 1)


class Census(NamedTuple):
    """Totals over the batch."""

    share_blocks: Int32  # for one member of a team
    share_rows: Int32  # the most in one item of a share
    tiles: Int32
    tile_blocks: Float32  # an estimate


class Shares(NamedTuple):
    blocks: Int32  # of all together, for one member of a team
    size: Int32  # blocks in each
    shares: Int32
    rows: Int32  # of scratch memory, for each piece


@dataclass(frozen=True)
class Queue:
    """Tickets from 0 to `tickets`. The first `dealt` need no trip to the counter."""

    counter: cute.Pointer
    tickets: Int32
    dealt: Int32

    @cute.jit
    def draw(self) -> Int32:
        """Every CTA draws until it gets a ticket past the end, so the number of draws is known,
        and the last one wraps the counter to zero for the next launch."""
        drawn = Int32(0)
        if (self.tickets > self.dealt) & (cute.arch.lane_idx() == 0):
            draws = self.tickets - self.dealt + cute.arch.grid_dim()[0]
            drawn = atomic("inc", self.counter.toint(), draws - 1)
        return self.dealt + cute.arch.make_warp_uniform(drawn)


def _pick(requests: Request, weights: Int32, place: Int32) -> tuple[Request, Int32]:
    """The lanes' weights lie end to end. Returns the request at `place`, and how far in that is."""
    ends = warp_running_sum(weights)
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(ends <= place))
    request = Request(*(cute.arch.shuffle_sync(field, lane) for field in requests))
    return request, place - cute.arch.shuffle_sync(ends - weights, lane)


@dataclass(frozen=True)
class Scheduler:
    plan: Plan
    geometry: Geometry
    policy: Policy
    counters: cute.Tensor
    items: ItemRing
    demand: Channel  # K's loader signals here when it nears the end of an item

    @cute.jit
    def run(self) -> None:
        census, cta = self._census(), cute.arch.block_idx()[0]
        shares = self._cut(census)
        tickets = shares.shares * self.policy.team
        if const_expr(not self.plan.tiled):
            self._work_on_shares(shares, cta, tickets, lambda: tickets)
        elif const_expr(not self.plan.splits):
            ctas = cute.arch.grid_dim()[0]
            self._work_on_tiles(cta, Queue(self.counters.iterator + 1, census.tiles, ctas))
        else:
            self._work_on_both(census, shares, tickets)
        self.items.post_end()

    @cute.jit
    def refuse_uncountable(self) -> None:
        """The host cannot see the lengths, so only the kernel can stop at what overflows 32 bits.
        Another warp calls this while it waits for its first item."""
        geometry, blocks, too_long = self.geometry, Float32(0), Boolean(False)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = geometry.request(first + cute.arch.lane_idx())
            span = geometry.whole_span(request)
            blocks += Float32(self._shared_tiles(request)) * Float32(span.blocks)
            too_long |= (request.queries > 0) & (request.keys > MAX_LENGTH)
        ptx.guarded("@go trap;", too_long | (blocks > MOST_LANE_BLOCKS))

    @cute.jit
    def _work_on_both(self, census: Census, shares: Shares, tickets: Int32) -> None:
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        starters = at_most(self._share_starters(census), tickets)
        share_queue = Queue(self.counters.iterator, tickets, starters)
        tile_queue = Queue(self.counters.iterator + 1, census.tiles, ctas - starters)
        for lap in cutlass.range(2, unroll=1):
            if (lap == 0) == (cta < starters):
                ticket = cta
                if lap == 1:
                    ticket = share_queue.draw()
                self._work_on_shares(shares, ticket, tickets, share_queue.draw)
            else:
                ticket = cta - starters
                if lap == 1:
                    ticket = tile_queue.draw()
                self._work_on_tiles(ticket, tile_queue)

    def _share_starters(self, census: Census) -> Int32:
        """CTAs that start on shares: in proportion to the work, but no more than fill memory."""
        policy, ctas = self.policy, cute.arch.grid_dim()[0]
        cost = Float32(census.share_blocks) * Float32(policy.team) * policy.share_cost
        fair = Int32(Float32(ctas) * cost * cute.arch.rcp_approx(cost + census.tile_blocks + 1.0))
        return ptx.select(census.tiles == 0, ctas, at_most(fair, policy.share_ctas))

    def _is_shared(self, request: Request) -> Boolean:
        """Whether a request's keys go into the shares."""
        plan, sizes = self.plan, self.geometry.sizes
        if not (plan.tiled and plan.splits):
            return Boolean(plan.splits)
        short = request.queries <= MAX_DECODE_QUERIES
        if plan.windowed:
            return short
        # A few tiles over a long prefix would leave most SMs idle.
        tiles = Float32(sizes.query_rows) * Float32(sizes.kv_heads) * (1 / plan.tile_queries)
        few_tiles = tiles < 0.75 * Float32(cute.arch.grid_dim()[0])
        prefix = (request.keys >= LONG_PREFIX_KEYS) & (request.keys >> 3 >= request.queries)
        return short | (few_tiles & prefix)

    def _share_blocks(self, request: Request) -> Int32:
        """The blocks that a request adds to the shares of one member of a team."""
        return self._shared_tiles(request) * self.geometry.whole_span(request).blocks

    def _shared_tiles(self, request: Request) -> Int32:
        heads = self.policy.teams(self.geometry.sizes.kv_heads)[0]
        tiles = heads * self.geometry.row_blocks(request)
        return ptx.select(self._is_shared(request), tiles, Int32(0))

    def _tiles(self, request: Request) -> Int32:
        tiles = self.geometry.sizes.kv_heads * self.geometry.row_blocks(request)
        return ptx.select(self._is_shared(request), Int32(0), tiles)

    def _last_span(self, request: Request) -> Span:
        return self.geometry.tile_span(request, self.geometry.row_blocks(request) - 1)

    def _level(self, request: Request) -> Int32:
        """Rises with the length of a request's longest tile, in four steps an octave."""
        return Float32(self._last_span(request).blocks).bitcast(Int32) >> 21

    @cute.jit
    def _census(self) -> Census:
        plan, geometry = self.plan, self.geometry
        share_blocks, queries, tiles, tile_blocks = Int32(0), Int32(1), Int32(0), Float32(0)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = geometry.request(first + cute.arch.lane_idx())
            share_blocks += self._share_blocks(request)
            queries = at_least(queries, request.queries * Int32(self._is_shared(request)))
            if const_expr(plan.tiled):
                ends = (
                    geometry.tile_span(request, Int32(0)).blocks + self._last_span(request).blocks
                )
                tiles += self._tiles(request)
                tile_blocks += Float32(self._tiles(request)) * Float32(ends) * 0.5
        rows = at_most(warp_max(queries), plan.tile_queries) * plan.group
        if const_expr(plan.tiled):
            tiles, tile_blocks = warp_sum(tiles), cute.arch.warp_reduction(tile_blocks, add)
        return Census(warp_sum(share_blocks), rows, tiles, tile_blocks)

    def _cut(self, census: Census) -> Shares:
        """One share a CTA; in a mixed batch shorter ones, which can fill the gaps between tiles."""
        plan, policy, blocks = self.plan, self.policy, census.share_blocks
        size = divide_up(blocks, policy.teams(cute.arch.grid_dim()[0])[0])
        if plan.tiled:
            most = at_most(divide(policy.scratch_rows, 2 * census.share_rows)[0], MAX_SHARES)
            wanted = at_most(size, divide(policy.share_keys, plan.tile_n)[0])
            shortest = divide_up(blocks, policy.teams(most)[0])
            size = ptx.select(census.tiles > 0, at_least(wanted, shortest), size)
        size = at_least(size, max(1, LEAST_SHARE_KEYS // plan.tile_n))
        return Shares(blocks, size, divide_up(blocks, size), census.share_rows)

    @cute.jit
    def _work_on_shares(
        self, shares: Shares, ticket: Int32, tickets: Int32, draw: Callable[[], Int32]
    ) -> None:
        """Tickets only rise, so the search for a request goes on from where it last stopped."""
        first, before = Int32(0), Int32(0)  # of the 32 requests in hand, and the blocks before them
        while ticket < tickets:
            share, member = self.policy.teams(ticket)
            place = share * shares.size
            end = at_most(place + shares.size, shares.blocks)
            while place < end:
                requests = self.geometry.request(first + cute.arch.lane_idx())
                weights = self._share_blocks(requests)
                after = before + warp_sum(weights)
                if place >= after:
                    first, before = first + WARP_THREADS, after
                else:
                    request, within = _pick(requests, weights, place - before)
                    place = self._post_piece(shares, request, within, member, place, end)
            ticket = draw()

    def _post_piece(
        self,
        shares: Shares,
        request: Request,
        within: Int32,
        member: Int32,
        place: Int32,
        end: Int32,
    ) -> Int32:
        """Post the piece at `place`, which is `within` blocks into its request's part of the
        shares. Returns the place after it."""
        plan, geometry, team = self.plan, self.geometry, self.policy.team
        span = geometry.whole_span(request)
        tile, block = divide(within, span.blocks)
        heads, row_block = divide(tile, geometry.row_blocks(request))
        kv_head, tile_start = heads * team + member, place - block
        first_share = divide(tile_start, shares.size)[0]
        last_share = divide(tile_start + span.blocks - 1, shares.size)[0]
        counter = first_share * team + member  # only one tile runs on past the end of a share
        stop = at_most(end - tile_start, span.blocks)
        number = divide(place, shares.size)[0] - first_share
        # Tiles that are split start in different shares, so twice that leaves each its room.
        first_row = 2 * (member * shares.shares + first_share) * shares.rows
        part = Span(span.origin + block * plan.tile_n, stop - block)
        item = Item.of(geometry, request, kv_head, row_block, part)
        self._post(item, Piece(last_share - first_share + 1, number, first_row, counter))
        return tile_start + stop

    @cute.jit
    def _work_on_tiles(self, ticket: Int32, queue: Queue) -> None:
        """Each pass over the batch takes the requests of one level, and finds the next level."""
        first, before, level, lower = Int32(0), Int32(0), Int32(NO_LEVEL), Int32(0)
        while ticket < queue.tickets:
            requests = self.geometry.request(first + cute.arch.lane_idx())
            tiles, levels = self._tiles(requests), self._level(requests)
            weights = ptx.select(levels == level, tiles, Int32(0))
            after = before + warp_sum(weights)
            if ticket < after:
                self._post_tile(*_pick(requests, weights, ticket - before))
                ticket = queue.draw()
            else:
                below = ptx.select((tiles > 0) & (levels < level), levels, Int32(0))
                first, before, lower = first + WARP_THREADS, after, at_least(lower, warp_max(below))
                if first >= self.geometry.sizes.requests:
                    first, level, lower = Int32(0), lower, Int32(0)

    def _post_tile(self, request: Request, rank: Int32) -> None:
        """Heads whose keys fit in L2 together go together, with their long tiles first."""
        plan, geometry, kv_heads = self.plan, self.geometry, self.geometry.sizes.kv_heads
        row_blocks = geometry.row_blocks(request)
        key_bytes = (plan.head_dim + plan.head_dim_v) * plan.element_bytes("K")
        keys = divide(self.policy.l2_bytes, key_bytes)[0]
        fitting = at_most(at_least(divide(keys, at_least(request.keys, 1))[0], 1), kv_heads)
        group, within = divide(rank, fitting * row_blocks)
        step, head = divide(within, at_most(fitting, kv_heads - group * fitting))
        row_block = row_blocks - 1 - step
        span = geometry.tile_span(request, row_block)
        item = Item.of(geometry, request, group * fitting + head, row_block, span)
        self._post(item, Piece.whole())

    def _post(self, item: Item, piece: Piece) -> None:
        self.items.post(item, piece)
        if self.plan.tiled:
            # A ticket that is drawn early cannot go to a CTA that turns out to be free sooner.
            self.demand.wait()
            self.demand.advance()
