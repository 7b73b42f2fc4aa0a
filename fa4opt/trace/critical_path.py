"""The chain of work and waits that sets the length of a CTA, followed back from its end.

Probes see who waits, and not who ends the wait, so that is inferred: a load ends a wait for data,
a role that computes frees a slot, and another warp that is at work opens a named barrier, or a
ring that their own role fills.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fa4opt.binary.program import other_side
from fa4opt.core.records import Record
from fa4opt.trace.lanes import OPEN_BARRIER_CYCLES
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import Kind, Warp

MEMORY, TENSOR = "memory", "tensor core"
BLOCKED_CYCLES = 2 * OPEN_BARRIER_CYCLES  # a shorter wait is the cost of looking, and holds nobody
FLIGHT_CYCLES = 1500  # an older load has probably arrived, unless memory is busy
MAX_SPANS = 60_000  # of each lane, from the CTA's end
SHARE_SPANS = 12_000  # as many are enough for the path's shares


class Segment(NamedTuple):
    lane: str  # or MEMORY or TENSOR
    role: str
    phase: str
    start: int  # cycles from the CTA's entry
    end: int


class PathShare(Record):
    who: str  # a role, "memory" or "tensor core"
    phase: str
    share: float  # of the path


class _Lane:
    def __init__(self, warp: Warp) -> None:
        self.name, self.role = warp.name, warp.role.name
        self.computes = any(stretch.computes for stretch in warp.role.stretches)
        self.kinds = [warp.kinds[key] for key in warp.spans["key"].tolist()]
        self.starts = warp.spans["start"].tolist()
        self.ends = (warp.spans["start"] + warp.spans["cycles"]).tolist()
        self.visits: dict[str, list[int]] = {}  # the spans of each wait, by its name
        for index, kind in enumerate(self.kinds):
            if kind.site:
                self.visits.setdefault(kind.name, []).append(index)

    def at(self, time: int) -> int | None:
        """The span that the cycle just before `time` lies in."""
        index = bisect_left(self.starts, time) - 1
        return index if index >= 0 and time <= self.ends[index] else None

    def working_since(self, time: int) -> int | None:
        """The start of what it did just then, unless it was held up by another role itself."""
        if (index := self.at(time)) is None:
            return None
        held = self.kinds[index].wait in ("mbarrier", "barrier")
        long = self.ends[index] - self.starts[index] > BLOCKED_CYCLES
        return None if held and long else self.starts[index]


def critical_path(trace: Trace, cta: int, spans: int = MAX_SPANS) -> list[Segment]:
    """In order of time, from the first launch's events."""
    lanes = list(map(_Lane, trace.only(np.array([cta])).warps()))
    workers = [lane for lane in lanes if lane.computes and lane.kinds]
    if not workers:
        return []
    lane = max(workers, key=lambda each: each.ends[-1])
    earliest = lane.starts[-min(spans, len(lane.starts))]
    return list(_walk_back(lanes, lane, earliest))[::-1]


def _walk_back(lanes: list[_Lane], lane: _Lane, earliest: int) -> Iterator[Segment]:
    time = lane.ends[-1]
    while time > earliest and (index := lane.at(time)) is not None:
        kind, start = lane.kinds[index], lane.starts[index]
        blocked = time - start > BLOCKED_CYCLES
        work = kind.stretch.work if kind.stretch else None
        if kind.wait == "product":
            yield Segment(TENSOR, TENSOR, kind.name.removeprefix("wait "), start, time)
        elif work and work.tensor and (issued := start + work.unhindered) < time:
            # What takes longer than issuing is spent blocked on the tensor core.
            yield Segment(TENSOR, TENSOR, kind.name, issued, time)
            start = issued
        elif blocked and kind.wait == "mbarrier" and (load := _load_for(lanes, lane, index, time)):
            yield Segment(MEMORY, MEMORY, kind.name.removeprefix("wait "), load[1], time)
            lane, start = load
        elif blocked and (other := _releaser(lanes, lane, kind, time)):
            lane, start = other, time
        else:
            yield Segment(lane.name, lane.role, kind.name, start, time)
        time = start


def _load_for(lanes: list[_Lane], lane: _Lane, index: int, time: int) -> tuple[_Lane, int] | None:
    """Who asked for the data of that wait, and when. The nth load fills the nth wait's slot."""
    name = lane.kinds[index].name
    for loader in lanes:
        slots = loader.visits.get(f"{name} slot", [])
        if slots and loader.role != lane.role and 0 <= len(slots) - len(lane.visits[name]) <= 1:
            asked = loader.ends[slots[bisect_left(lane.visits[name], index)] + 1]
            # A wait that follows products also lasts while those do, even if its data is there.
            excused = BLOCKED_CYCLES + lane.kinds[index - 1].tensor
            late = time - asked < FLIGHT_CYCLES or time - lane.starts[index] > excused
            return (loader, asked) if asked < time and late else None
    return None


def _releaser(lanes: list[_Lane], lane: _Lane, kind: Kind, time: int) -> _Lane | None:
    """Of the lanes that could have ended that wait, the one whose step began last."""
    if kind.wait == "barrier" or (kind.wait and other_side(kind.name) in lane.visits):
        able = [other for other in lanes if other is not lane and other.computes == lane.computes]
    elif kind.wait == "mbarrier" and not lane.computes and "slot" in kind.name:
        able = [other for other in lanes if other.computes]
    else:
        return None
    since = {other: start for other in able if (start := other.working_since(time)) is not None}
    return max(since, key=since.__getitem__, default=None)


def path_shares(trace: Trace) -> tuple[PathShare, ...]:
    """Of the sampled CTA that ends last, the largest first."""
    if trace.header.level == "grid":
        return ()
    ctas = trace.sampled_ctas()
    spent: Counter[tuple[str, str]] = Counter()
    for each in critical_path(trace, int(ctas[trace.ctas["end_ns"][ctas].argmax()]), SHARE_SPANS):
        spent[each.role, each.phase] += each.end - each.start
    total = max(1, spent.total())
    return tuple(
        PathShare(who=who, phase=phase, share=round(cycles / total, 4))
        for (who, phase), cycles in spent.most_common()
    )
