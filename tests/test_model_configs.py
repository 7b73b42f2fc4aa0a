"""`--model`: a Hugging Face config's attention layers."""

import json
import sys
from collections import Counter

import pytest
from transformers import AutoConfig

from fa4opt.commands.shapes import shapes
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.workloads.models import KNOWN_TYPES, Model, read_served

LLAMA = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192}
LLAMA |= {"num_attention_heads": 64, "num_key_value_heads": 8, "torch_dtype": "float16"}


@pytest.fixture
def model(tmp_path):
    def written(keys, encoding="utf-8", **how):
        (tmp_path / "config.json").write_text(json.dumps(keys), encoding=encoding)
        return Model(tmp_path, **how)

    return written


def layers(model):
    """How many layers have each set of features."""
    mix = read_served(model).mix
    prefills = (each for each in mix.workloads if mix.names[each].startswith("prefill"))
    return {each.key.partition("-")[2]: mix.calls[each] // 5 for each in prefills}


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_layers_are_those_that_transformers_derives(kind, model):
    """Older files have no `layer_types`, so it is left out here."""
    windowed = {"use_sliding_window": True, "max_window_layers": 5}
    config = AutoConfig.for_model(kind, **(windowed if kind in ("qwen2", "qwen3") else {}))
    keys = config.to_dict()
    alike = "sliding" if keys.get("sliding_window") else "full"
    kinds = keys.pop("layer_types", None) or [alike] * config.num_hidden_layers
    expected = Counter(
        keys["sliding_window"] if "sliding" in each else 0 for each in kinds if "linear" not in each
    )
    mix = read_served(model(keys)).mix
    prefills = [each for each in mix.workloads if mix.names[each].startswith("prefill")]
    assert {each.window: mix.calls[each] // 5 for each in prefills} == expected
    size = keys.get("head_dim") or config.hidden_size // config.num_attention_heads
    assert {each.head_dim for each in prefills} == {192 if "deepseek" in kind else size}


def test_heads_are_shared_among_gpus_and_kv_heads_are_copied(model):
    assert layers(model(LLAMA, "utf-16", tp=4)) == {"h16kv2d128p16-fp16-causal": 80}
    assert layers(model(LLAMA, "utf-8-sig", tp=16, page_size=1)) == {"h4kv1d128p1-fp16-causal": 80}
    with pytest.raises(BadInput, match="--tp 3 cannot share 64 heads"):
        read_served(model(LLAMA, tp=3))


def test_what_the_keys_do_not_say_comes_from_the_type(model):
    assert layers(model(AutoConfig.for_model("gpt_oss").to_dict())) == {
        "h64kv8d64w128p16-bf16-causal-sinks": 18,
        "h64kv8d64p16-bf16-causal-sinks": 18,
    }
    assert all("softcap50" in key for key in layers(model({"model_type": "gemma2"})))
    text = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}
    assert layers(model({"model_type": "gemma3", "text_config": text})) == {
        "h8kv4d256w1024p16-bf16-causal": 29,
        "h8kv4d256p16-bf16-causal": 5,
    }
    unused = LLAMA | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}
    assert layers(model(unused)) == {"h64kv8d128p16-fp16-causal": 80}


QWEN = {"num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
PER_LAYER = {
    "01": {"num_key_value_heads": 2},
    "02": {"skip": ["attention"]},
    "3": {"skip": ["mlp"]},
}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (QWEN | {"model_type": "qwen3_moe"}, {"h32kv4d128p16-bf16": 2}),
        (
            QWEN | SLIDING | {"model_type": "qwen3", "use_sliding_window": False},
            {"h32kv32d128p16-bf16": 2},
        ),
        (
            QWEN | SLIDING | {"model_type": "mistral"},
            {"h32kv8d128w512p16-bf16": 1, "h32kv8d128p16-bf16": 1},
        ),
        (
            LLAMA | {"per_layer_config": PER_LAYER},
            {"h64kv8d128p16-fp16": 78, "h64kv2d128p16-fp16": 1},
        ),
        ({"model_type": "llava", "text_config": QWEN}, {"h32kv32d128p16-bf16": 2}),
        (
            {"model_type": "voxtral", "text_config": {"model_type": "llama"}},
            {"h32kv8d128p16-bf16": 30},
        ),
        (
            {"model_type": "novel_vl", "auto_map": {"AutoConfig": "a.B"}, "text_config": LLAMA},
            {"h64kv8d128p16-fp16": 80},
        ),
        (
            LLAMA | {"sliding_window": 9, "num_labels": 10**12, "rope_scaling": "?"},
            {"h64kv8d128p16-fp16": 80},
        ),
        ({"model_type": "fun_asr_nano", "text_config": LLAMA}, {"h64kv8d128p16-fp16": 80}),
        (QWEN | {"model_type": "llama", "num_attention_heads": 28}, {"h28kv28d128p16-bf16": 2}),
    ],
)
def test_defaults_and_layers_are_as_transformers_has_them(model, keys, expected):
    assert layers(model(keys)) == {f"{key}-causal": count for key, count in expected.items()}


@pytest.mark.parametrize(
    "quantization",
    [
        {"kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"}},
        {"quantization": {"kv_cache_quant_algo": "FP8"}},
    ],
)
def test_a_checkpoint_can_ask_for_an_fp8_cache(model, tmp_path, quantization):
    in_fp8 = {"h64kv8d128p16-fp8-causal": 80}
    assert layers(model(LLAMA | {"quantization_config": quantization})) == in_fp8
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantization))
    assert layers(model(LLAMA)) == in_fp8
    assert layers(model(LLAMA | {"quantization_config": {"kv_cache_scheme": None}})) != in_fp8


def test_a_model_that_embeds_or_scores_never_decodes(model, tmp_path):
    def steps(name):
        return set(read_served(model(LLAMA | {"architectures": [name]})).mix.names.values())

    assert steps("LlamaModel") == steps("LlamaForSequenceClassification") == {"prefill"}
    assert "decode" in steps("LlamaForCausalLM")
    (tmp_path / "modules.json").write_text("[]")
    assert steps("LlamaForCausalLM") == {"prefill"}


def test_a_vision_tower_is_said_to_be_left_out(model):
    found = shapes(
        [], model=model({"model_type": "llava", "text_config": {}, "vision_config": QWEN})
    )
    assert any("(vision_config) is left out" in note for note in found.notes)


def test_gemma_3_with_images_is_said_to_be_refused_by_vllm(model):
    def warns(keys):
        return any("vLLM refuses" in note for note in shapes([], model=model(keys)).notes)

    assert warns({"model_type": "gemma3", "text_config": {}})
    assert not warns({"model_type": "gemma3_text"})


def test_the_extra_is_named_if_transformers_is_missing(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RunFailed, match="`models` extra"):
        read_served(model(LLAMA))


def test_latent_decoding_is_listed_as_not_supported(model):
    found = shapes([], model=model(AutoConfig.for_model("deepseek_v3").to_dict(), tp=8))
    assert {each.reason for each in found.unsupported} == {"it decodes from a latent cache (MLA)"}
    assert all("h16kv16d192dv128" in each.shape for each in found.covered)
    assert 0 < found.covered_share < 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([1], "no model_type"),
        (LLAMA | {"model_type": "bloom"}, "type 'bloom', whose attention is not known"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads"),
        (LLAMA | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (LLAMA | {"hidden_size": None}, "Transformers refuses it.*hidden_size"),
        (LLAMA | {"per_layer_config": {"3": {"head_dim": -1}}}, "head_dim"),
        (LLAMA | {"per_layer_config": {"3": {"skip": ["rope"]}}}, "skips 'rope'"),
        (LLAMA | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "not to FP8: NVFP4"),
        ({"model_type": "novel_vl", "text_config": {}}, "type 'novel_vl'"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "not a causal"),
        (
            LLAMA | {"layer_types": ["full_attention"]},
            "must be equal to the number of `layer_types`",
        ),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "not a causal"),
        (LLAMA | {"architectures": ["LlamaEncoderModel"]}, "not a causal"),
        (LLAMA | {"architectures": ["LlamaBidirectionalModel"]}, "not a causal"),
    ],
)
def test_a_config_that_cannot_be_read_says_why(model, keys, message):
    with pytest.raises(BadInput, match=message):
        read_served(model(keys))


def test_the_command_line_takes_a_model(model, inline_cli):
    found = inline_cli.json("shapes", "--model", model(LLAMA).config / "config.json", "--tp", 8)
    assert {row["heads"] for row in found["shapes"]} == {8}
    assert "need --model" in inline_cli.error("bench", "--tp", 2)
