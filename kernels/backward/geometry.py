"""Where things lie: a request in the tensors, a chunk in the scratch memory, and who meets whom.

A tile is 128 keys of one KV head. It visits every chunk of queries that sees any of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from ..lib import ptx
from ..lib.integers import address_of, divide, divide_up
from .plan import FIRST_CHUNK, TILE_KEYS, Chunks, Plan


class Splits(NamedTuple):
    """The last tiles, which have a ticket for each of their parts."""

    sums: Int64  # the addresses through which subgroups and parts add up dK and dV
    counters: Int64
    subgroups: Int32
    tiles: Int32
    parts: Int32

    def part(self, ticket: Int32) -> "Part":
        """`ticket` counts from the first split tile's, and is negative for a whole tile."""
        tile, number = divide(cute.max(ticket, Int32(0)), self.parts)
        return Part(number, ptx.select(ticket < 0, Int32(1), self.parts), tile)


class Part(NamedTuple):
    """It takes a tile's step `number`, and every `count`th after that."""

    number: Int32
    count: Int32
    tile: Int32  # among the split ones


class Sizes(NamedTuple):
    """The run-time part of the workload."""

    requests: Int32
    heads: Int32
    kv_heads: Int32  # each subgroup counts as one
    group: Int32  # query heads to a KV head
    inverse_group: Uint32  # 2^32 / group, rounded up
    subgroups: Int32  # that share a head of K and V
    query_rows: Int32  # of the tensors: one request's if dense, and all requests' if packed
    key_rows: Int32
    head_chunks: Int32  # that the scratch memory holds for each head
    window: Int32
    query_starts: Any  # None if dense
    key_starts: Any
    added: Any = None  # by a kernel that builds on this one


class Scratch(NamedTuple):
    """Addresses of what passes between the launches, and between the CTAs."""

    statistics: Int64
    sums: Int64
    counters: Int64

    def counter(self, word: Int32 | int) -> Int64:
        return self.counters + 4 * Int64(word)

    def visits(self, chunk: Int32) -> Int64:
        """The count of the tiles that have added to this chunk's dQ."""
        return self.counter(FIRST_CHUNK + chunk)


class Request(NamedTuple):
    number: Int32
    query_start: Int32
    queries: Int32
    key_start: Int32
    keys: Int32

    @property
    def shift(self) -> Int32:
        """Under the causal mask, query `i` sees the keys up to `i + shift`."""
        return self.keys - self.queries


class Place(NamedTuple):
    """A block of keys of a KV head, or a block of queries of a query head."""

    request: Request
    head: Int32
    block: Int32
    part: Any = None  # a tile's `Part`, if the plan has them

    @property
    def lane(self) -> Int32:
        """For work at a tile's end. A block has no sign bit, but the compiler cannot tell. It would
        otherwise hold the lane's addresses through the main loop, which has no spare register."""
        return cute.arch.lane_idx() ^ (self.block >> 31)


@dataclass(frozen=True)
class Layout:
    """A packed request's blocks begin at slot `start // block_rows + number`.

    That leaves at most one slot spare for each request, and takes no sum over the requests.
    """

    plan: Chunks
    sizes: Sizes

    def request(self, number: Int32) -> Request:
        sizes = self.sizes
        if not self.plan.packed:
            return Request(number, Int32(0), sizes.query_rows, Int32(0), sizes.key_rows)
        fields = []
        for starts in (sizes.query_starts, sizes.key_starts):
            start, end = (cute.arch.make_warp_uniform(starts[number + i]) for i in (0, 1))
            fields += [start, end - start]
        return Request(number, *fields)

    def first_slot(self, starts: cute.Tensor, block_rows: int, number: Int32) -> Int32:
        return divide(cute.arch.make_warp_uniform(starts[number]), block_rows)[0] + number

    @cute.jit
    def owner(self, starts: cute.Tensor, block_rows: Any, slot: Int32) -> Int32:
        """The packed request that has this slot. The warp tries 32 requests at a time."""
        low, span, lane = Int32(0), self.sizes.requests, cute.arch.lane_idx()
        while span > 1:
            span = divide_up(span, 32)
            number = low + lane * span
            start = starts[cute.min(number, self.sizes.requests)]
            before = (number < self.sizes.requests) & (
                divide(start, block_rows)[0] + number <= slot
            )
            low += cute.arch.popc(cute.arch.vote_ballot_sync(before & (lane > 0))) * span
        return low

    def chunk(self, request: Request, head: Int32, block: Int32) -> Int32:
        tile_m = self.plan.tile_m
        if self.plan.packed:
            first = divide(request.query_start, tile_m)[0] + request.number
        else:
            first = request.number * divide_up(request.queries, tile_m)
        return head * self.sizes.head_chunks + first + block

    def row_address(self, tensor: cute.Tensor, request: Request, row: Int32, head: Int32) -> Int64:
        """`row` counts from the tensor's first if it is packed, and else from the request's."""
        place = (row, head) if self.plan.packed else (request.number, row, head)
        return address_of(tensor, *place)


class Visit(NamedTuple):
    """One step of a tile."""

    head: Int32
    block: Int32


@dataclass(frozen=True)
class Geometry(Layout):
    plan: Plan

    @property
    def group(self) -> Int32 | int:
        return self.sizes.group if self.plan.grouped else 1

    def kv_head(self, tile: Place) -> tuple[Int32, Int32]:
        """A tile's head in K and V, and its subgroup."""
        if not self.plan.has_subgroups:
            return tile.head, Int32(0)
        return divide(tile.head, self.sizes.subgroups)

    def steps(self, tile: Place) -> Int32:
        first, end = self._query_blocks(tile)
        steps = cute.max(end - first, Int32(0)) * self.group
        return steps if tile.part is None else divide_up(steps - tile.part.number, tile.part.count)

    def visit(self, tile: Place, step: Int32) -> Visit:
        """Queries run from last to first. Each tile then follows the one before it, in step."""
        if tile.part is not None:
            step = tile.part.number + step * tile.part.count
        done = step
        if self.plan.grouped:
            done = ptx.pure(
                "mul.hi.u32 {$w0}, {$r0}, {$r1};", Int32, step, self.sizes.inverse_group
            )
        if self.plan.has_subgroups:
            done = ptx.select(self.group == 1, step, done)  # its inverse has 33 bits
        head = (tile.head - done) * self.group + step
        return Visit(head, self._query_blocks(tile)[1] - 1 - done)

    def first_visitor(self, request: Request, block: Int32) -> Int32:
        """The first block of keys that a block of queries sees, if it sees any."""
        if not self.plan.windowed:
            return Int32(0)
        key = block * self.plan.tile_m + request.shift - (self.sizes.window - 1)
        return divide(cute.max(key, Int32(0)), TILE_KEYS)[0]

    def earlier_visitors(self, tile: Place, block: Int32) -> Int32:
        """The tiles that visit a block of queries before this one does."""
        return tile.block - self.first_visitor(tile.request, block)

    def visitors(self, chunk: Place) -> Int32:
        request, block, keys = chunk.request, chunk.block, chunk.request.keys
        if self.plan.causal:
            keys = cute.min((block + 1) * self.plan.tile_m, request.queries) + request.shift
        return divide_up(cute.max(keys, Int32(0)), TILE_KEYS) - self.first_visitor(request, block)

    def _query_blocks(self, tile: Place) -> tuple[Int32, Int32]:
        """The first block of queries that sees the tile, and the one after the last."""
        plan, request, key = self.plan, tile.request, tile.block * TILE_KEYS
        first, end = Int32(0), request.queries
        if plan.causal:
            first = cute.max(key - request.shift, first)
        if plan.windowed:
            past = key + (TILE_KEYS - 1) - request.shift
            # The window may be 2^30 keys long, so the sum is kept from overflowing.
            end = ptx.select(past < end - self.sizes.window, past + self.sizes.window, end)
            end = cute.max(end, Int32(0))
        return divide(first, plan.tile_m)[0], divide_up(end, plan.tile_m)
