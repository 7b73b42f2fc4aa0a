"""Masked batches in Transformers run on the kernels, and match its eager attention."""

import warnings
from unittest.mock import Mock

import pytest
import torch

import fa4opt
from fa4opt import flash
from fa4opt.huggingface import attention as huggingface
from tests import tiny_models

pytestmark = pytest.mark.gpu

LENGTH, WINDOW = 300, 100
# gpt-oss has its experts chosen by rank, which rounding can change, so here it uses them all.
SIZES = {"head_dim": 64, "max_position_embeddings": 131072}
MODELS = {
    "llama": SIZES,
    "gemma2": SIZES | {"sliding_window": WINDOW, "query_pre_attn_scalar": 64},
    "gpt_oss": SIZES | {"sliding_window": WINDOW, "num_experts_per_tok": 4},
}
CASES = [(name, "left") for name in MODELS] + [("llama", "right"), ("llama", "packed")]
CASES += [("llama", "positions"), ("llama", "starts"), ("gemma2", "starts")]


def masked_inputs(kind):
    """The model's arguments, and which places hold a real token."""
    places = torch.arange(LENGTH, device="cuda").expand(3, -1)
    if kind == "packed":
        return {"position_ids": places % 170, "use_cache": False}, places >= 0
    if kind in ("positions", "starts"):
        starts = (places.flatten() % 170 == 0).nonzero()[:, 0].tolist()
        starts = torch.tensor([*starts, places.numel()], device="cuda")
        stated = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if kind == "starts" else {}
        return {"position_ids": places % 170} | stated, places >= 0
    real = places < torch.tensor([[LENGTH], [131], [7]], device="cuda")
    real = real.flip(1) if kind == "left" else real
    return {"attention_mask": real.long()}, real


@pytest.mark.parametrize(("model_type", "kind"), CASES)
@torch.no_grad()
def test_a_masked_batch_takes_no_fallback_and_matches_eager(model_type, kind, monkeypatch):
    config_class = tiny_models.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_models.small_settings(config_class) | MODELS[model_type])
    eager, ours = (
        tiny_models.build("causal", config, name).cuda()
        for name in ("eager", fa4opt.register_transformers())
    )
    tokens = torch.randint(3, tiny_models.VOCABULARY, (3, LENGTH), device="cuda")
    inputs, real = masked_inputs(kind)
    ours.bfloat16()
    varlen = Mock(wraps=flash.flash_attn_varlen_func)
    monkeypatch.setattr(flash, "flash_attn_varlen_func", varlen)
    monkeypatch.setattr(huggingface, "_warned", [])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fa4opt")
        mine = ours(tokens, **inputs).logits[real]
    assert varlen.call_count >= config.num_hidden_layers

    inputs["use_cache"] = False  # only then does eager attention keep documents apart
    truth = eager(tokens, **inputs).logits[real]
    theirs = eager.bfloat16()(tokens, **inputs).logits[real]
    error, allowed = (((each - truth).norm() / truth.norm()).item() for each in (mine, theirs))
    print(f"{model_type}, {kind}: error {error:.4f}, eager in bf16 {allowed:.4f}")
    assert error < 1.25 * allowed < 0.1
