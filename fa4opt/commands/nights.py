"""`diff RUN RUN`."""

from pathlib import Path
from typing import Literal

from fa4opt.core.records import Record, Source
from fa4opt.knobs import Config, changes
from fa4opt.ledger.entries import DRIFT_PCT
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.run import read_run

Verdict = Literal["faster", "slower", "same", "not comparable", "only in A", "only in B"]


class Night(Record):
    folder: Path
    kernel: str
    device: str
    source: Source


class Change(Record):
    """The second run's winner against the first's."""

    shape: str
    verdict: Verdict
    a_ms: float | None
    b_ms: float | None
    gain_pct: float | None = None
    changes: Config = {}  # the second's knobs, where they differ
    same_binary: bool = False


class Nights(Record):
    runs: tuple[Night, Night]
    results: tuple[Change, ...]  # the largest loss first
    notes: tuple[str, ...]


def diff_runs(a: Path, b: Path) -> Nights:
    (first, before), (second, after) = map(_read, (a, b))
    comparable = (first.device, first.source) == (second.device, second.source)
    results = [
        _change(shape, before.get(shape), after.get(shape), comparable) for shape in before | after
    ]
    results.sort(key=lambda each: (each.gain_pct is None, each.gain_pct or 0))
    note = f"The runs' times are not paired, so a change of up to {DRIFT_PCT}% counts as none."
    if not comparable:
        note = "The runs were not measured alike on one kind of card, so no times compare."
    return Nights(runs=(first, second), results=tuple(results), notes=(note,))


def _read(folder: Path) -> tuple[Night, dict[str, ShapeHistory]]:
    made, entries = read_run(folder)
    night = Night(folder=folder, kernel=made.kernel, device=made.device, source=made.source)
    return night, histories_by_shape(entries)


def _change(shape: str, a: ShapeHistory | None, b: ShapeHistory | None, comparable: bool) -> Change:
    a_ms, b_ms = (each.result().ms if each else None for each in (a, b))
    if not (a and b and a_ms and b_ms):
        return Change(shape=shape, verdict="only in A" if a else "only in B", a_ms=a_ms, b_ms=b_ms)
    gain = round(100 * (a_ms / b_ms - 1), 2)
    verdict: Verdict = "same" if abs(gain) <= DRIFT_PCT else "faster" if gain > 0 else "slower"
    old, new = a.winner, b.winner
    return Change(
        shape=shape,
        verdict=verdict if comparable else "not comparable",
        a_ms=a_ms,
        b_ms=b_ms,
        gain_pct=gain if comparable else None,
        changes=changes(old.config, new.config),
        same_binary=bool(old.identity) and old.identity == new.identity,
    )
