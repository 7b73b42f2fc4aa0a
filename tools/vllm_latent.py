"""Serves a tiny random DeepSeek-V3 in vLLM under CUDA graphs, on our backend and on FlashMLA's.

It checks both against float32, counts their launches, and times them in alternating rounds. It
needs an H100, and vLLM and fa4opt in one environment. Run it as `python -m tools.vllm_latent`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from fa4opt.core.stats import Samples, compare
from tools.vllm_check import COUNTED_STEPS, MIXED, MIXED_NEW, MODES, Load, Scored, judged
from tools.vllm_engine import VOCABULARY, Engine

OURS, THEIRS = "fa4opt", "FlashMLA"
LAYERS, HEADS, TOP_K = 4, 16, 512  # a GPU has that many heads under TP 8
LOADS = {"long": Load((8000,) * 16, 64), "short": Load((128,) * 32, 64)}
LOAD_SECONDS, SCORE_GAIN = 0.3, 2.0


def write_model(folder: Path, sparse: bool) -> Any:
    """Saves the model in bf16, and returns it in float32 with the same weights."""
    import torch
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 2048, "q_lora_rank": 384}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "vocab_size": VOCABULARY}
    sizes |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": LAYERS}
    sizes |= {"index_topk": TOP_K, "index_n_heads": 32, "index_head_dim": 128} if sparse else {}
    config = DeepseekV3Config(**sizes, max_position_embeddings=16384)
    model = DeepseekV3ForCausalLM(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            gain = SCORE_GAIN if "q_b_proj" in name else 1
            weight.normal_(0, 1 if "embed" in name else gain * weight.shape[1] ** -0.5)
            weight.copy_(weight.bfloat16())
    weights = {name: each.bfloat16() for name, each in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)
    return model


def choose_recent_keys() -> None:
    """vLLM's indexer needs DeepGEMM. With the latest keys chosen, the truth is a window."""
    import torch
    from vllm.model_executor.models import deepseek_v2

    class Recent(torch.nn.Module):
        topk_tokens = TOP_K

        def __init__(self, *given: Any, **named: Any) -> None:
            super().__init__()
            (self.topk_indices_buffer,) = filter(torch.is_tensor, (*given, *named.values()))

        def forward(self, hidden: Any, latent: Any, positions: Any, rotary: Any) -> Any:
            keys = positions[:, None] - torch.arange(TOP_K, device=positions.device)
            self.topk_indices_buffer[: len(keys)] = keys.clamp(min=-1)
            return self.topk_indices_buffer

    deepseek_v2.Indexer = Recent


def settings_of(options: argparse.Namespace, model: Path, backend: str) -> dict[str, Any]:
    loads = [Load(MIXED, MIXED_NEW), *(LOADS.values() if options.rounds else ())]
    tokens = 4096 + max(sum(load.lengths) + len(load.lengths) * load.new for load in loads)
    theirs = "FLASHMLA_SPARSE" if options.sparse else "FLASHMLA"
    return MODES["graphs"] | {
        "model": str(model),
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "attention_backend": "CUSTOM" if backend == OURS else theirs,
        "kv_cache_dtype": options.kv_cache_dtype,
        "kv_cache_memory_bytes": tokens * LAYERS * 576 * 2,
        "gpu_memory_utilization": 0.05,  # with the cache's size given, this much must only be free
        "max_model_len": 8192,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 4096,  # so that long prompts have a context
        "enable_prefix_caching": False,
    }


def errors_of(model: Any, scored: Scored, window: int, ahead: int = 0) -> list[list[float]]:
    """Each token's distance from the model's log-probability, if a query sees `ahead` more keys."""
    import torch

    errors = []
    for tokens, logprobs in scored:
        given = torch.tensor(tokens, device=model.device)
        mask = given.new_ones((1, 1, len(given), len(given)), dtype=torch.bool)
        mask = mask.tril(ahead).triu(1 - (window or len(given)))
        logits = model(given[None], attention_mask=mask, use_cache=False).logits[0, :-1]
        truth = logits.log_softmax(-1).gather(1, given[1:, None])[:, 0]
        errors.append((truth.cpu() - torch.tensor(logprobs)).abs().tolist())
    return errors


def accuracy(model: Any, scored: dict[str, Scored], window: int) -> dict[str, Any]:
    model.cuda()
    errors = {name: errors_of(model, each, window) for name, each in scored.items()}
    errors["wrong_mask"] = errors_of(model, scored[THEIRS], window, ahead=1)
    return {name: judged(each, errors[THEIRS]) for name, each in errors.items()}


def tokens_a_second(engines: dict[str, Engine], rounds: int) -> dict[str, Any]:
    """Of the tokens that are generated, over the time of the prompts too."""
    found: dict[str, Any] = {}
    for name, load in LOADS.items():
        seconds: dict[str, list[float]] = {backend: [] for backend in engines}
        for number in range(rounds + 1):  # the first warms up
            for backend in list(engines)[:: -1 if number % 2 else 1]:
                seconds[backend].append(
                    engines[backend].ask("seconds", *load, number and LOAD_SECONDS)
                )
        tokens = len(load.lengths) * load.new
        timed = {backend: tuple(each[1:]) for backend, each in seconds.items()}
        gain = compare(Samples(ms=(timed[OURS], timed[THEIRS])))
        found[name] = {"gain_pct": (gain.low_pct, gain.gain_pct, gain.high_pct)} | {
            backend: round(tokens / median(each)) for backend, each in timed.items()
        }
    return found


def check(options: argparse.Namespace, engines: dict[str, Engine], work: Path) -> bool:
    results: dict[str, Any] = {"sparse": options.sparse, "kv_cache_dtype": options.kv_cache_dtype}

    def keep(**found: Any) -> None:
        results.update(found)
        (options.out / "latent.json").write_text(json.dumps(results, indent=1) + "\n")
        print(json.dumps(found))

    for engine in engines.values():
        engine.send("load")
    model = write_model(work, options.sparse)
    (version,) = {engine.answer() for engine in engines.values()}
    for backend, engine in engines.items():
        if options.sparse:
            engine.ask("run", choose_recent_keys)
        engine.send("start", settings_of(options, work, backend))
        engine.send("logprobs", MIXED, MIXED_NEW)
    scored = {name: (engine.answer(), engine.answer())[1] for name, engine in engines.items()}
    keep(vllm=version, accuracy=accuracy(model, scored, TOP_K if options.sparse else 0))
    if options.rounds:
        keep(tokens_a_second=tokens_a_second(engines, options.rounds))
    keep(launches=engines[OURS].ask("launches", COUNTED_STEPS))
    found, counts = results["accuracy"], results["launches"]
    only_ours = counts["latent"] >= (COUNTED_STEPS - 1) * LAYERS and not counts["FA3"]
    return only_ours and found[OURS]["passed"] and not found["wrong_mask"]["passed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sparse", action="store_true", help="each query chooses its latest keys")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8", "fp8_ds_mla"), default="auto")
    parser.add_argument("--rounds", type=int, default=6, help="at least 2; 0 only checks")
    parser.add_argument("--out", type=Path, default=Path("runs/vllm"), help="for results and logs")
    options = parser.parse_args()
    if options.rounds == 1:
        parser.error("one round gives no interval")
    options.out.mkdir(parents=True, exist_ok=True)
    engines = {name: Engine(options.out / f"latent-{name}.log", {}) for name in (OURS, THEIRS)}
    try:
        with tempfile.TemporaryDirectory(prefix="fa4opt-") as work:
            passed = check(options, engines, Path(work))
    finally:
        for engine in engines.values():
            engine.process.kill()
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
