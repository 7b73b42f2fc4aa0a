"""Tracing the serving kernel: its lone warps, its early launch and its merge.

The walker fills the buffer. Its times are made up, so only the structure is checked on them.
"""

import numpy as np
import pytest

from fa4opt.binary.buffer import HEADER
from fa4opt.trace.decode import _from_go
from fa4opt.trace.summary import summarize
from tests.foreign import binary_of, check_splice
from tests.test_self_test import shown, traced

LONE = ["scheduler", "Q loader", "K loader", "V loader"]


@pytest.mark.parametrize("name", ["decode", "mixed"])
def test_each_warp_of_the_producer_is_a_role_and_is_probed_safely(name):
    binary = binary_of(name)
    roles = {role.name: role for role in binary.program.roles}
    assert [(n, roles[n].warps) for n in LONE] == [(n, (i,)) for i, n in enumerate(LONE)]
    assert {site.name for site in roles["K loader"].waits} == {"wait item", "wait K slot"}
    consumer = roles["consumer"]
    assert "merge" in {stretch.phase for stretch in consumer.stretches}
    pv = {site.id for site in consumer.waits if site.name == "wait PV"}
    assert "merge" not in {each.phase for each in consumer.stretches if each.start in pv}
    stores = [each for each in consumer.stretches if each.phase == "store"]
    assert any("convert" in each.does for each in stores)  # a split tile's piece stays in float32
    assert sum(map(consumer.stands_by, consumer.loops)) == (name == "mixed")
    main = {site for loop in consumer.loops if consumer.computes(loop) for site in loop.spine}
    assert check_splice(binary, launches=2) >= main


def test_a_decode_trace_has_a_lane_for_each_warp_and_the_findings_of_memory():
    trace, _ = traced("decode")
    summary = summarize(trace)
    assert [lane.name for lane in summary.roles] == [*LONE, "consumer"]
    assert sorted(trace.tiles["tile"]) == list(range(len(trace.tiles["tile"]))) != []
    assert summary.fidelity.corrupt == 0
    kinds = {finding.kind for finding in summary.findings}
    assert "bandwidth" in kinds and not kinds & {"stall", "pipe"}
    assert "TB/s" in shown(trace)


def test_a_cta_that_starts_beside_the_previous_launch_counts_from_the_end_of_its_wait():
    headers = np.zeros((2, 1), HEADER)
    headers["entry_ns"], headers["go_ns"] = [[100], [9000]], [[5000], [9100]]
    headers["entry_clock"], headers["go_clock"] = [[1], [2]], [[3], [4]]
    assert _from_go(headers)[["entry_ns", "entry_clock"]].tolist() == [[(5000, 3)], [(9000, 2)]]
