"""The search's rules, on the recorded grids of over 300 configs."""

import pytest

from fa4opt.commands.session import Request, open_session
from fa4opt.core.errors import BadInput
from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Proposal
from fa4opt.judge.pool import Grid, bundled_pools
from fa4opt.judge.replay import RecordedLab
from fa4opt.ledger.entries import Ledger
from fa4opt.search import benchmark
from fa4opt.search.loop import Budget, search
from fa4opt.search.strategy import Strategy
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS, SMALL_POOLS

POOLS = bundled_pools("hopper")
ALL_GRIDS = {path.stem: Grid.read(path) for path in sorted(EXPERIMENTS.glob("grids/*.json"))}
GRIDS = {name: grid for name, grid in ALL_GRIDS.items() if grid.kernel == "hopper"}
LONG, SHORT = parse_workload("b8s8192"), parse_workload("b32s1024-causal")
LAZY = {"overlap": True, "rescale_threshold": 8, "lazy_max": True, "persistence": "dynamic"}
BEST = LAZY | {"tile_n": 128, "early_exps": 40, "cluster": 2}


def replayed(folder, workload, trials):
    with open_session(Request(folder, [workload], device="recorded")) as session:
        return search(session, Budget(trials))[0]


def judge_at(folder, workload, turned):
    judge = Judge(RecordedLab(POOLS[workload.key]), Ledger(folder / "ledger.jsonl"), "plain")
    assert judge.judge(proposal(judge, turned)).verdict == "accepted"
    return judge


def proposal(judge, turned):
    return Proposal(config=judge.history.incumbent.config | turned, proposer="test", why="because")


@pytest.mark.parametrize("name", GRIDS)
def test_findings_reach_the_best_in_fewer_trials_than_random_search_and_optuna(name):
    trials = benchmark.score(POOLS[GRIDS[name].shape], seeds=9).median_trials
    assert trials["fa4opt"] <= min(5, trials["optuna"] / 2)
    assert trials["no list"] <= min(trials["random"] / 3, trials["optuna"] / 2)


def test_a_turn_that_does_not_fit_gets_room_from_another_knob(tmp_path):
    judge = judge_at(tmp_path, LONG, LAZY | {"tile_n": 176})
    with pytest.raises(BadInput, match="registers"):
        judge.lab.check(judge.history.incumbent.config | {"early_exps": 32})
    first = Strategy(judge.lab, judge.history).propose().config
    assert (first["tile_n"], first["early_exps"]) == (128, 32)


@pytest.mark.parametrize(("frugal", "rounds"), [(True, 4), (False, 12)])
def test_only_a_frugal_judge_gives_up_on_a_tie(tmp_path, frugal, rounds):
    judge = judge_at(tmp_path, LONG, BEST)
    entry = judge.judge(proposal(judge, {"early_exps": 32}), frugal=frugal)
    assert (entry.reason, len(entry.timing.candidate_ms)) == ("inconclusive", rounds)


def test_a_frugal_judge_accepts_on_the_same_twelve_rounds_after_a_poor_screening(tmp_path):
    pool = POOLS[LONG.key]
    plain = next(p for p in pool.points if pool.baseline | p.values == pool.baseline)
    fast = next(p for p in pool.points if p.values == plain.values | {"overlap": True})
    slow_start = fast.but(ms=plain.ms[:2] + fast.ms[2:])
    lab = RecordedLab(pool.but(points=(plain, slow_start)))
    judge = Judge(lab, Ledger(tmp_path / "ledger.jsonl"), "plain")
    entry = judge.judge(proposal(judge, {"overlap": True}), frugal=True)
    assert (entry.verdict, entry.timing.candidate_ms) == ("accepted", fast.ms[2:])


def test_a_replay_stays_with_the_pool_that_it_began_on(tmp_path, monkeypatch):
    pool = POOLS[SHORT.key]
    pool.but(baseline_copy_ms=tuple(1.001 * ms for ms in pool.baseline_copy_ms)).write(
        tmp_path / "own" / "pool.json"
    )
    for name, folder in (("small", SMALL_POOLS), ("mine", tmp_path / "own")):
        with monkeypatch.context() as patch:
            patch.setenv("FA4OPT_POOLS", str(folder))
            replayed(tmp_path / name, SHORT, 2)
    assert len(replayed(tmp_path / "small", SHORT, 99).trials) == 47
    with pytest.raises(BadInput, match="Set FA4OPT_POOLS to its folder"):
        replayed(tmp_path / "mine", SHORT, 3)


def test_a_hurried_search_gates_its_winner_at_the_end_and_falls_back_if_it_is_wrong(tmp_path):
    class WrongOnAHardCase(RecordedLab):
        def gate(self, config, thorough):
            report = super().gate(config, thorough)
            return report.but(failure="NaN") if thorough and config["lazy_max"] else report

    lab = WrongOnAHardCase(POOLS[LONG.key])
    judge = Judge(lab, Ledger(tmp_path / "ledger.jsonl"), "plain", hurried=True)
    assert judge.judge(proposal(judge, BEST)).reason == "incorrect"  # as `try` and `agent` ask
    for turned in ({"overlap": True}, BEST | {"early_exps": 32}):
        assert judge.judge(proposal(judge, turned), frugal=True).verdict == "accepted"
    judge.confirm()
    assert judge.history.final.config == lab.pool.baseline | {"overlap": True}
