"""How a trace tests its probes first, with a scripted stand-in for the GPU.

The stand-in walks the spliced binary to fill the buffer. Its times are made up, and never checked.
"""

import random
from copy import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console, Group

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.reader import Binary
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.device.messages import Timings
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.tracers import FOR_FINDINGS
from fa4opt.render.diff import draw_diff
from fa4opt.render.trace import View, draw_trace
from fa4opt.spec import Labels
from fa4opt.trace.diff import diff
from fa4opt.trace.file import MAX_EVENTS, load_trace, save_trace
from fa4opt.trace.probing import built_subject
from fa4opt.trace.record import QUICK, record_subject, record_trace
from fa4opt.trace.summary import summarize
from tests.conftest import TRACES
from tests.foreign import ADDRESS, binary_of, build_of
from tests.walker import Spliced, noting_moves


@cache
def walked(binary, cubin, grid, block, size, ctas):
    chance = random.Random(0 if ctas else 1)  # seeds with which every role goes round its loop
    return Spliced(binary, cubin).launch(grid, block, ADDRESS, size, chance, ctas)


class ScriptedGpu:
    """`script` says what befalls each recording launch in turn. Later ones go well."""

    def __init__(self, name, script, ctas=None):
        self.kernel, self.workload, self.config = build_of(name)
        self.binary, self.script, self.ctas = binary_of(name), list(script), ctas
        self.environment = Environment(
            device="stand-in",
            arch=self.kernel.arch,
            sms=2,
            driver="",
            torch="",
            toolchain="",
            fa4opt="",
        )
        self.size, self.loaded = None, []

    def close(self):
        pass

    def launch(self, variant, workload, times):
        assert variant.cubin is None
        if self.script[:1] == ["broken kernel"]:
            raise KernelFailed("crashed", "the plain kernel faulted")

    def allocate(self, size):
        self.size = size
        return ADDRESS

    def time(self, contenders, workload, rounds, regime="burst"):
        return Timings(ms=[[1] * rounds] * len(contenders))

    def record(self, probed, plain, workload, path):
        assert self.size, "a new worker has no buffer"
        self.loaded.append(cubin := Cubin.read(probed.cubin))
        fate = self.script.pop(0) if self.script else "fine"
        if fate in ("hung", "crashed"):
            self.size = None
            raise KernelFailed(fate, "the worker is gone")
        buffer = np.zeros(self.size, np.uint8)
        if fate != "silent":
            launch = self.kernel.launch(self.workload, self.config, self.environment.sms)
            ctas = self.ctas and tuple(self.ctas)
            buffer = walked(self.binary, cubin, launch.grid, launch.block, self.size, ctas).copy()
        if fate == "garbled":
            buffer[-8] ^= 0x80  # the site of a warp's first record
        buffer.tofile(path)
        return fate != "wrong"


def traced(name, *script, options=QUICK, ctas=None):
    gpu = ScriptedGpu(name, script, ctas)
    with noting_moves(), GpuRunner(gpu.kernel, gpu) as runner:
        return record_trace(runner, gpu.workload, gpu.config, options), gpu


@pytest.mark.parametrize(("cost", "shared"), [(1.01, False), (1.05, True)])
def test_probes_that_cost_more_than_they_seemed_to_are_shared_out(monkeypatch, cost, shared):
    def time(self, contenders, workload, rounds, regime="burst"):
        probed = 1 if regime == "short" else cost
        return Timings(ms=[[probed if each.cubin else 1] * rounds for each in contenders])

    monkeypatch.setattr(ScriptedGpu, "time", time)
    trace, _ = traced("hopper", options=replace(QUICK, alignments=2))
    assert bool(trace.later) == shared


@pytest.mark.parametrize(("first", "loops"), [(1.01, True), (1.04, True), (1.04, False)])
def test_a_kernel_with_no_spec_keeps_only_the_probes_that_cost_little(monkeypatch, first, loops):
    if not loops:
        monkeypatch.setattr("fa4opt.trace.record.loop_ends", lambda *_: [])

    def time(self, contenders, workload, rounds, regime="burst"):
        costs = [1, first, 1.02, 1.04] if len(contenders) > 2 else [1, 1.02]
        if regime == "short":
            costs = [1.05 if each.cubin else 1 for each in contenders]
        return Timings(
            ms=[[costs[min(n, len(costs) - 1)]] * rounds for n in range(len(contenders))]
        )

    monkeypatch.setattr(ScriptedGpu, "time", time)
    gpu = ScriptedGpu("hopper", [])
    with noting_moves(), GpuRunner(gpu.kernel, gpu) as runner:
        subject = built_subject(runner, gpu.workload, gpu.config)._replace(foreign=True)
        trace = record_subject(subject, replace(QUICK, alignments=2))
    assert trace.fidelity.overhead_pct == pytest.approx(2)
    assert len(trace.launches) == (2 if first < 1.03 else 1)
    assert (trace.header.level == "grid") == ("cost 4%" in shown(trace)) == (not loops)


def test_a_kernel_with_no_spec_tests_its_probes_and_is_named_from_its_binary():
    gpu = ScriptedGpu("hopper", [])
    with noting_moves(), GpuRunner(gpu.kernel, gpu) as runner:
        subject = built_subject(runner, gpu.workload, gpu.config)
        gpu.binary = Binary(subject.binary.cubin, Labels())
        unknown = SimpleNamespace(key="2x1x1 by 384x1x1", flops=0)
        subject = subject._replace(binary=gpu.binary, workload=unknown, kernel="x", foreign=True)
        trace = record_subject(subject, QUICK)
    assert trace.fidelity.self_test and not trace.fidelity.self_test.failure
    assert [role.name for role in trace.header.program.roles] == ["producer", "consumer"]
    assert "x 2x1x1 by 384x1x1" in shown(trace) and "TFLOPS" not in shown(trace)


def screen(lines):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(Group(*lines))
    return " ".join(captured.get().split())


def shown(trace):
    summary = summarize(trace)
    return screen(draw_trace(View(Console(width=80), everything=True), trace, summary, []))


@cache
def blackwell_trace():
    """With cluster launch control, under which only one of the four CTAs starts."""
    return traced("dynamic", "silent", ctas=[0])


def test_probes_that_vanish_are_tried_again_without_the_second_form_of_the_code():
    trace, gpu = blackwell_trace()
    assert [bool(cubin.without_capsule()) for cubin in gpu.loaded] == [True, False, False, False]
    tested = trace.fidelity.self_test
    assert (tested.failure, tested.dropped_capsule, trace.header.level) == (None, True, "roles")
    assert "not yet run on hardware. The self-test passed" in shown(trace)


def test_a_blackwell_trace_has_a_lane_for_each_role_and_only_the_ctas_that_ran(tmp_path):
    save_trace(blackwell_trace()[0], tmp_path / "t")
    summary = summarize(load_trace(tmp_path / "t"))
    names = {"load", "MMA", "softmax 1", "softmax 2", "correction", "epilogue"}
    assert names <= {lane.name for lane in summary.roles}
    assert (summary.grid.ctas, summary.fidelity.corrupt, summary.fidelity.dropped) == (1, 0, 0)
    assert {lane.role for lane in summary.roles if lane.computes} == {"softmax"}
    assert {"pipe", "stall"} <= {finding.kind for finding in summary.findings}
    assert not any("tensor" in finding.evidence for finding in summary.findings)


def test_blackwells_roles_are_aligned_with_hoppers():
    traces = blackwell_trace()[0], load_trace(TRACES / "b8s8192-plain.fa4trace")
    found = diff(*map(summarize, traces))
    pairs = {role.names for role in found.roles}
    assert pairs >= {("softmax", "consumer"), ("load", "producer"), ("MMA", None)}
    assert "softmax / consumer" in screen(draw_diff(80, traces, found, None))


@pytest.mark.parametrize(
    ("fate", "said"),
    [
        ("hung", "the launch hung"),
        ("crashed", "the launch crashed"),
        ("wrong", "its output changed"),
        ("silent", "no records were written"),
        ("garbled", "records were corrupt"),
    ],
)
def test_a_failed_self_test_falls_back_to_entry_and_exit_and_says_why(fate, said, tmp_path):
    trace, _ = traced("triton", fate)
    save_trace(trace, tmp_path / "t")
    trace = load_trace(tmp_path / "t")
    assert (trace.header.level, trace.header.probed, len(trace.ctas["cta"])) == ("grid", (), 2)
    assert said in trace.fidelity.self_test.failure
    assert "fell back to entry and exit probes" in shown(trace)


def test_blackwell_falls_back_only_after_both_forms_failed():
    trace, _ = traced("dynamic", "hung", "wrong", ctas=[0])
    assert trace.header.level == "grid"
    assert trace.fidelity.self_test.failure == (
        "with probes at its waits, the launch hung (the worker is gone), "
        "and without the binary's Mercury sections its output changed"
    )


@pytest.mark.parametrize(("fate", "said"), [("garbled", "corrupt records"), ("wrong", "output")])
def test_cuda_12_probes_that_fail_only_after_their_self_test_give_no_trace(fate, said):
    gpu = ScriptedGpu("triton", ["fine", "fine", fate])
    with noting_moves(), GpuRunner(gpu.kernel, gpu) as runner:
        subject = built_subject(runner, gpu.workload, gpu.config)
        binary = copy(subject.binary)
        binary.cubin = copy(binary.cubin)
        binary.cubin.__class__ = type("OldCubin", (Cubin,), {"old_arch": "sm_90a"})
        with pytest.raises(RunFailed, match=f"CUDA 12's format .*{said}; try --level grid"):
            record_subject(subject._replace(binary=binary), QUICK)


def test_more_events_than_a_file_may_hold_are_refused(inline_cli):
    cli = inline_cli
    with pytest.raises(BadInput, match="20,000,000 events at most"):
        traced("hopper", options=replace(QUICK, max_events=MAX_EVENTS + 1))
    assert str(MAX_EVENTS) in cli.error("trace", "--shape", "b8s8192", "--events", MAX_EVENTS + 1)


def test_a_grid_whose_warps_cannot_be_numbered_in_32_bits_is_refused():
    gpu = ScriptedGpu("hopper", [])
    with GpuRunner(gpu.kernel, gpu) as runner, pytest.raises(BadInput, match="32 bits"):
        subject = built_subject(runner, gpu.workload, gpu.config)
        record_subject(subject._replace(grid=(2**30, 1, 1)), QUICK)


def test_no_records_at_all_is_an_error():
    with pytest.raises(RunFailed, match=r"no trace: .*entry and exit probes alone, no records"):
        traced("triton", "silent", "silent")
    with pytest.raises(RunFailed, match="no entry or exit stamp"):
        traced("triton", "fine", "fine", "silent")


def test_the_kernels_own_fault_is_not_laid_on_the_probes():
    with pytest.raises(KernelFailed, match="the plain kernel faulted"):
        traced("triton", "broken kernel")


def test_a_kernel_with_no_registers_for_a_cursor_gets_entry_and_exit_probes(monkeypatch):
    monkeypatch.setattr(binary_of("triton").spare, "cursor", lambda *_: None)
    trace, _ = traced("triton")
    assert "three unused uniform registers" in trace.fidelity.self_test.failure


def test_our_hopper_kernel_is_traced_with_no_self_test():
    trace, gpu = traced("hopper")
    assert (trace.fidelity.self_test, trace.fidelity.corrupt, len(gpu.loaded)) == (None, 0, 2)
    assert [*trace.header.lane_names().values()] == ["producer", "consumer 1", "consumer 2"]


def test_the_grid_level_needs_no_tile_ids():
    trace, _ = traced("triton", options=replace(QUICK, level="grid"))
    assert trace.fidelity.self_test.failure is None
    assert summarize(trace).grid.ctas == 2


def test_a_trace_for_findings_alone_times_nothing_and_says_so(monkeypatch):
    usual, _ = traced("hopper")
    monkeypatch.delattr(ScriptedGpu, "time")
    trace, _ = traced("hopper", options=FOR_FINDINGS)
    summary = summarize(trace)
    assert summary.findings and summary.findings == summarize(usual).findings
    assert "The probes' cost was not timed." in summary.warnings
    assert summary.ms == pytest.approx(summary.grid.span_us / 1000)
