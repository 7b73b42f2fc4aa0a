"""Comparing two kernels, on real recorded traces.

All the recordings are of our kernel. A rival's is one of them with its names taken away.
"""

from dataclasses import replace

import numpy as np
import pytest

from fa4opt.render.diff import draw_diff
from fa4opt.trace.diff import diff
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.grid import analyse_grid
from fa4opt.trace.summary import summarize
from tests.conftest import TRACES

PLAIN, TUNED = (TRACES / f"b32s1024-causal-{name}.fa4trace" for name in ("plain", "tuned"))
ASPECTS = ["residency", "waves", "balance", "pairing", "iteration", "boundaries"]


def unlabelled(trace):
    """As the trace of a binary with no spec would be."""
    generic = {"mbarrier": "wait mbarrier 0x10", "product": "wait MMA"}
    roles = [
        role.but(
            name=name,
            waits=tuple(s.but(name=generic.get(s.kind, f"wait {s.kind}")) for s in role.waits),
            stretches=tuple(s.but(phase="MMA") if s.work.tensor else s for s in role.stretches),
        )
        for role, name in zip(trace.header.program.roles, ("load", "math"), strict=True)
    ]
    program = trace.header.program.but(roles=tuple(roles))
    header = trace.header.but(kernel="rival", config={}, turned={}, advice=(), program=program)
    return replace(trace, header=header, tiles={n: c[:0] for n, c in trace.tiles.items()})


def measures(found):
    return {each.name: (each.a, each.b) for each in found.comparison.measures}


@pytest.fixture(scope="module")
def plain():
    return summarize(load_trace(PLAIN))


@pytest.fixture(scope="module")
def tuned():
    return summarize(load_trace(TUNED))


def test_what_the_faster_one_does_differently_adds_up_to_its_lead(plain, tuned):
    found = diff(plain, tuned)
    assert list(dict.fromkeys(each.aspect for each in found.comparison.measures)) == ASPECTS
    assert measures(found)["waves of CTAs"] == (round(4096 / 132, 1), 1)
    assert measures(found)["CTAs on an SM at once"] == (1, 1)
    listed = found.comparison.differences
    assert [each.aspect for each in listed[:2]] == ["iteration", "boundaries"]
    assert {each.aspect for each in listed[2:]} == {"waves", "balance"}
    lead_us = 1000 * (plain.ms - tuned.ms)
    assert sum(each.saves_us for each in listed) == pytest.approx(lead_us, abs=0.3)
    swapped = diff(tuned, plain).comparison
    assert (found.comparison.faster, swapped.faster, swapped.differences) == ("B", "A", listed)


def test_a_planted_fault_leads_the_list(tuned):
    fault = summarize(load_trace(TRACES / "faults" / "no-persistence.fa4trace"))
    first, *_ = diff(fault, tuned).comparison.differences
    assert first.aspect == "boundaries"


def test_pairing_is_compared_where_both_kernels_pair_tiles(tuned):
    fault = summarize(load_trace(TRACES / "faults" / "long-with-long.fa4trace"))
    assert measures(diff(fault, tuned))["correlation of a CTA's tile lengths"][0] > 0.3
    slower = tuned.but(ms=2 * tuned.ms, grid=tuned.grid.but(pairing=fault.grid.pairing))
    assert "another long one less often" in diff(slower, tuned).comparison.differences[-1].text


def test_nothing_is_listed_within_noise_or_across_shapes(plain, tuned):
    for other in (plain, tuned.but(shape="b1s1")):
        comparison = diff(plain, other).comparison
        assert (comparison.faster, comparison.differences) == (None, ())


def test_ctas_that_share_an_sm_count_as_resident_together():
    trace = load_trace(PLAIN)
    halved = trace.header.but(environment=trace.header.environment.but(sms=66))
    sm = np.unique(trace.ctas["sm"], return_inverse=True)[1] // 2
    grid = analyse_grid(replace(trace, header=halved, ctas=trace.ctas | {"sm": sm}))
    assert (grid.per_sm, grid.slots) == (2, 132)
    assert grid.tile_cycles == pytest.approx(analyse_grid(trace).tile_cycles, rel=0.05)


def test_roles_and_phases_with_other_names_are_aligned(plain, tuned):
    found = diff(plain, summarize(unlabelled(load_trace(TUNED))))
    assert [role.names for role in found.roles] == [("producer", "load"), ("consumer", "math")]
    rows, named = (
        {row.name: row.delta_us for row in each.roles[1].phases}
        for each in (found, diff(plain, tuned))
    )
    for kind, names in {
        "MMA": ("QK", "PV"),
        "wait MMA": ("wait QK", "wait PV"),
        "wait data": ("wait K", "wait V"),
    }.items():
        assert rows[kind] == pytest.approx(sum(named[name] for name in names), abs=0.01)
    assert measures(found)["tiles"] == (4096, None)  # a persistent rival does not name its tiles


def test_the_screen_compares_different_kernels_and_others_on_request(inline_cli):
    cli = inline_cli
    save_trace(unlabelled(load_trace(TUNED)), cli.folder / "rival.fa4trace")
    screen = cli("diff", PLAIN, "rival.fa4trace", "--role", "consumer").stdout
    assert all(text in screen for text in ("What B does differently", "math 2", *ASPECTS))
    assert max(map(len, screen.splitlines())) <= 80
    assert "…" not in screen
    assert "does differently" in cli("diff", PLAIN, TUNED, "--compare").stdout
    traces = load_trace(PLAIN), load_trace(TUNED)
    found = diff(*map(summarize, traces))
    assert len(draw_diff(80, traces, found, None)) < len(draw_diff(80, traces, found, None, True))
    assert found.model_dump()["comparison"]["faster"] == "B"
