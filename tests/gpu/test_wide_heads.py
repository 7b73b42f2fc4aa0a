"""Heads of 512 pass the gate by halves of V, and the public functions join the halves."""

import pytest
import torch

import fa4opt
from fa4opt import flash
from fa4opt.kernel import Kernel
from fa4opt.workloads import parse_workload

pytestmark = pytest.mark.gpu

KERNEL = Kernel.named("serving")
MIXED = "2x200over700+4x1over300..900"


@pytest.mark.parametrize(
    "shape",
    [
        "4x1over300..900-h8kv1d512dv256p16",
        f"{MIXED}-h8kv2d512dv256p1-lse",
        f"{MIXED}-h4kv2d512dv256w300-fp16-sinks-invariant",
    ],
)
def test_a_half_passes_the_whole_gate(runner, shape):
    workload = parse_workload(shape)
    gate = runner.with_kernel(KERNEL).gate
    assert gate(workload, KERNEL.default(workload), thorough=True, companions=False).failure is None


def assert_causal(out, q, k, v):
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device="cuda")
    truth = torch.nn.functional.scaled_dot_product_attention(
        *(each.double().transpose(1, 2) for each in (q, k, v)),
        seen.tril(k.shape[1] - q.shape[1]),
        enable_gqa=True,
    )
    torch.testing.assert_close(out.double(), truth.transpose(1, 2), atol=0.02, rtol=0.01)


def test_the_functions_take_whole_heads():
    q = torch.randn(2, 320, 8, 512, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 320, 2, 1024, device="cuda", dtype=torch.bfloat16).split(512, -1)
    assert_causal(fa4opt.attention(q, k, v, causal=True), q, k, v)
    table = torch.arange(40, device="cuda", dtype=torch.int32).view(2, 20)
    pages = (each.reshape(40, 16, 2, 512) for each in (k, v))
    options = {"page_table": table, "cache_seqlens": 320, "causal": True}
    assert_causal(flash.flash_attn_with_kvcache(q[:, :1], *pages, **options), q[:, :1], k, v)
