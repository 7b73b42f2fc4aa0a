"""Timelines: one row a warp role, or one row an SM."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import numpy as np
from rich.text import Text

from fa4opt.core.errors import BadInput
from fa4opt.render.text import Lines, heading, printable, text
from fa4opt.trace.critical_path import MEMORY, TENSOR, critical_path
from fa4opt.trace.lanes import Lane, whole_iterations
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import WAIT, Kind
from fa4opt.trace.summary import Summary
from fa4opt.trace.tables import Column, holding, take
from fa4opt.trace.tracks import Track, tensor_track, tile_track, warp_tracks

BUSY, WAITING = "█", "·"
LABEL_WIDTH = 12
ITERATION_COLUMNS = 32  # a default window shows an iteration for each this many columns
_COLOURS = {"softmax": "yellow", "rescale": "magenta", "load": "green", "store": "green"}
_PRODUCT_COLOURS = ("cyan", "blue")
LEVELS = " ▁▂▃▄▅▆▇█"
Cell = TypeVar("Cell")
_SHADES = " ░▒▓"  # the darker a column, the more of it is busy
_PATH_COLOURS = {MEMORY: "green", TENSOR: "cyan"}


@dataclass(frozen=True)
class Selection:
    sm: int | None = None
    cta: int | None = None
    role: str | None = None
    window_us: tuple[float, float] | None = None  # from the kernel's start


@dataclass(frozen=True)
class Window:
    """Some time on an SM, as it is spread over a screen of that width."""

    width: int
    start_ns: float
    length_ns: float
    sm: int = 0

    @property
    def columns(self) -> int:
        return max(8, self.width - LABEL_WIDTH)

    @property
    def edges(self) -> Column:
        return self.start_ns + np.arange(self.columns + 1) * self.length_ns / self.columns

    @property
    def middles(self) -> Column:
        return self.start_ns + (np.arange(self.columns) + 0.5) * self.length_ns / self.columns


def whole_run(trace: Trace, width: int, part_us: tuple[float, float] | None = None) -> Window:
    last = max(1, int(trace.ctas["end_ns"].max())) / 1000
    start, end = part_us or (0, last)
    if start >= last:
        raise BadInput(f"the window is outside 0:{last:g}, when the kernel ran")
    return Window(width, 1000 * start, 1000 * end - 1000 * start)


def legend(*traces: Trace, inferred: bool = False) -> str:
    merged = "  real iterations, split by merged means" if any(t.later for t in traces) else ""
    return f"{BUSY} working  {WAITING} waiting{'  ≈ inferred' if inferred else ''}{merged}"


def choose_window(trace: Trace, selection: Selection, iteration_ns: float, width: int) -> Window:
    """By default a few iterations from the middle of a long tile; with `cta`, that whole CTA."""
    ctas = take(trace.ctas, trace.sampled_ctas())
    for name, wanted in (("sm", selection.sm), ("cta", selection.cta)):
        if wanted is not None:
            if wanted not in ctas[name]:
                have = np.unique(ctas[name]).tolist()
                raise BadInput(
                    f"this trace has no events of {name.upper()} {wanted}. It has those of "
                    f"{', '.join(map(str, have[:20]))}{', ...' if len(have) > 20 else ''}; "
                    "`fa4opt trace --events` keeps more."
                )
            ctas = take(ctas, ctas[name] == wanted)
    sm = int(ctas["sm"][len(ctas["sm"]) // 2])
    ctas = take(ctas, ctas["sm"] == sm)
    first, last = float(ctas["start_ns"].min()), float(ctas["end_ns"].max())
    if selection.window_us:
        start, end = (1000 * edge for edge in selection.window_us)
        if start >= last or end <= first:
            raise BadInput(
                f"the window is outside {first / 1000:g}:{last / 1000:g}, when SM {sm} ran"
            )
        return Window(width, start, end - start, sm)
    if selection.cta is not None or not iteration_ns:
        return Window(width, first, max(1, last - first), sm)
    length = iteration_ns * max(1, (width - LABEL_WIDTH) / ITERATION_COLUMNS)
    return Window(width, _steady_moment(trace, ctas["cta"], (first + last) / 2, length), length, sm)


def boundary_window(
    trace: Trace, lanes: Sequence[Lane], window: Window, iteration_ns: float
) -> Window | None:
    """From an iteration before a tile's main loop ends to one after the next tile's starts, at a
    boundary of the median length. None if the window's SM has no such boundary."""
    if (lane := next((each for each in lanes if each.computes and each.outside), None)) is None:
        return None
    spans = next(trace.on_sm(window.sm).warps(lane.name)).spans
    first = spans["key"] == lane.steps[0].key
    whole = whole_iterations(spans["key"], lane.loop)
    starts = trace.to_ns(spans["cta"], spans["start"])[first]
    order = np.argsort(starts, kind="stable")
    # A tile's last iteration leaves the loop, so it is not whole.
    last = np.flatnonzero(~whole[first][order][:-1])
    if not len(last):
        return None
    gaps = np.diff(starts[order])[last]
    middle = np.argsort(gaps)[len(gaps) // 2]
    start, length = starts[order][last[middle]], gaps[middle] + iteration_ns
    return replace(window, start_ns=start, length_ns=length)


def _steady_moment(trace: Trace, ctas: np.ndarray, middle_ns: float, length_ns: float) -> float:
    """The start of an iteration in the middle of a long tile, near the middle of the run."""
    tiles = take(trace.tiles, np.isin(trace.tiles["cta"], ctas))
    if len(tiles["cta"]):
        tiles = take(tiles, tiles["cycles"] >= 0.9 * tiles["cycles"].max())
        middles = trace.to_ns(tiles["cta"], tiles["start"] + tiles["cycles"] // 2)
        middle_ns = middles[np.abs(middles - middle_ns).argmin()]
    # Line the window up with the first warp of the last role, which does the arithmetic.
    warp = max(trace.only(ctas).warps(), key=lambda each: trace.header.lanes[each.number])
    firsts = [WAIT + loop.spine[0] for loop in warp.role.loops]
    laps = take(warp.spans, np.isin(warp.spans["key"], firsts))
    starts = trace.to_ns(laps["cta"], laps["start"])
    wanted = middle_ns - length_ns / 2
    return float(starts[np.abs(starts - wanted).argmin()]) if len(starts) else wanted


def is_chosen(lane: str, role: str | None) -> bool:
    return lane.lower().startswith((role or "").lower())


def role_rows(trace: Trace, lanes: Sequence[Lane], window: Window, role: str | None) -> Lines:
    tracks = list(warp_tracks(trace.on_sm(window.sm), lanes))
    if not (chosen := [track for track in tracks if is_chosen(track.name, role)]):
        names = ", ".join(track.name for track in tracks)
        raise BadInput(f"this trace has no role {role!r}; it has {names}")
    return [labelled(track.name, _phases(track, window)) for track in chosen]


def runs(cells: Iterable[Cell]) -> Iterator[tuple[Cell, int]]:
    """Each run of equal cells, and its length."""
    return ((cell, len(list(run))) for cell, run in groupby(cells))


def phase_colours(track: Track) -> dict[str, str]:
    stretches = track.role.stretches if track.role else ()
    products = sorted({stretch.phase for stretch in stretches if stretch.work.tensor})
    return _COLOURS | dict(zip(products, _PRODUCT_COLOURS, strict=False))


def draw_span(name: str, waiting: bool, length: int, colour: str, label_style: str) -> Text:
    """With its name, if that fits."""
    label = "" if name == "other" else printable(name.removeprefix("wait "))
    if waiting:
        return Text((label if len(label) + 2 <= length else "").center(length, WAITING), "dim")
    label = label if len(label) <= length else ""
    return Text.assemble((label, label_style), (BUSY * (length - len(label)), colour))


def _phases(track: Track, window: Window) -> Text:
    colours, row = phase_colours(track), Text()
    kinds = (track.kind(span) if span >= 0 else Kind("") for span in track.at(window.middles))
    for (name, waiting), length in runs((kind.name, bool(kind.site)) for kind in kinds):
        colour = colours.get(name, "white")
        cells = draw_span(name, waiting, length, colour, f"{colour} reverse")
        row += cells if name else " " * length
    return row


def bars(shares: Column, colour: str) -> Text:
    """A bar a column, whose height is its share. Only none at all is blank."""
    levels = np.where(shares > 0, np.clip(np.round(shares * 8), 1, 8), 0).astype(int)
    return Text.assemble(("".join(LEVELS[level] for level in levels), colour))


def axis(window: Window) -> Text:
    columns, row = window.columns, ""
    digits = max(0, 1 - int(np.floor(np.log10(max(window.length_ns, 1) / 1000 / (columns / 16)))))
    for column in range(0, columns - 9, 16):
        row = row.ljust(column) + f"|{window.edges[column] / 1000:.{digits}f}"
    return labelled("µs", text(row[:columns], "dim"))


def occupancy(trace: Trace, width: int) -> Text:
    """How many of the SMs hold a CTA, over the whole launch."""
    times = whole_run(trace, width).middles
    began, ended = (np.searchsorted(np.sort(trace.ctas[e]), times) for e in ("start_ns", "end_ns"))
    shares = (began - ended) / max(1, trace.header.environment.sms)
    return labelled("SMs in use", bars(shares, "cyan"))


def sm_rows(trace: Trace, selection: Selection, width: int) -> Lines:
    """Which tile ran on which SM and when. A tile is a run of one shade, with its id."""
    window = whole_run(trace, width, selection.window_us)
    sms = np.unique(trace.ctas["sm"][trace.units["cta"]]).tolist()
    if selection.sm is not None and selection.sm not in sms:
        raise BadInput(f"no tile of this trace ran on SM {selection.sm}")
    lines: Lines = [heading("Tiles by SM", "a shade and an id for each tile"), axis(window)]
    for sm in sms if selection.sm is None else [selection.sm]:
        tiles, row = tile_track(trace, np.flatnonzero(trace.ctas["sm"] == sm)), ""
        for number, (at, length) in enumerate(runs(tiles.at(window.middles))):
            label, fill = (str(tiles.key[at]), "░▒"[number % 2]) if at >= 0 else ("", " ")
            row += (label if len(label) < length else "").ljust(length, fill)
        lines.append(labelled(f"SM {sm}", text(row)))
    return lines


def labelled(label: str, row: Text) -> Text:
    name = printable(label)[: LABEL_WIDTH - 1].ljust(LABEL_WIDTH)
    return Text.assemble(name, row, no_wrap=True, overflow="crop")


def inferred_rows(trace: Trace, summary: Summary, window: Window) -> Lines:
    """The tensor core and the critical path, which no probe sees."""
    if trace.header.level == "grid":
        return []
    rows: Lines = []
    if tensor := tensor_track(trace, warp_tracks(trace.on_sm(window.sm), summary.roles)):
        shades = np.round(tensor.busy(window.edges) * (len(_SHADES) - 1)).astype(int)
        rows.append(labelled("≈ tensor", text("".join(_SHADES[shade] for shade in shades), "cyan")))
    if path := _path_row(trace, window):
        rows.append(labelled("≈ critical", path))
    return rows


def _path_row(trace: Trace, window: Window) -> Text | None:
    """Of the CTA that fills the most of the window."""
    ctas = trace.sampled_ctas()
    ctas = ctas[trace.ctas["sm"][ctas] == window.sm]
    last = np.minimum(trace.ctas["end_ns"][ctas], window.start_ns + window.length_ns)
    cta = int(ctas[(last - np.maximum(trace.ctas["start_ns"][ctas], window.start_ns)).argmax()])
    if not (path := critical_path(trace, cta)):
        return None
    start, end = trace.to_ns(np.array(cta), np.array([(s.start, s.end) for s in path]).T)
    holders = (path[at].lane if at >= 0 else "" for at in holding(start, end, window.middles))
    row = Text()
    for holder, length in runs(holders):
        words = printable(holder).split()
        names = (" ".join(words), "".join(word[0] for word in words), "")
        name = next(name for name in names if len(name) < length)
        cells = f"├{name}".ljust(length, "─") if holder else " " * length
        row.append(cells, _PATH_COLOURS.get(holder, "red"))
    return row


def path_line(summary: Summary) -> Lines:
    """Who holds the path, and in which phase mostly."""
    shares: Counter[str] = Counter()
    phases: dict[str, str] = {}
    for each in summary.critical_path:
        shares[each.who] += each.share  # type: ignore[assignment]
        phases.setdefault(each.who, each.phase)
    parts = [f"{who} {n:.0%} ({phases[who]})" for who, n in shares.most_common() if n >= 0.005]
    line = Text(printable(f"Critical path: {', '.join(parts)}"), no_wrap=True, overflow="ellipsis")
    return [line] if parts else []
