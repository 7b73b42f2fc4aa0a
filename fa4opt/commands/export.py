"""Takes a run's result home."""

import csv
import json
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.paths import PATCHES
from fa4opt.core.records import now, replacing
from fa4opt.judge.patches.sources import Sources
from fa4opt.knobs import Value, spell
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory, current_patches
from fa4opt.ledger.run import Settings, kernel_of

_FIELDS = ["id", "parent", "time", "shape", "stage", "proposer", "verdict", "reason", "why"]
_FIELDS += ["detail", "patch", "identity", "source", "card"]
_ATTRIBUTES = ("id", "proposer", "verdict", "reason", "why")  # of a trial in a study
_TIMING = ("ms", "gain_pct", "low_pct", "high_pct")


def export_patch(folder: Path, settings: Settings, entries: Sequence[Entry], path: Path) -> None:
    """All accepted patches as one diff against the installed kernel."""
    if not (stack := current_patches(entries)):
        raise BadInput(f"{folder} has no accepted patch to export")
    try:
        diff = Sources(folder, kernel_of(settings, entries)).diff(stack)
    except KernelFailed as error:
        raise BadInput(
            f"the run's patches no longer apply to the installed kernel: {error}. "
            f"They are in {folder / PATCHES}, in this order: {' '.join(stack)}"
        ) from None
    with replacing(path) as draft:
        draft.write_text(diff, encoding="utf-8")


def export_csv(entries: Sequence[Entry], path: Path) -> None:
    knobs = list(dict.fromkeys(name for entry in entries for name in entry.config))
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, [*_FIELDS, *_TIMING, *knobs, "error"]))
        for entry in entries:
            cells = [getattr(entry, name) for name in _FIELDS]
            cells += [entry.timing and getattr(entry.timing, name) for name in _TIMING]
            cells += [entry.config.get(name) for name in knobs]
            writer.writerow(map(_inert, [*cells, entry.error]))


def _inert(cell: Value | None) -> Value | None:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if isinstance(cell, str):
        return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
    return spell(cell) if isinstance(cell, bool) else cell


def export_studies(histories: Iterable[ShapeHistory], path: Path) -> None:
    """An SQLite file with one study a shape, whose objective is the speed-up over the baseline."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with closing(sqlite3.connect(":memory:")) as database:
        storage = optuna.storages.RDBStorage("sqlite://", {"creator": lambda: database})
        for history in histories:
            maximize = [optuna.study.StudyDirection.MAXIMIZE]
            study_id = storage.create_new_study(maximize, history.baseline.shape)
            with database:
                _add_trials(database, study_id, history)
        data = database.serialize()
        storage.remove_session()
        storage.engine.dispose()
    with replacing(path) as draft:
        draft.write_bytes(data)


def _add_trials(database: sqlite3.Connection, study_id: int, history: ShapeHistory) -> None:
    """Into Optuna's tables directly, since `add_trials` takes a minute for 3,000 trials."""
    from optuna.distributions import CategoricalDistribution, distribution_to_json

    def insert(table: str, **row: object) -> int | None:
        statement = f"INSERT INTO {table} ({','.join(row)}) VALUES (:{',:'.join(row)})"
        return database.execute(statement, row).lastrowid

    choices: dict[str, dict[str, int]] = {}  # each knob's values, with their places in its list
    for entry in history.entries:
        for name, value in entry.config.items():
            places = choices.setdefault(name, {})
            places.setdefault(spell(value), len(places))
    space = {
        name: distribution_to_json(CategoricalDistribution(list(places)))
        for name, places in choices.items()
        if len(places) > 1
    }
    for number, entry in enumerate(history.entries):
        moment = datetime.fromisoformat(entry.time or now()).astimezone(UTC)
        speedup, time = history.sound_speedup(entry), f"{moment:%Y-%m-%d %H:%M:%S.%f}"
        times = {"datetime_start": time, "datetime_complete": time}
        state = "COMPLETE" if speedup else "FAIL"
        trial = insert("trials", number=number, study_id=study_id, state=state, **times)
        if speedup:
            insert("trial_values", trial_id=trial, objective=0, value=speedup, value_type="FINITE")
        for name in entry.config.keys() & space.keys():
            row = {"param_name": name, "param_value": choices[name][spell(entry.config[name])]}
            insert("trial_params", trial_id=trial, distribution_json=space[name], **row)
        for name in _ATTRIBUTES:
            value = json.dumps(getattr(entry, name))
            insert("trial_user_attributes", trial_id=trial, key=name, value_json=value)
