"""Where things lie: the requests of a batch, and the keys that a run of queries can see."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr

from ..lib import ptx
from ..lib.hardware import WARP_THREADS
from ..lib.integers import at_least, at_most, divide, divide_up
from .plan import Plan

SECTOR_WORDS = 8
MOST_PREFETCHED = 1024  # requests; L1 is small beside this much shared memory


class Sizes(NamedTuple):
    """What the host knows of a batch."""

    requests: Int32
    kv_heads: Int32
    query_rows: Int32  # Q's length
    key_rows: Int32  # K's length; with pages, the page size
    max_keys: Int32  # the most that K, or a row of the page table, has room for
    window: Int32


class Indices(NamedTuple):
    """The batch's int32 tensors. Those that its layout does not have are None."""

    query_starts: Any
    key_starts: Any
    key_lengths: Any
    page_table: Any


class Request(NamedTuple):
    number: Int32
    query_start: Int32
    queries: Int32
    key_start: Int32
    keys: Int32


class Span(NamedTuple):
    """A run of key blocks. Block `i` starts at key `origin + i * tile_n`."""

    origin: Int32
    blocks: Int32


@dataclass(frozen=True)
class Geometry:
    plan: Plan
    sizes: Sizes
    indices: Indices

    def request(self, number: Int32) -> Request:
        """Each lane may ask for another. One past the end of the batch has no queries.

        A request is cut down to what its tensors hold, and has nothing if its start is negative.
        """
        sizes, indices, zero = self.sizes, self.indices, Int32(0)
        index = at_most(number, sizes.requests - 1)
        start = indices.query_starts[index]
        end = at_least(at_most(indices.query_starts[index + 1], sizes.query_rows), start)
        queries = ptx.select((number < sizes.requests) & (start >= 0), end - start, zero)
        key_start = zero if self.plan.paged else indices.key_starts[index]
        room = ptx.select(key_start >= 0, sizes.max_keys - key_start, zero)
        keys = at_least(at_most(indices.key_lengths[index], room), 0)
        return Request(number, start, queries, key_start, keys)

    @cute.jit
    def prefetch(self) -> None:
        """Bring the later requests into L1, while the scheduler waits for the first 32."""
        first = WARP_THREADS + SECTOR_WORDS * cute.arch.lane_idx()
        end, indices = at_most(self.sizes.requests, MOST_PREFETCHED), self.indices
        for number in cutlass.range(first, end, SECTOR_WORDS * WARP_THREADS, unroll=1):
            for each in (indices.query_starts, indices.key_starts, indices.key_lengths):
                if const_expr(each is not None):
                    address = each.iterator.toint() + Int64(4 * number)
                    ptx.run("prefetch.global.L1 [{$r0}];", address)

    def keys_seen(self, request: Request, query: Int32) -> Int32:
        """The causal mask is aligned bottom-right: a request's last query sees all its keys."""
        if not self.plan.causal:
            return request.keys
        return request.keys - (request.queries - 1 - query)

    def first_key(self, seen: Int32) -> Int32:
        """The first key in the window of a query that sees up to key `seen`."""
        return at_least(seen - self.sizes.window, 0) if self.plan.windowed else Int32(0)

    def span(self, request: Request, first: Int32, last: Int32) -> Span:
        """The blocks that hold all the keys that queries `first` to `last` can see.

        Queries that see no key still get one block, wholly masked, so their zeros are written.
        """
        start = self.first_key(self.keys_seen(request, first))
        origin = start - divide(start, self.plan.key_alignment)[1]
        keys = at_least(self.keys_seen(request, last) - origin, 1)
        return Span(origin, divide_up(keys, self.plan.tile_n))

    def whole_span(self, request: Request) -> Span:
        return self.span(request, Int32(0), request.queries - 1)

    def tile_span(self, request: Request, row_block: Int32) -> Span:
        first = row_block * self.plan.tile_queries
        last = at_most(first + self.plan.tile_queries, request.queries) - 1
        return self.span(request, first, last)

    def row_blocks(self, request: Request) -> Int32:
        """The tiles that a request has for each KV head."""
        return divide_up(request.queries, self.plan.tile_queries)
