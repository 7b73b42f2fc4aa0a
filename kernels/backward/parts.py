"""How tiles are split, so that no SM is idle while the last long tiles run.

A KV head's query heads are first divided into subgroups. Each runs as if it had a KV head of its
own, so that fewer queries and sums must stay in L2 at once. Where that is not enough, a tile has
parts, which take its steps in turn.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..lib.hardware import ceil_div
from .plan import TILE_KEYS

MOST_PARTS = 8
RELAY_QUERIES = 200  # passing a part's sums on takes about as long as visiting this many


class Split(NamedTuple):
    subgroups: int  # of each KV head's query heads
    tiles: int  # the last ones, with each subgroup's counted apart
    parts: int  # of each

    @property
    def relayed(self) -> int:
        """The tiles whose dK and dV have several terms."""
        return self.tiles // self.subgroups if self.subgroups * self.parts > 1 else 0


def split_of(knobs: Mapping[str, int], ctas: int, window: int, packed: bool, *sizes: int) -> Split:
    """`rows` and `keys` are a dense request's, or all those of a packed batch."""
    requests, rows, group, keys, kv_heads = sizes
    blocks = keys // TILE_KEYS + requests if packed else requests * ceil_div(keys, TILE_KEYS)
    length = rows // max(1, requests) if packed else rows
    tiles, queries = blocks * kv_heads, min(length, window or length) * group
    if knobs["split_last_wave"]:
        return split_last_wave(tiles, queries, ctas)
    most = knobs["subgroup_queries"] or queries
    return split_all(tiles, queries, group, knobs["least_tiles"], most)


def split_all(tiles: int, queries: int, group: int, least_tiles: int, most_queries: int) -> Split:
    """The fewest subgroups and parts that make `least_tiles`, while more still save time. A long
    tile visits `queries` over all its heads, which subgroups bring down to `most_queries`."""

    def wants_more(count: int) -> bool:
        return tiles * count < least_tiles and 2 * count * count * RELAY_QUERIES <= queries

    divisors = (count for count in range(1, group + 1) if group % count == 0)
    enough = (n for n in divisors if queries <= n * most_queries and not wants_more(n))
    subgroups, parts = next(enough, group), 1
    while 2 * subgroups * parts <= MOST_PARTS and wants_more(subgroups * parts):
        parts *= 2
    return Split(subgroups, tiles * subgroups, parts)


def split_last_wave(tiles: int, queries: int, ctas: int) -> Split:
    """Where all tiles are equally long, only the last wave leaves SMs idle."""
    rest = tiles % ctas

    def time(parts: int) -> float:
        waves = ceil_div(rest * parts, ctas)
        relays = parts + 2 * waves if parts > 1 else 0
        return waves * queries / parts + relays * RELAY_QUERIES

    return Split(1, rest, min(range(1, MOST_PARTS + 1), key=time))
