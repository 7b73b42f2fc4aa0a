"""`--model` reads the calls that a tiny model of each type really makes, or refuses it by name.

A fixed sample runs by default. `ALL_MODELS=1 pytest -s tests/test_model_calls.py` runs every
language model in Transformers, and prints the counts.
"""

import os
from collections import Counter

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.models.auto import modeling_auto as auto

from fa4opt.core.errors import BadInput
from fa4opt.workloads.models import Model, read_served
from tests import tiny_models

LENGTH = 40  # longer than any tiny model's window or chunk
SAMPLE = [("causal", name) for name in ("gemma4_text", "gpt_oss", "falcon_h1", "llama4_text")]
SAMPLE += [("causal", "deepseek_v3"), ("encoder", "modernbert"), ("images", "gemma3")]
EVERY = dict.fromkeys(auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "encoder")
EVERY = dict.fromkeys(tiny_models.CAUSAL_TYPES, "causal") | EVERY
EVERY |= dict.fromkeys(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "images")
TYPES = [(EVERY[name], name) for name in sorted(EVERY)] if os.environ.get("ALL_MODELS") else SAMPLE
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_head_dim": 72}  # no other is served
BEHIND = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def written(mask):
    return tuple(map(tuple, mask.expand(LENGTH, LENGTH).tolist()))


def real_calls(kind, config):
    """Each call's sizes, soft cap, sinks and whole mask. It is None if it has anything more."""
    calls = []

    def attention(module, q, k, v, attention_mask, softcap=None, s_aux=None, **others):
        mask, causal = attention_mask, others.get("is_causal")
        if mask is None:
            causal = getattr(module, "is_causal", True) if causal is None else causal
            mask = (BEHIND >= 0 if causal else BEHIND < LENGTH)[None, None]
        is_plain = mask.dtype == torch.bool and mask.shape == (1, 1, LENGTH, LENGTH)
        is_plain &= not any(torch.is_tensor(others.get(n)) for n in ("position_bias", "indices"))
        sizes = q.shape[1], k.shape[1], q.shape[3], v.shape[3], softcap or 0, s_aux is not None
        calls.append((*sizes, written(mask[0, 0])) if is_plain else None)
        return torch.randn(len(q), q.shape[2], q.shape[1], v.shape[3]), None

    whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    AttentionInterface.register("recorded", attention)
    AttentionMaskInterface.register("recorded", lambda **named: sdpa_mask(**named | whole))
    model = tiny_models.build(kind, config, "recorded")
    model(input_ids=torch.randint(3, 99, (1, LENGTH)))
    return Counter(calls)


def as_read(layer):
    features, places = layer.features, torch.arange(LENGTH)
    mask = BEHIND >= 0 if features.causal else BEHIND.abs() <= (layer.reach or LENGTH)
    mask = mask & ((features.window or LENGTH) > BEHIND)
    if layer.chunk:
        mask = mask & (places[:, None] // layer.chunk == places // layer.chunk)
    sizes = features.heads, features.kv_heads, features.head_dim, features.head_dim_v
    return (*sizes, features.softcap, features.sinks, written(mask))


@pytest.fixture(scope="module")
def outcomes():
    found = {}
    yield found
    print("\n", sorted(Counter(found.values()).items()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "model_type"), TYPES)
@torch.no_grad()
def test_a_config_is_read_as_its_model_s_real_calls(kind, model_type, tmp_path, outcomes):
    try:
        config = tiny_models.small_config(kind, model_type, **LATENT)
        config.to_json_file(tmp_path / "config.json", use_diff=False)
        real = real_calls(kind, config)
    except Exception as error:
        assert (kind, model_type) not in SAMPLE, error
        outcomes[model_type] = "not built"
        pytest.skip(f"it cannot be built small: {error!r:.100}")
    try:
        layers = read_served(Model(tmp_path)).layers
    except BadInput as refusal:
        assert (kind, model_type) not in SAMPLE, refusal
        assert "encoder-decoder" in str(refusal) or not real, refusal
        outcomes[model_type] = "refused"
        return
    read = Counter(as_read(each) for each in layers.elements() if not each.objection)
    assert layers.total() == real.total() and read <= real
    outcomes[model_type] = "read" if read == real else "some layers refused"
    assert read == real or (kind, model_type) not in SAMPLE
