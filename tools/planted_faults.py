"""Plants faults in a good config, and tests the top finding of each on the GPU.

    python tools/planted_faults.py [ROOT] [--held-out]

Writes ROOT/traces/faults/*.fa4trace and ROOT/experiments/faults.json, which the tests read.
With --held-out it plants eight others, on which no expected gain was set, and writes only
ROOT/experiments/faults-held-out.json.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from pydantic_core import to_json

from fa4opt.core.records import replacing
from fa4opt.core.stats import compare
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.trace.file import SUFFIX, save_trace
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import parse_workload

ROUNDS = 5  # the gains are many times their noise
UNTIMED = replace(QUICK, rounds=0)
GOOD: Config = {"tile_n": 128, "overlap": True, "rescale_threshold": 8}
GOOD |= {"persistence": "dynamic", "store_columns": 128}
HEAD_64: Config = {"tile_m": 192, "store_columns": 64}
FAULTS: dict[str, tuple[str, Config]] = {
    "one-stage": ("b8s4096", {"kv_stages": 1}),
    "no-persistence": ("b32s1024-causal", {"persistence": "off"}),
    "linear-order": ("b1s8192h4-causal", {"tile_order": "linear"}),
    "heavy-emulation": ("b2s4096h32d64", HEAD_64 | {"exp_emu_ratio": 0.5}),
    "no-overlap": ("b8s4096", {"overlap": False}),
    "long-with-long": ("b1s4096h8-causal", {"persistence": "static"}),
    "narrow-blocks": ("b8s4096", {"tile_n": 64}),
    "unstaged-output": ("b64s512", {"store_columns": 0}),
}
HELD_OUT: dict[str, tuple[str, Config]] = {
    "one-stage": ("b2s8192h32kv8", {"kv_stages": 1}),
    "no-persistence": ("b16s2048h32kv8-causal", {"persistence": "off"}),
    "linear-order": ("b1s4096h6-causal", {"tile_order": "linear"}),
    "heavy-emulation": ("b2s6144h32d64-causal", HEAD_64 | {"exp_emu_ratio": 0.5}),
    "no-overlap": ("b8s3072-fp16", {"overlap": False}),
    "long-with-long": ("b1s8192h6-causal", {"persistence": "static"}),
    "narrow-blocks": ("b4s6144-causal", {"tile_n": 64}),
    "unstaged-output": ("b48s768", {"store_columns": 0}),
}


def main(root: Path, held_out: bool = False) -> None:
    planted, name_of_report = (HELD_OUT, "faults-held-out") if held_out else (FAULTS, "faults")
    kernel = Kernel.named("hopper")
    rows: list[dict[str, object]] = []
    faults = {n: (parse_workload(s), kernel.info.plain | GOOD | c) for n, (s, c) in planted.items()}
    with open_runner(kernel) as runner:
        for workload, config in faults.values():
            runner.builder.submit(kernel, workload, config)
        tops = {}
        for name, (workload, config) in faults.items():
            trace = record_trace(runner, workload, config, UNTIMED if held_out else QUICK)
            if not held_out:
                save_trace(trace, root / "traces" / "faults" / f"{name}{SUFFIX}")
            tops[name] = summarize(trace).findings[0]
            for first in tops[name].suggestions[:1]:  # it builds while the next fault is traced
                runner.builder.submit(kernel, workload, config | first.change)
        for name, (workload, config) in faults.items():
            top = tops[name]
            change = top.suggestions[0].change if top.suggestions else {}
            pair = [runner.variant(workload, each) for each in (config | change, config)]
            timing = compare(runner.gpu.time(pair, workload, ROUNDS))
            expected = top.suggestions[0].expected_pct if top.suggestions else None
            rows.append({"fault": name, "shape": workload.key, "change": change, "timing": timing})
            rows[-1] |= {"finding": f"{top.kind}: {top.cause}", "bound_pct": top.bound_pct}
            rows[-1] |= {"expected_pct": expected}
            print(name, top.kind, top.cause, change, expected, timing.gain_pct, flush=True)
        report = {"environment": runner.environment, "faults": rows}
    with replacing(root / "experiments" / f"{name_of_report}.json") as draft:
        draft.write_bytes(to_json(report, indent=1) + b"\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root", nargs="?", type=Path, default=Path())
    parser.add_argument("--held-out", action="store_true")
    main(**vars(parser.parse_args()))
