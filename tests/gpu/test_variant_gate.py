"""The kernels with functions, behind the gate."""

import pytest

from fa4opt.engines import variants
from fa4opt.kernel import kernel_for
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
