"""`show` and `diff`, which read saved traces."""

from pathlib import Path
from typing import NamedTuple

from fa4opt.core.errors import BadInput
from fa4opt.core.outputs import require_outputs
from fa4opt.spec import MAIN
from fa4opt.trace import diff as differences
from fa4opt.trace.model import Trace
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.source import SourceLine, source_lines, source_notes
from fa4opt.trace.summary import Summary, summarize


class Shown(NamedTuple):
    """The summary is the command's record. The trace has the events that a timeline draws."""

    summary: Summary
    trace: Trace


class BySource(Summary):
    """A summary with the cycles of each line of source."""

    source_lines: tuple[SourceLine, ...]
    source_notes: tuple[str, ...]  # what this trace cannot say about its source


class Compared(NamedTuple):
    """The diff is the command's record. The traces have the events that a timeline draws."""

    diff: differences.Diff
    traces: tuple[Trace, Trace]


def show(path: Path, *, export: Path | None = None, stage: str | None = None) -> Shown:
    """Read a trace, and write it for Perfetto if `export` names a file."""
    trace = open_trace(path).stage(stage) if stage else open_trace(path)
    if export:
        require_outputs(export, inputs=[path])
        if trace.others:
            raise BadInput(f"an export holds one stage; add --stage {' or '.join(trace.stages)}")
        from fa4opt.trace.export import write_perfetto

        write_perfetto(trace, export)
    return Shown(summarize(trace, path), trace)


def show_source(
    path: Path, *, role: str | None = None, depth: int = 0, stage: str | None = None
) -> BySource:
    """Cycles by line of each role's own code. `depth` opens that many more levels of calls."""
    trace = open_trace(path).stage(stage or MAIN)
    summary = summarize(trace, path)
    roles = {e.role for e in summary.roles if e.name.lower().startswith((role or "").lower())}
    if not roles:
        names = ", ".join(lane.name for lane in summary.roles)
        raise BadInput(f"this trace has no role {role!r}; it has {names}")
    lines = tuple(e for e in source_lines(trace, summary.roles, depth) if e.role in roles)
    return BySource(**dict(summary), source_lines=lines, source_notes=tuple(source_notes(trace)))


def diff(a: Path, b: Path, *, stage: str | None = None) -> Compared:
    first, second = (open_trace(path).stage(stage or MAIN) for path in (a, b))
    found = differences.diff(summarize(first, a), summarize(second, b))
    return Compared(differences.with_lines(found, first, second), (first, second))
