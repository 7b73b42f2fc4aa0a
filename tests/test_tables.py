"""The shipped tables, and the tool that makes them."""

from dataclasses import replace

import pytest

from fa4opt.kernel import Kernel
from fa4opt.ledger.classes import Confirmation
from fa4opt.ledger.run import read_run
from fa4opt.runtime import tuned
from fa4opt.workloads import parse_workload
from fa4opt.workloads.classes import SizeClass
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
        digest = entry and entry.kernel_digest  # which may be newer, for the same binary
        assert entry == (made[row.key].but(kernel_digest=digest) if row.key in made else None)
        assert config == (found.config if found and not found.refusal else kernel.default(row))


def test_a_winner_serves_a_like_class_but_not_another_window():
    decode, window = map(parse_workload, ("fp8-decode-one", "gpt-oss-window"))
    assert tuned.choose(Kernel.named("fp8"), replace(decode, heads=48))[1].shape == decode.key
    assert tuned.choose(Kernel.named("serving"), replace(window, window=256))[1] is None


def test_a_run_that_did_not_start_from_the_rule_makes_no_table():
    with pytest.raises(SystemExit, match="from the configs in use"):
        next(retune.entries_of(EXPERIMENTS / "runs" / "from-plain"))


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ("6x32", 128),
        ("6x33", 192),
        ("6x48", 192),
        ("6x49", 128),
        ("4x40", 128),
        ("1x40over900+30x1", 128),
    ],
)
def test_turns_get_a_taller_tile_only_where_one_then_holds_their_rows(shape, rows):
    batch = parse_workload(f"{shape}over8000-h32kv8p16")
    sizes = SizeClass.of(batch.request_count, batch.total_queries, batch.max_queries)
    for each in (batch, sizes.applied_to(batch.features)):
        assert tuned.config_for(Kernel.named("serving"), each)["tile_m"] == rows
