"""Serves a random Llama in vLLM on our backend, from a bundle, and on FlashAttention-3.

It checks both against float32, counts their launches, and times them in alternating rounds. It
needs an H100, and vLLM and fa4opt in one environment. Run it as `python -m tools.vllm_check`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from fa4opt.core.stats import Samples, compare
from fa4opt.worker.telemetry import Reading, mean_watts
from tools.vllm_engine import VOCABULARY, Engine

BACKENDS = {"fa4opt": "CUSTOM", "FA3": "FLASH_ATTN"}
# With an FP8 cache, a third engine shows what quantizing has changed.
BF16_RUN, UNQUANTIZED = "bf16", {"attention_backend": "FLASH_ATTN", "kv_cache_dtype": "auto"}
MODES: dict[str, dict[str, Any]] = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
    # vLLM's default graphs, whole for decoding and piecewise for the rest, but without Inductor.
    "piecewise": {"compilation_config": {"backend": "eager"}},
}
# A layer has the sizes of Llama 3.2 3B's.
HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD_DIM = 3072, 8192, 24, 8, 128
MOST_TOKENS = 32768
SCORE_GAIN = 1.4  # on Q's and K's weights, so that scores have a deviation of 2
MIXED = (3, 9, 16, 17, 40, 100, 129, 300, 511, 700, 1500, 2500, 5000)
MIXED_NEW, COUNTED_STEPS = 32, 10
# Our mean error may be this many times FA3's: over all tokens, and over one request's few.
OVERALL_LIMIT, REQUEST_LIMIT = 1.2, 2.0
LOAD_SECONDS, FIRST_TOKEN_SECONDS = 1.2, 0.2

Scored = Sequence[tuple[list[int], list[float]]]
Engines = dict[str, Engine]


class Load(NamedTuple):
    lengths: tuple[int, ...]
    new: int  # tokens that each request generates


LOADS = {"long": Load((24000,) * 4, 64), "short": Load((128,) * 32, 64)}


def write_model(
    folder: Path,
    layers: int,
    hidden: int = HIDDEN,
    heads: Sequence[int] = (HEADS, KV_HEADS, HEAD_DIM),
) -> Any:
    """Saves the model in bf16, and returns it in float32 with the same weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.initialization import no_init_weights

    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        head_dim=heads[2],
        vocab_size=VOCABULARY,
        max_position_embeddings=MOST_TOKENS,
        rope_parameters={"rope_type": "default", "rope_theta": 5e5},
    )
    with no_init_weights():
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    model.requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            gain = SCORE_GAIN if "q_proj" in name or "k_proj" in name else 1
            deviation = 1 if "embed" in name else gain * weight.shape[1] ** -0.5
            weight.copy_(deviation * torch.randn(weight.shape))
    model.save_pretrained(folder)
    return model.float().eval()


def settings_of(options: argparse.Namespace, model: Path) -> dict[str, Any]:
    loads = [Load(MIXED, MIXED_NEW), *(LOADS.values() if options.rounds else ())]
    tokens = 1024 + max(sum(load.lengths) + len(load.lengths) * load.new for load in loads)
    return MODES[options.mode] | {
        "model": str(model),
        "skip_tokenizer_init": True,
        "kv_cache_dtype": options.kv_cache_dtype,
        "kv_cache_memory_bytes": tokens * options.layers * KV_HEADS * HEAD_DIM * 4,
        "gpu_memory_utilization": 0.05,  # with the cache's size given, this much must only be free
        "max_model_len": min(tokens - 512, MOST_TOKENS),
        "max_num_seqs": 32,
        "max_num_batched_tokens": 8192,  # as `vllm serve` has on an H100
        "enable_prefix_caching": False,  # a load is repeated, and must be worked out each time
    }


def start(engines: Engines, settings: dict[str, Any]) -> dict[str, Scored]:
    """Starts the engines side by side, and returns what they make of the mixed prompts."""
    for name, engine in engines.items():
        own = UNQUANTIZED if name == BF16_RUN else {"attention_backend": BACKENDS[name]}
        engine.send("start", settings | own)
        engine.send("logprobs", MIXED, MIXED_NEW)
    for engine in engines.values():
        engine.answer()
    return {name: engine.answer() for name, engine in engines.items()}


def errors_of(model: Any, scored: Scored, ahead: int = 0) -> list[list[float]]:
    """Each token's distance from the model's log-probability, if a query sees `ahead` more keys."""
    import torch

    errors = []
    for tokens, logprobs in scored:
        given = torch.tensor(tokens, device=model.device)
        mask = given.new_ones((1, 1, len(given), len(given)), dtype=torch.bool).tril(ahead)
        logits = model(given[None], attention_mask=mask, use_cache=False).logits[0, :-1]
        truth = logits.log_softmax(-1).gather(1, given[1:, None])[:, 0]
        errors.append((truth.cpu() - torch.tensor(logprobs)).abs().tolist())
    return errors


def judged(errors: list[list[float]], rivals: list[list[float]]) -> dict[str, Any]:
    def means(requests: list[list[float]]) -> tuple[float, float]:
        prompt = fmean(error for each in requests for error in each[:-MIXED_NEW])
        return prompt, fmean(error for each in requests for error in each[-MIXED_NEW:])

    overall = max(a / b for a, b in zip(means(errors), means(rivals), strict=True))
    worst = max(fmean(a) / fmean(b) for a, b in zip(errors, rivals, strict=True))
    return {
        "prompt_error": means(errors)[0],
        "decoding_error": means(errors)[1],
        "worst_request_ratio": worst,
        "passed": overall <= OVERALL_LIMIT and worst <= REQUEST_LIMIT,
    }


def accuracy(model: Any, scored: dict[str, Scored]) -> dict[str, Any]:
    """Greedy paths part at a near tie, so each backend is judged on the tokens that it chose."""
    import torch

    model.cuda()
    errors = {name: errors_of(model, each) for name, each in scored.items()}
    errors["wrong_mask"] = errors_of(model, scored["FA3"], ahead=1)
    model.to("meta")
    torch.cuda.empty_cache()
    found: dict[str, Any] = {name: judged(each, errors["FA3"]) for name, each in errors.items()}
    found["prompt_gap_to_FA3"] = prompt_gap(scored["fa4opt"], scored["FA3"])
    if BF16_RUN in scored:
        found["prompt_gap_to_bf16"] = {
            name: prompt_gap(scored[name], scored[BF16_RUN]) for name in BACKENDS
        }
    return found


def prompt_gap(these: Scored, those: Scored) -> dict[str, float]:
    """Between two runs' log-probabilities of the prompts' tokens."""
    gaps = [
        abs(a - b)
        for (_, ours), (_, theirs) in zip(these, those, strict=True)
        for a, b in zip(ours[:-MIXED_NEW], theirs, strict=False)
    ]
    return {"mean": fmean(gaps), "most": max(gaps)}


def warm_up(engines: Engines) -> None:
    for load in LOADS.values():
        for engine in engines.values():
            engine.ask("seconds", *load, 0)


def timed(engine: Engine, load: Load) -> dict[str, float | None]:
    """Energy is the whole card's, from its counter, which is read while the engine works."""
    import pynvml

    pynvml.nvmlInit()
    card, readings = pynvml.nvmlDeviceGetHandleByIndex(0), list[Reading]()
    first = engine.ask("seconds", load.lengths[:1], 1, FIRST_TOKEN_SECONDS)
    engine.send("seconds", *load, LOAD_SECONDS)
    while not engine.answers_within(0.01):
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
        readings.append((time.perf_counter(), millijoules))
    a_token, watts = engine.answer() / (len(load.lengths) * load.new), mean_watts(readings)
    return {"token_s": a_token, "first_token_s": first, "token_j": watts and watts * a_token}


def one_round(engines: Engines, number: int) -> dict[str, Any]:
    order = list(engines)[:: -1 if number % 2 else 1]
    return {
        name: {backend: timed(engines[backend], load) for backend in order}
        for name, load in LOADS.items()
    }


def summary(rounds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each figure's medians, and our gain with its 95% interval."""
    found = {}
    for load in LOADS:
        for figure in rounds[0][load]["FA3"]:
            costs = [tuple(each[load][backend][figure] for each in rounds) for backend in BACKENDS]
            if all(map(all, costs)):
                gain = compare(Samples(ms=tuple(costs)))
                found[f"{load} {figure}"] = dict(zip(BACKENDS, map(median, costs), strict=True)) | {
                    "gain_pct": (gain.low_pct, gain.gain_pct, gain.high_pct)
                }
    return found


def count_launches(engines: Engines) -> dict[str, dict[str, int]]:
    return {name: engine.ask("launches", COUNTED_STEPS) for name, engine in engines.items()}


def check(options: argparse.Namespace, engines: Engines, work: Path) -> bool:
    results: dict[str, Any] = {"mode": options.mode, "layers": options.layers}
    results["kv_cache_dtype"] = options.kv_cache_dtype

    def keep(**found: Any) -> None:
        results.update(found)
        (options.out / f"{options.mode}.json").write_text(json.dumps(results, indent=1) + "\n")
        print(json.dumps({name: each for name, each in found.items() if name != "rounds"}))

    for engine in engines.values():
        engine.send("load")
    model = write_model(work / "model", options.layers)
    if not options.bundle:
        command = ["fa4opt", "bundle", "--model", str(work / "model"), "-o", str(work / "bundle")]
        command += ["--kv-cache-dtype", options.kv_cache_dtype]
        subprocess.run([sys.executable, "-m", *command], check=True)
    (version,) = {engine.answer() for engine in engines.values()}
    scored = start(engines, settings_of(options, work / "model"))
    keep(vllm=version, accuracy=accuracy(model, scored))
    engines = {name: engines[name] for name in BACKENDS}
    if options.rounds:
        warm_up(engines)
    rounds = []
    for number in range(options.rounds):
        rounds.append(one_round(engines, number))
        keep(speed=summary(rounds) if number else {}, rounds=rounds)
    keep(launches=count_launches(engines))  # last, since a profiler slows the launches after it
    found, counts = results["accuracy"], results["launches"]["fa4opt"]
    only_ours = counts["fa4opt"] >= COUNTED_STEPS * options.layers and not counts["FA3"]
    return only_ours and found["fa4opt"]["passed"] and not found["wrong_mask"]["passed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, default="graphs")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6, help="of timing; 0 only checks")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--bundle", type=Path, help="by default, one is built for the model")
    parser.add_argument("--out", type=Path, default=Path("runs/vllm"), help="for results and logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as work:
        variables = {"FA4OPT_BUNDLE": str(options.bundle or Path(work, "bundle"))}
        names = [*BACKENDS, *([BF16_RUN] if options.kv_cache_dtype == "fp8" else [])]
        logs = {name: options.out / f"{options.mode}-{name}.log" for name in names}
        engines = {name: Engine(log, variables) for name, log in logs.items()}
        try:
            passed = check(options, engines, Path(work))
        finally:
            for engine in engines.values():
                engine.process.kill()
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
