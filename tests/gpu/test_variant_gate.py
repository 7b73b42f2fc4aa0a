"""The kernels with functions, behind the gate."""

from statistics import median

import pytest
import torch

from fa4opt.engines import variants
from fa4opt.kernel import kernel_for
from fa4opt.runtime.tuned import config_for
from fa4opt.worker.server import bind_variant
from fa4opt.worker.telemetry import Monitor
from fa4opt.worker.timing import time_paired
from fa4opt.workloads import parse_workload
from fa4opt.workloads.variants import with_variant
from tests.flex_reference import EXAMPLES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        ("documents", "b2s4096"),
        ("documents", "b2s4096-bwd"),
        ("relative", "b2s2048d64"),
        ("relative", "b2s2048d64-bwd"),
        ("alibi", "b2s2048h16kv4-fp16-lse"),
        ("alibi", "4x256..2048-h16kv4-noncausal-bwd-deterministic"),
        ("blocks", "1x512over2048+8x1over4096-h14kv2p16-sinks"),
        ("blocks", "b1s4096h16kv8-bwd"),
        ("neighbours", "8x4over4096-h16kv2w1024p1-softcap30"),
        ("window", "b1s2048h4d256-causal-bwd"),
    ],
)
def test_the_gate_passes(runner, variant, shape):
    (workload,) = with_variant([parse_workload(shape)], EXAMPLES / f"{variant}.py")
    kernel = kernel_for([workload])
    report = runner.with_kernel(kernel).gate(workload, kernel.default(workload), thorough=True)
    assert report.failure is None


@pytest.mark.parametrize("kind", ["alibi", "window"])
def test_an_engine_s_variant_is_batch_invariant(runner, kind, monkeypatch, tmp_path):
    monkeypatch.setenv("FA4OPT_RECORD", str(tmp_path / "batches.csv"))
    slopes = [0.5**head for head in range(4, 12)]
    name = variants.causal_alibi(slopes) if kind == "alibi" else variants.window_around(700)
    workload = parse_workload(f"2x200over700+4x1over900-h8kv2d64p16-invariant-variant{name}")
    kernel = kernel_for([workload])
    gate = runner.with_kernel(kernel).gate
    assert gate(workload, kernel.default(workload), thorough=True, companions=False).failure is None


@pytest.mark.timed
def test_a_causal_function_is_within_4_percent_of_the_built_in_mask(runner):
    def run_of(workload):
        own = runner.with_kernel(kernel := kernel_for([workload]))
        variant = own.variant(workload, config_for(kernel, workload, own.environment.device))
        launch = bind_variant(variant, workload, own.environment.sms)
        problem = workload.target_case().problem(0, "cuda")
        return lambda: launch(*problem.arguments)

    (function,) = with_variant([parse_workload("b2s8192")], EXAMPLES / "causal.py")
    runs = run_of(function), run_of(parse_workload("b2s8192-causal"))
    with runner.gpu.holding():
        ours, built_in = time_paired(runs, 24, "burst", Monitor()).ms
    ratios = sorted(a / b for a, b in zip(ours, built_in, strict=True))
    quartiles = ", ".join(f"{each:.4f}" for each in ratios[6::6])
    print(torch.cuda.get_device_name(), median(ours), median(built_in), quartiles)
    assert median(ratios) <= 1.04
