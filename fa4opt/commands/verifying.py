"""`verify`."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fa4opt.commands.arguments import Say, ignore, load_family
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.records import Record
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.choice import open_runner
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.commits import Earlier, commit_named, kernel_at
from fa4opt.judge.judge import DECIDING_ROUNDS, new_gate_seed
from fa4opt.kernel import Kernel, SpecFailed
from fa4opt.knobs import Config
from fa4opt.runtime import tuned
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.gate import GateReport
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import Coverage, Share, require_covered
from fa4opt.workloads.models import Model

TOLERANCE_PCT = 1.5  # code layout alone moves time by up to 1.3%
MOST_ROUNDS = 3 * DECIDING_ROUNDS
SUITES = (Path("core"), Path("serving"))

Verdict = Literal["wrong", "slower", "same", "faster", "new"]


class Checked(Record):
    shape: str
    verdict: Verdict
    name: str | None = None
    kernel: str = ""
    detail: str = ""
    errors: GateReport | None = None
    timing: Comparison | None = None  # against the other commit


class Verified(Record):
    commit: str
    passed: bool
    tolerance_pct: float
    environment: Environment
    results: tuple[Checked, ...]
    unsupported: tuple[Share, ...]  # calls of a file or a model that no kernel takes


def verify(
    against: str = "HEAD",
    shapes: Sequence[str] = (),
    *,
    shape_file: Path | None = None,
    model: Model | None = None,
    tolerance_pct: float = TOLERANCE_PCT,
    kernel: str | None = None,
    jobs: int | None = None,
    say: Say = ignore,
    covered: Callable[[Coverage], None] = ignore,
) -> Verified:
    """Put the working tree's kernels through the whole gate, and time them against a commit's."""
    if not 0 <= tolerance_pct < 100:
        raise BadInput(f"--tolerance is a percentage from 0 to 100, not {tolerance_pct}")
    load_family(kernel)

    def check(workload: Workload) -> None:
        Kernel.here(kernel, [workload]).require_supported(workload)

    files = [shape_file] if shape_file else () if shapes or model else SUITES
    # A kernel that refuses a shape which it is meant to take has not passed.
    for workload in read_mix(shapes, SUITES if files is SUITES and not kernel else ()).workloads:
        check(workload)
    coverage = read_mix(shapes, files, model).coverage(check)
    require_covered(coverage, shape_file or model or "the suites")
    if coverage.unsupported:
        covered(coverage)
    names = {parse_workload(each.shape): each.name for each in coverage.covered}
    sources = {each: Kernel.here(kernel, [each]) for each in names}
    kernels = {each.reference: each for each in sources.values()}
    (commit,) = {commit_named(each, against) for each in kernels.values()}

    with tempfile.TemporaryDirectory(prefix="fa4opt-") as scratch:
        earlier = {
            name: kernel_at(each, commit, Path(scratch, str(number)))
            for number, (name, each) in enumerate(kernels.items())
        }
        with open_runner(next(iter(kernels.values())), jobs=jobs, seed=new_gate_seed()) as runner:
            trials = [
                _Trial(runner.with_kernel(source), earlier[source.reference], workload)
                for workload, source in sources.items()
            ]
            results = []
            for trial, (workload, source) in zip(trials, sources.items(), strict=True):
                say(f"verifying {names[workload] or workload.key}")
                known = {"name": names[workload], "kernel": source.reference}
                results.append(trial.run(tolerance_pct).but(**known))
    return Verified(
        commit=commit,
        passed=not any(each.verdict in ("wrong", "slower") for each in results),
        tolerance_pct=tolerance_pct,
        environment=runner.environment,
        results=tuple(results),
        unsupported=coverage.unsupported,
    )


class _Trial:
    """One shape. Both sides start to compile as soon as it is made."""

    def __init__(self, runner: GpuRunner, earlier: Earlier | None, workload: Workload) -> None:
        self._runner, self._earlier, self._workload = runner, earlier, workload
        self._config = tuned.config_for(runner.kernel, workload, runner.environment.device)
        runner.builder.submit(runner.kernel, workload, self._config)
        runner.prepare_gate(workload, self._config)
        with suppress(BadInput):  # `run` will say why
            before, config = self._before()
            runner.builder.submit(before.kernel, workload, config)

    def run(self, tolerance_pct: float) -> Checked:
        checked = Checked(shape=self._workload.key, verdict="wrong")
        try:
            errors = self._runner.gate(self._workload, self._config, thorough=True)
            if errors.failure:
                return checked.but(detail=errors.failure, errors=errors)
            if isinstance(reference := self._reference(), str):
                detail = f"the other commit cannot run it: {reference}"
                return checked.but(verdict="new", detail=detail, errors=errors)
            timing = self._time(reference, tolerance_pct)
        except KernelFailed as failure:
            return checked.but(detail=f"{failure.reason}: {failure}")
        verdict: Verdict = "slower" if timing.gain_pct < -tolerance_pct else "same"
        if timing.low_pct > tolerance_pct:
            verdict = "faster"
        return checked.but(verdict=verdict, errors=errors, timing=timing)

    def _before(self) -> tuple[GpuRunner, Config]:
        if not self._earlier:
            raise BadInput("it has no such kernel")
        runner, file = self._runner.with_kernel(self._earlier.kernel), self._earlier.tuned_file
        config, _ = tuned.choose(runner.kernel, self._workload, runner.environment.device, file)
        return runner, config

    def _reference(self) -> Variant | str:
        """The other commit's variant, or why it has none that is right. If it cannot be loaded,
        built or launched here, that says nothing of how fast it was."""
        try:
            runner, config = self._before()
            failure = runner.gate(self._workload, config, thorough=False).failure
            return failure or runner.variant(self._workload, config)
        except (SpecFailed, KernelFailed) as error:
            raise RunFailed(
                f"the other commit fails at {self._workload.key}, so no times can be compared: "
                f"{error}. Give --against a commit that works with this fa4opt."
            ) from None
        except BadInput as error:
            return str(error)

    def _time(self, reference: Variant, tolerance_pct: float) -> Comparison:
        """Rounds are added for as long as the interval leaves the verdict in doubt."""
        pair = [self._runner.variant(self._workload, self._config), reference]
        ms: tuple[tuple[float, ...], ...] = ((), ())
        while True:
            more = self._runner.gpu.time(pair, self._workload, DECIDING_ROUNDS)
            ms = tuple(old + new for old, new in zip(ms, more.ms, strict=True))
            timing = compare(more.but(ms=ms))
            if len(ms[0]) >= MOST_ROUNDS or not timing.low_pct < -tolerance_pct < timing.high_pct:
                return timing
