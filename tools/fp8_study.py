"""Measures FP8's speed and error beside bf16 and the peers, for the docs. It needs an H100.

python -m tools.fp8_study speed lengths tradeoff --inputs smollm2.safetensors

`tools/fp8_inputs.py` captures those inputs, and `tools/fp8_chart.py` draws the results.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file

from fa4opt.build.builder import Builder
from fa4opt.commands.benchmarking import OURS
from fa4opt.core.errors import RunFailed
from fa4opt.core.stats import tflops
from fa4opt.device.card_lock import CardLock
from fa4opt.flash import hadamard
from fa4opt.kernel import kernel_for
from fa4opt.runtime import tuned
from fa4opt.runtime.loader import bind_artifact
from fa4opt.worker.gate import poison, run_case
from fa4opt.worker.peers import MODES
from fa4opt.worker.peers.choice import choose
from fa4opt.worker.rotation import Rotation
from fa4opt.worker.telemetry import Monitor
from fa4opt.worker.timing import time_paired
from fa4opt.workloads.cases import AttentionCase
from fa4opt.workloads.dense import Shape, parse_shape
from fa4opt.workloads.error_measures import error_share
from fa4opt.workloads.families import FP8_PEERS
from fa4opt.workloads.suites import CORE_SUITE

ROOT = Path(__file__).parent.parent
ARCH, DEVICE, SMS = "sm_90a", "NVIDIA H100 80GB HBM3", 132
FA3_BUILDS = ("vllm", "fa3")
LENGTHS = [2**n for n in range(7, 18)]
RANDOM = parse_shape("b8s4096-causal")
COPIES = 16  # of the captured request, so that it fills the GPU
# Our other points in the chart: whether Q stays bf16, and the knobs to set.
TRADES: dict[str, tuple[bool, str]] = {
    "Q in bf16": (True, ""),
    "PV in e4m3": (False, "pv_type=fp8 lazy_max=off rescale_threshold=2 flush_blocks=8"),
}

Row = dict[str, Any]
Run = Callable[[], Any]
lock = CardLock.of_card(0)


@dataclass
class Ours:
    """A variant of ours, which starts to compile when it is made."""

    builder: Builder
    shape: Shape
    settings: str = ""

    def __post_init__(self) -> None:
        self.kernel = kernel_for([self.shape], ARCH)
        config = tuned.config_for(self.kernel, self.shape, DEVICE)
        settings = self.kernel.read_settings(self.settings.split())
        self.config = self.kernel.overridden(self.shape, config, settings)
        self._built = self.builder.submit(self.kernel, self.shape, self.config)

    @property
    def identity(self) -> str:
        return self._built.result().identity(self.kernel.launch(self.shape, self.config, SMS))

    def bind(self) -> Callable[..., None]:
        return bind_artifact(self.kernel, self._built.result(), self.shape, self.config, SMS)


Make = Callable[..., Ours]


def in_fp8(shape: Shape, wide_queries: bool = False) -> Shape:
    return replace(shape, dtype="fp8", wide_queries=wide_queries)


def checked(variant: Ours, case: AttentionCase, problem: Any) -> float | None:
    """Its error on the same stored inputs, which must be within the gate's budget."""
    result = run_case(case, problem, variant.bind())
    if failure := result.failure():
        raise RunFailed(f"{variant.shape.key}, {case.name}: {failure}")
    return result.errors.relative


def identities(ours: dict[str, Ours]) -> dict[str, str]:
    return {name: each.identity for name, each in ours.items()}


def peers_on(problem: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    shape = problem.case.workload
    for name in names:
        try:
            yield name, choose(name, shape, problem, Rotation(shape, problem))
        except RunFailed as error:
            print(f"no {name} on {shape.key}: {error}")


def timed(runs: dict[str, Run], shape: Shape, rounds: int) -> dict[str, float]:
    """The TFLOPS of each, from the same shuffled rounds."""
    samples = time_paired(list(runs.values()), rounds, "burst", Monitor()).ms
    rates = (round(tflops(shape.flops, median(ms)), 1) for ms in samples)
    return dict(zip(runs, rates, strict=True))


def speed(make: Make, options: argparse.Namespace) -> Iterator[Row]:
    """FP8 beside bf16, on the long core shapes with large heads."""
    plans = [
        {OURS: make(in_fp8(shape)), "bf16": make(shape)}
        for shape in map(parse_shape, CORE_SUITE)
        if shape.seqlen_k >= 4096 and shape.head_dim >= 128
    ]
    return (_speed_row(ours, options.rounds) for ours in plans)


def _speed_row(ours: dict[str, Ours], rounds: int) -> Row:
    shape, cases = (
        ours[OURS].shape,
        {v.shape: AttentionCase("target", v.shape) for v in ours.values()},
    )
    runs: dict[str, Run] = {}
    errors = {}
    with lock.alone():
        problems = {of: case.problem(0, "cuda") for of, case in cases.items()}
        for name, each in ours.items():
            errors[name] = checked(each, cases[each.shape], problems[each.shape])
            runs[name] = partial(each.bind(), *problems[each.shape].arguments)
        for name, peer in peers_on(problems[shape], FA3_BUILDS):
            runs[name], errors[name] = peer.run, peer.report.error
        rates = timed(runs, shape, rounds)
    return {"shape": shape.key, "identities": identities(ours), "tflops": rates, "error": errors}


def lengths(make: Make, _: argparse.Namespace) -> Iterator[Row]:
    """Errors on the same stored inputs. Each shape has enough tiles that no keys are split."""
    shapes = [Shape(max(1, 8192 // n), min(n, 8192), n, dtype="fp8") for n in LENGTHS]
    return map(_length_row, [make(shape) for shape in shapes])


def _length_row(variant: Ours) -> Row:
    shape = variant.shape
    row: Row = {"keys": shape.seqlen_k, "shape": shape.key, "identity": variant.identity}
    unsplit = {name: MODES[name](shape)[0] for name in FA3_BUILDS}
    with lock.together():
        for case in (
            AttentionCase("normal", shape),
            AttentionCase("needles", shape, values="needles"),
        ):
            problem = case.problem(0, "cuda")
            row[case.name] = {OURS: checked(variant, case, problem)}
            for name, mode in unsplit.items():
                poison(problem)
                mode.prepare(problem)(*problem.inputs)
                row[case.name][name] = problem.errors().relative
    return row


def _copied(tensors: list[torch.Tensor], copies: int) -> list[torch.Tensor]:
    """One request's Q, K and V, in the place of a file of captured inputs."""
    return [each.expand(copies, *each.shape[1:]) for each in tensors]


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal attention on the first request, in float64, a head at a time."""
    group, attend = q.shape[2] // k.shape[2], torch.nn.functional.scaled_dot_product_attention
    heads = (
        (q[:1, :, head], k[:1, :, head // group], v[:1, :, head // group])
        for head in range(q.shape[2])
    )
    parts = [attend(a.double(), b.double(), c.double(), is_causal=True) for a, b, c in heads]
    return torch.stack(parts, 2)


def _panel(ours: dict[str, Ours], original: list[torch.Tensor], rotate: bool, rounds: int) -> Row:
    """Errors are against the inputs before they were quantized, and count each row alike."""
    q, k, v = (each.cuda() for each in original)
    truth, shape = _exact(q, k, v), ours["bf16"].shape
    turned = [hadamard(q.float()), hadamard(k.float()), v] if rotate else [q, k, v]
    problems: dict[Shape, Any] = {}
    for each in dict.fromkeys(variant.shape for variant in ours.values()):
        given = partial(_copied, turned if each.dtype == "fp8" else [q, k, v], shape.batch)
        problems[each] = AttentionCase("", each, capture=given, descales="head").problem(0, "cuda")
    runs: dict[str, tuple[Any, Run]] = {}
    for name, variant in ours.items():
        problem = problems[variant.shape]
        runs[name] = problem, partial(variant.bind(), *problem.arguments)
    problem = problems[in_fp8(shape)]
    runs |= {name: (problem, peer.run) for name, peer in peers_on(problem, FP8_PEERS)}
    errors, own = {}, {}
    for name, (problem, run) in runs.items():
        problem.given.out.fill_(torch.nan)
        run()
        signs = (
            (problem.given.v[:1].float() * v).sum(1, keepdim=True).sign()
        )  # a problem negates columns
        result = problem.given.out[:1] * signs.repeat_interleave(shape.group, 2)
        errors[name], own[name] = error_share(result, truth, even=True), problem.errors().relative
    rates = timed({name: run for name, (_, run) in runs.items()}, shape, rounds)
    return {"tflops": rates, "error": errors, "error_on_stored_inputs": own}


def tradeoff(make: Make, options: argparse.Namespace) -> Iterator[Row]:
    """Error against speed, on random inputs and on a model's, with and without the rotation."""
    saved, generator = load_file(options.inputs), torch.Generator().manual_seed(0)
    captured = [saved[name] for name in "qkv"]
    (_, length, heads, size), kv_heads = captured[0].shape, captured[1].shape[2]
    real = parse_shape(f"b{COPIES}s{length}h{heads}kv{kv_heads}d{size}-causal")
    sizes = 3, 1, RANDOM.seqlen_k, RANDOM.heads, RANDOM.head_dim
    drawn = list(torch.randn(sizes, generator=generator).bfloat16())
    plans = []
    for name, shape, tensors in (("random", RANDOM, drawn), ("model", real, captured)):
        ours = {OURS: make(in_fp8(shape)), "bf16": make(shape)}
        for label, (wide_queries, settings) in TRADES.items():
            ours[label] = make(in_fp8(shape, wide_queries), settings)
        plans += [(name, ours, tensors, rotate) for rotate in (False, True)]

    def row(name: str, ours: dict[str, Ours], tensors: list[torch.Tensor], rotate: bool) -> Row:
        about = {"inputs": name, "rotated": rotate, "shape": ours[OURS].shape.key}
        with lock.alone():
            panel = _panel(ours, tensors, rotate, options.rounds)
        return about | {"identities": identities(ours)} | panel

    return starmap(row, plans)


# Each makes its variants at once, and measures a row only when that is asked for.
STUDIES = {"speed": speed, "lengths": lengths, "tradeoff": tradeoff}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--inputs", type=Path, help="for `tradeoff`")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--jobs", type=int, help="compilers")
    parser.add_argument("--out", type=Path, default=ROOT / "experiments" / "fp8")
    parser.add_argument("--build-only", action="store_true", help="fill the cache, with no GPU")
    options = parser.parse_args()
    if "tradeoff" in options.studies and not options.inputs:
        parser.error("tradeoff needs --inputs")
    with Builder(ARCH, options.jobs) as builder:
        variants: list[Ours] = []

        def make(*arguments: Any, **named: Any) -> Ours:
            variants.append(Ours(builder, *arguments, **named))
            return variants[-1]

        begun = {name: STUDIES[name](make, options) for name in options.studies}
        print(f"built {len({each.identity for each in variants})} variants", flush=True)
        if options.build_only:
            return
        if find_spec("flashinfer"):
            import_module("flashinfer")  # it takes seconds, in which the card should not be held
        options.out.mkdir(parents=True, exist_ok=True)
        for name, study in begun.items():
            rows = []
            for row in study:
                rows.append(row)
                print(name, row, flush=True)
                found = {"device": torch.cuda.get_device_name(), "rows": rows}
                (options.out / f"{name}.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
