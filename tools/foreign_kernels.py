"""Traces kernels of other people's on the GPU, and holds each against Nsight Compute.

    python tools/foreign_kernels.py [ROOT] [--only NAME ...]

Writes ROOT/experiments/foreign.json, and keeps the rows there that it does not measure again.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from fa4opt.commands import tracing
from fa4opt.core.records import replacing
from fa4opt.trace.capture import Choice
from fa4opt.trace.model import Trace
from fa4opt.trace.record import Options
from fa4opt.trace.summary import summarize

HERE = Path(__file__).parent
SHAPE = "b4s4096"
OPTIONS = Options(max_overhead_pct=3, max_events=100_000, rounds=6)
# Which launch of each of foreign_programs.py's programs is traced, and its shape if it has one.
PROGRAMS: dict[str, tuple[Choice, str | None]] = {
    "fa3_forward": (Choice("FlashAttnFwdSm90", limit=1), f"{SHAPE}-causal"),
    "fa4_backward": (Choice("BackwardSm90", limit=1), None),
    "cudnn_backward": (Choice("bprop", limit=1), None),
    "cudnn_decode": (Choice("sdpa|fmha|flash", limit=1), "32x1over2048-h32kv8d128"),
    "flex": (Choice("triton_tem", limit=1), SHAPE),
    "gemm": (Choice("nvjet|gemm", limit=1), None),
    "vllm_decode": (Choice("FlashAttnFwdSm90", limit=1, in_graphs=True), "16x1over3001-h32kv8p16"),
    "fp8_gemm": (Choice("nvjet|gemm", limit=1), None),
    "flex_backward": (Choice("triton_tem.*backward", limit=1), None),
    "flashinfer_decode": (Choice("PagedKVCache", limit=1), None),
    "streaming": (Choice("[sS]oft[mM]ax", limit=1), None),
    "efficient": (Choice("fmha_cutlass", limit=1), SHAPE),
    "mla_prefill": (Choice("sparse_attn_fwd", limit=1), None),
    "mla_decode": (Choice("splitkv_mla_kernel", limit=1), None),
}
NAMES = ("cudnn_forward", "triton", *PROGRAMS)


def measure(name: str, output: Path) -> Trace:
    asked: dict[str, Any] = {"output": output, "options": OPTIONS, "counters": True}
    if name == "triton":
        example = str(HERE.parent / "examples" / "triton")
        return tracing.trace(SHAPE, kernel=example, device="cuda", **asked).trace
    if name == "cudnn_forward":
        return tracing.trace_launches(peer="cudnn", shape=SHAPE, **asked).traces[0]
    choice, shape = PROGRAMS[name]
    command = [sys.executable, str(HERE / "foreign_programs.py"), name]
    return tracing.trace_launches(command, choice=choice, shape=shape, **asked).traces[0]


def row(trace: Trace) -> dict[str, Any]:
    summary = summarize(trace)
    kept = summary.model_dump(include={"kernel", "shape", "level", "ms", "time", "tensor_pct"})
    return kept | {
        "environment": trace.header.environment,
        "iterations": {lane.name: lane.iterations for lane in summary.roles},
        "counters": summary.counters,
        "top_finding": summary.findings[0].model_dump(include={"kind", "cause", "bound_pct"}),
        "warnings": summary.warnings,
        "fidelity": summary.fidelity,
    }


def main(root: Path, only: Sequence[str] = NAMES) -> None:
    report = root / "experiments" / "foreign.json"
    rows = json.loads(report.read_bytes()) if report.exists() else {}
    for name in only:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = row(measure(name, Path(folder, "trace")))
        print(name, to_json(rows[name]).decode(), flush=True)
        with replacing(report) as draft:
            draft.write_bytes(to_json(rows, indent=1) + b"\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root", nargs="?", type=Path, default=Path())
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    main(**vars(parser.parse_args()))
