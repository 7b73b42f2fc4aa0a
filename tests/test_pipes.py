"""Checks against the hardware, the inferred lanes and expected gains, on real recordings."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from fa4opt.binary.sass import Instruction
from fa4opt.binary.work import count_work
from fa4opt.core.cards import SM90
from fa4opt.trace.critical_path import critical_path
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.summary import summarize
from fa4opt.trace.tables import take
from fa4opt.trace.tracks import tensor_track, warp_tracks
from tests.conftest import EXPERIMENTS, TRACES
from tests.test_self_test import shown

FAULTS = TRACES / "faults"
SERIAL = open_trace(FAULTS / "narrow-blocks.fa4trace")


def without(trace, warp, sites):
    """As if that warp skipped those waits."""
    skipped = (trace.events["warp"] == warp) & np.isin(trace.events["site"], sites)
    return replace(trace, events=take(trace.events, ~skipped))


def main_loop(trace):
    role = trace.header.program.roles[-1]
    return next(loop for loop in role.loops if role.computes(loop))


def test_a_warpgroup_that_skips_the_loops_first_wait_still_has_its_iterations():
    whole, skipping = (
        summarize(t) for t in (SERIAL, without(SERIAL, 8, main_loop(SERIAL).spine[:1]))
    )
    assert skipping.roles[-1].iteration_cycles == pytest.approx(
        whole.roles[-1].iteration_cycles, rel=0.02
    )
    assert skipping.roles[-1].iterations > 0.9 * whole.roles[-1].iterations


def test_a_missing_warpgroup_gives_cannot_tell_and_no_bound_on_the_loop():
    trace = without(SERIAL, 8, main_loop(SERIAL).sites)
    first, *others = summarize(trace).findings
    assert (first.cause, first.bound_pct, first.suggestions) == ("cannot tell", 0, ())
    assert "consumer 2 has no whole iteration" in first.evidence
    assert "the workload's FLOPs need" in first.evidence
    assert not {"stall", "pipe", "boundary"} & {each.kind for each in others}
    assert "≈ tensor" in shown(SERIAL)


def test_an_iteration_that_is_shorter_than_its_products_is_not_believed():
    halved = {n: c // 2 if n in ("start", "cycles") else c for n, c in SERIAL.events.items()}
    assert "of the tensor pipe" in summarize(replace(SERIAL, events=halved)).findings[0].evidence


def test_no_recording_is_doubted_or_promises_more_than_the_tensor_core_has():
    for path in [*FAULTS.iterdir(), *(TRACES / "others").iterdir()]:
        summary = summarize(open_trace(path))
        assert summary.tensor_pct, path
        best = summary.findings[0].bound_pct
        assert summary.tensor_pct * (1 + best / 100) <= 102, path


def test_the_counted_tensor_use_agrees_with_the_hardwares_counter():
    counted = [summarize(open_trace(path)) for path in TRACES.glob("b*.fa4trace")]
    counted = [each for each in counted if each.counters and each.counters.percent_of_peak]
    assert counted
    for each in counted:
        assert each.tensor_pct == pytest.approx(each.counters.percent_of_peak["tensor"], abs=5)


def test_the_tensor_lane_runs_one_product_at_a_time_and_is_as_busy_as_the_loop_says():
    summary = summarize(SERIAL)
    track = tensor_track(SERIAL, warp_tracks(SERIAL.on_sm(summary.sampled_sms[0]), summary.roles))
    start, end = track.start, track.end
    assert (start[1:] >= end[:-1] - 1e-6).all()
    busy_pct = (end - start).sum() / summary.grid.span_us / 10
    assert busy_pct == pytest.approx(summary.tensor_pct, abs=3)


def test_the_critical_path_has_no_gap_and_passes_through_memory_when_loads_are_late():
    starved = open_trace(FAULTS / "one-stage.fa4trace")
    path = critical_path(starved, cta := int(starved.sampled_ctas()[0]))
    assert all(earlier.end == later.start for earlier, later in pairwise(path))
    assert path[-1].end - path[0].start > 0.99 * starved.ctas["cycles"][cta]
    assert {"producer", "consumer 1", "consumer 2"} <= {each.lane for each in path}
    late, fed = (
        sum(each.share for each in summarize(trace).critical_path if each.who == "memory")
        for trace in (starved, open_trace(FAULTS / "no-overlap.fa4trace"))
    )
    assert late > 0.2 and fed < 0.05


def test_the_expected_gains_fit_the_planted_faults_that_they_were_set_on():
    close = 0
    for row in json.loads((EXPERIMENTS / "faults.json").read_text())["faults"]:
        top = summarize(open_trace(FAULTS / f"{row['fault']}.fa4trace")).findings[0]
        assert 0 < top.suggestions[0].expected_pct < top.bound_pct
        close += 1 / 1.5 <= top.suggestions[0].expected_pct / row["timing"]["gain_pct"] <= 1.5
    assert close >= 7


def test_an_e4m3_product_does_twice_the_work_in_the_same_cycles():
    def work(opcode):
        product = Instruction(0, 0, "", opcode, "R24, gdesc[UR4], R24", None, None)
        return count_work([product], SM90)

    narrow, wide = work("QGMMA.64x128x32.F32.E4M3.E4M3"), work("HGMMA.64x128x16.F32.BF16")
    assert narrow.tensor == 64 * 128 * 32 / 4096 == wide.tensor
    assert narrow.shared == (64 + 128) * 32 / 128 == wide.shared
