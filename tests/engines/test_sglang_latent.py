"""SGLang's own latent layers and pools around our backends, held to its own references."""

import unittest
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from fa4opt.core.errors import BadInput
from fa4opt.workloads.latent_layers import LatentLayer
from tests.engines.test_sglang import DEVICE, bindings, kit, on_hopper  # noqa: F401

pytestmark = pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang; run .ci/engines")


@pytest.fixture
def methods(kit, monkeypatch):  # noqa: F811
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
    from sglang.test.kits.attention_unittest.attention_methods import dsa_attention, mla_attention

    for config in (mla_attention.TinyMLAModelConfig, dsa_attention.TinyDSAModelConfig):
        monkeypatch.setattr(config, "num_hidden_layers", 1, raising=False)
        monkeypatch.setattr(config, "attention_arch", mla_attention.AttentionArch.MLA, False)
    plain = SimpleNamespace(is_none=lambda: True)
    monkeypatch.setattr(dsa_attention.DSAMockModelRunner, "spec_algorithm", plain, False)
    # The indexer is not run, and its plan would be made by a CUDA kernel.
    monkeypatch.setattr(DeepseekSparseAttnBackend, "_build_topk_v2_plan", lambda *_: None)
    monkeypatch.setenv("SGLANG_DSA_FUSE_TOPK", "0")  # the kit chooses positions, and not slots
    # The kit's layers would expand into heads of 576, which no model does.
    of = LatentLayer.of
    monkeypatch.setattr(LatentLayer, "of", lambda cached, _, __, dtype: of(cached, 192, 128, dtype))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    return mla_attention, dsa_attention


def mode_named(name):
    from sglang.srt.model_executor.forward_mode import ForwardMode

    return ForwardMode[name]


@pytest.mark.parametrize(("mode", "page_size"), [("DECODE", 1), ("EXTEND", 16)])
def test_a_latent_layer_matches_sglangs_reference(methods, recorded, mode, page_size):
    mla = methods[0]
    case = mla.MLAAttentionCase("case", "fa4opt", mode_named(mode), 4, page_size, (3, 33), (9, 2))
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    fixture = mla.build_mla_attention_fixture(None, case, **sizes, device=DEVICE)
    out, truth = mla.run_mla_fixture_eager(fixture), mla.expected_mla_fixture_output(fixture)
    assert (out - truth).float().norm() < 0.01 * truth.float().norm()
    (line,) = recorded()
    assert line.endswith(f"-h4p{page_size}-fp16-causal-mla,1")


def sparse_fixture(dsa, mode="DECODE", **more):
    case = dsa.DSAAttentionCase("case", "fa4opt", mode_named(mode), 4, 1, 64, (2100, 70), (3, 2))
    return dsa.build_dsa_sparse_attention_fixture(None, case, device=DEVICE, **more)


@pytest.mark.parametrize(
    ("mode", "way"), [("DECODE", "fa3"), ("DECODE", "flashmla_kv"), ("EXTEND", "flashmla_sparse")]
)
def test_a_sparse_layer_matches_sglangs_reference(methods, mode, way):
    dsa = methods[1]
    fixture = sparse_fixture(dsa, mode, dsa_prefill_backend=way, dsa_decode_backend=way)
    out = dsa.run_dsa_sparse_fixture_eager(fixture, unittest.TestCase())
    truth = dsa.expected_dsa_sparse_fixture_output(fixture)
    assert (out - truth).float().norm() < 0.02 * truth.float().norm()


def test_another_makers_sparse_kernel_is_refused(methods):
    with pytest.raises(BadInput, match="the sparse kernel tilelang"):
        sparse_fixture(methods[1], dsa_decode_backend="tilelang")
