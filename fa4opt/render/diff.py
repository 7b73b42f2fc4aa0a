"""The screen of `diff`."""

from dataclasses import replace
from itertools import groupby

from rich.table import Table
from rich.text import Text

from fa4opt.knobs import spell
from fa4opt.render import timeline
from fa4opt.render.line_changes import draw_line_changes
from fa4opt.render.text import (
    Lines,
    duration,
    heading,
    indented,
    recorded_banner,
    table,
    text,
    warning,
)
from fa4opt.render.trace import draw_suggestion, fidelity, iteration_cycles, iteration_ns, title
from fa4opt.trace.diff import OUTSIDE_LOOP, Diff, RoleDiff, Row
from fa4opt.trace.model import Trace

BAR = 10  # columns on each side
BOUNDARY_STEPS, MOVED_FINDINGS = 3, 2
SAME_WORK = 0.02
SHORT_US = 100


def draw_diff(
    width: int, traces: tuple[Trace, Trace], diff: Diff, role: str | None, compare: bool = False
) -> Lines:
    rivals = diff.a.kernel != diff.b.kernel
    recorded = dict.fromkeys(each.device for each in (diff.a, diff.b) if each.source == "recorded")
    lines: Lines = [*map(recorded_banner, recorded)]
    for label, summary in (("A", diff.a), ("B", diff.b)):
        lines += [heading(f"{label}  {title(summary)}"), text(f"   {fidelity(summary)}", "dim")]
    turned = (
        f"{name}={'→'.join('none' if v is None else spell(v) for v in pair)}"
        for name, pair in diff.knobs.items()
    )
    if not rivals:  # different kernels have different knobs
        lines.append(text(" ".join(turned) or "The configs are the same."))
    lines += [*map(warning, diff.warnings), "", *_timelines(width, traces, diff, role)]

    verdict = "B is faster" if diff.delta_pct < 0 else "B is slower"
    change = f"{duration(diff.a.ms)} → {duration(diff.b.ms)}, {diff.delta_pct:+.1f}%"
    if diff.interval_pct:
        low, high = diff.interval_pct
        change = f"{diff.delta_pct:+.2f}% ({low:+.2f} to {high:+.2f}) in {diff.rounds} rounds"
    times = f"{change}: {'within noise' if diff.within_noise else verdict}"
    lines += ["", heading("Where the time went", times)]
    wanted = [each for each in diff.roles if (_means(role, *each.names) if role else each.computes)]
    for each in wanted or diff.roles[-1:]:
        lines.append(_attribution(each.name, _ordered(each, diff), 1000 * diff.a.ms))
    if not diff.knobs:  # a knob changes many lines, and is itself the cause
        lines += draw_line_changes(diff.lines, "in an iteration, or outside it in a tile")
    if rivals or compare:
        lines += _comparison(diff)
    return lines if rivals else lines + _outlook(diff)


def _timelines(width: int, traces: tuple[Trace, Trace], diff: Diff, role: str | None) -> Lines:
    summaries, scale = (diff.a, diff.b), "One scale"
    slower = max(map(iteration_ns, summaries))
    windows = [
        timeline.choose_window(trace, timeline.Selection(), slower, width) for trace in traces
    ]
    if diff.at_boundary:
        sides = zip(traces, summaries, windows, strict=True)
        edges = (timeline.boundary_window(t, its.roles, window, slower) for t, its, window in sides)
        if len(found := [edge for edge in edges if edge]) == len(traces):
            windows, scale = found, "From a tile's last iteration"
    length = max(window.length_ns for window in windows)
    lines: Lines = [heading(scale, timeline.legend(*traces))]
    lines.append(timeline.axis(timeline.Window(width, 0, length)))
    for side, summary in enumerate(summaries):
        cycles, window = iteration_cycles(summary), replace(windows[side], length_ns=length)
        pace = f"{cycles:,.0f} cycles an iteration at {summary.grid.ghz:.2f} GHz"
        if side and (ratio := diff.work_ratio) and abs(ratio - 1) > SAME_WORK:
            pace += f", for {ratio:.3g}x the work: {cycles / ratio:,.0f} for A's"
        lines.append(heading("AB"[side], pace))
        lines += timeline.role_rows(traces[side], summary.roles, window, _role_in(diff, side, role))
    return lines


def _ordered(role: RoleDiff, diff: Diff) -> list[Row]:
    """The largest change first. The steps that changed outside the loop follow that row."""
    ordered = []
    for row in sorted([*role.phases, *diff.scheduling], key=lambda row: -abs(row.delta_us)):
        ordered.append(row)
        if row.name == OUTSIDE_LOOP:
            steps = sorted(role.boundary, key=lambda step: -abs(step.delta_us))
            changed = [step for step in steps if not step.within_noise][:BOUNDARY_STEPS]
            ordered += (step.but(name=f"  {step.name}") for step in changed)
    return ordered


def _outlook(diff: Diff) -> Lines:
    """How the findings moved, and what to try next."""
    moves = [
        f"{each.kind} ({each.cause}) "
        + " → ".join("none" if bound is None else f"{bound:.1f}%" for bound in each.bound_pct)
        for each in diff.findings[:MOVED_FINDINGS]
        if each.bound_pct[0] != each.bound_pct[1]
    ]
    lines: Lines = [heading("Findings") + text(f"  {'; '.join(moves) or 'as before'}")]
    if diff.next_try:
        side = "B" if diff.delta_pct <= 0 or diff.within_noise else "A"
        lines.append(Text.assemble(f"On {side}: ", draw_suggestion(diff.next_try)))
    return lines


def _means(role: str, *names: str | None) -> bool:
    """`consumer 2` and `cons` both mean the role `consumer`."""
    return any(timeline.is_chosen(role, n) or timeline.is_chosen(n, role) for n in names if n)


def _role_in(diff: Diff, side: int, role: str | None) -> str | None:
    """The role that was asked for; or its counterpart, in a kernel that has no such name."""
    if role is None or _means(role, *(each.names[side] for each in diff.roles)):
        return role
    return next((e.names[side] for e in diff.roles if _means(role, e.names[1 - side])), role)


def _comparison(diff: Diff) -> Lines:
    found = diff.comparison
    rows = [
        (
            aspect if index == 0 else "",
            each.name,
            *("-" if value is None else f"{value:,.{each.digits}f}" for value in (each.a, each.b)),
        )
        for aspect, measures in groupby(found.measures, lambda measure: measure.aspect)
        for index, each in enumerate(measures)
    ]
    lines: Lines = ["", heading("Side by side"), table(("", "", "A", "B"), rows, "llrr"), ""]
    if not found.faster:
        why = (
            "their times are within noise" if diff.a.shape == diff.b.shape else "the shapes differ"
        )
        return [*lines, text(f"Neither counts as faster: {why}.")]
    lines.append(heading(f"What {found.faster} does differently"))
    for difference in found.differences:
        us = difference.saves_us
        worth = "" if us is None else f"{'saves' if us > 0 else 'costs'} {abs(us):,.1f} µs"
        lines += [heading(difference.aspect, worth), indented(text(difference.text))]
    return lines


def _attribution(role: str, rows: list[Row], total_us: float) -> Table:
    width = BAR // 2 + 1 if rows[0].interval_us else BAR  # intervals take the room
    scale = width / max(1e-9, *(abs(row.delta_us) for row in rows))

    def bar(row: Row) -> Text:
        if row.within_noise:
            return text(" " * width + "| noise", "dim")
        blocks = "█" * max(1, round(abs(row.delta_us) * scale))
        if row.delta_us < 0:
            return Text.assemble(text(blocks.rjust(width), "green"), "|")
        return Text.assemble(" " * width + "|", text(blocks, "red"))

    def share(row: Row) -> str:
        if not row.interval_us:
            return f"{row.delta_us / total_us:+.1%}"
        margin = row.interval_us[1] - row.delta_us
        return f"{100 * row.delta_us / total_us:+.2f}±{margin / total_us:.2%}"

    digits = 2 if total_us < SHORT_US else 1
    cells = []
    for row in rows:
        times = (f"{us:,.{digits}f}" for us in (row.a_us, row.b_us))
        cells.append((row.name, *times, f"{row.delta_us:+,.{digits}f}", share(row), bar(row)))
    headers = (f"{role}, µs", "A", "B", "change", "of A", "faster".rjust(width) + "|slower")
    return table(headers, cells, "lrrrrl")
