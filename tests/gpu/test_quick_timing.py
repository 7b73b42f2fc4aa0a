"""The quick timing of ragged and backward shapes."""

from statistics import median

import pytest

from fa4opt.commands.session import Request, open_session
from fa4opt.core.stats import compare
from fa4opt.judge.judge import DECIDING_ROUNDS
from fa4opt.judge.lab import Proposal
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", ["decode-small", "mixed-chunk"])
def test_it_agrees_with_long_bursts_and_finds_no_winner_among_copies(tmp_path, shape):
    with open_session(Request(tmp_path, [parse_workload(shape)], device="cuda")) as session:
        (lab,) = session.labs
        config = lab.baseline("tuned")
        same, variant = Proposal(config=config, proposer="", why=""), lab.runner.variant
        copies = [compare(lab.time(config, same, DECIDING_ROUNDS, "burst")) for _ in range(8)]
        (long,) = lab.runner.gpu.time([variant(lab.workload, config)], lab.workload, 3).ms
    print(shape, median(long), [(each.ms, each.low_pct, each.high_pct) for each in copies])
    assert max(each.low_pct for each in copies) < lab.resolution_pct
    assert median(each.ms for each in copies) == pytest.approx(median(long), rel=0.05)
