"""FP8 on the host: `fa4opt.flash` with a stand-in for the kernel, quantizing, and bundles."""

import json

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import Descales, Plan, flash_attn_func, hadamard, quantize
from fa4opt.kernel import Kernel
from fa4opt.runtime.choices import Card, choose_ragged
from fa4opt.runtime.reach import reachable
from fa4opt.workloads import parse_workload
from fa4opt.workloads.models import Model, read_served
from fa4opt.workloads.profiles import read_profile
from fa4opt.workloads.quantizing import E4M3
from tests import ragged_stand_in
from tests.gpu.test_flash import DECODE, int32, normal, written_out
from tests.gpu.test_fp8_flash import (  # noqa: F401 (pytest collects these here too)
    Fp8Requests,
    error,
    real,
    test_a_descale_that_comes_with_bf16_queries_is_ignored,
    test_a_negative_scale_negates_the_scores,
    test_decoding_appends_to_an_fp8_cache,
    test_descales_are_honoured_whatever_their_strides,
    test_quantized_dense_tensors_give_nearly_the_16_bit_result,
)


@pytest.fixture(autouse=True)
def bindings(monkeypatch, kernel):
    torch.manual_seed(0)
    return ragged_stand_in.install(monkeypatch, kernel)


@pytest.fixture
def device():
    return "cpu"


def dense_call(**options):
    q, k, v, scales = quantize(*(normal(2, 20, heads, 64) for heads in (4, 2, 2)), **options)
    return {"q": q, "k": k, "v": v, "scales": scales}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": normal(2, 20, 4, 64).half()}, "q must be torch.float8_e4m3fn or torch.bfloat16"),
        ({"k": normal(2, 20, 2, 64)}, "must all be bfloat16 or all float16"),
        ({"out": normal(2, 20, 4, 64).half()}, "out must be torch.bfloat16"),
        ({"scales": Descales(k=torch.ones(2, 2).half())}, "scales.k must be torch.float32"),
        ({"scales": Descales(q=torch.ones(2, 4))}, r"scales.q must be \(requests = 2, kv heads"),
        ({"scales": Descales(v=0.5)}, "scales.v must be a torch.Tensor, not float"),
        ({"scales": (None, None, None)}, "`scales` of type tuple"),
        ({"q": normal(2, 20, 4, 64).requires_grad_()}, "FP8 attention is forward-only"),
    ],
)
def test_a_bad_fp8_call_is_refused_with_its_cause(change, message):
    with pytest.raises(BadInput, match=message):
        flash_attn_func(**dense_call() | change)


def test_upstreams_scales_are_taken_and_torch_compile_passes_them_on():
    from flash_attn.cute.interface import TensorwiseScales

    call = dense_call()
    expected, _ = flash_attn_func(**call)
    call["scales"] = TensorwiseScales(*call["scales"])
    compiled = torch.compile(lambda: flash_attn_func(**call)[0], backend="eager", fullgraph=True)
    assert torch.equal(compiled(), expected)


def test_a_plan_takes_each_layers_own_descales():
    batch = Fp8Requests(DECODE)
    k, v, table = batch.paged()
    lengths = {"cu_seqlens_q": batch.starts, "seqused_k": int32(batch.keys), "max_seqlen_q": 1}
    plan = Plan(**lengths, page_table=table, causal=True, return_lse=True)
    for scales in (Descales(), Descales(v=torch.tensor(2.0)), Descales(k=torch.rand(4, 2))):
        batch.assert_within_budget(*plan(batch.q, k, v, scales=scales), scales)


def test_a_profile_shows_bf16_queries_over_an_fp8_cache(tmp_path):
    call = dense_call(wide_queries=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        flash_attn_func(**call)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    (workload,) = read_profile(tmp_path / "trace.json").workloads
    assert workload.key == "b2s20h4kv2d64-fp8kv"


@pytest.mark.parametrize("size", [64, 96, 80])
def test_the_rotation_keeps_every_score(size):
    q, k = torch.randn(2, 9, size)
    torch.testing.assert_close(hadamard(q) @ hadamard(k).T, q @ k.T, atol=1e-4, rtol=0)


def test_the_rotation_lessens_the_error_of_a_channel_of_outliers():
    q, k, v = torch.randn(3, 64, 2, 128)
    q[..., 5], k[..., 5] = 6 + q[..., 5], 20 + k[..., 5]
    truth, _ = written_out(q, k, v)

    def cost(rotate):
        *stored, descales = quantize(q, k, v, rotate=rotate)
        return error(written_out(*map(real, stored, descales))[0], truth)

    assert cost(rotate=True) < cost(rotate=False) / 2


def test_quantizing_uses_each_heads_whole_range_and_survives_zeros_and_nan():
    q, k, v = torch.randn(3, 50, 3, 16)
    k[:, 1], k[0, 2, 0] = 0, torch.inf
    stored = quantize(q, k, v)
    assert stored.q.dtype == E4M3 and (stored.q.float().abs().amax((0, 2)) == 448).all()
    assert stored.descales.k[1] == 1 and stored.k.float().isnan().sum() == 1
    assert quantize(q[:0], k, v).q.shape == (0, 3, 16)
    with pytest.raises(BadInput, match=r"of one attention call; got \(50, 3, 16\), \(50, 2, 16\)"):
        quantize(q, k[:, :2], v[:, :2])


def test_a_models_fp8_cache_reaches_only_the_fp8_kernel(tmp_path, kernel):
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 64}))
    workloads = read_served(Model(tmp_path, fp8_cache=True)).mix.workloads
    choices = reachable(workloads, [], [Card(kernel, "H100", 132)])
    assert {choice.kernel.info.name for choice in choices} == {"fp8"}


def test_a_card_with_no_fp8_kernel_refuses_it():
    card = Card(Kernel.named("upstream").for_arch("sm_100a"), "B200", 148)
    with pytest.raises(BadInput, match="no FP8 kernel for sm_100a"):
        choose_ragged(parse_workload("4x100-fp8"), card)
