"""The FP8 kernel passes the whole gate, for each kind of batch and each path in its code."""

import pytest
import torch

from fa4opt.kernel import Kernel
from fa4opt.runtime.loader import bind_artifact
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu

KERNEL = Kernel.named("fp8")
DECODE, DRAFT, MIXED = "4x1over300..900", "4x5over300..900", "2x200over700+4x1over300..900"
NARROW = "pv_type=fp8 lazy_max=off rescale_threshold=2 flush_blocks=8"

CASES = {
    "decode": (f"{DECODE}-h32kv8p16-fp8", ""),
    "decode with everything": (f"{DRAFT}-h14kv2d64w200p16-fp8kv-sinks-softcap30-lse", ""),
    "decode from single keys": (f"{DECODE}-h8kv2d48p1-fp8kv-lse", ""),
    "decode at 256": (f"{DECODE}-h16kv2d256p16-fp8kv", ""),
    "mixed": (f"{MIXED}-h32kv8p16-fp8-lse", ""),
    "mixed, packed, with bf16 queries": (f"{MIXED}-h4kv4-fp8kv-lse", ""),
    "mixed from pages of 3": (f"{MIXED}-h8kv2d144w300p3-fp8", ""),
    "mixed at 192 and 128": (f"{MIXED}-h4kv4d192dv128-fp8-lse", ""),
    "dense at 64": ("b2s700h4d64-fp8-sinks", ""),
    "dense at 256": ("b2s700h4d256-causal-fp8", ""),
    "invariant mixed": (f"{MIXED}-h8kv2w900p16-fp8kv-sinks-lse-invariant", ""),
    "PV in e4m3": (f"{MIXED}-h8kv2p16-fp8-sinks-lse", NARROW),
    "PV in e4m3 at 256": ("b2s700h4d256-causal-fp8", f"{NARROW} converted_stages=1 q_stages=1"),
    "plain": (f"{MIXED}-h8kv2p16-fp8-lse", None),
}


def variant(name):
    shape, settings = CASES[name]
    workload = parse_workload(shape)
    if settings is None:
        return workload, KERNEL.info.plain
    return workload, KERNEL.default(workload) | KERNEL.read_settings(settings.split())


@pytest.fixture(scope="module")
def fp8(runner):
    for name in CASES:
        runner.builder.submit(KERNEL, *variant(name))
    return runner.with_kernel(KERNEL)


@pytest.mark.parametrize("name", CASES)
def test_it_passes_the_whole_gate(fp8, name):
    report = fp8.gate(*variant(name), thorough=True, companions=False)
    assert report.failure is None
    assert report.cases >= 20


def test_the_gate_rejects_an_e4m3_product_that_is_never_flushed(fp8):
    workload, config = variant("PV in e4m3")
    report = fp8.gate(workload, config | {"flush_blocks": 0}, thorough=False, companions=False)
    assert "131,072" in report.failure


def test_a_descale_of_zero_gives_a_number_and_a_negative_one_gives_nan(fp8):
    workload, config = variant("mixed")
    problem = workload.target_case().problem(0, "cuda")
    artifact = fp8.builder.build(KERNEL, workload, config)
    run = bind_artifact(KERNEL, artifact, workload, config, fp8.environment.sms)
    size = (workload.request_count, workload.kv_heads)
    for descale, check in ((0.0, torch.isfinite), (-1.0, torch.isnan)):
        run(*problem.arguments[:-3], None, torch.full(size, descale, device="cuda"), None)
        assert check(problem.outputs[0]).all()
