"""Where a tile lies: the sizes of a call, a tile's place in it, and the keys that it visits.

A strip is the 64 queries of one consumer. With the `strips` knob, each has its own range of keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from ..lib import ptx
from ..lib.hardware import WARP_ROWS, WARPGROUP_ROWS
from ..lib.integers import divide_up
from .plan import Plan


class Sizes(NamedTuple):
    """The run-time part of the workload."""

    seqlen_q: Int32
    seqlen_k: Int32
    heads: Int32
    heads_per_kv: Int32
    query_blocks: Int32  # a head
    all_heads: Int32  # batch x heads
    group_heads: Int32  # heads that `lpt` works on together


class Tile(NamedTuple):
    id: Int32  # (batch x heads + head) x query_blocks + query_block, or -1 after the last tile
    query_block: Int32
    head: Int32
    batch: Int32
    key_blocks: Int32


@dataclass(frozen=True)
class Queries:
    """The rows of a consumer's `own_part` of a tile, as queries of their head."""

    plan: Plan
    sizes: Sizes
    part: Tile

    def top(self, warp: Int32) -> Int32:
        return top_query(self.plan, self.part, warp)

    def end(self, query: Int32) -> Int32:
        """The causal mask is aligned bottom-right: the last query sees every key."""
        if not self.plan.causal:
            return self.sizes.seqlen_k
        return self.sizes.seqlen_k - cute.max(self.sizes.seqlen_q - 1 - query, Int32(0))


def count_key_blocks(plan: Plan, sizes: Sizes, query_block: Int32) -> Int32:
    if not plan.strips:
        return _blocks_for(plan, sizes, (query_block + 1) * plan.tile_m)
    end = _first_strip(plan, sizes, query_block) + plan.cluster * plan.consumers
    return _blocks_for(plan, sizes, end * WARPGROUP_ROWS)


def strip_of(plan: Plan, sizes: Sizes, query_block: Int32, consumer: Int32 | int) -> Int32:
    """A consumer's strip, counted within its head. It may lie outside the queries.

    A cluster's CTAs take its strips in the order 0, 1, 1, 0, which gives both as many keys.
    """
    place = consumer if plan.cluster == 1 else 2 * consumer + ((query_block ^ consumer) & 1)
    return _first_strip(plan, sizes, query_block) + place


def own_part(plan: Plan, sizes: Sizes, tile: Tile, consumer: Int32) -> Tile:
    """What a consumer works on. With `strips`, that is a tile whose `query_block` counts strips.
    It has only the key blocks that the strip sees, and none if the strip holds no query."""
    if not plan.strips:
        return tile
    strip = strip_of(plan, sizes, tile.query_block, consumer)
    real = Uint32(strip) < Uint32(_count_strips(sizes))
    blocks = _blocks_for(plan, sizes, (strip + 1) * WARPGROUP_ROWS)
    return tile._replace(query_block=strip, key_blocks=ptx.select(real, blocks, Int32(0)))


def top_query(plan: Plan, part: Tile, warp: Int32) -> Int32:
    """The first of the 16 queries of consumer warp `warp`, in its `own_part` of a tile."""
    return part.query_block * plan.q_rows + warp_in_part(plan, warp) * WARP_ROWS


def warp_in_part(plan: Plan, warp: Int32) -> Int32:
    return warp & 3 if plan.strips else warp


def _blocks_for(plan: Plan, sizes: Sizes, end: Int32) -> Int32:
    """The key blocks that the queries before `end` need."""
    keys = sizes.seqlen_k
    if plan.causal:
        rows_below = cute.max(sizes.seqlen_q - end, Int32(0))
        # A tile that sees no key still runs one block, wholly masked, to write its zeros.
        keys = cute.max(keys - rows_below, Int32(1))
    return divide_up(keys, plan.tile_n)


def _count_strips(sizes: Sizes) -> Int32:
    return divide_up(sizes.seqlen_q, WARPGROUP_ROWS)


def _first_strip(plan: Plan, sizes: Sizes, query_block: Int32) -> Int32:
    """Of the tile, or of its cluster. Under a causal mask, the last tile ends with the last strip.
    Spare strips then fall in the first tile, which is the shortest."""
    first = (query_block & -plan.cluster) * plan.consumers
    if plan.causal:
        first -= sizes.query_blocks * plan.consumers - _count_strips(sizes)
    return first
