"""`trace`, `show`, `view`, `diff` and `inspect`."""

import gc
import math
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fa4opt.cli import capturing
from fa4opt.cli import options as o
from fa4opt.core.errors import BadInput, RunFailed

if TYPE_CHECKING:
    from fa4opt.commands.showing import Shown
    from fa4opt.render.timeline import Selection


class LevelChoice(StrEnum):
    roles = "roles"
    grid = "grid"


Everything = Annotated[bool, Option("--all", help="Every finding and step, past one screen.")]
Stage = Annotated[str | None, Option(metavar="NAME", help="One launch of a call that has several.")]


def trace(
    shape: o.OptionalShape = None,
    settings: o.Settings = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="[default: a new file here]")
    ] = None,
    start: o.From = None,
    level: Annotated[
        LevelChoice, Option(help="grid records only which tile ran where and when, at less cost.")
    ] = LevelChoice.roles,
    counters: Annotated[
        bool, Option("--counters", help="Add utilization from Nsight Compute.")
    ] = False,
    events: Annotated[
        int, Option(min=1, max=20_000_000, help="About how many to keep, in whole SMs.")
    ] = 250_000,
    max_overhead: Annotated[
        float, Option(min=0, metavar="PERCENT", help="Past this, share the waits among launches.")
    ] = 2,
    everything: Everything = False,
    kernel: o.KernelName = None,
    device: o.Device = o.DeviceChoice.auto,
    as_json: o.Json = False,
    pattern: Annotated[
        str | None,
        Option("--match", "-k", metavar="REGEX", help="Which of COMMAND's kernels, by symbol."),
    ] = None,
    skip: Annotated[int, Option(min=0, help="Matching launches to let pass first.")] = 0,
    launches: Annotated[
        int, Option(min=1, max=100, help="The most to trace, each of another kernel or grid.")
    ] = 4,
    command: Annotated[
        list[str] | None,
        Argument(metavar="-- COMMAND", help="A program whose launches are to be traced."),
    ] = None,
    patch: o.Patch = None,
    in_graphs: Annotated[
        bool, Option("--in-graphs", help="Only launches that COMMAND replays in a CUDA graph.")
    ] = False,
) -> None:
    """Trace each warp role, and say what limits the kernel.

    With a COMMAND, or with --kernel cudnn, the kernel needs no source and no spec.
    """
    from fa4opt.commands import tracing

    if command or kernel in tracing.PEER_KERNELS:
        if settings or start or patch or (command and kernel):
            raise BadInput("--patch, --set, --from and --kernel are for a kernel with a spec")
        request = capturing.Request(
            command or [], kernel, shape, pattern, skip, launches, output, in_graphs, counters
        )
        limits = o.value(level), events, max_overhead
        return capturing.trace_foreign(request, limits, o.value(device), everything, as_json)
    if pattern or skip or in_graphs:
        raise BadInput(
            "-k, --skip and --in-graphs choose among a program's launches: add -- COMMAND"
        )
    if not shape:
        raise BadInput("give --shape, or a program after --")
    from fa4opt.cli.output import progress
    from fa4opt.render.timeline import Selection
    from fa4opt.trace.record import Options

    with progress("starting") as say:
        made = tracing.trace(
            shape,
            settings=settings or (),
            output=output,
            start=start,
            options=Options(o.value(level), events, max_overhead),
            counters=counters,
            kernel=kernel,
            device=o.value(device),
            say=say,
            patch=patch,
        )
    saved = bool(output) or made.trace.header.source == "measured"
    _present(made, Selection(), everything, False, as_json, saved)


def show(
    path: Annotated[Path, Argument(metavar="TRACE")],
    sm: Annotated[int | None, Option(min=0, help="The SM to draw.")] = None,
    cta: Annotated[int | None, Option(min=0, help="Draw this CTA from entry to exit.")] = None,
    role: o.Role = None,
    window: Annotated[
        str | None, Option(metavar="FROM:TO", help="In µs from the kernel's start.")
    ] = None,
    grid: Annotated[
        bool, Option("--grid", help="Draw when each SM was occupied, as a heat map.")
    ] = False,
    everything: Everything = False,
    export: Annotated[
        Path | None, Option(metavar="FILE.pftrace", help="Write it for Perfetto.")
    ] = None,
    as_json: o.Json = False,
    stage: Stage = None,
    source: Annotated[
        bool, Option("--source", help="List cycles by line of source, with the SASS.")
    ] = False,
    depth: Annotated[
        int, Option(min=0, help="With --source, open this many more levels of calls.")
    ] = 0,
) -> None:
    """Read a saved trace."""
    if source:
        if grid or export or (sm, cta, window) != (None, None, None):
            raise BadInput(
                "--source gives means over the whole trace, so it takes no --sm, --cta, --window, "
                "--grid or --export"
            )
        return _show_source(path, role, depth, stage, everything, as_json)
    if depth:
        raise BadInput("--depth is for --source")
    from fa4opt.commands import showing
    from fa4opt.render.timeline import Selection

    selection = Selection(sm, cta, role, _window(window))
    _present(showing.show(path, export=export, stage=stage), selection, everything, grid, as_json)


def view(
    a: Annotated[Path, Argument(metavar="A")],
    b: Annotated[Path | None, Argument(metavar="[B]")] = None,
    stage: Stage = None,
    as_json: o.Json = False,
) -> None:
    """Zoom and pan through a trace, or through two in step."""
    from fa4opt.commands import viewing

    viewed = viewing.view(a, b, stage=stage)
    if as_json:
        from fa4opt.cli.output import emit

        return emit(as_json, viewed, list)
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("view needs a terminal; `fa4opt show` and `fa4opt diff` print to a pipe")
    from fa4opt.viewer.app import Viewer

    viewer = Viewer(viewed)
    gc.freeze()  # else a collection walks every imported module, and one redraw takes 50 ms more
    viewer.run()
    if viewer.return_code:
        raise RunFailed("the viewer stopped at the error above")


def diff(
    a: Annotated[Path | None, Argument(metavar="A")] = None,
    b: Annotated[Path | None, Argument(metavar="B")] = None,
    role: o.Role = None,
    compare: Annotated[
        bool,
        Option("--compare", help="List what the faster one does differently, as for two kernels."),
    ] = False,
    as_json: o.Json = False,
    stage: Stage = None,
    shape: o.OptionalShape = None,
    settings: o.Settings = None,
    patch: o.Patch = None,
    rounds: Annotated[
        int | None, Option(min=4, max=200, help="Recordings of each side. [default: 16]")
    ] = None,
    start: o.From = None,
    kernel: o.KernelName = None,
    device: o.Device = o.DeviceChoice.auto,
) -> None:
    """Draw two traces on one scale, and where the time went.

    With --shape, trace the incumbent and a change to it now, so that each phase has an interval.
    Given two runs' folders, compare their winners, shape by shape.
    """
    if a and b and (a.is_dir() or b.is_dir()):
        from fa4opt.cli.production import diff_runs

        if any((role, compare, stage, shape, settings, patch, rounds, start, kernel)):
            raise BadInput("two runs are compared as they are, so --json is the only option")
        return diff_runs(a, b, as_json)
    from fa4opt.cli.output import emit
    from fa4opt.commands import showing
    from fa4opt.render.diff import draw_diff
    from fa4opt.render.text import console

    if shape and not a:
        from fa4opt.cli.output import progress
        from fa4opt.commands.comparing import ROUNDS, diff_change

        with progress("starting") as say:
            found, traces = diff_change(
                shape,
                settings=settings or (),
                patch=patch,
                start=start,
                rounds=rounds or ROUNDS,
                stage=stage,
                kernel=kernel,
                device=o.value(device),
                say=say,
            )
    elif not (a and b) or shape or settings or patch or rounds or start or kernel:
        raise BadInput("give two traces, or else --shape with the --set or --patch to compare")
    else:
        found, traces = showing.diff(a, b, stage=stage)
    emit(as_json, found, lambda: draw_diff(console().width, traces, found, role, compare))


def inspect(
    cubin: Annotated[Path, Argument(metavar="CUBIN")],
    splice: Annotated[
        Path | None, Option(metavar="OUT", help="Write a copy with probes in it.")
    ] = None,
    pattern: Annotated[
        str | None,
        Option("--match", "-k", metavar="REGEX", help="Which kernel, in a cubin with several."),
    ] = None,
    kernel: o.KernelName = None,
    as_json: o.Json = False,
) -> None:
    """Read the roles, waits and pipe load of a binary."""
    from fa4opt.cli.output import emit
    from fa4opt.commands import inspecting
    from fa4opt.render.inspection import draw_inspection

    found = inspecting.inspect(cubin, splice=splice, pattern=pattern, kernel=kernel)
    emit(as_json, found, lambda: draw_inspection(found))


def _show_source(
    path: Path, role: str | None, depth: int, stage: str | None, everything: bool, as_json: bool
) -> None:
    from fa4opt.cli.output import emit
    from fa4opt.commands import showing
    from fa4opt.render.source import draw_source
    from fa4opt.render.text import console

    found = showing.show_source(path, role=role, depth=depth, stage=stage)
    lines, notes, width = found.source_lines, found.source_notes, console().width
    emit(as_json, found, lambda: draw_source(found, lines, notes, width, bool(role), everything))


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


def _present(
    shown: "Shown",
    selection: "Selection",
    everything: bool,
    grid: bool,
    as_json: bool,
    announce: bool = False,
) -> None:
    from fa4opt.cli.output import emit
    from fa4opt.render.text import Lines, console, text
    from fa4opt.render.trace import draw_stages

    summary, trace = shown

    def draw() -> Lines:
        footer: Lines = [text(f"Saved as {summary.path}", "dim")] if announce else []
        return draw_stages(console(), trace, summary, selection, everything, grid, footer)

    emit(as_json, summary, draw)
