"""The text around the timeline: the span at the cursor, its source, and the findings."""

import numpy as np
from rich.text import Text

from fa4opt.render.slopes import slope_style, slope_table
from fa4opt.render.source import LEGEND, source_table
from fa4opt.render.text import Lines, text, warning
from fa4opt.render.trace import draw_finding, draw_findings, draw_header
from fa4opt.trace.tracks import Track
from fa4opt.viewer.navigator import Navigator, Side

NO_SOURCE = "This trace holds no instructions or source text. Record it again to see them."
MERGED = "This iteration is real, but it is divided as the mean of several launches is."


def draw_details(navigator: Navigator, width: int) -> Lines:
    """What the last key had to say, then each trace's span, then the active one's source."""
    lines: Lines = [text(navigator.message, "yellow")] if navigator.message else []
    if finding := navigator.finding:
        number = navigator.active.scene.summary.findings.index(finding) + 1
        lines += draw_finding(number, finding)
    named = len(navigator.sides) > 1
    for side in navigator.sides:
        line = Text.assemble((f"{side.name}  " if named else "", "bold"), describe_span(side))
        line.truncate(width, overflow="ellipsis")
        lines.append(line)
    return lines + _source(navigator.active, width, everything=False)


def draw_instructions(side: Side, width: int) -> Lines:
    if not (source := _source(side, width, everything=True)):
        return [describe_span(side), text("Only a span on a warp's row has instructions.", "dim")]
    legend = [text(LEGEND, "dim")] if side.scene.trace.listing else []
    return [describe_span(side), *legend, *source]


def draw_info(side: Side) -> Lines:
    summary = side.scene.summary
    slopes: Lines = ["", *slope_table(summary.whatif)] if summary.whatif else []
    return [*draw_header(summary), "", *draw_findings(summary.findings), *slopes]


def describe_span(side: Side) -> Text:
    track = side.track
    if (span := track.span_at(side.time)) is None:
        return text(f"{track.name}: nothing at {side.time / 1000:,.3f} µs", "dim")
    kind, cycles = track.kind(span), int(track.cycles[span])
    if track.inferred:
        return text(f"tensor core: about {cycles:,} cycles of products; inferred, not measured")
    name = f"{track.name}: {kind.name}" if track.lane else f"{side.scene.trace.unit} {kind.name}"
    steps = track.lane.steps if track.lane else ()
    mean = next((f" (mean {s.cycles:,.0f})" for s in steps if s.key == track.key[span]), "")
    about = "about " if _is_divided(track, span) else ""
    start, length = track.start[span] / 1000, (track.end[span] - track.start[span]) / 1000
    whatif = side.scene.summary.whatif
    site = whatif.site(track.lane.role, int(track.key[span])) if whatif and track.lane else None
    return Text.assemble(
        text(name, "bold"),
        f"  {about}{cycles:,} cycles{mean}",
        (f"  {site.describe()}", slope_style(site)) if site else "",
        (f"  {start:,.3f} + {length:,.3f} µs, CTA {track.cta[span]}", "dim"),
    )


def _is_divided(track: Track, span: int) -> bool:
    steps = track.lane.steps if track.lane and track.merged else ()
    return any(step.key == track.key[span] for step in steps)


def _source(side: Side, width: int, everything: bool) -> Lines:
    track, trace = side.track, side.scene.trace
    if (span := track.span_at(side.time)) is None or not track.lane:
        return []
    key, stretch = int(track.key[span]), track.kind(span).stretch
    notes: Lines = [text(MERGED, "dim")] if _is_divided(track, span) else []
    if not (code := side.scene.code.get(track.lane.role)):
        does = " ".join(filter(None, (*stretch.does, stretch.lines))) if stretch else ""
        return [*([text(does, "cyan")] if does else []), *notes, warning(NO_SOURCE)]
    in_loop = [step.key for step in track.lane.steps]
    cycles = {key: float(track.cycles[span])}
    if key in in_loop:
        rows = code.lines("loop", cycles, trace.probed, in_loop)
    else:
        nearby = np.unique(track.key[max(0, span - 50) : span + 50]).tolist()
        rows = code.lines("outside", cycles, trace.header.probed, nearby)
    if not everything:
        rows.sort(key=lambda row: -row.cycles)  # a short panel keeps the largest
    return [*source_table(rows, width, everything), *notes]
