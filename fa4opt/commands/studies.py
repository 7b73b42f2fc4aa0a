"""Writes a run's trials as Optuna studies, for optuna-dashboard.

Optuna makes the tables and the studies. The trials go into its tables directly, because
`add_trials` makes several queries for every parameter, and takes a minute for 3,000 trials.
"""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from fa4opt.core.records import now, replacing
from fa4opt.knobs import spell
from fa4opt.ledger.history import ShapeHistory

_ATTRIBUTES = ("id", "proposer", "verdict", "reason", "why")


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
