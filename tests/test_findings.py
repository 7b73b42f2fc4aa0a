"""Findings promise no more than the card and the evidence allow. The recordings are of an H200."""

from dataclasses import replace
from itertools import permutations

import pytest

from fa4opt.core.cards import SM90
from fa4opt.trace.diff import OUTSIDE_LOOP, diff
from fa4opt.trace.file import load_trace
from fa4opt.trace.findings import UNKNOWN
from fa4opt.trace.summary import summarize
from tests.conftest import ROOT, TRACES

RECORDINGS = ROOT / "tests" / "recordings"
DECODE = load_trace(RECORDINGS / "flashinfer-decode.fa4trace")  # reads 215 MB; has no --shape
BACKWARD = load_trace(RECORDINGS / "backward.fa4trace")
MOST_PCT = 100 * (1000 * DECODE.header.ms * 4.8e6 / 215e6 - 1)


@pytest.mark.parametrize("trace", [DECODE, load_trace(TRACES / "others" / "fa3-decode.fa4trace")])
def test_a_decode_whose_bytes_are_not_known_says_that_it_cannot_tell(trace):
    first, *others = summarize(trace).findings
    assert (first.kind, first.cause) == ("bandwidth", UNKNOWN) and "bytes" in first.evidence
    assert not {"pipe", "stall", "boundary"} & {each.kind for each in others}


def test_a_busy_tensor_core_keeps_its_findings_and_is_told_that_the_bytes_are_not_known():
    summary = summarize(BACKWARD.with_header(flops=0, bytes=0))
    assert summary.findings[0].kind == "stall" and "cannot tell" in summary.warnings[-1]


@pytest.mark.parametrize("level", ["roles", "grid"])
def test_a_decode_whose_bytes_are_known_is_bound_by_memory(level):
    known = DECODE.with_header(bytes=215_000_000, flops=8.6e8, memory_bound=True, level=level)
    findings = summarize(known).findings
    assert "bandwidth" in {each.kind for each in findings if each.cause != UNKNOWN}
    assert not {"pipe", "stall"} & {each.kind for each in findings}
    assert 0 < max(each.bound_pct for each in findings) <= MOST_PCT < 36


def test_the_bytes_bound_the_main_loops_findings_too_on_warm_caches():
    fetched = int(0.9 * 4.8e12 * BACKWARD.header.ms / 1000)
    heavy = BACKWARD.with_header(call=None, bytes=fetched + SM90.l2_bytes, flops=2e11)
    assert summarize(heavy).findings[0].bound_pct == pytest.approx(100 / 0.9 - 100, abs=0.1)


def test_a_stage_gains_no_more_than_its_calls_flops_leave():
    assert summarize(BACKWARD).findings[0].bound_pct > 30
    assert summarize(BACKWARD.with_header(flops=1e12)).findings[0].bound_pct < 6


def test_each_wait_is_laid_on_the_role_that_ends_it():
    summary = summarize(BACKWARD)
    stalls = {each.cause: each for each in summary.findings if each.kind == "stall"}
    assert summary.findings[0].cause == "tensor idle"
    assert "for another consumer" in stalls["wait dS"].evidence
    assert "for the adder" in stalls["wait adder"].evidence
    assert "loaders" in stalls["wait Q"].evidence and "dS" not in stalls["wait Q"].evidence
    assert ("memory", "dS") not in {(each.who, each.phase) for each in summary.critical_path}


def test_a_gain_is_expected_only_of_a_remedy_that_has_a_record():
    def expected(trace):
        return summarize(trace).findings[0].suggestions[0].expected_pct

    advice = tuple(each.but(recovers=0.12) for each in BACKWARD.header.advice)
    assert expected(BACKWARD) is None
    assert 2.6 < expected(BACKWARD.with_header(advice=advice)) < 4


def test_no_diff_has_a_negative_time_and_its_steps_still_add_up():
    names = ("b32s1024-causal-tuned", "others/upstream", "others/fa3-decode")
    traces = [DECODE, *(replace(load_trace(TRACES / f"{n}.fa4trace"), later=()) for n in names)]
    for a, b in permutations(map(summarize, traces), 2):
        for role in diff(a, b).roles:
            assert all(min(row.a_us, row.b_us) >= 0 for row in (*role.phases, *role.boundary))
            outside = sum(row.a_us for row in role.phases if row.name == OUTSIDE_LOOP)
            assert sum(row.a_us for row in role.boundary) == pytest.approx(outside, abs=0.02)
