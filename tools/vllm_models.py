"""Serves tiny random models of unusual kinds in vLLM on our backend, most from their own bundles.

Each must be as near to Transformers in float32 as Transformers is in bf16, and far from the same
model with a wrong mask. It needs an H100, and vLLM and fa4opt in one environment. Run it as
`python -m tools.vllm_models`.
"""

import argparse
import copy
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tools.vllm_engine import VOCABULARY, Engine, prompts

LENGTHS, NEW = (5, 70, 130, 400), 8
WINDOW, IMAGE_SIDE, PATCH = 96, 64, 8
IMAGE_TOKENS = (IMAGE_SIDE // PATCH) ** 2
NEAR, FAR = 1.5, 3.0  # our error against bf16's, and a wrong mask's against ours
SIZES: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 512}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
IMAGE_WORDS = {"boi_token": "<start>", "eoi_token": "<end>", "image_token": "<image>"}
WORDS = [
    "<pad>",
    "<eos>",
    "<bos>",
    "<unk>",
    *IMAGE_WORDS.values(),
    *("\n" * n for n in range(1, 5)),
]


class Kind(NamedTuple):
    model: Callable[[], Any]
    settings: dict[str, Any]  # vLLM's
    bundled: bool = True  # `--model` can read it


def gemma() -> Any:
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = SIZES | LAYERS | {"num_key_value_heads": 2, "head_dim": 64, "sliding_window": WINDOW}
    vision = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": IMAGE_SIDE, "patch_size": PATCH}
    config = Gemma3Config(
        text_config=text | {"query_pre_attn_scalar": 16},
        vision_config=vision | {"vision_use_head": False},
        mm_tokens_per_image=IMAGE_TOKENS,
        **{f"{name}_index": WORDS.index(word) for name, word in IMAGE_WORDS.items()},
    )
    return Gemma3ForConditionalGeneration(config)


def wide() -> Any:
    from transformers import Gemma4ForCausalLM, Gemma4TextConfig

    heads = {"num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512}
    rest = {"sliding_window": WINDOW, "hidden_size_per_layer_input": 0}
    model = Gemma4ForCausalLM(Gemma4TextConfig(**SIZES, **LAYERS, **heads, **rest))
    for name, weight in model.named_parameters():
        if "q_norm" in name:  # nothing else scales its scores
            weight.data.fill_(1 / 8)
    return model


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES, num_key_value_heads=2))


def alibi() -> Any:
    from transformers import BloomConfig, BloomForCausalLM

    return BloomForCausalLM(BloomConfig(vocab_size=VOCABULARY, hidden_size=256, n_head=4))


def encoder() -> Any:
    from transformers import ModernBertConfig, ModernBertModel

    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    return ModernBertModel(ModernBertConfig(**SIZES, **LAYERS, **ids, local_attention=WINDOW))


def hybrid() -> Any:
    from transformers import JambaConfig, JambaForCausalLM

    layers = {"attn_layer_period": 2, "attn_layer_offset": 1}
    experts = {"num_experts": 1, "num_experts_per_tok": 1}
    return JambaForCausalLM(JambaConfig(**SIZES, **layers, **experts, num_key_value_heads=1))


_NO_TEXT = {"skip_tokenizer_init": True}
KINDS = {
    "gemma3": Kind(
        gemma, {"limit_mm_per_prompt": {"image": 2}, "mm_encoder_attn_backend": "TORCH_SDPA"}
    ),
    "encoder": Kind(encoder, {"runner": "pooling", "enforce_eager": True}),
    "hybrid": Kind(hybrid, _NO_TEXT),
    "alibi": Kind(alibi, _NO_TEXT, bundled=False),
    "gemma4": Kind(wide, _NO_TEXT),
    "fp8-under-fp16": Kind(llama, _NO_TEXT | {"dtype": "float16", "kv_cache_dtype": "fp8"}),
}


def write_model(name: str, folder: Path) -> Any:
    """Saves the model in bf16, and returns it in float32 with the same weights."""
    import torch
    from safetensors.torch import load, save_file

    torch.manual_seed(0)
    model = KINDS[name].model().eval().requires_grad_(False)
    for title, weight in model.named_parameters():
        if weight.ndim == 2 and not title.endswith("A_log"):
            gain = 2 if name == "hybrid" and "self_attn" in title else 1  # it has one such layer
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
        weight.copy_(weight.bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    # Transformers no longer writes the name under which vLLM 0.26 looks for a tower's weights.
    weights = load((file := folder / "model.safetensors").read_bytes())
    rename = partial(re.sub, r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    save_file({rename(title): each for title, each in weights.items()}, file, {"format": "pt"})
    return model


def write_processor(folder: Path, with_images: bool) -> Any:
    from tokenizers import Tokenizer, models
    from transformers import Gemma3ImageProcessor, Gemma3Processor, PreTrainedTokenizerFast

    words = [*WORDS, *map(str, range(len(WORDS), VOCABULARY))]
    table = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    table.add_tokens([word for word in WORDS if word.isspace()])
    usual = {f"{word[1:-1]}_token": word for word in WORDS[:4]}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=table, extra_special_tokens=IMAGE_WORDS, **usual
    )
    if not with_images:
        return tokenizer.save_pretrained(folder)
    images = Gemma3ImageProcessor(size={"height": IMAGE_SIDE, "width": IMAGE_SIDE})
    processor = Gemma3Processor(images, tokenizer, image_seq_length=IMAGE_TOKENS)
    processor.save_pretrained(folder)
    return processor


def requests_of(name: str) -> list[dict[str, Any]]:
    """For Gemma, the first has no image, and the last has two."""
    import numpy as np
    from PIL import Image

    chance, requests = np.random.default_rng(0), []
    for prompt, count in zip(prompts(LENGTHS), (0, 1, 1, 2), strict=True):
        tokens = [max(token, len(WORDS)) for token in prompt["prompt_token_ids"]]
        request: dict[str, Any] = {"prompt_token_ids": tokens}
        if name == "gemma3" and count:
            for place in (len(tokens) - 20, 9)[:count]:
                tokens[place] = WORDS.index(IMAGE_WORDS["boi_token"])
            pixels = chance.integers(256, size=(count, IMAGE_SIDE, IMAGE_SIDE, 3), dtype=np.uint8)
            request["multi_modal_data"] = {"image": list(map(Image.fromarray, pixels))}
        requests.append(request)
    return requests


def _without_alibi(_: Any, given: Any, named: dict[str, Any]) -> Any:
    return given, named | {"alibi": 0 * named["alibi"]}


def reference(model: Any, tokens: list[int], pixels: Any, wrong: bool) -> Any:
    """Log-probabilities, or an encoder's unit vectors. The wrong mask is only causal where the
    right one shows more, and else shows every key, or has no ALiBi."""
    import torch

    given = torch.tensor([tokens])
    causal = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).tril()
    if not model.can_generate():
        states = model(given, attention_mask=causal if wrong else None)[0][0]
        return torch.nn.functional.normalize(states.float(), dim=-1)
    more: dict[str, Any] = {}
    if pixels is not None:
        in_image = given == WORDS.index(IMAGE_WORDS["image_token"])
        more = {"pixel_values": pixels.to(model.dtype), "token_type_ids": in_image * int(not wrong)}
    elif wrong and model.config.model_type == "bloom":
        model = copy.deepcopy(model)
        for block in model.transformer.h:
            block.register_forward_pre_hook(_without_alibi, with_kwargs=True)
    elif wrong:
        more = {"attention_mask": torch.ones_like(causal)}
    logits = model(given, use_cache=False, **more).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, given[0, 1:, None])[:, 0]


def in_bf16(model: Any, fp8_cache: bool) -> Any:
    """With an FP8 cache, Q, K and V are rounded to e4m3, as vLLM rounds them."""
    import torch
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def rounding(module: Any, q: Any, k: Any, v: Any, *more: Any, **named: Any) -> Any:
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (q, k, v))
        return sdpa_attention_forward(module, *rounded, *more, **named)

    model = copy.deepcopy(model).bfloat16()
    if fp8_cache:
        AttentionInterface.register("rounding", rounding)
        model.set_attn_implementation("rounding")
    return model


def errors_of(model: Any, answers: Any, images: list[Any], fp8_cache: bool) -> dict[str, float]:
    """The mean distance from float32 of ours, of bf16's and of a wrong mask's."""
    import torch

    def results(which: Any, wrong: bool = False) -> Any:
        pairs = zip(answers, images, strict=True)
        return torch.cat([reference(which, each[0], pixels, wrong) for each, pixels in pairs])

    truth, found = results(model), {"fa4opt": torch.cat([torch.tensor(a[1]) for a in answers])}
    found |= {"wrong_mask": results(model, True), "bf16": results(in_bf16(model, fp8_cache))}
    return {name: (each - truth).abs().mean().item() for name, each in found.items()}


def check(name: str, options: argparse.Namespace, work: Path) -> dict[str, Any]:
    folder, bundle = work / name, options.bundle or work / f"{name}-bundle"
    cache = KINDS[name].settings.get("kv_cache_dtype", "auto")
    bundled = KINDS[name].bundled
    engine = Engine(options.out / f"{name}.log", {"FA4OPT_BUNDLE": str(bundle)} if bundled else {})
    try:
        engine.send("load")
        model, requests = write_model(name, folder), requests_of(name)
        images: list[Any] = [each.get("multi_modal_data") for each in requests]
        processor = write_processor(folder, any(images))
        if any(images):
            to_pixels = processor.image_processor
            images = [x and to_pixels(x["image"], return_tensors="pt").pixel_values for x in images]
        if bundled and not options.bundle:
            command = ["fa4opt", "bundle", "--model", str(folder), "-o", str(bundle)]
            subprocess.run([sys.executable, "-m", *command, "--kv-cache-dtype", cache], check=True)
        found = {"model": name, "vllm": engine.answer()}
        settings = {"model": str(folder), "attention_backend": "CUSTOM", "max_model_len": 1024}
        settings |= {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02}
        settings |= {"max_num_seqs": 4, "enable_prefix_caching": False, "dtype": "bfloat16"}
        settings["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        found["page_size"] = engine.ask("start", settings | KINDS[name].settings)
        answers = engine.ask(*(("scored", NEW) if model.can_generate() else ("encoded",)), requests)
    finally:
        engine.process.kill()
    errors = errors_of(model, answers, images, cache == "fp8")
    passed = errors["fa4opt"] <= min(NEAR * errors["bf16"], errors["wrong_mask"] / FAR)
    return found | {"errors": errors, "passed": passed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=KINDS, action="append", help="by default, all")
    parser.add_argument("--bundle", type=Path, help="by default, one is built for each model")
    parser.add_argument("--out", type=Path, default=Path("runs/vllm"), help="for logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    passed = True
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as work:
        for name in options.model or KINDS:
            print(json.dumps(found := check(name, options, Path(work))), flush=True)
            passed &= found["passed"]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
