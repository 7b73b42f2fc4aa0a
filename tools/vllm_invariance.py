"""Checks that vLLM's batch-invariant mode gives a prompt's answer the same bits in five ways.

It serves the Llama of `tools.vllm_check` on our backend, and on FlashAttention-3 as a control. It
needs a Hopper GPU, and vLLM and fa4opt in one environment: `python -m tools.vllm_invariance`.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.vllm_check import BACKENDS, COUNTED_STEPS, MODES, write_model
from tools.vllm_engine import Engine, prompts

LENGTHS = (20, 100, 517, 1500, 3000, 9000)
LAYERS, NEW, STEP_TOKENS = 4, 48, 2048
# In vLLM 0.26, the RMS norm of a wider model adds in another order once a step has 256 tokens, on
# any backend (https://github.com/vllm-project/vllm/pull/48391). The heads keep their sizes.
HIDDEN = 240
# It leaves a prompt's first chunk 7 tokens, and so moves the end of every later chunk.
NEIGHBOUR = STEP_TOKENS - 7
SETTINGS = {
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 10240,
    "max_num_seqs": 8,
    "max_num_batched_tokens": STEP_TOKENS,
    "enable_prefix_caching": True,
}


def check(engine: Engine, settings: dict[str, Any]) -> dict[str, Any]:
    """For each way, how many of the answers differ in any bit from that of the prompt alone."""
    version = engine.ask("load")
    engine.ask("start", settings)
    *given, neighbour = (each["prompt_token_ids"] for each in prompts([*LENGTHS, NEIGHBOUR]))
    alone, again = [], []
    for prompt in given:
        alone += engine.ask("answers", [prompt], NEW, True)
        again += engine.ask("answers", [prompt], NEW, False)
    answers = {
        "from the prefix cache": again,
        "in one batch": engine.ask("answers", given, NEW, True),
        "behind a neighbour": [engine.ask("answers", [neighbour, p], NEW, True)[1] for p in given],
    }
    ways = {way: [each.logprobs for each in found] for way, found in answers.items()}
    ways["prefilled"] = [engine.ask("prefilled", each.tokens)[-NEW:] for each in alone]
    return {
        "vllm": version,
        "differing": {
            way: sum(these != first.logprobs for these, first in zip(found, alone, strict=True))
            for way, found in ways.items()
        },
        "cached_tokens": [each.cached for each in again],
        "launches": engine.ask("launches", COUNTED_STEPS),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, default="graphs")
    parser.add_argument("--out", type=Path, default=Path("runs/vllm"), help="for results and logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    logs = {name: options.out / f"invariance-{name}.log" for name in BACKENDS}
    engines = {name: Engine(log, {"VLLM_BATCH_INVARIANT": "1"}) for name, log in logs.items()}
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as model, ThreadPoolExecutor() as threads:
        try:
            write_model(Path(model), LAYERS, HIDDEN)
            settings = SETTINGS | MODES[options.mode] | {"model": model}
            started = {
                name: threads.submit(check, engines[name], settings | {"attention_backend": value})
                for name, value in BACKENDS.items()
            }
            found = {name: each.result() for name, each in started.items()}
        finally:
            for engine in engines.values():
                engine.process.kill()
    report = json.dumps({"mode": options.mode} | found, indent=1)
    (options.out / "invariance.json").write_text(report + "\n")
    ours = found["fa4opt"]
    exercised = all(ours["cached_tokens"]) and ours["launches"]["fa4opt"]
    passed = exercised and not ours["launches"]["FA3"] and not any(ours["differing"].values())
    print(report, "passed" if passed else "FAILED", sep="\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
