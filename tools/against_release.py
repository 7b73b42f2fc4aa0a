"""Times the shipped dense configs beside those of release 0.1.0, which compile to its binaries.

    python tools/against_release.py [ROOT]

Writes ROOT/experiments/against-release.json.
"""

import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from pydantic_core import to_json

from fa4opt.core.errors import RunFailed
from fa4opt.core.records import now, replacing
from fa4opt.core.stats import compare
from fa4opt.device.choice import open_runner
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime.tuned import Store, config_for
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.lists import CORE_SUITE

RELEASED = Path(__file__).parent.parent / "tests" / "released" / "0.1.0" / "shipped.json"
ROUNDS = 8


def measure(runner: GpuRunner, workload: Workload, pair: list[Config]) -> dict[str, Any]:
    variants = [runner.variant(workload, config) for config in pair]
    timing = compare(runner.gpu.time(variants, workload, ROUNDS))
    print(f"{workload.key} {timing.gain_pct:+.2f}%", flush=True)
    today, released = (runner.identity(workload, config) for config in pair)
    return {"shape": workload.key, "identity": today, "released": released, "timing": timing}


def main(root: Path) -> None:
    released = {entry.shape: entry.config for entry in Store.read(RELEASED).entries}
    with open_runner(kernel := Kernel.named("hopper")) as runner:
        device = runner.environment.device
        pairs = {
            each: [config_for(kernel, each, device), kernel.complete(released[each.key])]
            for each in map(parse_workload, CORE_SUITE)
        }
        for workload, pair in pairs.items():
            for config in pair:
                runner.builder.submit(kernel, workload, config)
        for workload, (today, _) in pairs.items():
            if failure := runner.gate(workload, today, thorough=False).failure:
                raise RunFailed(f"the kernel fails the gate at {workload.key}: {failure}")
        rows = [measure(runner, workload, pair) for workload, pair in pairs.items()]
        mean = round(geometric_mean(row["timing"].speedup for row in rows), 4)
        report = {"environment": runner.environment, "time": now(), "geomean_speedup": mean}
    print(f"geometric mean {mean}x")
    with replacing(root / "experiments" / "against-release.json") as draft:
        draft.write_bytes(to_json(report | {"rows": rows}) + b"\n")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
