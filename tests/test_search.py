"""The judge, the ledger and the search, on recorded pools."""

import json
import math
from functools import partial
from statistics import median

import pytest

from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.paths import tuned_file
from fa4opt.core.stats import compare
from fa4opt.device.messages import Timings
from fa4opt.judge.ablation import ablate
from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Proposal
from fa4opt.judge.pool import pools_in
from fa4opt.judge.replay import RecordedLab
from fa4opt.knobs import config_key
from fa4opt.ledger.entries import Ledger, read_entries
from fa4opt.ledger.run import read_run
from fa4opt.search.loop import Budget, search
from fa4opt.search.strategy import Strategy
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import GateReport
from tests.conftest import SMALL_POOLS

pytestmark = pytest.mark.usefixtures("small_pools")

POOLS = pools_in(SMALL_POOLS, "hopper")
LONG = parse_workload("b8s8192")
POOL = POOLS[LONG.key]


def run_search(folder, trials=math.inf, workloads=(LONG,), seed=0):
    with open_session(Request(folder, workloads, seed=seed, device="recorded")) as session:
        return search(session, Budget(trials))


@pytest.fixture
def judge(tmp_path):
    return Judge(RecordedLab(POOL), Ledger(tmp_path / "ledger.jsonl"), "plain")


def turn(judge, **change):
    config = judge.history.incumbent.config | change
    return judge.judge(Proposal(config=config, proposer="test", why="because"))


def test_the_interval_is_students_t_on_paired_log_ratios():
    timing = compare(Timings(ms=((1, 2, 4), (math.exp(0.1), 2 * math.exp(0.2), 4 * math.exp(0.3)))))
    margin = 4.302653 * 0.1 / math.sqrt(3)
    expected = [100 * math.expm1(0.2 + m) for m in (-margin, 0, margin)]
    assert [timing.low_pct, timing.gain_pct, timing.high_pct] == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("shape", POOLS)
def test_a_replay_finds_a_config_within_noise_of_the_pools_best(tmp_path, shape):
    (history,) = run_search(tmp_path, workloads=[parse_workload(shape)])
    pool, result = POOLS[shape], history.result()
    times = {config_key(pool.baseline | p.values): median(p.ms) for p in pool.points}
    assert times[config_key(result.config)] < 1.01 * min(times.values())
    assert result.interval[0] < result.speedup < result.interval[1]
    tried = [config_key(entry.config) for entry in history.trials]
    assert len(tried) == len(set(tried)) == len(pool.points) - 1
    assert {entry.proposer for entry in history.trials} == {"findings", "surrogate"}
    assert not tuned_file().exists()


def test_a_clear_loser_stops_after_two_rounds_and_a_winner_takes_twelve_fresh_ones(judge):
    winner, loser = turn(judge, overlap=True), turn(judge, pingpong=True)
    assert (loser.reason, len(loser.timing.candidate_ms)) == ("slower", 2)
    assert (winner.verdict, winner.parent) == ("accepted", 0)
    samples = next(p.ms for p in POOL.points if POOL.baseline | p.values == winner.config)
    assert winner.timing.candidate_ms == samples[2:]
    assert winner.timing.low_pct > winner.noise_floor_pct > 0


def altered(judge, point_values, **fields):
    points = [
        p.but(**fields) if p.values.items() >= point_values.items() else p for p in POOL.points
    ]
    judge.lab = RecordedLab(POOL.but(points=tuple(points)))


def test_the_baselines_own_second_copy_is_not_accepted(judge):
    altered(judge, {"overlap": True}, ms=POOL.baseline_copy_ms)
    assert turn(judge, overlap=True).reason == "inconclusive"


def test_the_same_binary_is_not_timed_again(judge):
    altered(judge, {"pingpong": True}, identity=judge.history.baseline.identity)
    entry = turn(judge, pingpong=True)
    assert (entry.reason, entry.timing) == ("same_binary", None)
    assert "did nothing" in entry.detail


def test_a_fast_kernel_that_fails_only_the_thorough_gate_is_rejected(judge, monkeypatch):
    wrong, real = GateReport(cases=1, ratio=9, lse=None, failure="two streams: bad"), judge.lab.gate
    monkeypatch.setattr(
        judge.lab, "gate", lambda config, thorough: wrong if thorough else real(config, False)
    )
    entry = turn(judge, overlap=True)
    assert (entry.reason, entry.detail) == ("incorrect", "two streams: bad")
    assert judge.history.incumbent.verdict == "baseline"


def test_a_time_past_the_hardwares_limit_is_tampering(judge):
    altered(judge, {"overlap": True}, ms=tuple(ms / 3 for ms in POOL.baseline_copy_ms))
    assert turn(judge, overlap=True).reason == "tampered"


def test_after_a_hang_the_baseline_is_checked_and_the_config_not_proposed_again(judge, monkeypatch):
    altered(judge, {"overlap": True}, errors=None, failure=("hung", "no answer"))
    entry = turn(judge, overlap=True)
    assert entry.reason == "hung"
    assert not Strategy(judge.lab, judge.history).is_untried(entry.config)

    def broken(config, thorough):
        raise KernelFailed("crashed", "the card fell off the bus")

    monkeypatch.setattr(judge.lab, "gate", broken)
    with pytest.raises(RunFailed, match=r"baseline fails.*fell off"):
        turn(judge, pingpong=True)


def test_a_winner_that_loses_under_sustained_load_gives_way(judge, monkeypatch):
    first, second, real = turn(judge, overlap=True), turn(judge, tile_n=128), judge.lab.time

    def time(config, reference, rounds, regime):
        timings = real(config, reference, rounds, regime)
        losing = regime == "sustained" and config == second.config
        return timings.but(ms=timings.ms[::-1]) if losing else timings

    monkeypatch.setattr(judge.lab, "regimes", ("burst", "sustained"))
    monkeypatch.setattr(judge.lab, "time", time)
    judge.confirm()
    assert judge.history.result().config == judge.history.final.config == first.config


def test_nearly_all_rejected_is_said(judge):
    altered(judge, {"overlap": True}, errors=None, identity=None, failure=("compile_error", "no"))
    for point in [p for p in POOL.points if p.values["overlap"]][:10]:
        turn(judge, **point.values)
    result = judge.history.result()
    assert result.rejections == {"compile_error": 10}
    assert "most as compile_error" in result.note


def test_resuming_keeps_every_entry_and_repeats_none(tmp_path):
    run_search(tmp_path, trials=9)
    ledger = tmp_path / "ledger.jsonl"
    before = ledger.read_bytes()
    ledger.write_bytes(before + b'{"format":1,"id":99,"par')
    assert len(read_entries(ledger)) == before.count(b"\n")  # a reader ignores the torn line
    (history,) = run_search(tmp_path, trials=30, workloads=())
    assert ledger.read_bytes().startswith(before)
    assert len({config_key(entry.config) for entry in history.trials}) == 30
    finished = ledger.read_bytes()
    ledger.write_bytes(finished[:-1])  # as an editor might save it
    run_search(tmp_path, trials=30)
    assert ledger.read_bytes() == finished


def test_a_replayed_search_repeats_itself(tmp_path):
    one, same = (run_search(tmp_path / name, trials=12)[0].trials for name in "ab")
    assert [entry.config for entry in one] == [entry.config for entry in same]


@pytest.mark.parametrize(("frugal", "gates"), [(True, ["target"]), (False, [False])])
def test_a_search_checks_a_loser_on_the_target_and_a_winner_on_every_case(
    judge, monkeypatch, frugal, gates
):
    report, asked = judge.history.baseline.errors, []
    monkeypatch.setattr(judge.lab, "check_target", lambda _: asked.append("target") or report)
    monkeypatch.setattr(judge.lab, "gate", lambda _, thorough: asked.append(thorough) or report)
    for change in ({"overlap": True}, {"pingpong": True}):
        config = judge.history.incumbent.config | change
        judge.judge(Proposal(config=config, proposer="test", why="because"), frugal)
    assert [entry.reason for entry in judge.history.trials] == ["faster", "slower"]
    assert asked == [*gates, True, *gates]


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    with open_session(Request(tmp_path, [LONG], device="recorded")) as session:
        session.judge(session.labs[0])
        with pytest.raises(BadInput, match="another fa4opt process"):
            run_search(tmp_path)
        assert len(read_run(tmp_path)[1]) == 1


@pytest.mark.parametrize(("field", "what"), [("toolchain", "toolchain"), ("device", "GPU")])
def test_results_from_another_set_up_are_not_continued(tmp_path, field, what):
    run_search(tmp_path, trials=1)
    settings = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(settings | {field: "other"}))
    with pytest.raises(BadInput, match=f"started with another {what}"):
        run_search(tmp_path)


def test_a_damaged_or_newer_ledger_line_is_named_and_nothing_is_lost(tmp_path):
    run_search(tmp_path, trials=1)
    ledger = tmp_path / "ledger.jsonl"
    good = ledger.read_text()
    for line, message in (("oops", "line 1, is not a valid"), ('{"format": 3}', "format 3")):
        ledger.write_text(f"{line}\n{good}")
        with pytest.raises(BadInput, match=message):
            run_search(tmp_path)
        assert ledger.read_text() == f"{line}\n{good}"


def test_a_knob_that_another_needs_is_kept_with_that_reason(judge, kernel, monkeypatch):
    monkeypatch.setattr(judge.lab, "check", partial(kernel.check, LONG))
    winner = kernel.info.plain | {"overlap": True, "lazy_max": True, "rescale_threshold": 8}
    first = judge.history.baseline
    baseline = first.but(config=winner | {"rescale_threshold": 0})
    (credit,) = ablate(judge.lab, first.but(config=winner), baseline, 2).credits
    assert (credit.kept, credit.note) == (True, "lazy_max=on needs it")
