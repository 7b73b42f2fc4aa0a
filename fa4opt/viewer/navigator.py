"""Where the viewer is looking, and every way to move. Nothing here draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fa4opt.trace.findings import Finding
from fa4opt.trace.tracks import Track
from fa4opt.viewer.scene import Landmark, Scene

SHORTEST_WINDOW_NS = 40
MARGIN = 0.05  # of the window: the cursor stays this far from its edges


@dataclass(eq=False)
class Side:
    """One trace's place on the screen."""

    name: str
    scene: Scene
    sm: int
    row: int
    time: float  # of the cursor

    @property
    def tracks(self) -> list[Track]:
        return self.scene.tracks(self.sm)

    @property
    def track(self) -> Track:
        return self.tracks[min(self.row, len(self.tracks) - 1)]


class Navigator:
    """Two traces always share a scale and the cursor's column. In step, they also move together:
    by the same time when panning, and each to its own landmark when jumping."""

    def __init__(self, scenes: Sequence[Scene], width: int) -> None:
        self.width = width
        places = [scene.steady(width) for scene in scenes]
        self.sides = [
            Side(name, scene, place.sm, place.row, place.time)
            for name, scene, place in zip("AB", scenes, places, strict=False)
        ]
        self.active, self.in_step = self.sides[0], True
        self.whole_run = max(scene.end for scene in scenes)
        self.length = max(SHORTEST_WINDOW_NS, *(place.length for place in places))
        self.anchor = 0.5  # how far across the window the cursor is
        self.finding: Finding | None = None  # the one that was last jumped to
        self.message = ""
        self._findings_seen = 0

    @property
    def moving(self) -> list[Side]:
        return self.sides if self.in_step else [self.active]

    def window_start(self, side: Side) -> float:
        return side.time - self.anchor * self.length

    def pan(self, windows: float) -> None:
        self._move(windows * self.length)
        self._keep_in_run()

    def zoom(self, factor: float) -> None:
        """About the cursor. A factor above one comes closer."""
        self.length = float(np.clip(self.length / factor, SHORTEST_WINDOW_NS, self.whole_run))
        self._keep_in_run()

    def fit(self) -> None:
        """The whole run, with both traces from their start."""
        self.length = self.whole_run
        for side in self.moving:
            side.time = self.active.time
        self._keep_in_run()

    def point(self, side: Side, row: int, across: float) -> None:
        """Put the cursor on a row, that share of the way across the window."""
        self.active = side
        self._choose_row(row)
        self._move_cursor((across - self.anchor) * self.length)

    def step_row(self, direction: int) -> None:
        rows = len(self.active.tracks)
        self._choose_row((min(self.active.row, rows - 1) + direction) % rows)

    def step_span(self, direction: int) -> None:
        track, time = self.active.track, self.active.time
        span = track.span_at(time)
        if span is None:
            following = int(np.searchsorted(track.start, time, side="right"))
            span = following - 1 if direction > 0 else following
        if not 0 <= span + direction < len(track.start):
            self.message = f"This row has no {'later' if direction > 0 else 'earlier'} span."
            return
        self._move_cursor(track.middle(span + direction) - time)
        if not MARGIN <= self.anchor <= 1 - MARGIN:
            self.anchor = 0.5
            self._keep_in_run()

    def step_sm(self, direction: int) -> None:
        """Among the SMs whose waits were kept."""
        for side in self.moving:
            sms = side.scene.summary.sampled_sms[::direction]
            side.sm = next((sm for sm in sms if (sm - side.sm) * direction > 0), sms[0])
        kept, scene = len(self.active.scene.summary.sampled_sms), self.active.scene
        self.message = f"The trace has the waits of {kept} of its {len(scene.finish)} SMs."

    def jump_to_boundary(self, direction: int) -> None:
        for side in self.moving:
            time = side.scene.boundary(side.sm, side.time, direction)
            if time is None:
                which = f"{'later' if direction > 0 else 'earlier'} {side.scene.trace.unit}"
                self.message = f"SM {side.sm} of {side.name} has no {which}."
            else:
                side.time, self.anchor = time, 0.5
        self._keep_in_run()

    def jump_to_slowest(self) -> None:
        """A second time, to the slowest of the SMs whose waits were kept."""
        scene = self.active.scene
        last = scene.slowest()
        again = self.active.sm == last.sm and self.active.time == last.time
        self._jump([side.scene.slowest(with_waits=again) for side in self.moving])
        self.anchor = 1 - MARGIN
        self._keep_in_run()
        sm, first = self.active.sm, min(scene.finish.values())
        self.message = (
            f"SM {sm} finishes at {scene.finish[sm] / 1000:,.1f} µs, "
            f"{(scene.finish[sm] - first) / 1000:,.1f} µs after the first."
        )
        if sm not in scene.summary.sampled_sms:
            self.message += " Press s again for the slowest SM whose waits were kept."

    def jump_to_finding(self) -> None:
        """The active trace's findings in turn, largest first."""
        if not (findings := self.active.scene.summary.findings):
            self.message = "This trace has no findings."
            return
        self.finding = finding = findings[self._findings_seen % len(findings)]
        self._findings_seen += 1
        self._jump([side.scene.of_finding(finding, self.width) for side in self.moving])

    def switch(self) -> None:
        self.active = self.sides[self.sides.index(self.active) - 1]
        self._findings_seen = 0

    def toggle_step(self) -> None:
        self.in_step = not self.in_step
        self.message = "Both traces move." if self.in_step else "Only the marked trace moves."

    def _jump(self, places: Sequence[Landmark]) -> None:
        for side, place in zip(self.moving, places, strict=True):
            side.sm, side.row, side.time = place.sm, place.row, place.time
        self.length = max(SHORTEST_WINDOW_NS, *(place.length for place in places))
        self.anchor = 0.5
        self._keep_in_run()

    def _choose_row(self, row: int) -> None:
        self.active.row = row
        for side in self.moving:
            names = [track.name for track in side.tracks]
            if self.active.track.name in names:
                side.row = names.index(self.active.track.name)

    def _move(self, ns: float) -> float:
        """No further than the run goes. Returns how far that was."""
        ns = float(np.clip(self.active.time + ns, 0, self.whole_run)) - self.active.time
        for side in self.moving:
            side.time += ns
        return ns

    def _move_cursor(self, ns: float) -> None:
        """The windows stay where they are, so the cursor moves in both traces."""
        ns = self._move(ns)
        self.anchor += ns / self.length
        for side in self.sides:
            side.time += 0 if side in self.moving else ns

    def _keep_in_run(self) -> None:
        """Slide the window so that it shows nothing before the start or after the end."""
        latest = max(side.time for side in self.moving)
        anchor = np.clip(self.anchor, MARGIN, 1 - MARGIN)
        start = np.clip(latest - anchor * self.length, 0, max(0, self.whole_run - self.length))
        self.anchor = float(np.clip((latest - start) / self.length, 0, 1))
