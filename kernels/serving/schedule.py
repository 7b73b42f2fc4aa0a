"""Decides what a CTA works on, from the lengths in device memory. One warp does this.

There are two queues. The key blocks of all requests with few queries are laid end to end and cut
into equal shares, wherever the cuts fall; this work is bound by memory. The other requests are cut
into tiles of queries, longest request first; this work is bound by the tensor core. In a mixed
batch some CTAs start on each queue, so that memory and the tensor cores are busy at once.

Tiles over a long prefix are about equally long, so a last wave that is not full would leave SMs
idle. Those of that wave are split: they are cut into one share a CTA, which runs first.

Every CTA works all this out for itself, 32 requests at a time, so nothing is planned in advance.
"""

from dataclasses import dataclass
from functools import partial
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
from ..lib.integers import at_least, at_most, divide, divide_up, warp_max, warp_sum
from ..lib.memory import atomic
from .geometry import Geometry, Request, Span
from .items import Item, ItemRing, Piece
from .plan import MAX_SHARES, Plan
from .policy import NEVER, Policy
from .shares import Cut, Shares, cut_into, in_teams, pick, share_blocks

NO_LEVEL = 2**30
MOST_LANE_BLOCKS = 2.0**25  # in the shares of every 32nd request, so that 32 bits count them all
MOST_SPLIT_BLOCKS = 2.0**27  # in all tiles, if any is to be split, for the same reason
MOST_IDLE_MEMBERS = 1 / 8  # of a team, where a request's split tiles do not fill it


class Census(NamedTuple):
    """Totals over the batch."""

    share_blocks: Int32  # for one member of a team
    share_rows: Int32  # the most in one item of a share
    tiles: Int32
    tile_blocks: Float32  # an estimate
    longest: Int32  # blocks in a tile over a long prefix


class Splitting(NamedTuple):
    """Which tiles are split."""

    wave: Int32  # tiles that run at once
    saving: Float32  # the least for which a request's last wave is split, in blocks of all CTAs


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
        shares = Shares(self.geometry, self.policy, self._cut_decodes(census))
        if const_expr(not self.plan.tiled):
            shares.work(cta, lambda: Int32(MAX_SHARES), self._decode_tiles, self._post)
        elif const_expr(not self.plan.splits):
            ctas = cute.arch.grid_dim()[0]
            self._work_on_tiles(cta, Queue(self.counters.iterator + 1, census.tiles, ctas), None)
        else:
            self._work_on_both(census, shares)
        self.items.post_end()

    @cute.jit
    def refuse_uncountable(self) -> None:
        """The host cannot see the lengths, so only the kernel can stop at what overflows 32 bits.
        Another warp calls this while it waits for its first item."""
        geometry, blocks, too_long = self.geometry, Float32(0), Boolean(False)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = geometry.request(first + cute.arch.lane_idx())
            length = geometry.whole_span(request).blocks + self.policy.item_blocks
            turns = in_teams(self._decode_tiles(request), self.policy.team)[0]
            blocks += Float32(turns) * Float32(length)
            too_long |= (request.queries > 0) & (request.keys > MAX_LENGTH)
        ptx.guarded("@go trap;", too_long | (blocks > MOST_LANE_BLOCKS))

    @cute.jit
    def _work_on_both(self, census: Census, shares: Shares) -> None:
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        starters = at_most(self._share_starters(census), shares.cut.tickets)
        splitting, tiles = None, census.tiles
        if const_expr(self.plan.splits_tiles):
            splitting = self._splitting(census, ctas - starters)
            # In a single wave, the other tiles fill some of the time that the longest leave.
            filled = ptx.select(tiles <= splitting.wave, census.tile_blocks, Float32(0))
            pays = Float32(census.longest) * Float32(splitting.wave) - filled > splitting.saving
            splitting = Splitting(
                splitting.wave, ptx.select(pays, splitting.saving, Float32(Float32.inf))
            )
            if pays:
                tiles -= self._work_on_split(splitting, ctas - 1 - cta)
        share_queue = Queue(self.counters.iterator, shares.cut.tickets, starters)
        tile_queue = Queue(self.counters.iterator + 1, tiles, ctas - starters)
        for lap in cutlass.range(2, unroll=1):
            if (lap == 0) == (cta < starters):
                ticket = cta
                if lap == 1:
                    ticket = share_queue.draw()
                shares.work(ticket, share_queue.draw, self._decode_tiles, self._post)
            else:
                ticket = cta - starters
                if lap == 1:
                    ticket = tile_queue.draw()
                self._work_on_tiles(ticket, tile_queue, splitting)

    def _share_starters(self, census: Census) -> Int32:
        """CTAs that start on shares: in proportion to the work, but no more than fill memory."""
        policy, ctas = self.policy, cute.arch.grid_dim()[0]
        cost = Float32(census.share_blocks) * Float32(policy.team * policy.share_percent) * 0.01
        others = census.tile_blocks + Float32(census.tiles)  # a tile's ends take about a block
        fair = Int32(Float32(ctas) * cost * cute.arch.rcp_approx(cost + others + 1.0))
        teams = at_most(fair + policy.team, policy.share_ctas) & -policy.team
        return ptx.select(census.tiles == 0, ctas, at_least(teams, policy.team))

    def _splitting(self, census: Census, ctas: Int32) -> Splitting:
        policy = self.policy
        wave = at_least(ptx.select(ctas < policy.split_team, ctas, ctas & -policy.split_team), 1)
        part = census.tile_blocks * Float32(policy.split_percent) * 0.01
        saving = cute.arch.fmax(part, Float32(policy.split_blocks * wave))
        allowed = (census.tiles < policy.split_tiles) & (census.tile_blocks < MOST_SPLIT_BLOCKS)
        return Splitting(wave, ptx.select(allowed, saving, Float32(Float32.inf)))

    @cute.jit
    def _work_on_split(self, splitting: Splitting, ticket: Int32) -> Int32:
        """Take one share of the tiles that are split. Returns how many of those there are."""
        geometry, policy, ctas = self.geometry, self.policy, cute.arch.grid_dim()[0]
        tiles_of = partial(self._split_tiles, splitting)
        team = 2 * ptx.select(splitting.wave < policy.split_team, Int32(1), policy.split_team)
        tiles, blocks, too_idle = Int32(0), Int32(0), Boolean(True)
        while too_idle:
            team, tiles, blocks, needed = team >> 1, Int32(0), Int32(0), Int32(0)
            for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
                request = geometry.request(first + cute.arch.lane_idx())
                own = tiles_of(request)
                tiles += own
                blocks += share_blocks(geometry, policy, request, own, team)
                needed += share_blocks(geometry, policy, request, own, Int32(1))
            blocks = warp_sum(blocks)
            used = Float32(blocks) * Float32(team) * (1 - MOST_IDLE_MEMBERS)
            too_idle = used > Float32(warp_sum(needed))
        size = divide_up(blocks, in_teams(splitting.wave, team)[0])
        size = at_least(size, policy.least_split_blocks)
        scratch = Int32(self.plan.tile_m), self._decode_rows, MAX_SHARES - ctas
        shares = Shares(geometry, policy, cut_into(size, blocks, team, *scratch, policy.merge_rows))
        tiles = warp_sum(tiles)
        shares.work(ticket, lambda: Int32(MAX_SHARES), tiles_of, self._post)
        return tiles

    @property
    def _decode_rows(self) -> Int32:
        """Of scratch memory. Split tiles have as many again."""
        return cute.arch.grid_dim()[0] * (2 * self.plan.tile_m)

    def _is_decode(self, request: Request) -> Boolean:
        if not (self.plan.tiled and self.plan.splits):
            return Boolean(self.plan.splits)
        return request.queries <= MAX_DECODE_QUERIES

    def _all_tiles(self, request: Request) -> Int32:
        return self.geometry.sizes.kv_heads * self.geometry.row_blocks(request)

    def _decode_tiles(self, request: Request) -> Int32:
        return ptx.select(self._is_decode(request), self._all_tiles(request), Int32(0))

    def _tiles(self, request: Request) -> Int32:
        return ptx.select(self._is_decode(request), Int32(0), self._all_tiles(request))

    def _prefix_blocks(self, request: Request) -> Int32:
        """The length of a request's tiles if it has a long prefix, and else 0."""
        long = Float32(request.keys) >= Float32(request.queries) * Float32(self.policy.split_prefix)
        blocks = self.geometry.whole_span(request).blocks
        return ptx.select(long & ~self._is_decode(request), blocks, Int32(0))

    def _split_tiles(self, splitting: Splitting | None, request: Request) -> Int32:
        if splitting is None:
            return Int32(0)
        rest = divide(self._all_tiles(request), splitting.wave)[1]
        idle = Float32(splitting.wave - rest) * Float32(self._prefix_blocks(request))
        return ptx.select(idle > splitting.saving, rest, Int32(0))

    def _last_span(self, request: Request) -> Span:
        return self.geometry.tile_span(request, self.geometry.row_blocks(request) - 1)

    def _level(self, request: Request) -> Int32:
        """Rises with the length of a request's longest tile, in four steps an octave."""
        return Float32(self._last_span(request).blocks).bitcast(Int32) >> 21

    @cute.jit
    def _census(self) -> Census:
        plan, geometry, policy = self.plan, self.geometry, self.policy
        blocks, queries, tiles, tile_blocks = Int32(0), Int32(1), Int32(0), Float32(0)
        longest = Int32(0)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = geometry.request(first + cute.arch.lane_idx())
            decodes = self._decode_tiles(request)
            blocks += share_blocks(geometry, policy, request, decodes, policy.team)
            queries = at_least(queries, request.queries * Int32(self._is_decode(request)))
            if const_expr(plan.tiled):
                ends = (
                    geometry.tile_span(request, Int32(0)).blocks + self._last_span(request).blocks
                )
                tiles += self._tiles(request)
                tile_blocks += Float32(self._tiles(request)) * Float32(ends) * 0.5
                longest = at_least(longest, self._prefix_blocks(request))
        rows = at_most(warp_max(queries), plan.tile_queries) * plan.group
        if const_expr(plan.tiled):
            tiles, tile_blocks = warp_sum(tiles), cute.arch.warp_reduction(tile_blocks, add)
            longest = warp_max(longest)
        return Census(warp_sum(blocks), rows, tiles, tile_blocks, longest)

    def _cut_decodes(self, census: Census) -> Cut:
        """One share for each CTA that starts on them. In a mixed batch they may be shorter, so
        that the rest can fill the gaps between tiles."""
        policy, blocks, ctas = self.policy, census.share_blocks, cute.arch.grid_dim()[0]
        merge_rows, takers = policy.merge_rows, ctas
        if self.plan.tiled:
            takers = ptx.select(policy.most_blocks == 0, self._share_starters(census), ctas)
        size = divide_up(blocks, at_least(in_teams(takers, policy.team)[0], 1))
        if self.plan.tiled:
            most = at_most(divide(self._decode_rows, 2 * census.share_rows)[0], MAX_SHARES - ctas)
            shortest = divide_up(blocks, in_teams(most, policy.team)[0])
            wanted = at_least(at_most(size, policy.most_blocks), shortest)
            drawn = (census.tiles > 0) & (policy.most_blocks > 0)
            size = ptx.select(drawn, wanted, size)
            merge_rows = ptx.select(drawn, Int32(NEVER), merge_rows)  # they end at all times
        size = at_least(size, policy.least_blocks)
        return cut_into(
            size, blocks, policy.team, census.share_rows, Int32(0), Int32(0), merge_rows
        )

    @cute.jit
    def _work_on_tiles(self, ticket: Int32, queue: Queue, splitting: Splitting | None) -> None:
        """Each pass over the batch takes the requests of one level, and finds the next level."""
        first, before, level, lower = Int32(0), Int32(0), Int32(NO_LEVEL), Int32(0)
        while ticket < queue.tickets:
            requests = self.geometry.request(first + cute.arch.lane_idx())
            tiles = self._tiles(requests) - self._split_tiles(splitting, requests)
            levels = self._level(requests)
            weights = ptx.select(levels == level, tiles, Int32(0))
            after = before + warp_sum(weights)
            if ticket < after:
                self._post_tile(*pick(requests, weights, ticket - before), splitting)
                ticket = queue.draw()
            else:
                below = ptx.select((tiles > 0) & (levels < level), levels, Int32(0))
                first, before, lower = first + WARP_THREADS, after, at_least(lower, warp_max(below))
                if first >= self.geometry.sizes.requests:
                    first, level, lower = Int32(0), lower, Int32(0)

    def _post_tile(self, request: Request, rank: Int32, splitting: Splitting | None) -> None:
        """Heads whose keys fit in L2 together go together, with their long tiles first. If the last
        tiles are split, the heads go one by one, as the shares count them."""
        geometry, kv_heads = self.geometry, self.geometry.sizes.kv_heads
        row_blocks = geometry.row_blocks(request)
        fitting = divide(self.policy.l2_keys, at_least(request.keys, 1))[0]
        most = ptx.select(self._split_tiles(splitting, request) > 0, Int32(1), kv_heads)
        fitting = at_most(at_least(fitting, 1), most)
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
