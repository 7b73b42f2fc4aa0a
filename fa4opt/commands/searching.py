"""`search`, and the report that it shares with `agent`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from fa4opt.commands.arguments import coverage_of, load_family, workloads_of
from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.core.paths import tuned_file
from fa4opt.judge.session import Session
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.report import Report, make_report
from fa4opt.ledger.run import kernel_of
from fa4opt.search import loop
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.models import Model


class Searched(Report):
    recipes: dict[str, str]  # by shape: how to run its winner without fa4opt
    not_begun: int = Field(exclude=True)  # shapes for which the time ran out
    kept_in: Path | None = Field(exclude=True)  # the tuned file, if it holds a winner of this run


def search(
    request: Request,
    budget: loop.Budget,
    *,
    shapes: Sequence[str] = (),
    shape_file: Path | None = None,
    model: Model | None = None,
    peers: bool = True,
    watcher: Watcher | None = None,
) -> Searched:
    """Tune the request's workloads and `shapes`, and a file's or a model's by their shares."""
    watcher = watcher or Watcher()
    load_family(request.kernel_name)
    shapes = [*(workload.key for workload in request.workloads), *shapes]
    request = replace(request, workloads=workloads_of(shapes))
    if shape_file or model:
        mix = read_mix(shapes, [shape_file] if shape_file else [], model)
        source = replace(request, workloads=mix.workloads).source()
        watcher.covered(coverage := coverage_of(source, mix, shape_file or model))
        request = replace(request, coverage=coverage)
    with open_session(request, watcher) as session:
        return closing_report(session, loop.search(session, budget, peers))


def closing_report(session: Session, reached: Sequence[ShapeHistory] | None = None) -> Searched:
    """Of the shapes in `reached`, or else of all the session's shapes that have entries."""
    run, labs = session.run, {lab.workload.key: lab for lab in session.labs}
    if reached is None:
        histories = histories_by_shape(run.ledger.entries)
        reached = [history for shape, history in histories.items() if shape in labs]
    report = make_report(run.folder, run.settings, reached)
    kernel = kernel_of(run.settings, run.ledger.entries)
    # A recording's winner was not measured here, and a patched one is not the installed kernel.
    usable = [each for each in report.results if report.source == "measured" and not each.patches]
    recipes = {each.shape: kernel.recipe(labs[each.shape].workload, each.config) for each in usable}
    kept = any(e.interval and labs[e.shape].baseline("tuned") == e.config for e in usable)
    return Searched(
        **dict(report),
        recipes={shape: recipe for shape, recipe in recipes.items() if recipe},
        not_begun=len(labs) - len(reached),
        kept_in=tuned_file() if kept else None,
    )
