"""Draws the timeline: for each trace a title, the whole run, an axis and its tracks."""

from typing import NamedTuple

import numpy as np
from rich.text import Text

from fa4opt.render.slopes import LABEL, slope_rows
from fa4opt.render.text import text
from fa4opt.render.timeline import bars, draw_span, phase_colours, runs
from fa4opt.render.trace import title
from fa4opt.trace.tables import Column
from fa4opt.trace.tracks import Track
from fa4opt.viewer.navigator import Navigator, Side

LABEL_WIDTH = 14
TICK_COLUMNS = 16
HEADING_ROWS = 3
_TILE_COLOURS = ("#7f8ea3", "#56627a")


class Row(NamedTuple):
    """A line of the screen, and the track that a click on it selects."""

    text: Text
    side: Side
    track: int | None = None


def draw_rows(navigator: Navigator, width: int, height: int) -> list[Row]:
    """At most `height` rows. Where the tracks do not fit, those around the cursor are drawn."""
    columns, rows = max(8, width - LABEL_WIDTH), []
    room = max(1, height // len(navigator.sides) - HEADING_ROWS)
    cursor = int(np.clip(navigator.anchor * columns, 0, columns - 1))
    for side in navigator.sides:
        edges = navigator.window_start(side) + np.linspace(0, navigator.length, columns + 1)
        tracks = side.tracks
        first = int(np.clip(side.row - room // 2, 0, max(0, len(tracks) - room)))
        hidden = f", {len(tracks) - room} more rows" if len(tracks) > room else ""
        rows += [
            Row(_title(navigator, side, width, hidden), side),
            Row(_labelled("whole run", _overview(navigator, side, edges), "dim"), side),
            Row(_labelled("µs", _with_mark(_axis(edges, cursor), cursor, "▼"), "dim"), side),
        ]
        slopes = _slopes(side, edges, spare_rows=room - len(tracks))
        for number, track in list(enumerate(tracks))[first : first + room]:
            cells, style = draw_track(track, edges), ""
            if track is side.track:
                cells = _with_mark(cells, cursor, "┃")
                style = "bold reverse" if side is navigator.active else "bold"
            rows.append(Row(_labelled(track.name, cells, style), side, number))
            if number in slopes:
                rows.append(Row(_labelled(LABEL, slopes[number], "dim"), side, number))
        if len(tracks) < room and not any(track.lane for track in tracks):
            note = text("The waits of this SM were not kept. [ and ] go to those that were.", "dim")
            rows.append(Row(_labelled("", note), side))
    return rows


def _slopes(side: Side, edges: Column, spare_rows: int) -> dict[int, Text]:
    """By the track that they go under. They take only rows that no track needs."""
    if not (whatif := side.scene.summary.whatif) or spare_rows <= 0:
        return {}
    rows = enumerate(slope_rows(whatif, side.tracks, (edges[:-1] + edges[1:]) / 2))
    legible = [(n, row) for n, row in rows if row and not _is_dense(side.tracks[n], edges)]
    return dict(legible[-spare_rows:])


def _is_dense(track: Track, edges: Column) -> bool:
    first, last = np.searchsorted(track.start, edges[[0, -1]])
    return bool(last - first >= len(edges))


def draw_track(track: Track, edges: Column) -> Text:
    """Each span with its name; or, where they outnumber the columns, the share spent working."""
    if _is_dense(track, edges):
        return bars(track.busy(edges), "cyan" if track.lane else _TILE_COLOURS[0])
    colours, row = phase_colours(track), Text()
    for span, length in runs(track.at((edges[:-1] + edges[1:]) / 2).tolist()):
        if span < 0:
            row.append(" " * length)
            continue
        kind, plain = track.kind(span), "white" if track.lane else _TILE_COLOURS[span % 2]
        colour = colours.get(kind.name.rpartition("+")[2], plain)
        row.append(draw_span(kind.name, bool(kind.site), length, colour, f"black on {colour}"))
    return row


def _title(navigator: Navigator, side: Side, width: int, hidden: str) -> Text:
    summary, line = side.scene.summary, Text()
    if len(navigator.sides) > 1:
        line.append(f" {side.name} ", "bold reverse" if side is navigator.active else "dim")
        line.append(" ")
    line.append(f"SM {side.sm}{hidden}  ", "bold cyan")
    if summary.source == "recorded":
        line.append("RECORDED", "bold reverse").append(" ")
    if summary.warnings:
        line.append("! ", "bold yellow")
    stage = f"{summary.stage} stage of " if summary.call else ""
    line.append(text(stage + title(summary), "bold")).append(text(f"  {summary.path}", "dim"))
    line.truncate(width, overflow="ellipsis")
    return line


def _overview(navigator: Navigator, side: Side, edges: Column) -> Text:
    """The run up to this SM's end, with the window's part of it drawn thick."""
    columns = len(edges) - 1
    times = np.array([edges[0], edges[-1], side.scene.finish[side.sm]])
    left, right, end = np.clip(times / navigator.whole_run * columns, 0, columns - 1).astype(int)
    row = Text()
    for column in range(columns):
        inside = left <= column <= right
        row.append("━" if inside else "─" if column <= end else " ", "yellow" if inside else "dim")
    return row


def _axis(edges: Column, cursor: int) -> Text:
    """Ticks are at round times, so they move with the spans."""
    columns, length = len(edges) - 1, (edges[-1] - edges[0]) / 1000
    wanted = length * TICK_COLUMNS / columns
    power = int(np.floor(np.log10(wanted)))
    step = min(np.array([1, 2, 5, 10]) * 10.0**power, key=lambda s: abs(np.log(s / wanted)))
    start, row = edges[0] / 1000, ""
    for tick in np.arange(max(0, np.ceil(start / step)), (start + length) / step) * step:
        column, label = int((tick - start) / length * columns), f"|{tick:.{max(0, -power)}f}"
        if column < cursor < column + len(label):
            label = "|"  # the cursor's mark would hide a digit
        if len(row) <= column <= columns - len(label):
            row = row.ljust(column) + label
    return Text.assemble((row.ljust(columns), "dim"))


def _with_mark(cells: Text, column: int, mark: str) -> Text:
    return Text.assemble(cells[:column], (mark, "bold bright_white"), cells[column + 1 :])


def _labelled(label: str, cells: Text, style: str = "") -> Text:
    name = text(label, style)
    name.truncate(LABEL_WIDTH - 1, overflow="ellipsis", pad=True)
    return Text.assemble(name, " ", cells)
