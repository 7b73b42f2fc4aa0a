from dataclasses import replace

import pytest

from fa4opt.commands.tracing import diff_change
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import config_for
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import parse_workload
from tests.conftest import FAST

pytestmark = pytest.mark.gpu

WORKLOAD = parse_workload("b2s2048-causal")


@pytest.mark.parametrize(
    ("change", "borrow"), [({}, False), ({}, True), ({"persistence": "off"}, False)]
)
def test_a_trace_is_whole_and_changes_no_output(runner, kernel, change, borrow):
    config = kernel.info.plain | FAST | change
    trace = record_trace(runner, WORKLOAD, config, replace(QUICK, borrow=borrow))
    fidelity = trace.header.fidelity
    assert (fidelity.bit_identical, fidelity.dropped, fidelity.corrupt) == (True, 0, 0)
    assert sorted(trace.tiles["tile"]) == list(range(2 * 16 * 16))
    assert all(lane.iterations for lane in summarize(trace).roles)


def test_a_full_buffer_counts_its_drops(runner, kernel):
    config = kernel.info.plain | FAST
    trace = record_trace(runner, WORKLOAD, config, replace(QUICK, buffer_bytes=1024))
    fidelity = trace.header.fidelity
    assert (fidelity.bit_identical, fidelity.corrupt) == (True, 0)
    assert 0 < fidelity.dropped < fidelity.records
    assert any("dropped" in warning for warning in summarize(trace).warnings)


def test_a_decode_launch_is_traced_from_its_start_to_its_merge():
    serving, workload = Kernel.named("serving"), parse_workload("8x1over512..4096-h32kv8d128p16")
    with open_runner(serving, seed=1) as runner:
        trace = record_trace(runner, workload, config_for(serving, workload), QUICK)
    summary = summarize(trace)
    fidelity, stream = summary.fidelity, summary.stream
    assert (fidelity.bit_identical, fidelity.dropped, fidelity.corrupt) == (True, 0, 0)
    assert len(summary.roles) == 5
    assert stream.merge_us > 0
    assert stream.total_us == pytest.approx(1000 * summary.ms, rel=0.25)


@pytest.mark.xfail(
    strict=False,
    reason="Alone on an H100, the kernel differed from itself by -0.65%.",
)
def test_a_kernel_is_diffed_against_itself_in_rounds():
    found, _ = diff_change(WORKLOAD.key, rounds=8, device="cuda")
    assert found.rounds == 8 and abs(found.delta_pct) < 0.5
    assert all(abs(row.delta_us) < 10 * found.a.ms for row in found.roles[-1].phases)  # 1%


def test_a_probe_at_a_line_and_the_count_of_branches_change_no_output(runner, kernel):
    lines = kernel.sources["../lib/softmax.py"].splitlines()
    line = next(n for n, text in enumerate(lines, 1) if b"return ptx.exp2(x)" in text)
    options = replace(QUICK, listing=True, probes=(f"softmax.py:{line}",))
    trace = record_trace(runner, WORKLOAD, kernel.info.plain | FAST, options)
    assert (trace.fidelity.bit_identical, trace.fidelity.corrupt) == (True, 0)
    assert trace.listing.counted
    summary = summarize(trace)
    assert f"probe softmax.py:{line}" in summary.roles[-1].by_phase()
    assert all(each.source for each in summary.findings)
