"""What a run has reached, shape by shape and for the model as a whole."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fa4opt.core.records import Record, Source
from fa4opt.device.survey import BASELINE, TUNED, Survey, read_survey
from fa4opt.ledger.history import Result, ShapeHistory
from fa4opt.ledger.run import Settings, StoredMix
from fa4opt.ledger.summary import ClassResult, load_speedup, next_commands, summarize
from fa4opt.workloads.classes import LONGEST_NAME
from fa4opt.workloads.mix import Coverage
from fa4opt.workloads.suites import title_of


class Overall(Record):
    """Sums over every call of the shapes that have a result."""

    baseline_ms: float
    ms: float
    speedup: float
    baseline_joules: float | None  # only if it is known for all of them
    joules: float | None

    @property
    def energy_saved(self) -> float | None:
        before, after = self.baseline_joules, self.joules
        return 1 - after / before if before and after else None


class Report(Record):
    source: Source
    device: str
    kernel: str
    run: Path
    load_speedup: float  # over what was in use, counting only the winners that held up
    classes: tuple[ClassResult, ...]
    next: dict[str, str]  # commands, by what they are for
    results: tuple[Result, ...]
    calls: dict[str, int]  # by shape
    surveys: dict[str, Survey]
    overall: Overall | None
    coverage: Coverage | None  # if the shapes came from a model

    def title(self, shape: str) -> str:
        """For headings. A class's typical batch may take a page to write out."""
        named = next((each.name for each in self.classes if each.shape == shape), shape)
        return named if self.coverage or len(shape) > LONGEST_NAME else title_of(shape)


def make_report(folder: Path, settings: Settings, histories: Iterable[ShapeHistory]) -> Report:
    histories, mix = list(histories), StoredMix.of(folder)
    results = [history.result() for history in histories]
    known = {each.shape: each.calls for each in mix.coverage.covered} if mix else {}
    known |= {each.shape: each.calls for each in mix.classes} if mix else {}
    calls = {result.shape: known.get(result.shape, 1) for result in results}
    found = (read_survey(folder, each.winner.shape, each.winner.identity) for each in histories)
    surveys = {survey.shape: survey for survey in found if survey}
    classes = summarize(folder, settings, mix, results, surveys)
    return Report(
        load_speedup=load_speedup(classes),
        classes=tuple(classes),
        next=next_commands(folder, settings, mix, classes),
        source=settings.source,
        device=settings.device,
        kernel=settings.kernel,
        run=folder,
        results=tuple(results),
        calls=calls,
        surveys=surveys,
        overall=_overall(results, calls, surveys) if results else None,
        coverage=mix.coverage if mix and mix.weighted else None,
    )


def _overall(
    results: Sequence[Result], calls: Mapping[str, int], surveys: Mapping[str, Survey]
) -> Overall:
    def joules(name: str) -> float | None:
        if all(shape in surveys and name in surveys[shape].joules for shape in calls):
            return sum(times * surveys[shape].joules[name] for shape, times in calls.items())
        return None

    after = sum(calls[each.shape] * each.ms for each in results)
    before = sum(calls[each.shape] * each.ms * each.speedup for each in results)
    return Overall(
        baseline_ms=before,
        ms=after,
        speedup=round(before / after, 5),
        baseline_joules=joules(BASELINE),
        joules=joules(TUNED),
    )
