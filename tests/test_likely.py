"""The search's opening, and knobs that need other knobs."""

from types import SimpleNamespace

import pytest

from fa4opt.judge.ablation import ablate
from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Lab
from fa4opt.judge.pool import bundled_pools
from fa4opt.judge.replay import RecordedLab
from fa4opt.kernel import Kernel
from fa4opt.knobs import changes, read_config, with_needs
from fa4opt.ledger.entries import Ledger
from fa4opt.ledger.history import ShapeHistory
from fa4opt.search.strategy import Strategy
from fa4opt.workloads import parse_workload

POOL = bundled_pools("hopper")[parse_workload("b8s8192").key]
LAZY = {"overlap": True, "rescale_threshold": 12, "lazy_max": True, "adaptive_max": True}


@pytest.fixture(scope="module")
def first_entry(tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("run") / "ledger.jsonl")
    return Judge(RecordedLab(POOL), ledger, "plain").history.baseline


@pytest.fixture
def desk(first_entry):
    """A strategy's arguments, with a kernel's real knobs and constraints."""

    def at(shape, kernel="hopper", **turned):
        lab = Lab(Kernel.named(kernel), parse_workload(shape), POOL.environment)
        history = ShapeHistory(
            [first_entry.but(config=lab.baseline("plain") | turned, findings=())]
        )
        return lab, history

    return at


@pytest.mark.parametrize("name", ["hopper", "serving", "fp8"])
def test_a_kernels_lists_name_only_its_own_knobs_and_values(name):
    info = Kernel.named(name).info
    needed = [{k: v} for knob in info.knobs for k, values in knob.needs.items() for v in values]
    for config in [*needed, *(option for entry in info.likely for option in entry)]:
        assert read_config(info.knobs, config) == config


def test_a_knob_brings_what_it_needs_and_what_that_needs(kernel):
    knobs, plain = kernel.info.knobs, kernel.info.plain
    assert changes(plain, with_needs(knobs, plain, {"early_exps": 8})) == LAZY | {"early_exps": 8}
    assert with_needs(knobs, plain, {"early_exps": 0}) == plain
    for start, change in (({"rescale_threshold": 8}, {}), ({}, {"rescale_threshold": 8})):
        config = with_needs(knobs, plain | start, {"lazy_max": True} | change)
        assert config["rescale_threshold"] == 8


def test_a_need_that_a_pool_did_not_record_is_left_out():
    lab = RecordedLab(POOL)
    config = with_needs(lab.knobs, POOL.baseline, {"lazy_max": True})
    lab.check(config)
    assert config["rescale_threshold"] == 8 and "adaptive_max" not in config


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("b8s8192", {"tile_m": 128, "tile_n": 128, "early_exps": 32, "cluster": 2}),
        ("b16s2048h32d64-causal", {"tile_m": 192, "tile_n": 128, "early_exps": 8, "cluster": 1}),
        ("b4s8192h8d256-causal", {"tile_m": 128, "tile_n": 64, "tile_order": "lpt"}),
    ],
)
def test_one_list_backs_off_where_each_shapes_constraints_refuse(desk, shape, expected):
    opening = Strategy(*desk(shape)).propose()
    assert opening.config.items() >= (LAZY | expected).items()


def test_the_opening_for_decode_has_a_small_tile(desk):
    opening = Strategy(*desk("b32s4096q1h32kv8", "serving")).propose().config
    assert (opening["tile_m"], opening["tile_n"]) == (64, 64)


def test_pending_proposals_differ_and_those_at_hand_need_no_compile(desk):
    kernel, batch = Kernel.named("serving"), parse_workload("mixed-chunk")
    start = kernel.default(batch)
    strategy, binary = Strategy(*desk(batch.key, "serving", **start)), kernel.code_parameters
    ahead = [strategy.propose() for _ in range(4)]
    quick = [strategy.propose(lambda c: binary(batch, c) == binary(batch, start)) for _ in range(2)]
    assert len({str(each.config) for each in ahead + quick}) == 6
    assert all(binary(batch, each.config) == binary(batch, start) for each in quick)


def test_no_proposal_parts_a_knob_from_one_that_is_not_searched(desk):
    for turned in ({}, LAZY):
        strategy = Strategy(*desk("b8s8192", **turned))
        proposals = [strategy.propose() for _ in range(5)]
        lazy = [each.config for each in proposals if each.config["lazy_max"]]
        assert lazy and all(config["adaptive_max"] for config in lazy)


def test_the_closing_ablation_keeps_a_needed_knob_whose_worth_it_cannot_see(desk):
    lab, history = desk("b8s8192", **LAZY | {"adaptive_max": False})
    still = SimpleNamespace(
        **{name: getattr(lab, name) for name in ("knobs", "complete", "check")},
        prepare=lambda configs: None,
        identity=str,
    )
    still.patched = lambda patches: still
    winner = history.baseline.but(config=history.baseline.config | LAZY)
    (credit,) = ablate(still, winner, history.baseline, 2).credits
    assert (credit.kept, credit.note) == (True, "lazy_max=on needs it")


def test_no_two_proposals_have_the_same_code_and_launch(desk):
    kernel, batch = Kernel.named("serving"), parse_workload("decode-sharded")
    start = kernel.default(batch)
    lab, history = desk(batch.key, "serving", **start)
    strategy, binary = Strategy(lab, history), kernel.code_parameters
    assert not strategy.is_untried(start | {"head_team": 2})  # there is only one KV head
    quick = [strategy.propose(lambda c: binary(batch, c) == binary(batch, start)) for _ in range(5)]
    launches = [kernel.launch(batch, c, 132) for c in (start, *(each.config for each in quick))]
    assert len({*map(repr, launches)}) == 6
    assert all(each.config["head_team"] == start["head_team"] for each in quick)
