"""The measured path, from a session to the worker and back, on pretend cards."""

import itertools
import json
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from fa4opt.commands.session import Request, open_session
from fa4opt.commands.tuned import examine, judge_again
from fa4opt.commands.watching import Watcher
from fa4opt.core.errors import BadInput, GpuLost, KernelFailed
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.choice import open_runner
from fa4opt.device.gpu import Gpu
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.audit import cross_check
from fa4opt.judge.lab import Proposal
from fa4opt.judge.pool import Gated, add_findings, record_pool
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.report import make_report
from fa4opt.ledger.run import read_run
from fa4opt.render.page import write_page
from fa4opt.runtime import tuned
from fa4opt.search.loop import Budget, search
from fa4opt.worker import batches
from fa4opt.worker.telemetry import mean_watts
from fa4opt.workloads import parse_workload
from fa4opt.workloads.sample import Sample
from fa4opt.workloads.saved_inputs import read_saved_inputs
from tests import pretend

SMALL, OTHER = parse_workload("b1s64h2"), parse_workload("b2s64h2")
H100, H200 = "Pretend H100", "Pretend H200"


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("FA4OPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FA4OPT_TUNED", str(tmp_path / "tuned.json"))


def measured(folder, *workloads, warn=print, **options):
    request = Request(folder / "run", workloads, start="plain", device="cuda", **options)
    watcher = Watcher()
    watcher.warn = warn
    return open_session(request, watcher)


def test_a_sweep_uses_every_card_of_one_model_and_keeps_and_surveys_its_winners(
    tmp_path, monkeypatch, kernel
):
    pretend.install(monkeypatch, (H100, H200, H100), others=1, crash={"pingpong": True})
    warnings = []
    with measured(tmp_path, SMALL, OTHER, gpus=None, warn=warnings.append) as session:
        search(session, Budget(trials=6))
    assert [each.partition(",")[0] for each in warnings] == [f"Left out: GPU 1 is an {H200}"]
    settings, entries = read_run(tmp_path / "run")
    assert {entry.card for entry in entries} == {"GPU 0", "GPU 2"}
    assert "crashed" in {entry.reason for entry in entries}
    by_shape = histories_by_shape(entries)
    report = make_report(tmp_path / "run", settings, by_shape.values())
    for result in report.results:
        assert result.changes == {"overlap": True, "tile_n": 128}
        assert tuned.config_for(kernel, parse_workload(result.shape), H100) == result.config
        assert "Another process was on the GPU" in result.warnings[0]
        survey = report.surveys[result.shape]
        assert survey.faster_peers == ["cudnn"]
        expected = pretend.WATTS * pretend.script_ms(result.config) / 1000
        assert survey.joules["tuned"] == pytest.approx(expected, rel=0.01)
    assert report.overall.energy_saved == pytest.approx(1 - 1 / 1.32, abs=0.01)
    write_page(report, entries, by_shape, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "cudnn is still faster" in page
    assert "energy, weighted by calls" in page


def test_a_card_that_is_asked_for_must_be_usable(tmp_path, monkeypatch):
    pretend.install(monkeypatch)
    with pytest.raises(GpuLost, match="GPU 3 cannot be used"), measured(tmp_path, SMALL, gpus=[3]):
        pass


def test_a_launch_that_outlasts_its_timeout_costs_one_worker(tmp_path, monkeypatch, kernel):
    pretend.install(monkeypatch, hang={"pingpong": True})
    with open_runner(kernel) as runner:
        runner.gpu.patience = 2
        with pytest.raises(KernelFailed) as failure:
            runner.gate(SMALL, kernel.info.plain | {"pingpong": True}, thorough=False)
        assert failure.value.reason == "hung"
        runner.gpu.patience = 30
        pool = record_pool(runner, SMALL, {"overlap": [True]}, print, tmp_path / "gated")
        assert len(list(add_findings(runner, pool, None, print))) == 2  # one for each trace
    assert [len(point.ms) for point in pool.points] == [14, 14]


def test_waiting_for_the_card_does_not_count_against_a_winner(monkeypatch, kernel):
    pretend.install(monkeypatch)
    waits = itertools.cycle([0.5, 0])  # only ever before the candidate's launches

    class Contended:
        def __enter__(self):
            time.sleep(next(waits))

        def __exit__(self, *_):
            pass

    figures = dict.fromkeys(("gain_pct", "low_pct", "high_pct"), -95)
    claimed = Comparison(candidate_ms=(2000,), reference_ms=(100,), **figures)
    with open_runner(kernel) as runner:
        pair = [runner.variant(SMALL, kernel.info.plain)] * 2
        runner.gpu.lock = lock = Contended
        cross_check(runner.gpu, SMALL, pair, claimed)
        assert runner.gpu.lock is lock
        with pytest.raises(KernelFailed, match="the judge's clock"):
            cross_check(runner.gpu, SMALL, pair, claimed.but(gain_pct=10_000))


def test_an_interrupted_recording_gates_no_binary_twice(tmp_path, monkeypatch, kernel):
    pretend.install(monkeypatch, crash={"pingpong": True, "overlap": False})
    checkpoint, gated, gate = tmp_path / "pool.gated", [], GpuRunner.gate

    def counted(runner, workload, config, **how):
        gated.append(config)
        return gate(runner, workload, config, **how)

    def record(stop_at, workload=SMALL):
        def say(line):
            if line.startswith(stop_at):
                raise KeyboardInterrupt

        axes = {"overlap": [True], "pingpong": [True]}
        return record_pool(runner, workload, axes, say, checkpoint)

    monkeypatch.setattr(GpuRunner, "gate", counted)
    with open_runner(kernel) as runner:
        for stop_at, done in (("gating 3", 2), ("timing", 4)):
            with pytest.raises(KeyboardInterrupt):
                record(stop_at)
            assert len(gated) == done
        with pytest.raises(BadInput, match=f"pool.gated is for {SMALL.key} on an {H100}"):
            record("never", OTHER)
        saved = Gated.read(checkpoint)
        rebuilt = saved.points[0].but(identity="another binary", failure=("incorrect", "then"))
        saved.but(points=(rebuilt, *saved.points[1:])).write(checkpoint)
        pool = record("never")
    assert gated[4:] == gated[:1]
    assert sorted(p.failure[0] if p.failure else "" for p in pool.points) == ["", "", "", "crashed"]
    assert all(len(p.ms) == 14 and p.errors for p in pool.points if not p.failure)


def test_knobs_that_earn_nothing_are_reset_and_stale_entries_are_judged_again(
    tmp_path, monkeypatch, kernel
):
    pretend.install(monkeypatch)
    plain = kernel.info.plain
    turned = {"kv_stages": 1, "overlap": True, "l2_group_mb": 4, "tile_n": 128}
    with measured(tmp_path, SMALL, OTHER) as session:
        judge = session.judge(session.labs[0])
        judge.judge(Proposal(config=plain | turned, proposer="test", why="all at once"))
        judge.confirm()
        result = judge.history.result()
        assert result.changes == {"overlap": True, "tile_n": 128}
        worth = {c.knob: round(c.worth.gain_pct) for c in result.credits if c.kept}
        assert worth == {"overlap": 20, "tile_n": 10}

        old = {
            "kernel": "hopper",
            "device": H100,
            "identity": "old",
            "toolchain": "4.8",
            "time": "",
        }
        for change, state in (({"kv_stages": 1}, "rejected"), ({"overlap": True}, "current")):
            stored = plain | change | {"pv_wait": "after_exp"}  # a knob that is retired
            tuned.save(tuned.Tuned(shape=OTHER.key, config=stored, **old))
            (found,) = (each for each in examine(kernel) if each.store == "yours")
            assert (found.state, found.detail) == ("stale", "tuned with 4.8")
            judge_again(session, [found.entry])
            assert examine(kernel)[0].state == state
            in_use = tuned.config_for(kernel, OTHER, H100) == plain | change
            assert in_use == (state == "current")


def capture(path, size=(1, 64, 2, 128), names="qkv", dtype=torch.bfloat16, **metadata):
    tensors = {name: torch.randn(size, dtype=dtype) for name in names}
    save_file(tensors, path, metadata)
    return list(tensors.values())


def test_captured_inputs_join_the_gate_and_belong_to_the_run(tmp_path, monkeypatch):
    pretend.install(monkeypatch)
    capture(path := tmp_path / "layer.safetensors", causal="false")
    with measured(tmp_path, inputs=[path]) as session:
        (lab,) = session.labs
        assert lab.workload == SMALL
        assert lab.gate(lab.baseline("plain"), thorough=False).cases == 2  # drawn, and captured
    stored = json.loads((tmp_path / "run" / "run.json").read_text())
    assert [each["path"] for each in stored["inputs"]] == [str(path)]
    capture(path, causal="false")
    with pytest.raises(BadInput, match="other --inputs"), measured(tmp_path, inputs=[path]):
        pass


def test_captured_scores_are_the_users_while_each_draw_has_a_new_answer(tmp_path):
    names = ("layer.0.query", "layer.0.key", "layer.0.value")
    q, k, v = capture(path := tmp_path / "a", (1, 2, 64, 128), names)
    (found,) = read_saved_inputs([path], [OTHER, SMALL])
    problem = found.case().problem(0, "cpu")
    given = problem.given
    first = given.v.clone()
    problem.draw(1)
    assert torch.equal(given.q, q.transpose(1, 2)) and torch.equal(given.k, k.transpose(1, 2))
    assert torch.equal(given.v.abs(), v.transpose(1, 2).abs())
    assert not torch.equal(given.v, first)


@pytest.mark.parametrize(
    ("how", "workloads", "cause"),
    [
        ({}, [], "does not say whether it is causal"),
        ({}, [OTHER], "holds b1s64h2kv2d128-bf16 or .* none of the run's shapes"),
        ({"causal": "true"}, [SMALL], "none of the run's shapes"),
        ({"names": "qk"}, [SMALL], "one tensor named v or value; it has k, q"),
        ({"dtype": torch.float32}, [SMALL], "holds F32; save all as bf16"),
        ({"size": (64, 128)}, [SMALL], "not .batch, length, heads"),
        (None, [SMALL], "cannot read .* as safetensors"),
    ],
)
def test_bad_inputs_name_their_cause(tmp_path, how, workloads, cause):
    (path := tmp_path / "a").write_text("not tensors")
    if how is not None:
        capture(path, **how)
    with pytest.raises(BadInput, match=cause):
        read_saved_inputs([path], workloads)


def test_power_is_taken_between_the_counters_steps():
    readings = [(n / 100, 700 * 100 * (n // 10)) for n in range(7, 58)]
    assert mean_watts(readings) == pytest.approx(700)
    assert mean_watts(readings[:15]) is None


def test_a_hurried_search_times_a_sample_quickly_on_several_threads(tmp_path, monkeypatch):
    pretend.install(monkeypatch)
    monkeypatch.setattr("fa4opt.judge.measured.is_timed_quickly", lambda _: True)
    with measured(tmp_path, SMALL, jobs=3) as session:
        (lab,) = session.labs
        lab.sample = Sample((SMALL, OTHER), (0.75, 0.25))
        (history,) = search(session, Budget(trials=6, seconds=40), peers=False)
        best, plain = history.winner.config, history.baseline.config
        by_batch = lab.time_each([best, plain], [OTHER, SMALL], 3)
        sustained = lab.time(best, history.baseline, 3, "sustained")
    assert (lab.lanes, len(history.trials), history.noise_floor_pct) == (3, 6, 0.25)
    assert history.result().speedup == pytest.approx(1.32, rel=0.01)
    assert compare(sustained).speedup == pytest.approx(1.32, rel=0.01)
    kept = {each.knob for each in history.final.credits if each.kept and each.worth}
    assert kept <= {"overlap", "tile_n"}
    assert not (tmp_path / "run" / "surveys").exists()
    assert [each.ms[1] for each in by_batch] == [pytest.approx([0.1] * 3, rel=0.01)] * 2


def test_a_sample_that_another_process_lengthened_is_taken_again(monkeypatch):
    card, waits = pretend.Card(), iter([0, 0, 0, 3])
    monkeypatch.setattr(batches, "FLUSH_BYTES", 4)
    for name, own in {"Event": card.event, "synchronize": card.synchronize, "_sleep": int}.items():
        monkeypatch.setattr(torch.cuda, name, own)
    graph = SimpleNamespace(replay=lambda: card.spend(1 + next(waits, 0)))
    problem = SimpleNamespace(inputs=[torch.zeros(1)])
    batch = SimpleNamespace(
        workload=SMALL, problem=problem, launches=1, ms=1, graph=lambda *_: graph
    )
    monitor = SimpleNamespace(read=tuple, take=lambda: None)
    (timed,) = batches.time_batches({"a": id, "b": id}, [batch], 3, False, monitor)
    assert timed.ms == (pytest.approx([1] * 3, rel=0.01),) * 2


def test_a_short_search_gates_its_winners_side_by_side_and_times_them_alone(tmp_path, monkeypatch):
    pretend.install(monkeypatch)
    monkeypatch.setattr("fa4opt.judge.measured.is_timed_quickly", lambda _: True)
    gate, whole = Gpu.gate, []

    def noted(gpu, variant, workload, thorough, **how):
        whole.extend([gpu] if thorough and variant.config["overlap"] else [])
        return gate(gpu, variant, workload, thorough, **how)

    monkeypatch.setattr(Gpu, "gate", noted)
    with measured(tmp_path, SMALL, OTHER, jobs=2) as session:
        histories = search(session, Budget(trials=1, seconds=90), peers=False)
        assert len(whole) == 4  # each winner, and its binary with LSE
        assert len({*whole} - {session.labs[0].runner.gpu}) == 2
        assert not any(gpu._worker.running for gpu in whole)
    assert [each.final.errors.cases for each in histories] == [2, 2]
    assert len(tuned.stores()["yours"]) == 2
