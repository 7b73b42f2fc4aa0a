"""The whole grid on one screen: when the SMs were occupied, and by how long a tile."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rich.text import Text

from fa4opt.render.text import heading, text
from fa4opt.render.timeline import LABEL_WIDTH, axis, labelled, runs, whole_run
from fa4opt.trace.grid import analyse_grid
from fa4opt.trace.model import Trace
from fa4opt.trace.tables import Column, covered, take

OTHER_LINES = 4  # the heading, the axis and two lines of legend
_SHADES = " ·░▒█"
_SHADE_FROM = (0.005, 0.25, 0.6, 0.97)  # the share of a cell's SM time that each shade needs
_HEATS = ("blue", "cyan", "green", "yellow", "red")


class HeatMap(NamedTuple):
    lines: list[Text]
    line_of: dict[int, int]  # by SM

    def marking(self, sm: int) -> list[Text]:
        lines = [line.copy() for line in self.lines]
        lines[self.line_of[sm]].stylize("reverse", 0, LABEL_WIDTH - 1)
        return lines


def heat_map(
    trace: Trace, width: int, height: int, window_us: tuple[float, float] | None = None
) -> HeatMap:
    """SMs are sorted by when they finish, so the idle tail reads as a staircase."""
    ctas, tiles, grid = trace.ctas, trace.placed(trace.units), analyse_grid(trace)
    window = whole_run(trace, width, window_us)
    edges, tiles["ns"] = window.edges, tiles["end_ns"] - tiles["start_ns"]
    finish = {int(sm): int(ctas["end_ns"][ctas["sm"] == sm].max()) for sm in np.unique(ctas["sm"])}
    order = [None] * (grid.sms - len(finish)) + sorted(finish, key=finish.__getitem__)
    each_row = -(-len(order) // max(1, height - OTHER_LINES))
    shortest, longest = tiles["ns"].min(), tiles["ns"].max()

    rows: list[Text] = []
    line_of: dict[int, int] = {}
    for last in range(len(order), 0, -each_row)[::-1]:
        group = order[max(0, last - each_row) : last]
        sms = [sm for sm in group if sm is not None]
        busy = sum((_occupied(trace, sm, edges) for sm in sms), np.zeros(len(edges) - 1))
        mine = take(tiles, np.isin(tiles["sm"], sms))
        known = covered(mine["start_ns"], mine["end_ns"], edges)
        weighted = covered(mine["start_ns"], mine["end_ns"], edges, mine["ns"])
        heat = (weighted / np.maximum(known, 1e-6) - shortest) / max(1, longest - shortest)
        heats = np.clip(heat * len(_HEATS), 0, len(_HEATS) - 1).astype(int)
        more = f" +{len(group) - 1}" if len(group) > 1 else ""
        label = f"SM {sms[-1]}{more}" if sms else "unused"
        cells = _cells(busy / len(group), np.where(known > 0, heats, -1))
        line_of |= dict.fromkeys(sms, 2 + len(rows))  # after the heading and the axis
        rows.append(labelled(label, Text.assemble(*cells)))

    scale = [("█", colour) for colour in _HEATS]
    note = f"{each_row} a row" if each_row > 1 else "one a row"
    lines = [
        heading("SMs", f"{note}, in order of finishing; idle {1 - grid.occupied_share:.1%}"),
        axis(window),
        *rows,
        text("Occupied: █ all the time  ▒ over 60%  ░ over 25%  · less", "dim"),
        Text.assemble(
            (f"Length of the {trace.unit}: {shortest / 1000:,.1f} µs ", "dim"),
            *scale,
            (f" {longest / 1000:,.1f} µs", "dim"),
        ),
    ]
    return HeatMap(lines, line_of)


def _occupied(trace: Trace, sm: int, edges: Column) -> Column:
    """The share of each column for which the SM holds a CTA."""
    mine = np.flatnonzero(trace.ctas["sm"] == sm)
    mine = mine[np.argsort(trace.ctas["start_ns"][mine])]
    end = np.maximum.accumulate(trace.ctas["end_ns"][mine])  # CTAs that overlap count once
    start = np.maximum(trace.ctas["start_ns"][mine], np.concatenate([[0], end[:-1]]))
    return covered(start, end, edges) / np.diff(edges)


def _cells(busy: np.ndarray, heats: np.ndarray) -> Iterator[tuple[str, str]]:
    shades = np.searchsorted(_SHADE_FROM, busy, side="right")
    for (shade, heat), length in runs(zip(shades.tolist(), heats.tolist(), strict=True)):
        yield _SHADES[shade] * length, _HEATS[heat] if heat >= 0 else ""
