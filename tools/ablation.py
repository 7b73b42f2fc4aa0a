"""Times the tuned kernel with one technique taken out at a time.

    python tools/ablation.py [ROOT] [--only TECHNIQUE]

Writes ROOT/experiments/ablation.json. With --only, it times that one technique on the whole core
suite, and writes ROOT/experiments/ablation-TECHNIQUE.json.
"""

import argparse
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fa4opt.core.errors import RunFailed
from fa4opt.core.records import now, replacing
from fa4opt.core.stats import compare
from fa4opt.device.choice import open_runner
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, config_key
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.suites import CORE_SUITE

Pairs = dict[str, tuple[Config, Config]]

SHAPES = ["b32s1024", "b8s8192", "b32s1024-causal", "b8s8192-causal"]
SHAPES += ["b4s8192h32d64", "b4s8192h8d256-causal"]
ROUNDS = 4
EAGER_MAX: Config = {"lazy_max": False}
# Changes to the tuned config that give the kernel with each technique, and without it.
TECHNIQUES: Pairs = {
    "overlap": (EAGER_MAX, EAGER_MAX | {"overlap": False}),
    "conditional rescale": (EAGER_MAX, EAGER_MAX | {"rescale_threshold": 0}),
    "lazy maximum": ({"early_exps": 0}, EAGER_MAX),
    "adaptive maximum": ({}, {"adaptive_max": False}),
    "early exponentials": ({}, {"early_exps": 0}),
    "ping-pong": ({}, {"pingpong": False}),
    "persistence": ({}, {"persistence": "off"}),
    "tile counter": ({}, {"persistence": "static"}),
    "longest first": ({}, {"tile_order": "linear"}),
    "half diagonal": ({}, {"half_diagonal": False}),
    "multicast": ({}, {"cluster": 1}),
    "three warpgroups": ({}, {"tile_m": 128}),
    "wide blocks": ({}, {"tile_n": 64}),
    "staged output": ({}, {"store_columns": 0}),
    "exp2 emulation": ({"exp_emu_ratio": 0.0625, "exp_emu_degree": 2}, {}),
}
TECHNIQUES |= {f"shift {count}": ({"code_shift": count}, {}) for count in range(1, 8)}


def pairs_for(runner: GpuRunner, workload: Workload, techniques: Pairs = TECHNIQUES) -> Pairs:
    """Those that differ and can run. Their builds are started."""
    kernel, pairs = runner.kernel, {}
    tuned = config_for(kernel, workload, runner.environment.device)
    for name, changes in techniques.items():
        having, lacking = (kernel.canonical(workload, tuned | change) for change in changes)
        if having != lacking and all(kernel.allows(workload, c) for c in (having, lacking)):
            pairs[name] = having, lacking
            for config in pairs[name]:
                runner.builder.submit(kernel, workload, config)
    return pairs


def measure(runner: GpuRunner, workload: Workload, pairs: Pairs) -> dict[str, Any]:
    configs = {config_key(config): config for pair in pairs.values() for config in pair}
    for config in configs.values():
        if failure := runner.gate(workload, config, thorough=False).failure:
            raise RunFailed(f"{config} fails the gate at {workload.key}: {failure}")
    variants = [runner.variant(workload, config) for config in configs.values()]
    timings, place = runner.gpu.time(variants, workload, ROUNDS), list(configs).index
    worth = {
        name: compare(timings, place(config_key(having)), place(config_key(lacking)))
        for name, (having, lacking) in pairs.items()
    }
    print(workload.key, {name: each.gain_pct for name, each in worth.items()}, flush=True)
    return {
        "shape": workload.key,
        "config": config_for(runner.kernel, workload, runner.environment.device),
        "worth": {name: each.model_dump(exclude={"telemetry"}) for name, each in worth.items()},
    }


def main(root: Path, only: str | None = None) -> None:
    shapes, techniques = (CORE_SUITE, {only: TECHNIQUES[only]}) if only else (SHAPES, TECHNIQUES)
    name = f"ablation-{only.replace(' ', '-')}" if only else "ablation"
    with open_runner(Kernel.named("hopper")) as runner:
        planned = {
            workload: pairs_for(runner, workload, techniques)
            for workload in map(parse_workload, shapes)
        }
        rows = [measure(runner, workload, pairs) for workload, pairs in planned.items()]
        report = {"environment": runner.environment, "time": now(), "shapes": rows}
    with replacing(root / "experiments" / f"{name}.json") as draft:
        draft.write_bytes(to_json(report) + b"\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root", nargs="?", type=Path, default=Path())
    parser.add_argument("--only", choices=TECHNIQUES)
    main(**vars(parser.parse_args()))
