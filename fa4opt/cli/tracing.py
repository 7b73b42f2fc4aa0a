"""`trace`, `whatif`, `show`, `view`, `diff` and `inspect`."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rich.console import RenderableType

from fa4opt.cli import options as o
from fa4opt.cli.declaring import Job, argument, option, take
from fa4opt.cli.output import emit, progress, say
from fa4opt.cli.process import opening_quickly
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.render.text import Lines, console, text

JOB = Job("See why a kernel is slow")
ALL = option("--all", bool, "Every finding and step, past one screen.", "everything", default=False)
STAGE = option("--stage NAME", str, "One launch of a call that has several.")
ROLE = option("--role NAME", str, "Only roles whose name starts so.")
MATCH = option("--match -k REGEX", str, "Which kernels, by symbol.", to="pattern")
SKIP = option("--skip N", int, "Matching launches of COMMAND's to let pass first.", min=0)
IN_GRAPHS = option("--in-graphs", bool, "Only launches that COMMAND replays in a CUDA graph.")
OUTPUT = option("--output -o FILE", Path, "[default: a new file here]")


@JOB.command(
    argument("-- COMMAND", list[str], "command", False, "A program whose launches to trace."),
    (o.SHAPE, *o.VARIANT, o.DEVICE, ALL),
    OUTPUT,
    option("--level", Literal["roles", "grid"], "grid records only which tile ran where and when."),
    option("--probe FILE:LINE", list[str], "Also probe this line, or address.", to="probes"),
    option("--counters", bool, "Add utilization from Nsight Compute."),
    option(
        "--events N",
        int,
        "About how many to keep, in whole SMs [default: 250000].",
        to="max_events",
        min=1,
        max=20_000_000,
    ),
    option(
        "--max-overhead PERCENT",
        float,
        "Past this, share the waits among launches [default: 2].",
        to="max_overhead_pct",
        min=0,
    ),
    MATCH,
    SKIP,
    option(
        "--launches N",
        int,
        "The most to trace, each of another kernel or grid [default: 4].",
        "limit",
        min=1,
        max=100,
    ),
    IN_GRAPHS,
)
def trace(as_json: bool, everything: bool, **given: Any) -> None:
    """Trace each warp role, and say what limits the kernel.

    With a COMMAND, or with --kernel cudnn, the kernel needs no source and no spec.
    """
    from fa4opt.commands.tracing import trace
    from fa4opt.render.trace import View, draw_stages
    from fa4opt.trace.record import Options

    probes = tuple(given.pop("probes", ()))
    given["options"] = Options(
        **take(given, "level", "max_events", "max_overhead_pct"), probes=probes
    )
    choice = take(given, "pattern", "skip", "limit", "in_graphs")
    if _has_no_spec(given, choice):
        return _trace_launches(as_json, everything, choice, **given)
    with progress() as tell:
        summary, made = trace(**given, say=tell)
    saved = _saved(summary.path) if "output" in given or made.header.source == "measured" else []
    view = View(console(), everything=everything)
    emit(as_json, summary, lambda _: draw_stages(view, made, summary, saved))


def _has_no_spec(given: dict[str, Any], choice: dict[str, Any]) -> bool:
    """Whether the kernel is a program's or a peer's. Options for the other kind are refused."""
    from fa4opt.commands.tracing import PEER_KERNELS

    if "command" in given or given.get("kernel") in PEER_KERNELS:
        if given.keys() & {"settings", "start", "patch"} or given.keys() >= {"kernel", "command"}:
            raise BadInput("--patch, --set, --from and --kernel are for a kernel with a spec")
        return True
    if choice:
        raise BadInput(
            "-k, --skip, --launches and --in-graphs choose among a program's launches: "
            "add -- COMMAND"
        )
    if "shape" not in given:
        raise BadInput("give --shape, or a program after --")
    return False


def _trace_launches(
    as_json: bool, everything: bool, choice: dict[str, Any], kernel: str | None = None, **given: Any
) -> None:
    """For kernels that have no spec: a program's, or a peer's."""
    from fa4opt.commands.tracing import trace_launches
    from fa4opt.render.trace import View, draw_trace
    from fa4opt.trace.capture import Choice

    # The program writes to stderr too, so there is no spinner.
    found = trace_launches(**given, peer=kernel, choice=Choice(**choice), say=say)

    def draw(_: object) -> Iterator[RenderableType]:
        view = View(console(), everything=everything)
        for made, summary in zip(found.traces, found.kernels, strict=True):
            yield from draw_trace(view, made, summary, _saved(summary.path))
        yield from map(text, found.excuses)

    emit(as_json, found.kernels[0] if kernel else found, draw)


@JOB.command(
    argument("-- COMMAND", list[str], "command", False, "A program whose launch to delay."),
    (o.SHAPE, *o.VARIANT, o.DEVICE, ALL, OUTPUT),
    option("--quick", bool, "One short delay in each of the longer phases: slopes, but no slack."),
    (MATCH, SKIP, IN_GRAPHS),
)
def whatif(as_json: bool, everything: bool, **given: Any) -> None:
    """Measure which phases the launch waits for, by delaying each.

    A slope of 1 means that a cycle added there is a cycle added to the launch. With a slope of 0,
    making the phase faster gains nothing. Slack is how many cycles it could take on for free.
    """
    from fa4opt.commands.whatif import whatif, whatif_launch
    from fa4opt.render.trace import View
    from fa4opt.render.whatif import draw_whatif
    from fa4opt.trace.capture import Choice

    if _has_no_spec(given, choice := take(given, "pattern", "skip", "in_graphs")):
        peer = given.pop("kernel", None)
        report, summary, made = whatif_launch(**given, peer=peer, choice=Choice(**choice), say=say)
    else:
        with progress() as tell:
            report, summary, made = whatif(**given, say=tell)
    saved = _saved(report.path) if "output" in given or report.source == "measured" else []
    view = View(console(), everything=everything)
    emit(as_json, report, lambda _: draw_whatif(view, made, summary, saved))


def _saved(path: object) -> Lines:
    return [text(f"Saved as {path}", "dim")]


def _window(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        start, end = map(float, text.split(":"))
    except ValueError:
        start = end = math.nan
    if not 0 <= start < end < 1e12:
        raise BadInput(f"cannot read the window {text!r}; write FROM:TO in µs, such as 100:110.5")
    return start, end


@JOB.command(
    argument("TRACE", Path, "path"),
    (STAGE, ROLE, ALL),
    option("--sm N", int, "The SM to draw.", min=0),
    option("--cta N", int, "Draw this CTA from entry to exit.", min=0),
    option("--window FROM:TO", str, "In µs from the kernel's start."),
    option("--grid", bool, "Draw when each SM was occupied, as a heat map."),
    option("--export FILE.pftrace", Path, "Write it for Perfetto."),
    option("--source", bool, "List cycles by line of source, with the SASS."),
    option("--depth N", int, "With --source, open this many more levels of calls.", min=0),
)
def show(as_json: bool, everything: bool, source: bool = False, **given: Any) -> None:
    """Read a saved trace."""
    from fa4opt.commands.showing import show
    from fa4opt.render.timeline import Selection
    from fa4opt.render.trace import View, draw_stages

    if source:
        return _show_source(as_json, everything, **given)
    if "depth" in given:
        raise BadInput("--depth is for --source")
    window, grid = _window(given.pop("window", None)), given.pop("grid", False)
    part = Selection(**take(given, "sm", "cta", "role"), window_us=window)
    summary, read = show(**given)
    emit(
        as_json,
        summary,
        lambda s: draw_stages(View(console(), part, everything, grid), read, s, []),
    )


def _show_source(as_json: bool, everything: bool, **given: Any) -> None:
    from fa4opt.commands.showing import show_source
    from fa4opt.render.source import draw_source

    if take(given, "sm", "cta", "window", "grid", "export"):
        raise BadInput(
            "--source gives means over the whole trace, so it takes no --sm, --cta, --window, "
            "--grid or --export"
        )
    found, width, one_role = show_source(**given), console().width, "role" in given
    lines, notes = found.source_lines, found.source_notes
    emit(as_json, found, lambda _: draw_source(found, lines, notes, width, one_role, everything))


@JOB.command(argument("A", Path, "a"), argument("[B]", Path, "b", required=False), STAGE)
def view(as_json: bool, **given: Any) -> None:
    """Zoom and pan through a trace, or through two in step."""
    if as_json or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        from fa4opt.commands.viewing import view

        viewed = view(**given)
        if not as_json:
            raise BadInput("view needs a terminal; `fa4opt show` and `fa4opt diff` print to a pipe")
        return emit(as_json, viewed)
    with opening_quickly():
        from fa4opt.commands.viewing import view
        from fa4opt.viewer.app import Viewer

        viewer = Viewer(view(**given))
    viewer.run()
    if viewer.return_code:
        raise RunFailed("the viewer stopped at the error above")


@JOB.command(
    (argument("A", Path, "a", required=False), argument("B", Path, "b", required=False)),
    option("--compare", bool, "List what the faster one does differently, as for two kernels."),
    (STAGE, ROLE, o.SHAPE, *o.VARIANT, o.DEVICE),
    option("--rounds N", int, "Recordings of each side [default: 16].", min=4, max=200),
)
def diff(as_json: bool, a: Path | None = None, b: Path | None = None, **given: Any) -> None:
    """Draw two traces on one scale, and where the time went.

    With --shape, trace the incumbent and a change to it now, so that each phase has an interval.
    Given two runs' folders, compare their winners, shape by shape.
    """
    if a and b and (a.is_dir() or b.is_dir()):
        from fa4opt.commands.nights import diff_runs
        from fa4opt.render.production import draw_nights

        if given.keys() - {"device"}:
            raise BadInput("two runs are compared as they are, so --json is the only option")
        return emit(as_json, diff_runs(a, b), draw_nights)
    from fa4opt.commands.showing import diff
    from fa4opt.render.diff import draw_diff

    role, compare = given.pop("role", None), given.pop("compare", False)
    if "shape" in given and not a:
        from fa4opt.commands.tracing import diff_change

        with progress() as tell:
            found, traces = diff_change(**given, say=tell)
    elif a and b and given.keys() <= {"stage", "device"}:
        found, traces = diff(a, b, **take(given, "stage"))
    else:
        raise BadInput("give two traces, or else --shape with the --set or --patch to compare")
    emit(as_json, found, lambda _: draw_diff(console().width, traces, found, role, compare))


@JOB.command(
    argument("CUBIN", Path, "cubin"),
    option("--splice OUT", Path, "Write a copy with probes in it."),
    (MATCH, o.KERNEL),
)
def inspect(as_json: bool, **given: Any) -> None:
    """Read the roles, waits and pipe load of a binary."""
    from fa4opt.commands.inspecting import inspect
    from fa4opt.render.inspection import draw_inspection

    emit(as_json, inspect(**given), draw_inspection)
