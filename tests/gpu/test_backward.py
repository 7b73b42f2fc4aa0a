"""The backward kernels pass the whole gate, and the gate's yardstick is upstream's real error."""

import pytest

from fa4opt.binary.cubin import Cubin
from fa4opt.device.tools import SANITIZER, check_memory, find_tool
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import config_for
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import judge_cases

pytestmark = pytest.mark.gpu

DENSE, PACKED = "b2s2048", "6x100..1900"
SHAPES = (
    f"{DENSE}h8kv2-causal-bwd",
    f"{PACKED}-h8kv2-bwd-deterministic",
    f"{DENSE}h8kv2d64w300-fp16-sinks-softcap30-lse-bwd",
    f"{PACKED}-h4d64w300-sinks-softcap30-bwd",
    f"{DENSE}h4-bwd-deterministic",
    f"{DENSE}h4d256-causal-bwd",
    f"{PACKED}-h4kv2d256-noncausal-fp16-bwd-deterministic",
    f"{PACKED}-h4d192dv128-bwd",
    f"{DENSE}h4kv1d72-bwd",
    f"{PACKED}-h4d32dv40-bwd",
    f"{DENSE}h4d200-causal-bwd-deterministic",
    "b9s1100h8-bwd",  # the last wave is split
    "b8s1024h16kv4-causal-bwd",  # in subgroups
)


def variant(kernel, shape):
    workload = parse_workload(shape)
    return workload, config_for(kernel, workload)


@pytest.fixture(scope="module")
def ours(runner):
    kernel = Kernel.named("backward")
    for shape in SHAPES:
        runner.builder.submit(kernel, *variant(kernel, shape))
    return runner.with_kernel(kernel)


@pytest.fixture(scope="module")
def upstream(runner):
    return runner.with_kernel(Kernel.named("upstream_backward"))


@pytest.mark.parametrize("shape", SHAPES)
def test_it_passes_the_whole_gate(ours, shape):
    report = ours.gate(*variant(ours.kernel, shape), thorough=True)
    assert report.failure is None
    assert report.cases >= 20


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_upstreams_own_error_is_the_yardstick(upstream, shape):
    workload, config = variant(upstream.kernel, shape)
    results = upstream.gpu.gate(upstream.variant(workload, config), workload, thorough=True)
    assert judge_cases(results).failure is None
    # Among so many requests of a few rows, its worst block of dQ errs 1.6 times as much.
    worst = judge_cases([each for each in results if each.case != "600 requests"]).outputs
    assert all(0.9 < worst[name] < 1.3 for name in ("dq", "dk", "dv"))


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_a_trace_changes_no_gradient(ours, shape):
    fidelity = record_trace(ours, *variant(ours.kernel, shape), QUICK).header.fidelity
    assert fidelity.records and not fidelity.corrupt
    assert fidelity.bit_identical if "deterministic" in shape else fidelity.within_budget


@pytest.mark.skipif(not find_tool(SANITIZER), reason=f"needs {SANITIZER}")
@pytest.mark.parametrize("shape", [*SHAPES[:3], SHAPES[6]])
def test_every_stage_passes_the_memory_check(ours, shape):
    workload, config = variant(ours.kernel, shape)
    stages = ours.builder.build(ours.kernel, workload, config).stages.values()
    symbols = [Cubin.read(stage.cubin).kernel for stage in stages]
    verdict = check_memory(ours.variant(workload, config), workload, symbols)
    assert verdict == "memcheck found no error"
