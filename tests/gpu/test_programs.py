"""Tracing the kernels of programs that know nothing of fa4opt."""

import sys

import pytest

from fa4opt.commands.tracing import trace_launches
from fa4opt.trace.capture import Choice
from fa4opt.trace.record import QUICK

pytestmark = pytest.mark.gpu

SETUP = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
q, k, v = (torch.randn(2, 16, 2048, 128, device="cuda", dtype=a.dtype) for _ in range(3))
"""
GEMM = "a @ a"
BACKWARD = """
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    attend(q.requires_grad_(), k, v).backward(v)
"""
GRAPH = """
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    attend(q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(q, k, v)
graph.replay()
"""


def traced(tmp_path, program, choice):
    command = [sys.executable, "-c", f"{SETUP}{program}\ntorch.cuda.synchronize()"]
    found = trace_launches(command, choice=choice, output=tmp_path / "t.fa4trace", options=QUICK)
    print(found.excuses)
    summary = max(found.kernels, key=lambda each: each.ms)
    print(summary.kernel, summary.tensor_pct, summary.fidelity, summary.warnings)
    assert summary.level == "roles" and not summary.fidelity.corrupt
    assert any(lane.computes and lane.iterations for lane in summary.roles)
    assert ("pipe", "cannot tell") not in {(each.kind, each.cause) for each in summary.findings}
    return summary


def test_a_cublas_product_is_traced(tmp_path):
    assert traced(tmp_path, GEMM, Choice("nvjet|gemm", limit=1)).tensor_pct > 60


@pytest.mark.xfail(
    strict=False,
    reason="On an H100, the recorded launch made 528 records and no iteration. Memory that varies "
    "is now put back before each launch, which has not run on a GPU.",
)
def test_a_backward_pass_that_adds_in_any_order_is_traced(tmp_path):
    fidelity = traced(tmp_path, BACKWARD, Choice("bprop")).fidelity
    assert fidelity.bit_identical or fidelity.within_budget


def test_a_launch_in_a_graph_is_traced_from_expandable_segments(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    fidelity = traced(tmp_path, GRAPH, Choice("sdpa|fmha|flash", limit=1, in_graphs=True)).fidelity
    assert fidelity.in_graph and fidelity.bit_identical


def test_the_bytes_of_a_kernel_that_streams_are_counted_and_bound_its_findings(tmp_path):
    command = [sys.executable, "-c", f"{SETUP}a.repeat(4, 2) + 1\ntorch.cuda.synchronize()"]
    choice, output = Choice("OnSelf_add", limit=1), tmp_path / "t.fa4trace"
    found = trace_launches(command, choice=choice, output=output, options=QUICK)
    if (size := found.traces[0].header.dram_bytes) is None:
        pytest.skip("Nsight Compute cannot count here")
    assert size == pytest.approx(2 * 8 * 4096**2 * 2, rel=0.1)
    assert ("bandwidth", "memory") in {(e.kind, e.cause) for e in found.kernels[0].findings}
