"""Gates the binaries of the older CuTe DSL, which the engines pin, and times them beside today's.

    python -m tools.older_compiler gate OUT.json        where the older one is installed
    python -m tools.older_compiler time OUT.json PATH   PATH is a PYTHONPATH that has the older one

Both compilers' binaries take turns in the same rounds. Results are added to the file.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from fa4opt.build.builder import Builder
from fa4opt.build.toolchain import DSL_VERSION, TOOLCHAIN, toolchain_name
from fa4opt.core.cards import SM90
from fa4opt.core.stats import compare
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.knobs import Config
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.suites import VARIANTS, read_suite

GATED = {
    "hopper": "b8s4096-causal",
    "serving": "1x512over2048+8x1over4096-h32kv8w1024p16-sinks-softcap50",
    "fp8": "1x512over2048+8x1over4096-h32kv8p16-fp8kv",
    "latent": "8x1over4096-h8p64-fp8ds-mla-top2048",
    "backward": "b2s2048-causal-bwd",
    "variant": "variants",
    "variant_backward": "variants-backward",
    "upstream": "b2s2048-causal",
    "upstream_backward": "b2s2048-causal-bwd",
}
SUITES, ROUNDS = ("core", "serving"), 6
DOCUMENTS = list(VARIANTS).index("documents")  # the row of a suite of variants that is gated

Case = tuple[Kernel, Workload, Config]


def gated(names: list[str]) -> Iterator[Case]:
    for name in names:
        kernel, shape = Kernel.named(name), GATED[name]
        is_suite = shape.startswith("variants")
        workload = read_suite(shape).workloads[DOCUMENTS] if is_suite else parse_workload(shape)
        yield kernel, workload, config_for(kernel, workload)


def timed(suite: str) -> Iterator[Case]:
    for each in read_suite(suite).workloads:
        yield (kernel := kernel_for([each], SM90.name)), each, config_for(kernel, each)


def keep(out: Path, **found: Any) -> None:
    earlier = json.loads(out.read_text()) if out.exists() else {}
    out.write_text(json.dumps(earlier | found, indent=1) + "\n")


def gate(out: Path, names: list[str]) -> bool:
    cases, failures = list(gated(names)), {}
    with open_runner(cases[0][0]) as first:
        about = {"device": first.environment.device, "toolchain": TOOLCHAIN}
        for kernel, workload, config in cases:
            first.builder.submit(kernel, workload, config)
            first.with_kernel(kernel).prepare_gate(workload, config)
        for kernel, workload, config in cases:
            failure = first.with_kernel(kernel).gate(workload, config, thorough=True).failure
            failures[name := f"{kernel.info.name} {workload.key}"] = failure
            print(f"{name}: {failure or 'passed'}", flush=True)
            keep(out, gate=about | {"failures": failures})
    return not any(failures.values())


def print_builds() -> None:
    with Builder(SM90.name) as builder:
        started = {case[1].key: builder.submit(*case) for s in SUITES for case in timed(s)}
        built = {key: each.result() for key, each in started.items()}
    found = {key: (str(each.library), each.manifest.code_sha256) for key, each in built.items()}
    print(json.dumps([TOOLCHAIN, found]))


def time_both(out: Path, path: str) -> None:
    command = [sys.executable, "-m", "tools.older_compiler", "builds"]
    older, builds = json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    )
    if toolchain_name(DSL_VERSION) != TOOLCHAIN or older == TOOLCHAIN:
        sys.exit(f"this process has {TOOLCHAIN}, and PATH has {older}")
    suites = {suite: list(timed(suite)) for suite in SUITES}
    with open_runner(suites[SUITES[0]][0][0]) as first:
        for suite, cases in suites.items():
            rows: list[dict[str, Any]] = []
            for kernel, workload, config in cases:
                library, code = builds[workload.key]
                runner, row = first.with_kernel(kernel), {"shape": workload.key, "speed": 1.0}
                if (
                    code
                    != runner.builder.build(runner.kernel, workload, config).manifest.code_sha256
                ):
                    ours = runner.variant(workload, config)
                    both = [ours.but(library=Path(library)), ours]
                    found = compare(runner.gpu.time(both, workload, ROUNDS, "short"))
                    row |= {"speed": found.speedup, **found.model_dump(exclude={"telemetry"})}
                rows.append(row)
                print(f"{workload.key}: {row['speed']:.3f}", flush=True)
            about = {"device": first.environment.device, "candidate": older, "reference": TOOLCHAIN}
            mean = geometric_mean(row["speed"] for row in rows)
            keep(out, **{suite: about | {"mean": mean, "rows": rows}})
            print(f"{suite}: {older} is {mean:.3f}x as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    gating, timing = steps.add_parser("gate"), steps.add_parser("time")
    steps.add_parser("builds", help="list this compiler's binaries for the suites")
    for step in (gating, timing):
        step.add_argument("out", type=Path)
    gating.add_argument("--kernel", choices=GATED, action="append", help="by default, all")
    timing.add_argument("path")
    options = parser.parse_args()
    if options.step == "gate":
        sys.exit(not gate(options.out, options.kernel or list(GATED)))
    print_builds() if options.step == "builds" else time_both(options.out, options.path)


if __name__ == "__main__":
    main()
