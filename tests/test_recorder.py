"""A server's batches, recorded as a table that `--shapes` reads."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest

from fa4opt.core.errors import BadInput
from fa4opt.engines.recorder import KEPT_STEPS, Recorder, recorder
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import read_mix

FULL = parse_workload("1x1-h64kv8d64p16-sinks")
WINDOWED = replace(FULL, window=128)


def test_thousands_of_steps_become_a_few_dozen_that_cost_as_much(tmp_path):
    recorder, draw = Recorder(tmp_path / "batches.csv"), np.random.default_rng(0)
    steps, total_keys = recorder.steps_of([FULL, FULL, WINDOWED]), 0
    for step in range(3000):
        keys = (2 ** draw.uniform(6, 14, int(2 ** draw.uniform(0, 8)))).astype(np.int32)
        queries = np.ones_like(keys)
        queries[0] = draw.integers(1, keys[0]) if step % 10 == 0 else 1
        steps.note(np.append(queries, 0), np.append(keys, 0))
        total_keys += int(keys.sum())
    recorder.write()

    calls = read_mix([], [tmp_path / "batches.csv"]).calls
    full = {batch: count for batch, count in calls.items() if not batch.window}
    assert len(calls) == 2 * KEPT_STEPS
    assert sum(full.values()) == 2 * 3000 and sum(calls.values()) == 3 * 3000
    assert {replace(batch, requests=FULL.requests) for batch in calls} == {FULL, WINDOWED}
    assert sum(n for batch, n in full.items() if batch.max_queries > 16) < 2 * 300
    recorded_keys = sum(batch.total_keys * count for batch, count in full.items()) / 2
    assert recorded_keys == pytest.approx(total_keys, rel=0.25)


def test_an_idle_server_keeps_the_last_recording_and_a_bad_path_is_refused(tmp_path):
    (path := tmp_path / "batches.csv").write_text("earlier")
    recorder = Recorder(path)
    steps = recorder.steps_of([FULL])
    steps.note(np.zeros(4, int), np.zeros(4, int))
    recorder.write()
    assert path.read_text() == "earlier"
    path.unlink(), path.mkdir()
    steps.note(np.ones(4, int), np.ones(4, int))
    with pytest.warns(UserWarning, match="not recorded"):
        recorder.write()
    with pytest.raises(BadInput, match="it is a folder"):
        Recorder(path)


def test_a_forked_worker_writes_its_last_steps_as_it_ends(tmp_path, monkeypatch):
    def serve():
        recorder.cache_clear()
        layer = parse_workload("1x1-h32kv8p16")
        recorder().steps_of([layer]).note(np.array([1]), np.array([900]))

    monkeypatch.setenv("FA4OPT_RECORD", str(tmp_path / "batches.csv"))
    worker = multiprocessing.get_context("fork").Process(target=serve)
    worker.start()
    worker.join()
    assert "1x1over900-h32kv8" in (tmp_path / "batches.csv").read_text()
