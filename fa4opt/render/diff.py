"""The screen of `diff`."""

from dataclasses import replace
from itertools import groupby

from rich.table import Table
from rich.text import Text

from fa4opt.knobs import spell
from fa4opt.render import timeline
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
from fa4opt.render.trace import fidelity, iteration_cycles, iteration_ns, title
from fa4opt.trace.diff import Diff, Row
from fa4opt.trace.model import Trace

BAR = 10  # columns on each side


def draw_diff(
    width: int, traces: tuple[Trace, Trace], diff: Diff, role: str | None, compare: bool = False
) -> Lines:
    rivals = diff.a.kernel != diff.b.kernel
    sides = list(zip("AB", traces, (diff.a, diff.b), strict=True))
    recorded = dict.fromkeys(
        summary.device for *_, summary in sides if summary.source == "recorded"
    )
    lines: Lines = [*map(recorded_banner, recorded)]
    for label, _, summary in sides:
        lines += [heading(f"{label}  {title(summary)}"), text(f"   {fidelity(summary)}", "dim")]
    turned = (
        f"{name}={'→'.join('none' if v is None else spell(v) for v in pair)}"
        for name, pair in diff.knobs.items()
    )
    if not rivals:  # different kernels have different knobs
        lines.append(text(" ".join(turned) or "The configs are the same."))
    lines += [*map(warning, diff.warnings), ""]

    slower = max(iteration_ns(summary) for *_, summary in sides)
    windows = [
        timeline.choose_window(trace, timeline.Selection(), slower, width) for trace in traces
    ]
    length = max(window.length_ns for window in windows)
    lines += [heading("One scale", timeline.legend(*traces)), timeline.axis(0, length, width)]
    for side, ((label, trace, summary), window) in enumerate(zip(sides, windows, strict=True)):
        cycles = iteration_cycles(summary)
        lines.append(
            heading(label, f"{cycles:,.0f} cycles an iteration at {summary.grid.ghz:.2f} GHz")
        )
        lines += timeline.role_rows(
            trace,
            summary.roles,
            replace(window, length_ns=length),
            width,
            _role_in(diff, side, role),
        )

    verdict = (
        "within noise"
        if diff.within_noise
        else "B is faster"
        if diff.delta_pct < 0
        else "B is slower"
    )
    times = f"{duration(diff.a.ms)} → {duration(diff.b.ms)}, {diff.delta_pct:+.1f}%: {verdict}"
    lines += ["", heading("Where the time went", times)]
    wanted = [
        each
        for each in diff.roles
        if (any(_means(role, name) for name in each.names) if role else each.computes)
    ]
    for each in wanted or diff.roles[-1:]:
        lines.append(_attribution(each.name, [*each.phases, *diff.scheduling], 1000 * diff.a.ms))
    return lines + _comparison(diff) if rivals or compare else lines


def _means(role: str, name: str | None) -> bool:
    """`consumer 2` and `cons` both mean the role `consumer`."""
    return name is not None and (timeline.is_chosen(role, name) or timeline.is_chosen(name, role))


def _role_in(diff: Diff, side: int, role: str | None) -> str | None:
    """The role that was asked for; or its counterpart, in a kernel that has no such name."""
    if role is None or any(_means(role, each.names[side]) for each in diff.roles):
        return role
    return next(
        (each.names[side] for each in diff.roles if _means(role, each.names[1 - side])), role
    )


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
    scale = BAR / max(1e-9, *(abs(row.delta_us) for row in rows))

    def bar(row: Row) -> Text:
        if row.within_noise:
            return text(" " * BAR + "| noise", "dim")
        blocks = "█" * max(1, round(abs(row.delta_us) * scale))
        if row.delta_us < 0:
            return Text.assemble(text(blocks.rjust(BAR), "green"), "|")
        return Text.assemble(" " * BAR + "|", text(blocks, "red"))

    cells = [
        (
            row.name,
            f"{row.a_us:,.1f}",
            f"{row.b_us:,.1f}",
            f"{row.delta_us:+,.1f}",
            f"{row.delta_us / total_us:+.1%}",
            bar(row),
        )
        for row in sorted(rows, key=lambda row: -abs(row.delta_us))
    ]
    return table(
        (f"{role}, µs", "A", "B", "change", "of A", "faster".rjust(BAR) + "|slower"),
        cells,
        "lrrrrl",
    )
