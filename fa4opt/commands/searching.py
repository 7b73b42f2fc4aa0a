"""`search`, and the report that it shares with `agent`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from fa4opt.commands.arguments import load_family, workloads_of
from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.judge.lab import Lab
from fa4opt.judge.session import Session
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.report import Report, make_report
from fa4opt.search import loop
from fa4opt.workloads import Workload
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import require_covered
from fa4opt.workloads.models import Model
from fa4opt.workloads.traffic import BATCHING


class Searched(Report):
    recipes: dict[str, str]  # by shape: how to run its winner without fa4opt
    not_begun: int = Field(exclude=True)  # shapes for which the time ran out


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
    name = request.only_kernel

    def check(workload: Workload) -> None:
        request.source_for(name, [workload]).require_supported(workload)

    if shape_file or model:
        coverage = read_mix(shapes, [shape_file] if shape_file else [], model).coverage(check)
        require_covered(coverage, shape_file or model)
        watcher.covered(coverage)
        words = _arguments(shapes, shape_file, model)
        request = replace(request, coverage=coverage, arguments=words)
    elif not (request.kernel_name or all(map(request.source().takes, request.workloads))):
        for workload in request.workloads:  # they need several kernels, as a load does
            check(workload)
        request = replace(request, coverage=read_mix(shapes).coverage())
    with open_session(request, watcher) as session:
        return closing_report(session, loop.search(session, budget, peers))


def _arguments(shapes: Sequence[str], shape_file: Path | None, model: Model | None) -> list[str]:
    given: dict[str, object] = {"shapes": shape_file}
    if model:
        given |= {"model": model.config, **_unusual(model, "tp", "page_size")}
        given["kv_cache_dtype"] = "fp8" if model.fp8_cache else None
        given |= {"kv_cache_dtype": "fp8_ds_mla"} if model.scaled_cache else {}
    if model and (traffic := model.traffic):
        given |= {"traffic": traffic.file, **_unusual(traffic, *BATCHING)}
    pairs = [*(("shape", each) for each in shapes), *given.items()]
    words = ((f"--{name.replace('_', '-')}", str(v)) for name, v in pairs if v is not None)
    return [word for pair in words for word in pair]


def _unusual(record: object, *names: str) -> dict[str, object]:
    values = {name: getattr(record, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(type(record), name)}


def closing_report(session: Session, reached: Sequence[ShapeHistory] | None = None) -> Searched:
    """Of the shapes in `reached`, or else of all the session's shapes that have entries."""
    run, labs = session.run, {lab.workload.key: lab for lab in session.labs}
    if reached is None:
        histories = histories_by_shape(run.ledger.entries)
        reached = [history for shape, history in histories.items() if shape in labs]
    report = make_report(run.folder, run.settings, reached)
    # A recording's winner was not measured here, and a patched one is not the installed kernel.
    usable = [each for each in report.results if report.source == "measured" and not each.patches]
    recipes = {each.shape: _recipe(labs[each.shape], each.config) for each in usable}
    return Searched(
        **dict(report),
        recipes={shape: recipe for shape, recipe in recipes.items() if recipe},
        not_begun=len(labs) - len(reached),
    )


def _recipe(lab: Lab, config: Config) -> str | None:
    return Kernel.named(lab.kernel).for_arch(lab.environment.arch).recipe(lab.workload, config)
