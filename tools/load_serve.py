"""Bundles a load that `load_study.py` has tuned, and serves some of its requests in vLLM.

    python -m tools.load_serve CONFIG TRAFFIC OUT

The model is a small Llama with random weights and CONFIG's heads. Its log-probabilities are checked
against float32 beside FA3's, and the steps that the engine ran are looked up in the bundle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fa4opt.kernel import Kernel
from fa4opt.runtime import bundle, tuned
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.models import Model
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.traffic import read_traffic
from tools import vllm_check as check
from tools.vllm_engine import Engine

LAYERS, REQUESTS = 2, 24
LONGEST = 8192  # of the prompts that are served, since the reference holds all their scores


def serve(options: argparse.Namespace, engines: check.Engines, work: Path) -> dict[str, Any]:
    for engine in engines.values():
        engine.send("load")
    command = ["bundle", "--model", options.config, "--tp", options.tp, "-o", work / "bundle"]
    command += ["--traffic", options.traffic, "--jobs", options.jobs]
    variables = os.environ | {"FA4OPT_TUNED": str(options.out / "tuned.json")}
    building = subprocess.Popen([sys.executable, "-m", "fa4opt", *map(str, command)], env=variables)
    layer = read_mix([], model=Model(options.config, options.tp)).workloads[0]
    assert isinstance(layer, Batch)
    heads = layer.heads, layer.kv_heads, layer.head_dim
    model = check.write_model(work / "model", LAYERS, 32 * layer.heads, heads)
    if building.wait():
        raise SystemExit("the bundle was not built")

    lengths = [n for n in read_traffic(options.traffic).tokens_in if n <= LONGEST][-REQUESTS:]
    tokens = sum(lengths) + (len(lengths) + 32) * (check.MIXED_NEW + 16)
    settings = check.MODES["graphs"] | {
        "model": str(work / "model"),
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": tokens * LAYERS * layer.kv_heads * layer.head_dim * 4,
        "gpu_memory_utilization": 0.05,
        "max_model_len": LONGEST + 2 * check.MIXED_NEW,
        "max_num_seqs": 32,
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": False,
    }
    (version,) = {engine.answer() for engine in engines.values()}
    for name, engine in engines.items():
        engine.send("start", settings | {"attention_backend": check.BACKENDS[name]})
        engine.send("logprobs", lengths, check.MIXED_NEW)
    for engine in engines.values():
        engine.answer()
    accuracy = check.accuracy(model, {name: engine.answer() for name, engine in engines.items()})
    print(json.dumps(accuracy), flush=True)
    launches = engines["fa4opt"].ask("launches", check.COUNTED_STEPS)
    engines["fa4opt"].ask("write_recording")
    return {"vllm": version, "requests": len(lengths), "accuracy": accuracy, "launches": launches}


def tuned_share(recording: Path, file: Path, own: Path) -> float:
    """The part of the recorded steps' time that gets one of the search's own configs."""
    kernel, saved = Kernel.here("serving"), tuned.entries_in(own)
    device = saved[0].device if saved else None
    return sum(
        each.share
        for each in read_mix([], [recording]).coverage().covered
        if tuned.choose(kernel, parse_workload(each.shape), device, file)[1] in saved
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config", "traffic", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        work = Path(folder)
        ours = {"FA4OPT_BUNDLE": f"{work}/bundle", "FA4OPT_RECORD": f"{work}/batches.csv"}
        engines = {name: Engine(options.out / f"{name}.log", ours) for name in check.BACKENDS}
        try:
            found = serve(options, engines, work)
        finally:
            for engine in engines.values():
                engine.process.kill()
        print(json.dumps(found), flush=True)
        files = work / "bundle" / bundle.TUNED, options.out / "tuned.json"
        found["tuned_share"] = round(tuned_share(work / "batches.csv", *files), 3)
    (options.out / "served.json").write_text(json.dumps(found, indent=1) + "\n")
    right = found["accuracy"]["fa4opt"]["passed"] and not found["accuracy"]["wrong_mask"]["passed"]
    only_ours = found["launches"]["fa4opt"] and not found["launches"]["FA3"]
    sys.exit(not (right and only_ours and found["tuned_share"]))


if __name__ == "__main__":
    main()
