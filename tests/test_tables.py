"""The shipped tables of the serving, FP8 and backward kernels, and the tool that makes them."""

from dataclasses import replace

import pytest

from fa4opt.kernel import Kernel
from fa4opt.ledger.classes import Confirmation
from fa4opt.ledger.run import read_run
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from tests.conftest import EXPERIMENTS
from tools import retune


@pytest.mark.parametrize("name", retune.KERNELS)
def test_each_row_leaves_the_rule_only_for_a_confirmed_winner(name):
    kernel, runs = Kernel.named(name), EXPERIMENTS.glob(f"runs/tables*-{name}")
    run = max(runs, key=lambda each: read_run(each)[1][-1].time)
    made = {entry.shape: entry for entry in retune.entries_of(run)}
    for row in retune.rows_of(name):
        config, entry = tuned.choose(kernel, row)
        found = Confirmation.of(run, row.key)
        assert entry == made[row.key].but(kernel_digest=entry.kernel_digest)  # the same binary
        assert config == (found.config if found and not found.refusal else kernel.default(row))


def test_a_winner_serves_a_like_class_but_not_another_window():
    decode, window = map(parse_workload, ("fp8-decode-one", "gpt-oss-window"))
    assert tuned.choose(Kernel.named("fp8"), replace(decode, heads=48))[1].shape == decode.key
    assert tuned.choose(Kernel.named("serving"), replace(window, window=256))[1] is None


def test_a_run_that_did_not_start_from_the_rule_makes_no_table():
    with pytest.raises(SystemExit, match="from the configs in use"):
        next(retune.entries_of(EXPERIMENTS / "runs" / "from-plain"))
