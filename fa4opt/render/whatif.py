"""The screen of `whatif`."""

from rich.console import Group

from fa4opt.render import slopes, timeline
from fa4opt.render.text import Lines, heading, text
from fa4opt.render.trace import SCREEN_LINES, View, draw_findings, draw_header, window_of
from fa4opt.trace.model import Trace
from fa4opt.trace.summary import Summary

FEWEST_PHASES = 6


def draw_whatif(view: View, trace: Trace, summary: Summary, footer: Lines) -> Lines:
    whatif, window = summary.whatif, window_of(view, trace, summary)
    assert whatif
    above: Lines = [
        *draw_header(summary),
        "",
        heading(f"SM {window.sm}", "slope: cycles added to the launch for each one added there"),
        timeline.axis(window),
        *slopes.role_rows(trace, summary.roles, window, None),
        "",
    ]
    findings = summary.findings[: None if view.everything else 1]
    below: Lines = [text(whatif.controls), "", *draw_findings(findings, view.everything), *footer]
    room = SCREEN_LINES - len(view.console.render_lines(Group(*above, *below))) - 3
    most = None if view.everything else max(FEWEST_PHASES, room)
    return [*above, *slopes.slope_table(whatif, most), *below]
