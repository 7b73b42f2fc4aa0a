"""Names the spans of a trace: each wait, and each stretch of work between two waits."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from fa4opt.binary.program import ENTRY, EXIT, Role, Site, Stretch
from fa4opt.trace.tables import Column, Table

# A span's key is its two sites as the digits of one number, or WAIT plus the site of a wait.
WAIT = 256 * 256
KEYS = WAIT + 256
UNKNOWN_PHASE = "running"  # a stretch that ends in dropped records
Sites = TypeVar("Sites", int, Column)


def stretch_key(start: Sites, end: Sites) -> Sites:
    return 256 * start + end


def in_code_order(keys: Collection[int], first: int = ENTRY) -> list[int]:
    """From the site `first` on: each wait, and then the stretches that start at it."""

    def place(key: int) -> tuple[int, bool]:
        return ((key // 256 if key < WAIT else key) - first) % 256, key < WAIT

    return sorted(keys, key=place)


class Kind(NamedTuple):
    """A wait, or a stretch of work that is made of `hops` between neighbouring waits."""

    name: str = UNKNOWN_PHASE
    site: Site | None = None
    stretch: Stretch | None = None
    hops: tuple[Stretch, ...] = ()

    @property
    def wait(self) -> str | None:
        return self.site.kind if self.site else None

    @property
    def does(self) -> tuple[str, ...]:
        return self.stretch.does if self.stretch else ()

    @property
    def tensor(self) -> float:
        return self.stretch.work.tensor if self.stretch else 0


def kinds_of(role: Role, probed: Collection[int]) -> defaultdict[int, Kind]:
    """By key. A stretch runs on through waits that have no probe, by its shortest way."""
    kinds = defaultdict(Kind, {WAIT + site.id: Kind(site.name, site) for site in role.waits})
    for start in (ENTRY, *probed):
        ways: list[tuple[Stretch, ...]] = [(s,) for s in role.stretches if s.start == start]
        ends = set()
        while ways:
            hops = min(ways, key=lambda way: sum(hop.work.instructions for hop in way))
            ends.add(end := hops[-1].end)
            if end in probed or end == EXIT:
                whole = reduce(Stretch.then, hops)
                kinds[stretch_key(start, end)] = Kind(whole.phase, None, whole, hops)
            else:
                ways += ((*hops, on) for on in role.stretches if on.start == end)
            ways = [way for way in ways if way[-1].end not in ends]
    return kinds


class Warp(NamedTuple):
    """One recorded warp, which stands for those of its warpgroup that share its role."""

    number: int
    name: str
    role: Role
    kinds: defaultdict[int, Kind]
    spans: Table  # `cta`, `key`, `start` and `cycles`, by CTA and in order of time

    def each(self, of: Callable[[Kind], object], dtype: type = bool) -> Column:
        """What a function of its kind gives for each span."""
        by_key: Column = np.zeros(KEYS, dtype)
        by_key[list(self.kinds)] = [of(kind) for kind in self.kinds.values()]
        return by_key[self.spans["key"]]


def spans_of(events: Table, warp: int) -> Table:
    """Each of that warp's events is a wait, and a stretch leads from it to the next."""
    own = events["warp"] == warp  # these masks have long runs, which numpy copies whole
    cta, site, start, cycles = (events[name][own] for name in ("cta", "site", "start", "cycles"))
    both = np.empty(2 * len(site), np.int64)
    real = np.stack([(site != ENTRY) & (site != EXIT), site != EXIT], axis=1).ravel()

    def in_turn(waits: Column, stretches: Column) -> Column:
        both[0::2], both[1::2] = waits, stretches
        return both[real]

    end = start + cycles
    return {
        "cta": in_turn(cta, cta),
        "key": in_turn(WAIT + site, stretch_key(site, np.roll(site, -1))),
        "start": in_turn(start, end),
        "cycles": in_turn(cycles, np.maximum(0, np.roll(start, -1) - end)),
    }
