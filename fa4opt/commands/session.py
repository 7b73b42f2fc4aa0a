"""Opens a run for writing, with a lab for each of its shapes on each of its GPUs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.device.choice import Device, more_runners, open_runner, uses_gpu
from fa4opt.judge.lab import Lab
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.replay import RecordedLab, recorded_labs
from fa4opt.judge.session import Session, Stations, Warn
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.quick_read import read_entries_quickly
from fa4opt.ledger.run import (
    MIX,
    Run,
    Settings,
    Start,
    StoredMix,
    new_gate_seed,
    read_run,
    read_settings,
    read_stored_mix,
)
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.lists import CORE_SUITE
from fa4opt.workloads.mix import Coverage, Mix
from fa4opt.workloads.saved_inputs import SavedInputs, read_saved_inputs


@dataclass(frozen=True)
class Request:
    """What the user asked for. Whatever is None comes from the run, if that exists."""

    folder: Path | None = None
    workloads: Sequence[Workload] = ()
    kernel: str | None = None
    start: Start | None = None
    seed: int = 0
    device: Device = "auto"
    jobs: int | None = None
    all_shapes: bool = False  # work on the run's other shapes as well as `workloads`
    coverage: Coverage | None = None  # a model's shapes, in place of `workloads`
    inputs: Sequence[Path] = ()
    gpus: Sequence[int] | None = (0,)  # None is all that are visible
    ray: str | None = None  # a cluster's address
    max_error: float | None = None  # as a share of the output's norm

    @property
    def kernel_name(self) -> str | None:
        """The kernel that was asked for, or else the run's."""
        stored = read_settings(self.folder) if self.folder else None
        return self.kernel or (stored.kernel if stored else None)

    def source(self) -> Kernel:
        name, workloads = self.kernel_name, self.workloads
        if self.coverage and not name:
            workloads = [parse_workload(each.shape) for each in self.coverage.covered]
        if self.ray or self.device == "recorded":  # this machine's GPU does not matter
            return Kernel.named(name or kernel_for(workloads).reference).for_pass(workloads)
        return Kernel.here(name, workloads)


@contextmanager
def open_session(
    request: Request, tell: Callable[[Entry], None] = lambda _: None, warn: Warn = lambda _: None
) -> Iterator[Session]:
    folder, kernel = request.folder or _new_folder(), request.source()
    stored, kept_mix = read_settings(folder), read_stored_mix(folder)
    mix = StoredMix(weighted=True, coverage=request.coverage) if request.coverage else kept_mix
    workloads = _workloads(request, folder, mix) if stored or mix else list(request.workloads)
    inputs = read_saved_inputs(request.inputs, workloads) or (stored.inputs if stored else ())
    workloads = list(dict.fromkeys(workloads or [parse_workload(each.shape) for each in inputs]))
    gate_seed = stored.gate_seed if stored else new_gate_seed()
    sources = Sources(folder, kernel)

    with ExitStack() as stack:
        stack.callback(sources.close)
        labs, *more_labs = _stations(stack, request, sources, workloads, gate_seed, inputs, warn)
        source, environment = labs[0].source, labs[0].environment
        max_error = request.max_error or (stored.max_error if stored else None)
        if max_error:
            _require_error_shares(labs)
        start = request.start or (stored.start if stored else "tuned")
        settings = Settings(
            kernel=kernel.reference,
            kernel_digest=kernel.digest,
            source=source,
            device=environment.device,
            toolchain=environment.toolchain,
            start="plain" if source == "recorded" else start,  # only that is sure to be in a pool
            seed=request.seed,
            gate_seed=gate_seed,
            inputs=inputs,
            max_error=max_error,
        )
        run = stack.enter_context(Run(folder, settings))
        mix = mix or _each_once(labs)
        if mix != kept_mix:
            mix.write(folder / MIX)
        yield Session(run, sources, labs, tell, more_labs, _costs(mix, labs), warn)


def _require_error_shares(labs: Sequence[Lab]) -> None:
    for lab in labs:
        if lab.source == "recorded":
            raise BadInput("--max-error needs a GPU: a replay cannot measure errors")
        if not isinstance(lab.workload, Attention) or lab.workload.backward:
            raise BadInput(f"--max-error is for attention's forward pass, not {lab.workload.key}")


def _workloads(request: Request, folder: Path, mix: StoredMix | None) -> list[Workload]:
    planned = [parse_workload(each.shape) for each in mix.coverage.covered] if mix else []
    if request.coverage:
        return planned
    if request.workloads and not request.all_shapes:
        return list(request.workloads)
    begun = dict.fromkeys(entry.shape for entry in read_run(folder, read_entries_quickly)[1])
    return [
        *request.workloads,
        *map(parse_workload, begun),
        *([] if request.all_shapes else planned),
    ]


def _stations(
    stack: ExitStack,
    request: Request,
    sources: Sources,
    workloads: Sequence[Workload],
    seed: int,
    inputs: Sequence[SavedInputs],
    warn: Warn,
) -> Stations:
    kernel, gpus = sources.original, request.gpus
    measured = uses_gpu(request.device) or (request.device == "auto" and bool(request.ray))
    if measured:
        workloads = workloads or [*map(parse_workload, CORE_SUITE)]
        for workload in workloads:
            kernel.require_supported(workload)
    elif inputs:
        raise BadInput("--inputs needs a GPU: the recordings were made on random inputs")
    begun = [] if measured else _replayed_baselines(sources.folder)
    recorded = [] if measured else recorded_labs(kernel.reference, workloads, sources, begun)
    if request.ray:
        if not find_spec("ray"):
            raise RunFailed("Ray is not installed; fa4opt's `ray` extra brings it")
        from fa4opt.search.cluster.labs import Order, open_cluster

        order = Order(sources, workloads, seed, inputs, request.jobs, recorded)
        return stack.enter_context(open_cluster(request.ray, order, warn))
    if not measured:
        if not gpus or len(gpus) == 1:
            return [recorded]
        return [[RecordedLab(lab.pool, sources, f"replay {n}") for lab in recorded] for n in gpus]
    first = open_runner(kernel, request.device, request.jobs, seed, gpus[0] if gpus else 0, inputs)
    runners = [stack.enter_context(first)]
    runners += stack.enter_context(more_runners(first, gpus, seed, inputs, warn))
    return [
        [MeasuredLab(runner, workload, sources) for workload in workloads] for runner in runners
    ]


def _replayed_baselines(folder: Path) -> list[Entry]:
    stored = read_settings(folder)
    if not stored or stored.source != "recorded":
        return []
    return [
        each.baseline
        for each in histories_by_shape(read_run(folder, read_entries_quickly)[1]).values()
    ]


def _each_once(labs: Sequence[Lab]) -> StoredMix:
    mix = Mix()
    for lab in labs:
        mix.add(lab.workload)
    return StoredMix(weighted=False, coverage=mix.coverage())


def _costs(mix: StoredMix, labs: Sequence[Lab]) -> list[float]:
    """A shape that was added by hand counts as much as the model's costliest."""
    shares = {each.shape: each.share for each in mix.coverage.covered}
    return [shares.get(lab.workload.key, max(shares.values())) for lab in labs if mix.weighted]


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (Path("runs", stamp + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(path for path in names if not path.exists())
