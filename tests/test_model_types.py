"""Each type of model in Transformers gives eager attention's result, or is refused with a cause.

A fixed sample runs by default. `ALL_MODELS=1 pytest -s tests/test_model_types.py` runs every causal
language model and prints the counts. A reference takes the place of the kernels.
"""

import os
import re
import warnings
from collections import Counter

import pytest
import torch
from transformers import CONFIG_MAPPING

import fa4opt
from fa4opt.core.errors import BadInput
from fa4opt.huggingface import registration
from tests import tiny_models

KERNEL, SDPA, OWN, REFUSED = "kernel", "PyTorch's attention", "its own attention", "refused"
SERVED = {
    "causal": "bart gemma2 gemma4_text got_ocr2 gpt2 gpt_oss llama mistral qwen2 qwen3",
    "encoder": "bert",
    "seq2seq": "bart",
}
TROUBLED = {
    "causal": "bloom doge falcon glm_moe_dsa gpt_neo gptj inkling2_text mpt",
    "encoder": "align_text_model",
    "seq2seq": "pegasus_x",
}
OTHERS = {
    "causal": " ".join(tiny_models.CAUSAL_TYPES),
    "encoder": "albert clip_text_model deberta-v2 distilbert electra esm markuplm modernbert mpnet "
    "roberta splinter xlm-roberta",
    "seq2seq": "bigbird_pegasus led longt5 m2m_100 marian mt5 nllb-moe pegasus "
    "switch_transformers t5 t5gemma",
}


def mixes_tokens(model):
    """Whether a state or a convolution carries over from one packed document to the next."""
    layers = " ".join(type(each).__name__ for each in model.modules())
    return bool(re.search("Conv(?!1D)|Mamba|Lightning|Recurrent|DeltaNet", layers))


def listed(*tables):
    pairs = {(kind, name) for table in tables for kind in table for name in table[kind].split()}
    return sorted(pair for pair in pairs if pair[1] in CONFIG_MAPPING)


SAMPLE = listed(SERVED, TROUBLED)
TYPES = listed(SERVED, TROUBLED, OTHERS) if os.environ.get("ALL_MODELS") else SAMPLE


@pytest.fixture(scope="module")
def outcomes():
    found = {}
    yield found
    print("\n", sorted(Counter((kind, each) for (kind, _), each in found.items()).items()))


@pytest.fixture
def launches(monkeypatch):
    return tiny_models.stand_in(monkeypatch)


def result_of(use, model):
    torch.manual_seed(0)
    return use(model).nan_to_num(0, 0, 0)


def eager_results(kind, config):
    """Some models cannot decode, or take no static cache, whatever their attention."""
    model, results = tiny_models.build(kind, config, "eager"), {}
    for name, use in tiny_models.uses(kind, config.model_type).items():
        try:
            results[name] = result_of(use, model)
        except Exception:
            if name == "prefill":
                raise
    return results


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "model_type"), TYPES)
@torch.no_grad()
def test_a_model_matches_eager_attention_or_is_refused(kind, model_type, launches, outcomes):
    try:
        config = tiny_models.small_config(kind, model_type)
        expected = eager_results(kind, config)
    except Exception as error:
        if (kind, model_type) in SAMPLE:
            raise
        outcomes[kind, model_type] = "not built"
        pytest.skip(f"it cannot be built small: {error!r:.100}")
    assert (kind, model_type) not in SAMPLE or kind == "encoder" or "cached decoding" in expected

    name = fa4opt.register_transformers()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = tiny_models.build(kind, config, name)
    ours = model.config._attn_implementation == name
    assert ours or any("because it" in str(each.message) for each in caught)
    try:
        for use, truth in expected.items():
            error = result_of(tiny_models.uses(kind, config.model_type)[use], model) - truth
            assert error.norm() <= 1e-4 * truth.norm(), use
        if ours and kind == "causal" and not mixes_tokens(model):
            assert not tiny_models.leaks(model)
        outcome = KERNEL if launches else SDPA if ours else OWN
    except BadInput as refusal:
        assert "this model needs" in str(refusal) or "this model's sparse masks" in str(refusal)
        outcome = REFUSED
    outcomes[kind, model_type] = outcome
    assert outcome == KERNEL or (kind, model_type) not in listed(SERVED)


def test_switching_a_built_model_is_checked_too(launches, monkeypatch):
    monkeypatch.setattr(registration, "TESTED_WITHOUT_SDPA", frozenset())
    model = tiny_models.build("causal", tiny_models.small_config("causal", "gpt_oss"), "eager")
    with pytest.warns(UserWarning, match="GptOssForCausalLM to eager attention"):
        model.set_attn_implementation(fa4opt.register_transformers())
    assert model.config._attn_implementation == "eager"
