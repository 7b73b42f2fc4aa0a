"""What a night's search needs of a real card."""

import os
import time

import pytest
import torch

import fa4opt
from fa4opt.commands.session import Request, open_session
from fa4opt.core.stats import compare
from fa4opt.device.survey import read_survey
from fa4opt.judge.judge import DECIDING_ROUNDS
from fa4opt.judge.lab import Proposal
from fa4opt.search.loop import Budget, search
from fa4opt.workloads import parse_workload
from tests.tricks import FAULTS, OUTLASTS_ITS_TIMEOUT

pytestmark = pytest.mark.gpu

LONG, SHORT = parse_workload("b8s8192"), parse_workload("b4s2048")


def measured(folder, workload, start):
    return open_session(Request(folder, [workload], start=start, device="cuda"))


@pytest.fixture(scope="class")
def session(tmp_path_factory):
    """From the tuned config, with its baseline judged and nothing else in the cache."""
    folder = tmp_path_factory.mktemp("night")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FA4OPT_CACHE", str(folder / "empty"))
        patch.setenv("FA4OPT_TUNED", str(folder / "tuned.json"))
        with measured(folder / "run", LONG, "tuned") as opened:
            opened.judge(opened.labs[0])
            yield opened


class TestAtTheLongShape:
    def test_two_copies_of_the_baseline_win_at_most_1_of_100_comparisons(self, session):
        (lab,) = session.labs
        baseline = session.judge(lab).history.baseline
        lows = [
            compare(lab.time(baseline.config, baseline, DECIDING_ROUNDS, "burst")).low_pct
            for _ in range(100)
        ]
        wins = sum(low > baseline.noise_floor_pct for low in lows)
        print(f"{wins} wins over a floor of {baseline.noise_floor_pct}%; at best {max(lows)}%")
        assert wins <= 1

    @pytest.mark.skipif(len(os.sched_getaffinity(0)) < 16, reason="the rate is for 16 cores")
    def test_a_sweep_compiles_gates_and_times_60_binaries_a_minute(self, session):
        (history,) = search(session, Budget(seconds=60), peers=False)
        timed = {entry.identity for entry in history.trials if entry.timing}
        survey = read_survey(session.run.folder, LONG.key, history.winner.identity)
        print(f"{len(timed)} binaries in a minute; {survey.joules}")
        assert len(timed) >= 60
        assert 100 < survey.joules["tuned"] / survey.ms["tuned"] * 1000 < 1000  # watts


def test_a_sweep_survives_an_illegal_access_and_a_launch_that_outlasts_its_timeout(tmp_path):
    with measured(tmp_path, SHORT, "plain") as session:
        (lab,) = session.labs
        judge, usual = session.judge(lab), lab.runner.gpu.patience
        for patch, reason in ((FAULTS, "crashed"), (OUTLASTS_ITS_TIMEOUT, "hung")):
            name = session.sources.store(patch)
            proposal = Proposal(
                config=judge.history.baseline.config, proposer="test", why=reason, patches=(name,)
            )
            lab.runner.gpu.patience = 5
            outcome = judge.evaluate(proposal)
            lab.runner.gpu.patience = usual
            assert judge.write_entry(proposal, outcome).reason == reason
        assert search(session, Budget(trials=4), peers=False)[0].final


def test_an_eager_call_takes_at_most_15_microseconds_of_host_time():
    q = torch.randn(1, 128, 2, 128, device="cuda", dtype=torch.bfloat16)

    def microseconds():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            fa4opt.attention(q, q, q, causal=True)
        return (time.perf_counter() - start) / 200 * 1e6

    best = min(microseconds() for _ in range(10))
    print(f"{best:.1f} µs")
    assert best <= 15
