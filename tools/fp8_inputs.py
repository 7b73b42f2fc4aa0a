"""Captures Q, K and V of SmolLM2-135M-Instruct for `tools/fp8_study.py`. It needs no GPU.

python tools/fp8_inputs.py /usr/share/common-licenses/GPL-3 smollm2.safetensors

The file is one attention call, whose four KV heads come from four layers spread over the model.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096
KV_HEAD_OF_LAYER = {3: 0, 11: 1, 19: 2, 27: 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"of at least {TOKENS} tokens")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    kept: list[tuple[torch.Tensor, ...]] = []

    def attend(layer: Any, q: Any, k: Any, v: Any, *_: Any, **__: Any) -> tuple[Any, None]:
        if (head := KV_HEAD_OF_LAYER.get(layer.layer_idx)) is not None:
            kept.append(tuple(each.chunk(k.shape[1], 1)[head] for each in (q, k, v)))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("capture", attend)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="capture")
    tokens = AutoTokenizer.from_pretrained(MODEL)(options.text.read_text("utf-8"))["input_ids"]
    if len(tokens) < TOKENS:
        parser.error(f"{options.text} has only {len(tokens)} tokens")
    with torch.no_grad():
        model(torch.tensor([tokens[:TOKENS]]), use_cache=False)
    tensors = (torch.cat(parts, 1).transpose(1, 2) for parts in zip(*kept, strict=True))
    named = {name: each.bfloat16().contiguous() for name, each in zip("qkv", tensors, strict=True)}
    save_file(named, options.out, {"causal": "true"})


if __name__ == "__main__":
    main()
