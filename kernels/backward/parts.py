"""How tiles are split, so that no SM is idle while the last long tiles run.

A KV head's query heads are first divided into subgroups. Each runs as if it had a KV head of its
own, so that fewer queries and sums must stay in L2 at once. A tile may also have parts, which take
its steps in turn. Each part of each subgroup is one *term* of dK and dV.

Times are in queries: that of a tile's visit to so many.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..lib.hardware import ceil_div
from .plan import TILE_KEYS, Plan

MOST_PARTS = 8
TILE_QUERIES = 128  # the time of a tile's start and end
TAIL = 0.3  # of the longest term, for which SMs are idle when there is more than one wave


class Split(NamedTuple):
    subgroups: int  # of each KV head's query heads
    tiles: int  # the last ones, with each subgroup's counted apart
    parts: int  # of each

    @property
    def relayed(self) -> int:
        """The tiles whose dK and dV have several terms."""
        return self.tiles // self.subgroups if self.subgroups * self.parts > 1 else 0


@dataclass(frozen=True)
class Work:
    ctas: int
    tiles: int
    longest: float  # the queries that a tile visits, over all its heads
    mean: float
    step: int
    relay: int  # the time in which a term passes its sums on
    in_order: bool  # whether each term waits for the one before it, or only for the first

    def time(self, terms: int) -> float:
        """An estimate. Terms that are done together hold their SMs while they wait."""
        links = terms - 1 if self.in_order else min(terms - 1, 2) + (terms - 1) / 16
        chain = self.relay * (links + 0.5 * (terms > 1))
        overhead, last_wait = TILE_QUERIES + 0.6 * chain, 0.4 * chain
        longest = max(self.longest / terms, self.step) + overhead
        shortest = max(2 * self.mean - self.longest, 0) / terms + overhead
        waves = ceil_div(self.tiles * terms, self.ctas)
        if waves == 1 or self.mean == self.longest:
            return waves * longest + last_wait
        busy = self.tiles * (self.mean + terms * overhead) / self.ctas
        return max(max(longest, waves * shortest) + last_wait, busy + TAIL * longest)


def split_of(plan: Plan, knobs: Mapping[str, int], ctas: int, window: int, *sizes: int) -> Split:
    """`rows` and `keys` are a dense request's, or all those of a packed batch."""
    requests, rows, group, keys, kv_heads = sizes
    blocks = keys // TILE_KEYS + requests if plan.packed else requests * ceil_div(keys, TILE_KEYS)
    length = rows // max(1, requests) if plan.packed else rows
    tiles, seen = blocks * kv_heads, min(length, window + TILE_KEYS if window else length)
    # Under a causal mask, the last keys are seen by ever fewer queries.
    waning = max(0, seen - TILE_KEYS) * rows / max(1, 2 * keys, 2 * rows) / max(1, length)
    mean = seen * (1 - waning * plan.causal)
    longest = seen * (1.5 if plan.packed and requests > 1 and seen == length else 1)
    costs = longest * group, mean * group, plan.tile_m, knobs["relay_queries"], plan.deterministic
    if knobs["split_last_wave"]:
        rest = tiles % ctas
        return Split(1, rest, min(range(1, MOST_PARTS + 1), key=Work(ctas, rest, *costs).time))
    fewest = ceil_div(min(length, window or length) * group, knobs["subgroup_queries"] or 2**62)
    return split_all(Work(ctas, tiles, *costs), group, fewest, knobs["least_tiles"])


def split_all(work: Work, group: int, fewest_subgroups: int, least_tiles: int) -> Split:
    """The quickest split that has no more terms than it takes to make `least_tiles`."""
    divisors = [n for n in range(max(1, min(fewest_subgroups, group)), group + 1) if not group % n]
    most = max(divisors[0], ceil_div(least_tiles, max(1, work.tiles)))
    splits = (
        Split(subgroups, work.tiles * subgroups, parts)
        for subgroups in reversed(divisors)
        for parts in range(1, min(MOST_PARTS, most // subgroups) + 1)
    )
    return min(splits, key=lambda each: work.time(each.subgroups * each.parts))
