"""Names the spans of a trace: each wait, and each stretch of work between two waits."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fa4opt.binary.program import ENTRY, EXIT, Role, Stretch
from fa4opt.trace.model import Column, Table, Trace, take

UNKNOWN_PHASE = "running"  # a stretch that ends in dropped records


@dataclass(frozen=True)
class Kind:
    """A wait, when both ends are its site, or the stretch between two sites."""

    name: str
    waiting: bool
    stretch: Stretch | None = None


def wait_key(site: Column | int) -> Column | int:
    return 256 * 256 + site


def stretch_key(start: Column | int, end: Column | int) -> Column | int:
    return 256 * start + end


KEYS = 256 * 256 + 256


def kinds_of(role: Role, probed: Collection[int]) -> dict[int, Kind]:
    """A stretch runs on through waits that have no probe, by its shortest way."""
    kinds = {int(wait_key(site.id)): Kind(site.name, True) for site in role.waits}
    for start in (ENTRY, *probed):
        ways = [stretch for stretch in role.stretches if stretch.start == start]
        reached = set()
        while ways:
            way = min(ways, key=lambda stretch: stretch.work.instructions)
            reached.add(way.end)
            if way.end in probed or way.end == EXIT:
                kinds[int(stretch_key(start, way.end))] = Kind(way.phase, False, way)
            else:
                ways += (way.then(on) for on in role.stretches if on.start == way.end)
            ways = [each for each in ways if each.end not in reached]
    return kinds


def kind_at(kinds: dict[int, Kind], key: int) -> Kind:
    return kinds.get(key) or Kind(UNKNOWN_PHASE, False)


def lane_spans(trace: Trace, warp: int, ctas: Column | None = None) -> Table:
    """`cta`, `key`, `start` and `cycles` of one warp's spans, in order of time."""
    events = trace.events
    wanted = events["warp"] == warp
    rows = take(events, wanted if ctas is None else wanted & np.isin(events["cta"], ctas))
    site, end = rows["site"], rows["start"] + rows["cycles"]

    def interleave(waits: Column | int, stretches: Column | int) -> Column:
        return np.stack([waits, stretches], axis=1).ravel()

    spans = {
        "cta": np.repeat(rows["cta"], 2),
        "key": interleave(wait_key(site), stretch_key(site, np.roll(site, -1))),
        "start": interleave(rows["start"], end),
        "cycles": interleave(rows["cycles"], np.maximum(0, np.roll(rows["start"], -1) - end)),
    }
    real = np.stack([(site != ENTRY) & (site != EXIT), site != EXIT], axis=1).ravel()
    return {name: column[real] for name, column in spans.items()}  # few rows drop out
