"""A look at an idea's kernel on the GPU, ahead of any verdict."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from fa4opt.agent.change import newly_unpaired
from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import stack_for
from fa4opt.agent.onto import on_incumbent
from fa4opt.agent.readings import slopes, source_lines, steps
from fa4opt.core.errors import BadInput, GpuLost, RunFailed
from fa4opt.core.records import Record
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.session import Session
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.run import trace_path
from fa4opt.trace import record, whatif
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.model import Trace
from fa4opt.trace.summary import summarize

View = Literal["trace", "whatif", "source"]
UNCHECKED = "Its output was not checked, and its time is not a verdict."


class Look(Record):
    shape: str
    path: Path  # of the trace, for `show` and `diff`
    ms: float
    text: str


def read_view(given: object) -> View:
    for view in get_args(View):
        if given == view:
            return view
    raise BadInput(f"one can look at {', '.join(get_args(View))}; not at {str(given)[:40]!r}")


def look(session: Session, idea: Idea | None, view: View) -> Look:
    """At the run's first shape. With no idea, at the incumbent. It adds nothing to the ledger."""
    home, entries = session.labs[0], session.run.ledger.entries
    if not isinstance(home, MeasuredLab):
        raise BadInput("a look at a kernel needs a GPU of this machine")
    best = histories_by_shape(entries)[home.workload.key].incumbent
    stack, settings = best.patches, {}
    if idea:
        idea = on_incumbent(idea, entries, session.sources)
        stack, settings = stack_for(idea, session.patches, session.sources)[0], idea.set
    try:
        lab = home.patched(stack)
        config = lab.complete(best.config) | lab.read(settings)
        if idea and idea.patch and idea.check_barriers:
            before = home.patched(best.patches).built(best.config)
            if faults := newly_unpaired(before, lab.built(config)):
                raise BadInput(f"it may hang: {'; '.join(each.detail for each in faults)}")
        path = trace_path(session.run.folder, lab.workload.key, lab.identity(config))
        trace = load_trace(path) if path.exists() else None
        if not (trace and trace.listing and (trace.header.whatif or view != "whatif")):
            delays = whatif.BRIEF if view == "whatif" else None
            options = replace(record.QUICK, listing=True, whatif=delays)
            save_trace(
                trace := record.record_trace(lab.runner, lab.workload, config, options), path
            )
    except GpuLost:
        raise
    except RunFailed as failure:
        raise BadInput(f"it could not be traced: {failure}") from None
    finally:
        if idea and idea.patch:
            home.forget()
    ms = (trace.header.call or trace.header).ms
    lines = [f"{lab.workload.key}: {ms:.4g} ms. {UNCHECKED if idea else ''}", *_lines(trace, view)]
    return Look(shape=lab.workload.key, path=path, ms=ms, text="\n".join(lines))


def _lines(trace: Trace, view: View) -> Iterator[str]:
    summary = summarize(trace)
    if view == "source":
        return source_lines(trace, summary)
    return slopes(summary.whatif) if summary.whatif and view == "whatif" else steps(summary)
