"""The screen of `trace` and `show`."""

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rich.console import Console, Group
from rich.text import Text

from fa4opt.core.symbols import kernel_name
from fa4opt.knobs import spell_config
from fa4opt.render import slopes, timeline
from fa4opt.render.heat_map import heat_map
from fa4opt.render.text import Lines, device_line, duration, heading, indented, table, text, warning
from fa4opt.render.timeline import Selection
from fa4opt.trace.findings import UNKNOWN, Finding, Suggestion
from fa4opt.trace.lanes import Lane, Step
from fa4opt.trace.model import Trace
from fa4opt.trace.summary import Summary

SCREEN_LINES = 39  # with the prompt, 40
PLACE_WIDTH = 77  # so that a line of source takes one line of a narrow screen
FEW_LAPS = 30
TABLE_LANES = 4  # past this many, the summary's table leaves out the roles that loop least
NO_KNOB = "No knob is known to answer this; it may take a change to the source."


class View(NamedTuple):
    """How a trace is to be drawn."""

    console: Console
    selection: Selection = Selection()
    everything: bool = False  # and not only what fits one screen
    grid: bool = False  # the SMs, in place of the roles


def draw_stages(view: View, trace: Trace, summary: Summary, footer: Lines) -> Lines:
    """A screen for each stage of the call, in launch order.

    A selection names SMs, CTAs and roles of one launch, so with one only the main stage is drawn.
    """
    summaries = {each.stage: each for each in (summary, *summary.others)}
    stages = trace.stages if view.selection == Selection() else {summary.stage: trace}
    lines: Lines = []
    for number, (name, stage) in enumerate(stages.items(), 1):
        if view.grid:
            lines += _draw_grid(view, stage, summaries[name])
        else:
            lines += draw_trace(
                view, stage, summaries[name], footer if number == len(stages) else []
            )
        lines.append("")
    return lines[:-1]


def _draw_grid(view: View, trace: Trace, summary: Summary) -> Lines:
    console, selection, everything, _ = view
    header: Lines = [*draw_header(summary), ""]
    if everything or selection.sm is not None:
        return header + timeline.sm_rows(trace, selection, console.width)
    room = console.height - 1 - _height(console, header)  # the prompt takes a line
    return [*header, *heat_map(trace, console.width, max(12, room), selection.window_us).lines]


def window_of(view: View, trace: Trace, summary: Summary) -> timeline.Window:
    pace, span_ns = iteration_ns(summary), 1000 * summary.grid.span_us
    # In a short launch that is bound by memory, the start and the end matter as much as the loop.
    short = summary.stream and summary.stream.memory_bound and span_ns < FEW_LAPS * pace
    return timeline.choose_window(trace, view.selection, 0 if short else pace, view.console.width)


def draw_trace(view: View, trace: Trace, summary: Summary, footer: Lines) -> Lines:
    """One screen, with as many findings as fit; or `everything`."""
    console, selection, everything, _ = view
    width, grid = console.width, summary.grid
    window = window_of(view, trace, summary)
    rows = slopes.role_rows(trace, summary.roles, window, selection.role)
    inferred = [] if selection.role else timeline.inferred_rows(trace, summary, window)
    lanes = [lane for lane in summary.roles if timeline.is_chosen(lane.name, selection.role)]
    tiles = f"{grid.tiles:,} tiles in " if grid.knows_tiles else ""
    ctas = f"{grid.ctas:,} CTAs on {grid.used_sms} SMs at {grid.ghz:.2f} GHz"
    lines: Lines = [
        *draw_header(summary),
        "",
        heading(f"SM {window.sm}", timeline.legend(trace, inferred=bool(inferred))),
        timeline.axis(window),
        *rows,
        *inferred,
        *(timeline.path_line(summary) if inferred and everything else []),
        *_tables(lanes, everything, summary.fidelity.empty_probe_cycles),
        *(slopes.slope_table(summary.whatif) if summary.whatif and everything else []),
        "",
        heading("Grid", f"{tiles}{ctas}; SMs idle {1 - grid.occupied_share:.1%}"),
        occupancy := timeline.occupancy(trace, width),
    ]
    findings = summary.findings

    def with_findings(count: int) -> Lines:
        rest = ", ".join(f"{each.kind} {each.bound_pct:.1f}%" for each in findings[count:])
        more = f"Also (--all): {rest}"
        while len(more) > width and ", " in more:
            more = more.rpartition(", ")[0] + " …"
        also = [text(more, "dim")] if rest else []
        return [*lines, *draw_findings(findings[:count], everything), *also, *footer]

    count = len(findings)
    if everything:
        return with_findings(count)
    while count > 1 and _height(console, with_findings(count)) > SCREEN_LINES:
        count -= 1
    return _squeezed(console, with_findings(count), spell_config(summary.turned), occupancy)


def _squeezed(console: Console, lines: Lines, config: str, spare: object) -> Lines:
    """A screen that is too long even with one finding loses its config's end, then blank lines,
    and then the `spare` line."""
    if _height(console, lines) > SCREEN_LINES:
        short = text(textwrap.shorten(config, max(console.width, 2), placeholder=" …"), "dim")
        lines = [short if config and str(line) == config else line for line in lines]
    while "" in lines and _height(console, lines) > SCREEN_LINES:
        lines.remove("")
    if _height(console, lines) > SCREEN_LINES:
        return [line for line in lines if line is not spare]
    return lines


def iteration_cycles(summary: Summary) -> float:
    """Of the roles that compute. Another's loop may span a whole tile."""
    lanes = [lane for lane in summary.roles if lane.computes and lane.iterations]
    return max(lane.iteration_cycles for lane in lanes or summary.roles)


def iteration_ns(summary: Summary) -> float:
    return iteration_cycles(summary) / max(0.1, summary.grid.ghz)


def title(summary: Summary) -> str:
    rate = f", {summary.tflops:.0f} TFLOPS" if summary.tflops else ""
    if summary.stream and summary.stream.memory_bound:
        rate = f", {summary.stream.bytes / summary.ms / 1e9:.2f} TB/s"
    name = kernel_name(summary.kernel)
    return f"{name} {summary.shape}: {duration((summary.call or summary).ms)}{rate}"


def fidelity(summary: Summary) -> str:
    f = summary.fidelity
    output = "bit-identical" if f.bit_identical else "NOT IDENTICAL"
    if f.within_budget:
        output = "within its own spread" if f.by_spread else "within its error budget"
    whole = " of the call" if summary.call else ""
    merged = f" (worst of {f.launches} merged launches)" if f.launches > 1 else ""
    return f"probes {f.overhead_pct:+.1f}%{whole}{merged}, output {output}, {f.dropped:,} dropped"


def draw_header(summary: Summary) -> Lines:
    lines: Lines = [device_line(summary.device, summary.source), heading(title(summary))]
    if summary.call:
        place = f"{duration(summary.ms)}, in the call {' → '.join(summary.call.stages)}"
        lines.append(heading(f"Stage {summary.stage}", place))
    if summary.config:
        lines.append(text(spell_config(summary.turned) or "the plain config", "dim"))
    lines += [text(fidelity(summary)), *map(warning, summary.warnings)]
    if counters := summary.counters:
        used = ", ".join(f"{name} {share:.0f}%" for name, share in counters.percent_of_peak.items())
        missing = warning(f"No counters: {counters.missing}.")
        lines.append(text(f"counters: {used} of peak") if used else missing)
    return lines


def _tables(lanes: Sequence[Lane], everything: bool, empty_pair: int) -> Lines:
    lanes = [lane for lane in lanes if lane.iterations]
    if not lanes:
        return [text("No whole iteration of a main loop was recorded.", "dim")]
    if not everything and len(lanes) > TABLE_LANES:
        most = max(lane.iterations for lane in lanes)
        lanes = [lane for lane in lanes if lane.computes or 2 * lane.iterations > most]
    waits = f"longest waits (an empty probe reads {empty_pair})"
    rows = [
        (e.name, e.iteration_cycles, *_tail(e)[2:], e.busy_cycles, e.waiting_cycles, _waits(e))
        for e in lanes
    ]
    headers = ("iteration", "cycles", "p99", "busy", "waiting", waits)
    lines: Lines = ["", table(headers, rows, "lnrnnw")]
    detailed = (lane for lane in lanes if everything or lane.computes or len(lanes) == 1)
    for role in dict.fromkeys(lane.role for lane in detailed):
        lines.append(_steps([lane for lane in lanes if lane.role == role], everything))
    return lines


def _tail(each: Lane | Step) -> list[str]:
    found = each.percentiles
    return [f"{n:,.0f}" for n in (found.p50, found.p90, found.p99)] if found else [""] * 3


def _waits(lane: Lane) -> str:
    phases = lane.by_phase().items()
    waits = {name.removeprefix("wait "): c for name, c in phases if name.startswith("wait ")}
    waits["issuing MMA"] = sum(step.blocked for step in lane.steps)
    longest = sorted(waits.items(), key=lambda item: -item[1])[:3]
    return ", ".join(f"{name} {cycles:,.0f}" for name, cycles in longest if cycles >= 1)


def _steps(lanes: Sequence[Lane], everything: bool) -> Group:
    """The role's iteration in order. The summary leaves out steps under 1% of it."""
    if len({tuple(step.name for step in lane.steps) for lane in lanes}) > 1:
        lanes = [max(lanes, key=lambda lane: len(lane.steps))]  # one took a path of its own
    rows = [
        (
            steps[0].name,
            *(step.cycles for step in steps),
            *(_tail(max(steps, key=lambda step: step.cycles)) if everything else ()),
            " ".join(d for d in steps[0].does if d != steps[0].name),
            steps[0].lines,
        )
        for steps in zip(*(lane.steps for lane in lanes), strict=True)
        if everything or fmean(step.cycles for step in steps) >= 0.01 * lanes[0].iteration_cycles
    ]
    numbers = [lane.name.removeprefix(lane.role).strip() or "cycles" for lane in lanes]
    tail = ("p50", "p90", "p99") if everything else ()
    headers = (f"{lanes[0].role} step", *numbers, *tail, "does", "source")
    return Group(table(headers, rows, "l" + "n" * len(lanes) + "r" * len(tail) + "wl"))


def draw_findings(findings: Sequence[Finding], everything: bool = False) -> Lines:
    lines: Lines = [heading("Findings", "most promising first")] if findings else []
    for number, finding in enumerate(findings, 1):
        lines += draw_finding(number, finding, everything)
    return lines


def draw_finding(number: int, finding: Finding, everything: bool = False) -> Lines:
    name = text(f"{number}. {finding.kind}: {finding.cause}", "bold")
    bound = "" if finding.cause == UNKNOWN else f", up to {finding.bound_pct:+.1f}%"
    if finding.slope is not None:
        bound += f"; at a slope of {finding.slope:.2g}, {finding.worth_pct:+.1f}%"
    elif finding.expected_pct is not None:
        bound += f"; expect {finding.expected_pct:+.1f}%"
    notes = [text(finding.evidence)]
    if place := finding.source:
        notes.append(Text.assemble(text(str(place), "cyan"), text(f"  {place.text}", "dim")))
        notes[-1].truncate(PLACE_WIDTH, overflow="ellipsis")
    notes += map(draw_suggestion, finding.suggestions[: None if everything else 1])
    if not (finding.suggestions or place) and finding.bound_pct:
        notes.append(text(NO_KNOB, "dim"))
    return [Text.assemble(name, bound), *map(indented, notes)]


def draw_suggestion(suggestion: Suggestion) -> Text:
    gain = "" if suggestion.expected_pct is None else f" (expect {suggestion.expected_pct:+.1f}%)"
    change = text(spell_config(suggestion.change), "bold green")
    return Text.assemble("Try ", change, gain, text(f": {suggestion.why}."))


def _height(console: Console, lines: Lines) -> int:
    return len(console.render_lines(Group(*lines), pad=False))
