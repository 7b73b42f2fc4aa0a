"""A server's batches, recorded as a table that `--shapes` reads."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest

from fa4opt.core.errors import BadInput
from fa4opt.engines import variants
from fa4opt.engines.recorder import KEPT_STEPS, Recorder, recorder
from fa4opt.variants import files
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


def serve(path, keys, steps=1, requests=1):
    made = Recorder(path)
    noted = made.steps_of([FULL.features])
    for _ in range(steps):
        noted.note(np.ones(requests, int), np.full(requests, keys))
    return made, noted


def recorded(path):
    return {batch.requests: calls for batch, calls in read_mix([], [path]).calls.items()}


def test_restarts_and_replicas_add_to_the_recording_and_no_step_counts_twice(tmp_path):
    (path := tmp_path / "batches.csv").write_text(f"shape,calls\n1x1over90-{FULL.text(True)},7\n")
    (first, steps), (second, _) = serve(path, 90, steps=2), serve(path, 5000, steps=3)
    for each in (first, second, first, second):
        each.write()
    steps.note(np.array([1]), np.array([90]))
    first.write()
    assert recorded(path) == {((1, 90),): 10, ((1, 5000),): 3}


def test_ranks_that_write_at_once_all_count(tmp_path):
    def rank():
        made, steps = serve(tmp_path / "batches.csv", 90, steps=0)
        for _ in range(20):
            steps.note(np.array([1]), np.array([90]))
            made.write()

    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(4)]
    for act in ("start", "join"):
        for each in ranks:
            getattr(each, act)()
    assert recorded(tmp_path / "batches.csv") == {((1, 90),): 80}


def test_the_table_stays_small_and_a_size_that_grows_slowly_gets_its_row(tmp_path):
    path, sizes = tmp_path / "batches.csv", [(2**k, 2**n) for k in range(8, 14) for n in range(5)]
    for keys, requests in sizes:
        serve(path, keys, 4, requests)[0].write()
    for turn in range(20):
        serve(path, 100, steps=10)[0].write()
        assert len(recorded(path)) == KEPT_STEPS
        assert turn or ((1, 100),) not in recorded(path)
    assert recorded(path)[((1, 100),)] >= 200
    assert sum(recorded(path).values()) == 4 * len(sizes) + 200
    assert len(path.read_text().splitlines()) == 2 + len(sizes)


@pytest.mark.parametrize("content", ["notes", "shape,calls\nb8s8192,3\n", '{"a": 1}', "\0\1"])
def test_another_file_is_refused_at_the_start_and_never_overwritten(tmp_path, content):
    made, _ = serve(path := tmp_path / "batches.csv", 90)
    path.write_text(content)
    with pytest.raises(BadInput, match=r"not a recording|would be overwritten"):
        Recorder(path)
    with pytest.warns(UserWarning, match="not recorded"):
        made.write()
    assert path.read_text() == content
    path.write_text("")
    made.write()
    assert recorded(path) == {((1, 90),): 1}


def test_an_idle_server_writes_nothing_and_a_folder_is_refused(tmp_path):
    serve(tmp_path / "batches.csv", keys=0)[0].write()
    assert not [*tmp_path.iterdir()]
    with pytest.raises(BadInput, match="it is a folder"):
        Recorder(tmp_path)


def test_a_forked_worker_writes_its_last_steps_as_it_ends(tmp_path, monkeypatch):
    def work():
        recorder.cache_clear()
        layer = parse_workload("1x1-h32kv8p16")
        recorder().steps_of([layer]).note(np.array([1]), np.array([900]))

    monkeypatch.setenv("FA4OPT_RECORD", str(tmp_path / "batches.csv"))
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert "1x1over900-h32kv8" in (tmp_path / "batches.csv").read_text()


def test_a_recorded_layer_with_a_variant_can_be_found_by_other_commands(tmp_path, monkeypatch):
    def names():
        return variants.causal_alibi([0.5, 0.25]), variants.window_around(7)

    called = names()
    monkeypatch.setenv("FA4OPT_RECORD", str(tmp_path / "batches.csv"))
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path))
    alibi, around = map(files.load, names())
    assert (alibi.program, around.program) == called
    assert alibi.captured.tensors[0].tolist() == [0.5, 0.25] and around.captured.numbers == (-7, 7)
