"""`--model`: a Hugging Face config's attention layers."""

import json
import sys

import pytest
from transformers import AutoConfig

from fa4opt.commands.shapes import shapes
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.workloads.models import Model, read_served

LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 8192}
LLAMA |= {"num_attention_heads": 64, "num_key_value_heads": 8, "torch_dtype": "float16"}


@pytest.fixture
def model(tmp_path):
    def written(keys, encoding="utf-8", **how):
        (tmp_path / "config.json").write_text(json.dumps(keys), encoding=encoding)
        return Model(tmp_path, **how)

    return written


def layers(model):
    """How many layers have each set of features."""
    calls = read_served(model).calls_of([(9, 9)])
    return {each.key.partition("-")[2]: count for each, count in calls.items()}


def test_heads_are_shared_among_gpus_and_kv_heads_are_copied(model):
    assert layers(model(LLAMA, "utf-16", tp=4)) == {"h16kv2d128p16-fp16-causal": 4}
    assert layers(model(LLAMA, "utf-8-sig", tp=16, page_size=1)) == {"h4kv1d128p1-fp16-causal": 4}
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
    assert layers(model(unused)) == {"h64kv8d128p16-fp16-causal": 4}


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
            {"h64kv8d128p16-fp16": 2, "h64kv2d128p16-fp16": 1},
        ),
        ({"model_type": "llava", "text_config": QWEN}, {"h32kv32d128p16-bf16": 2}),
        (
            {"model_type": "voxtral", "text_config": {"model_type": "llama"}},
            {"h32kv8d128p16-bf16": 30},
        ),
        (
            {"model_type": "novel_vl", "auto_map": {"AutoConfig": "a.B"}, "text_config": LLAMA},
            {"h64kv8d128p16-fp16": 4},
        ),
        (
            LLAMA | {"sliding_window": 9, "num_labels": 10**12, "attn_implementation": "a/b"},
            {"h64kv8d128p16-fp16": 4},
        ),
        ({"model_type": "fun_asr_nano", "text_config": LLAMA}, {"h64kv8d128p16-fp16": 4}),
        (
            LLAMA | {"model_type": "novel", "architectures": ["LlamaForCausalLM"]},
            {"h64kv8d128p16-fp16": 4},
        ),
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
    in_fp8 = {"h64kv8d128p16-fp8-causal": 4}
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


def test_an_encoder_has_no_cache_and_never_decodes(model):
    keys = {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 128}
    assert layers(model(keys, fp8_cache=True)) == {
        "h12kv12d64-bf16-noncausal": 1,
        "h12kv12d64w65-bf16-causal-lse": 2,
        "h12kv12d64w64-bf16-causal-lse": 2,
    }
    assert read_served(model(keys)).pools
    embeds = LLAMA | {"is_causal": False}
    assert layers(model(embeds)) == {"h64kv8d128-fp16-noncausal": 4}


def test_a_chunk_is_a_request_of_its_own(model):
    keys = {"model_type": "llama4_text", "num_hidden_layers": 1, "attention_chunk_size": 100}
    (call,) = read_served(model(keys)).calls_of([(1, 100), (1, 101), (150, 230)])
    assert call.requests == ((1, 100), (1, 1), (20, 100), (100, 100), (30, 30))


def test_heads_of_512_are_a_call_for_each_half_of_v(model):
    assert layers(model({"model_type": "gemma4_text", "num_hidden_layers": 6})) == {
        "h8kv4d256w512p16-bf16-causal": 5,
        "h8kv4d512dv256p16-bf16-causal": 2,
    }


def test_layers_that_share_a_cache_still_call(model):
    keys = {"model_type": "gemma3n_text", "num_hidden_layers": 10, "num_kv_shared_layers": 5}
    assert sum(layers(model(keys)).values()) == 10 and read_served(model(keys)).own_caches == 0.5


def test_a_vision_tower_is_read_or_said_to_be_left_out(model):
    tower = {"num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 16}
    keys = {"model_type": "llava", "text_config": LLAMA}
    keys["vision_config"] = tower | {"image_size": 336, "patch_size": 14}
    found = shapes([], model=model(keys, tp=2))
    assert ("1x577-h8kv8d64-fp16-noncausal", 10) in [(s.shape, s.calls) for s in found.covered]
    assert not any("left out" in note for note in found.notes)
    found = shapes([], model=model(keys | {"model_type": "novel_vl"}))
    assert any("(vision_config) is left out" in note for note in found.notes)


def test_gemma_3_s_images_need_more_binaries(model):
    text, tower = {"num_hidden_layers": 1}, {"num_hidden_layers": 1}
    keys = {"model_type": "gemma3", "text_config": text, "vision_config": tower}
    assert {each.key.partition("-")[2] for each in read_served(model(keys)).with_images} == {
        "h8kv4d256w4096p16-bf16-causal-lse",
        "h8kv4d256-bf16-causal-lse",
    }
    assert not read_served(model(text | {"model_type": "gemma3_text"})).with_images


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model_type": "falcon", "num_hidden_layers": 1, "alibi": True}, "it "),
        ({"model_type": "doge", "num_hidden_layers": 1}, "a mask of its own"),
        (
            {"model_type": "gemma", "num_hidden_layers": 1, "use_bidirectional_attention": True},
            "its mask and its `is_causal` disagree",
        ),
    ],
)
def test_a_layer_that_no_shape_describes_is_never_guessed(model, keys, reason):
    found = shapes([], model=model(keys))
    assert not found.covered and all(reason in each.reason for each in found.unsupported)


def test_the_extra_is_named_if_transformers_is_missing(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RunFailed, match="`models` extra"):
        read_served(model(LLAMA))


@pytest.mark.parametrize(
    ("kind", "how", "calls"),
    [
        (
            "deepseek_v3",
            {},
            [
                "h16kv16d192dv128-bf16-causal-lse",
                "h16kv16d192dv128-bf16-noncausal-lse",
                "h16p64-bf16-causal-mla",
            ],
        ),
        ("deepseek_v32", {"scaled_cache": True}, ["h16p64-fp8ds-causal-mla-top2048"]),
        ("glm_moe_dsa", {"fp8_cache": True}, ["h8p64-fp8-causal-mla-top2048"]),
    ],
)
def test_all_the_attention_of_a_latent_model_is_covered(model, kind, how, calls):
    found = shapes([], model=model({"model_type": kind, "num_hidden_layers": 2}, tp=8, **how))
    assert not found.unsupported
    assert sorted({each.shape.partition("-")[2] for each in found.covered}) == calls


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([1], "no model_type"),
        (LLAMA | {"model_type": "bloom"}, "type 'bloom' has no attention, or has it in code"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads"),
        (LLAMA | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        (LLAMA | {"hidden_size": None}, "Transformers refuses it.*hidden_size"),
        (LLAMA | {"per_layer_config": {"3": {"head_dim": -1}}}, "head_dim"),
        (LLAMA | {"per_layer_config": {"3": {"skip": ["rope"]}}}, "skips 'rope'"),
        (LLAMA | {"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "not to FP8: NVFP4"),
        ({"model_type": "novel_vl", "text_config": {}}, "type 'novel_vl'"),
        ({"model_type": "t5"}, "an encoder-decoder"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "over the limit of 100,000"),
        (
            LLAMA | {"layer_types": ["full_attention"]},
            "must be equal to the number of `layer_types`",
        ),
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
