"""One trace as rows of spans that are quick to draw, and the places in it worth a jump."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fa4opt.render.timeline import Selection, choose_window
from fa4opt.render.trace import iteration_ns
from fa4opt.trace.findings import Finding
from fa4opt.trace.model import Trace
from fa4opt.trace.source import RoleCode
from fa4opt.trace.summary import Summary
from fa4opt.trace.tables import Column, take, without_overlap
from fa4opt.trace.tracks import Track, tensor_track, tile_track, warp_tracks

HEAVY_SM_EVENTS = 50_000  # whose rows take about 20 ms to make
MAX_PREPARED_EVENTS = 1_500_000
_OF_THE_GRID = ("imbalance", "pairing")
_BOUNDARY_ITERATIONS = 6  # in the window that shows a boundary
_TAIL_TILES = 3  # in the window that shows an SM's end


class Landmark(NamedTuple):
    sm: int
    row: int
    time: float
    length: float  # of a window that shows it well


class Scene:
    """A trace with its summary. An SM's rows are made when it is first looked at."""

    def __init__(self, trace: Trace, summary: Summary) -> None:
        self.trace, self.summary, self._tiles = trace, summary, trace.placed(trace.units)
        self.end = max(1.0, float(trace.ctas["end_ns"].max()))
        ctas = take(trace.ctas, np.argsort(trace.ctas["end_ns"]))
        self.finish = dict(zip(ctas["sm"].tolist(), ctas["end_ns"].tolist(), strict=True))
        self.tracks = cache(lambda sm: list(self._tracks(sm)))
        listing, roles = trace.listing, trace.header.program.roles
        self.code = {role.name: RoleCode(listing, role) for role in roles} if listing else {}

    def prepare(self) -> None:
        """Make now the rows of the SMs that have so many events that a key would lag on them."""
        counts = np.bincount(self.trace.ctas["sm"][self.trace.events["cta"]])
        heavy = np.flatnonzero(counts > HEAVY_SM_EVENTS)
        for sm in heavy[counts[heavy].cumsum() <= MAX_PREPARED_EVENTS].tolist():
            self.tracks(sm)

    def boundaries(self, sm: int) -> Column:
        """When each tile began on that SM."""
        return np.sort(self._tiles["start_ns"][self._tiles["sm"] == sm])

    def steady(self, width: int) -> Landmark:
        """A few iterations in the middle of a long tile, as `show` draws them."""
        window = choose_window(self.trace, Selection(), iteration_ns(self.summary), width)
        tracks = self.tracks(window.sm)
        computing = (row for row, track in enumerate(tracks) if track.lane and track.lane.computes)
        row = next(computing, min(1, len(tracks) - 1))
        return Landmark(window.sm, row, window.start_ns + window.length_ns / 2, window.length_ns)

    def slowest(self, with_waits: bool = False) -> Landmark:
        """The last tile of the SM that finishes last, or of the last one whose waits were kept."""
        sms = self.summary.sampled_sms if with_waits else self.finish
        sm = max(sms, key=self.finish.__getitem__)
        end, last_tiles = self.finish[sm], self.boundaries(sm)[-_TAIL_TILES:]
        start = min([*self.finish.values(), *last_tiles])  # at least from the first SM's end
        rows = (n for n, track in enumerate(self.tracks(sm)) if track.span_at(end - 1) is not None)
        return Landmark(sm, next(rows, 0), max(0, end - 1), min(self.end, 1.1 * (end - start)))

    def boundary(self, sm: int, time: float, direction: int) -> float | None:
        """When the next or the previous tile began."""
        times = self.boundaries(sm)
        beyond = times[(times - time) * direction > 0.5]
        return float(beyond[0 if direction > 0 else -1]) if len(beyond) else None

    def of_finding(self, finding: Finding, width: int) -> Landmark:
        """A finding is a mean over the whole trace, so this is a typical case of it."""
        usual = self.steady(width)
        if finding.kind in _OF_THE_GRID or finding.cause == "partial wave":
            return self.slowest()
        if finding.kind in ("boundary", "waves", "launch"):
            times = self.boundaries(usual.sm)
            later = times[1:] if len(times) > 1 and finding.kind != "launch" else times[:1]
            time = float(later[np.abs(later - usual.time).argmin()]) if len(later) else usual.time
            length = _BOUNDARY_ITERATIONS * iteration_ns(self.summary) or usual.length
            return usual._replace(time=time, length=length)
        # The cause of a stall may name a wait. Of its nearby spans, take the longest.
        track = self.tracks(usual.sm)[usual.row]
        keys = [key for key, kind in track.kinds.items() if kind.name == finding.cause]
        named = np.flatnonzero(np.isin(track.key, keys))
        if not len(named):
            return usual
        near = named[np.argsort(np.abs(track.start[named] - usual.time))[:8]]
        return usual._replace(time=track.middle(near[track.cycles[near].argmax()]))

    def _tracks(self, sm: int) -> Iterator[Track]:
        """Tiles, recorded warps and the tensor core. CTAs that share the SM get rows each."""
        trace, lanes = self.trace, self.summary.roles
        ctas = take(trace.ctas, trace.ctas["sm"] == sm)
        lives = zip(*(ctas[name].tolist() for name in ("start_ns", "end_ns", "cta")), strict=True)
        places = [np.sort([cta for *_, cta in row]) for row in without_overlap(lives)]
        for number, own in enumerate(places, 1):
            part = trace.only(own)
            warps = list(warp_tracks(part, lanes)) if len(part.events["cta"]) else []
            for track in (tile_track(trace, own), *warps):
                yield replace(track, name=f"{track.name}/{number}") if len(places) > 1 else track
        whole = warps if len(places) == 1 else warp_tracks(trace.on_sm(sm), lanes)
        if tensor := tensor_track(trace, whole):
            yield tensor
