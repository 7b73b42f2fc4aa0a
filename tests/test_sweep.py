"""A sweep on recorded pools: its budget, its strategy, several GPUs, and what it survives."""

import errno
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.core.cards import MEMORY_RATES
from fa4opt.core.errors import GpuLost, KernelFailed, RunFailed
from fa4opt.judge.pool import Grid, grid_of, pools_in
from fa4opt.judge.replay import RecordedLab
from fa4opt.kernel import Kernel
from fa4opt.knobs import config_key
from fa4opt.ledger.entries import Ledger, read_entries
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.run import read_run
from fa4opt.search import benchmark, loop, strategy
from fa4opt.search.earlier import earlier_histories
from fa4opt.search.loop import Budget, search
from fa4opt.workloads import parse_workload
from fa4opt.workloads.mix import Mix
from tests.conftest import EXPERIMENTS, ROOT, SMALL_POOLS

pytestmark = pytest.mark.usefixtures("small_pools")

POOLS = pools_in(SMALL_POOLS, "hopper")
LONG, SHORT = parse_workload("b8s8192"), parse_workload("b32s1024-causal")


def replay(folder, *workloads, warn=print, **options):
    watcher = Watcher()
    watcher.warn = warn
    return open_session(Request(folder, workloads, device="recorded", **options), watcher)


def model(long_calls, short_calls):
    mix = Mix()
    mix.add(LONG, long_calls)
    mix.add(SHORT, short_calls)
    return mix.coverage()


def slowed(monkeypatch, seconds, before=lambda lab: None):
    real = RecordedLab.identity

    def identity(lab, config):
        before(lab)
        time.sleep(seconds)
        return real(lab, config)

    monkeypatch.setattr(RecordedLab, "identity", identity)


def assert_sound(entries):
    """No config was judged twice, and every winner beat the incumbent of its time."""
    assert [entry.id for entry in entries] == list(range(len(entries)))
    for history in histories_by_shape(entries).values():
        keys = [config_key(entry.config) for entry in (history.baseline, *history.trials)]
        assert len(keys) == len(set(keys))
        assert [e.parent for e in history.chain[1:]] == [e.id for e in history.chain[:-1]]


def test_trials_go_where_the_time_is_and_a_resume_remembers_that(tmp_path):
    with replay(tmp_path, coverage=model(1, 64)) as session:  # a long call is 32 short ones
        short, long = search(session, Budget(trials=20))
    assert (short.baseline.shape, len(short.trials), len(long.trials)) == (SHORT.key, 20, 10)
    with replay(tmp_path) as session:
        assert [len(each.trials) for each in search(session, Budget(trials=30))] == [30, 15]


def test_time_goes_where_the_time_is(tmp_path, monkeypatch):
    steps = []
    slowed(monkeypatch, 0, steps.append)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=steps.__len__))
    with replay(tmp_path / "enough", coverage=model(1, 12)) as session:
        long, short = search(session, Budget(seconds=50))
    assert (long.stopped, short.stopped) == ("time", "time")
    assert len(long.trials) > len(short.trials) > 0
    with replay(tmp_path / "none", coverage=model(1, 12)) as session:
        assert len(search(session, Budget(seconds=0))) == 1


def test_a_shape_too_small_to_afford_a_start_leaves_its_time_to_the_others(tmp_path, monkeypatch):
    steps = []
    slowed(monkeypatch, 0, steps.append)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=steps.__len__))
    with replay(tmp_path, coverage=model(1, 1)) as session:
        session.labs[0].source = "measured"
        monkeypatch.setattr("fa4opt.search.campaign.keep_winner", lambda *_: None)
        (long,) = search(session, Budget(seconds=15))
    assert long.baseline.shape == LONG.key and len(long.trials) >= 14


def test_a_shape_that_is_near_its_floor_leaves_its_time_to_the_others(tmp_path, monkeypatch):
    steps, trials = [], {}
    slowed(monkeypatch, 0, steps.append)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=steps.__len__))
    for floor in (1, 10**5):
        monkeypatch.setattr(type(LONG), "floor_us_with", lambda *_, floor=floor: floor)
        with replay(tmp_path / str(floor), LONG, SHORT) as session:
            trials[floor] = len(search(session, Budget(seconds=24))[0].trials)
    assert trials[1] > 2 * trials[10**5] > 0


def test_faster_memory_lowers_the_floor_of_decoding_alone():
    decode, rates = parse_workload("decode-wide"), MEMORY_RATES
    assert decode.floor_us_with(rates["H100 80GB HBM3"]) == pytest.approx(decode.floor_us, rel=1e-3)
    assert decode.floor_us_with(rates["NVIDIA H200"]) < 0.71 * decode.floor_us
    assert LONG.floor_us_with(rates["NVIDIA H200"]) == LONG.floor_us


def test_a_search_stops_when_it_has_converged_and_a_resume_adds_nothing(tmp_path):
    for _ in range(2):
        with replay(tmp_path, LONG) as session:
            (history,) = search(session, Budget(patience=5))
        assert history.stopped == "converged"
        assert [entry.verdict for entry in history.trials[-6:]] == ["accepted", *["rejected"] * 5]


def test_what_one_shape_learned_guides_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(RecordedLab, "findings", lambda *_: ())
    monkeypatch.setattr(strategy, "SHAPE_LENGTH", 20)
    with replay(tmp_path, SHORT) as session:
        search(session, Budget(trials=20))
    with replay(tmp_path, LONG) as session:
        after = search(session, Budget(trials=1))[0]
    assert (after.trials[0].proposer, after.trials[0].why) == ("seed", f"the winner at {SHORT.key}")
    assert after.trials[0].verdict == "accepted"


def test_measured_runs_beside_this_one_are_learned_from_and_a_damaged_one_is_not(tmp_path):
    for name in ("decode-small", "short-window"):
        shutil.copytree(EXPERIMENTS / "runs" / name, tmp_path / name)
    (tmp_path / "short-window" / "run.json").write_text("oops")
    with replay(tmp_path / "replayed", LONG) as session:
        search(session, Budget(trials=1))
    (found,) = earlier_histories(tmp_path / "new").items()
    assert (found[0], [len(each.trials) for each in found[1]]) == ("serving", [6])
    assert not earlier_histories(tmp_path / "decode-small")


@pytest.mark.parametrize("shape", POOLS)
def test_findings_reach_the_best_sooner_than_random_choice_and_optuna(shape):
    trials = benchmark.score(POOLS[shape], seeds=9).median_trials
    assert trials["fa4opt"] <= min(5, 0.7 * trials["random"], trials["optuna"] / 2)


def test_the_benchmark_charges_for_traces_and_owes_its_lead_to_them():
    pool = POOLS[SHORT.key]
    blind = pool.but(points=tuple(point.but(findings=()) for point in pool.points))
    assert benchmark.score(pool, seeds=1).median_trials["fa4opt"] == 2  # a trace, and a config
    assert benchmark.score(blind, seeds=1).median_trials["fa4opt"] > 6


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("grids/*.json")), ids=lambda p: p.stem)
def test_each_committed_grid_has_enough_configs_that_can_run(path):
    grid = Grid.read(path)
    kernel, least = Kernel.named(grid.kernel), 300 if grid.kernel == "hopper" else 96
    configs = (kernel.info.plain | grid.fixed | values for values in grid_of(kernel, grid.axes)[1])
    assert sum(kernel.allows(parse_workload(grid.shape), each) for each in configs) >= least


@pytest.mark.parametrize("workloads", [[SHORT], [SHORT, LONG]], ids=["one shape", "two"])
def test_several_workers_share_the_trials_under_one_ledger(tmp_path, monkeypatch, workloads):
    slowed(monkeypatch, 0.02)
    with replay(tmp_path, *workloads, gpus=range(4)) as session:
        results = [each.result() for each in search(session, Budget(trials=30))]
    entries = read_run(tmp_path)[1]
    assert_sound(entries)
    assert len({entry.card for entry in entries}) == 4
    assert all(result.trials == 30 and result.interval[0] > 1.4 for result in results)


def test_a_lost_gpu_costs_no_trial_unless_it_is_the_last(tmp_path, monkeypatch):
    def unplug(lab):
        if lab.card == "replay 0" and len(session.run.ledger.entries) > 5:
            raise GpuLost("it fell off the bus")

    slowed(monkeypatch, 0.01, unplug)
    warnings = []
    with replay(tmp_path, LONG, gpus=[0, 1], warn=warnings.append) as session:
        (history,) = search(session, Budget())
    assert warnings == ["Going on without replay 0: it fell off the bus"]
    assert len(history.trials) == len(POOLS[LONG.key].points) - 1
    with replay(tmp_path, SHORT) as session, pytest.raises(GpuLost):
        session.labs[0].card = "replay 0"
        search(session, Budget())


def test_a_shape_that_fails_does_not_cost_the_others(tmp_path, monkeypatch):
    def fail(lab):
        if lab.workload == SHORT:
            raise RunFailed("too little memory")

    slowed(monkeypatch, 0, fail)
    with replay(tmp_path, SHORT, LONG) as session, pytest.raises(RunFailed, match="too little"):
        search(session, Budget(trials=5))
    assert histories_by_shape(read_run(tmp_path)[1])[LONG.key].final


def test_drift_in_the_incumbents_time_is_noticed(tmp_path, monkeypatch):
    real = RecordedLab.time

    def warming_up(lab, *arguments):
        timings, late = real(lab, *arguments), len(session.run.ledger.entries) > 5
        return timings.but(ms=tuple(tuple(ms * 1.1**late for ms in each) for each in timings.ms))

    with replay(tmp_path / "steady", LONG) as session:
        assert not search(session, Budget())[0].result().warnings
    monkeypatch.setattr(RecordedLab, "time", warming_up)
    with replay(tmp_path / "warm", LONG) as session:
        (warning,) = search(session, Budget(trials=10))[0].result().warnings
    assert "drifted in 5 trials, by up to +10." in warning


def test_a_full_disk_leaves_a_whole_ledger_and_no_verdict(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def half_compiled(*_):
        raise KernelFailed("compile_error", "the object file is cut short")

    with replay(tmp_path, LONG) as session:
        search(session, Budget(trials=3))
    before = (tmp_path / "ledger.jsonl").read_bytes()
    faults = [
        [(os, "fsync", full)],
        [
            (RecordedLab, "identity", half_compiled),
            (shutil, "disk_usage", lambda _: SimpleNamespace(free=0)),
        ],
    ]
    for fault in faults:
        with monkeypatch.context() as patch, replay(tmp_path) as session:
            for each in fault:
                patch.setattr(*each)
            with pytest.raises(OSError, match="No space left"):
                search(session, Budget(trials=6))
        assert (tmp_path / "ledger.jsonl").read_bytes() == before


def test_a_trial_that_is_cut_short_by_the_end_of_the_run_leaves_no_entry(tmp_path, monkeypatch):
    entered, closed = threading.Event(), threading.Event()

    def interrupt(lab):
        if not session.run.ledger.entries:
            return
        if lab.card == "replay 0":
            entered.wait()
            raise KeyboardInterrupt
        entered.set()
        closed.wait()
        raise KernelFailed("crashed", "its worker was closed")

    slowed(monkeypatch, 0, interrupt)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), replay(tmp_path, LONG, gpus=[0, 1]) as session:
        search(session, Budget())
    closed.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert [entry.verdict for entry in read_run(tmp_path)[1]] == ["baseline"]


def test_no_entry_follows_one_whose_write_was_interrupted(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    entry = read_entries(EXPERIMENTS / "runs" / "from-plain" / "ledger.jsonl")[0]
    ledger = Ledger(tmp_path / "ledger.jsonl")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        ledger.append(entry)
    with pytest.raises(RunFailed, match="closed"):
        ledger.append(entry)  # as another GPU's thread would, with the same id
    assert read_entries(tmp_path / "ledger.jsonl") == [entry]


def test_40_kills_at_random_moments_lose_and_repeat_no_entry(tmp_path):
    command = [sys.executable, "-m", "tests.kills", tmp_path, "40"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    told = (tmp_path / "told").read_text().splitlines()
    runs = {folder.name: read_run(folder)[1] for folder in tmp_path.glob("run-*")}
    kept = {f"{name} {entry.model_dump_json()}" for name, run in runs.items() for entry in run}
    assert len(told) == len(set(told)) > 90
    assert set(told) <= kept
    for entries in runs.values():
        assert_sound(entries)
        assert [(len(s.trials), bool(s.final)) for s in histories_by_shape(entries).values()] == [
            (47, True)
        ] * 2


@pytest.mark.timed
def test_a_ledger_of_100_000_entries_opens_in_3_s(tmp_path, cli):
    """All of `fa4opt log`, on a real run's rejections repeated. It counts CPU time."""
    real = EXPERIMENTS / "runs" / "from-plain"
    entries = read_entries(real / "ledger.jsonl")
    again = [e.but(id=0).model_dump_json() for e in entries if e.verdict == "rejected"]
    with (shutil.copytree(real, tmp_path / "run") / "ledger.jsonl").open("a") as file:
        for number in range(len(entries), 100_000):
            file.write(again[number % len(again)].replace('"id":0', f'"id":{number}') + "\n")

    def seconds():
        before = sum(os.times()[2:4])
        found = cli.json("log", "run", "--last", 5)
        assert sum(result["trials"] for result in found["results"]) == 100_000 - 4
        assert (found["entries"][-1]["id"], len(found["entries"][-1]["config"])) == (99_999, 17)
        return sum(os.times()[2:4]) - before

    if (best := seconds()) >= 3:  # the machine may have been busy
        best = min(seconds(), seconds())
    print(f"{best:.2f} s")
    assert best < 3
    assert "--last 100000 shows all" in cli("log", "run").stdout
    brief = cli("brief", "run").stdout
    shown, left_out = len(re.findall(r"(?m)^#\d+ ", brief)), re.findall(r"(\d+) more lines", brief)
    assert shown + int(left_out[-1]) == 100_000 - sum(e.verdict != "rejected" for e in entries)
