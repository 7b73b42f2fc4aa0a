"""The rows of an SM's timeline: its tiles, its recorded warps and its tensor core."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fa4opt.binary.program import Role
from fa4opt.trace.lanes import Lane
from fa4opt.trace.merge import filled_in
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import WAIT, Kind, kinds_of
from fa4opt.trace.tables import Column, Table, holding, take


@dataclass(frozen=True)
class Track:
    """One row. Its spans are in order of time, in nanoseconds from the kernel's start."""

    name: str
    start: Column
    end: Column
    cta: Column
    key: Column  # as in `spans`; on a row of tiles, the tile's id
    cycles: Column
    role: Role | None = None
    kinds: Mapping[int, Kind] = field(default_factory=dict)  # by key
    lane: Lane | None = None
    merged: bool = False  # its iterations are real, but are divided as the mean iteration is
    inferred: bool = False  # the tensor core's row, which no probe sees
    products: Table | None = None  # the spans that issue some, with the tensor core's `cycles`

    def at(self, times: Column) -> Column:
        """The span that holds each time, or -1."""
        return holding(self.start, self.end, times)

    def span_at(self, time: float) -> int | None:
        found = int(self.at(np.array([time]))[0])
        return found if found >= 0 else None

    def middle(self, span: int) -> float:
        return float(self.start[span] + self.end[span]) / 2

    def kind(self, span: int) -> Kind:
        key = int(self.key[span])
        return self.kinds[key] if self.role else Kind("" if self.inferred else str(key))

    def busy(self, edges: Column) -> Column:
        """The share of the time between each two edges that is spent at work, and not waiting."""
        last = np.maximum(0, np.searchsorted(self.start, edges, side="right") - 1)
        before, length = self._worked[last], self._worked[last + 1] - self._worked[last]
        return np.diff(before + np.clip(edges - self.start[last], 0, length)) / np.diff(edges)

    @cached_property
    def _worked(self) -> Column:
        working = self.key < WAIT if self.role else True
        return np.append(0, (self.end - self.start) * working).cumsum()


def _columns(trace: Trace, rows: Table, key: str) -> tuple[Column, Column, Column, Column, Column]:
    cta, cycles = rows["cta"], rows["cycles"]
    start, end = (trace.to_ns(cta, each) for each in (rows["start"], rows["start"] + cycles))
    order = np.argsort(start, kind="stable") if (start[1:] < start[:-1]).any() else slice(None)
    return start[order], end[order], cta[order], rows[key][order], cycles[order]


def tile_track(trace: Trace, ctas: Column) -> Track:
    tiles = take(trace.units, np.isin(trace.units["cta"], ctas))
    return Track(f"{trace.unit}s", *_columns(trace, tiles, "tile"))


def warp_tracks(trace: Trace, lanes: Sequence[Lane]) -> Iterator[Track]:
    """`trace` has only the events of one SM, and `lanes` are those of the whole."""
    means = {lane.name: lane for lane in lanes}
    for warp in trace.warps():
        lane = means[warp.name]
        if merged := any(warp.number in launch.header.lanes for launch in trace.later):
            kinds = kinds_of(warp.role, trace.probed) | warp.kinds
            warp = warp._replace(kinds=kinds, spans=filled_in(warp.spans, lane))
        products = None
        if lane.pipes.get("tensor"):
            products = _lasting(warp.spans | {"cycles": warp.each(lambda kind: kind.tensor, int)})
        columns = _columns(trace, _lasting(warp.spans), "key")
        yield Track(warp.name, *columns, warp.role, warp.kinds, lane, merged, products=products)


def _lasting(spans: Table) -> Table:
    return spans if (kept := spans["cycles"] > 0).all() else take(spans, kept)


def tensor_track(trace: Trace, tracks: Iterable[Track]) -> Track | None:
    """When the tensor core is busy, given the `warp_tracks` of a whole SM.

    Products are taken to be issued at the start of the stretch that holds them, and to run in that
    order, each for the cycles that its shape needs. That cannot be told on Blackwell, or if the
    first launch lacks the iterations of a warpgroup that computes.
    """
    products = []
    for track in tracks:
        if track.lane and track.products:
            if not track.lane.outside:
                return None
            products.append(track.products)
    if not any(len(each["cta"]) for each in products):
        return None
    joined = {name: np.concatenate([each[name] for each in products]) for name in products[0]}
    issue, alone, cta, key, cycles = _columns(trace, joined, "key")
    # A product ends once it has been issued and all those before it have had their time.
    done = np.cumsum(length := alone - issue)
    end = done + np.maximum.accumulate(issue - (done - length))
    return Track("tensor (inf.)", end - length, end, cta, key, cycles, inferred=True)
