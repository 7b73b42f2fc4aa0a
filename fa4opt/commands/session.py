"""Opens a run for writing, with a lab for each of its shapes on each of its GPUs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from fa4opt.commands.watching import Watcher
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.paths import MIX
from fa4opt.device.choice import Device, more_runners, open_runner, uses_gpu
from fa4opt.judge.judge import new_gate_seed
from fa4opt.judge.lab import Lab
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.pool import Pool
from fa4opt.judge.replay import RecordedLab, recorded_pools
from fa4opt.judge.session import Session, Stations, Warn
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.ledger.run import Run, Settings, Start, StoredMix, entries_in, read_settings
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.mix import Coverage, Mix
from fa4opt.workloads.saved_inputs import SavedInputs, read_saved_inputs
from fa4opt.workloads.suites import CORE_SUITE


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
def open_session(request: Request, watcher: Watcher | None = None) -> Iterator[Session]:
    watcher = watcher or Watcher()
    folder, kernel = request.folder or _new_folder(), request.source()
    stored, kept_mix = read_settings(folder), StoredMix.of(folder)
    mix = StoredMix(weighted=True, coverage=request.coverage) if request.coverage else kept_mix
    workloads = _workloads(request, folder, mix)
    inputs = read_saved_inputs(request.inputs, workloads) or (stored.inputs if stored else ())
    workloads = list(dict.fromkeys(workloads or [parse_workload(each.shape) for each in inputs]))
    gate_seed = stored.gate_seed if stored else new_gate_seed()
    max_error = request.max_error or (stored.max_error if stored else None)
    start, pools = request.start or (stored.start if stored else "tuned"), []
    if uses_gpu(request.device) or (request.device == "auto" and request.ray):
        workloads = workloads or [*map(parse_workload, CORE_SUITE)]
        for each in workloads:
            kernel.require_supported(each)
            if max_error and (not isinstance(each, Attention) or each.backward):
                raise BadInput(f"--max-error is for attention's forward pass, not {each.key}")
    elif inputs:
        raise BadInput("--inputs needs a GPU: the recordings were made on random inputs")
    elif max_error:
        raise BadInput("--max-error needs a GPU: a replay cannot measure errors")
    else:
        pools = recorded_pools(kernel.reference, [w.key for w in workloads], entries_in(folder))
        start = "plain"  # only that is sure to be in a pool

    with ExitStack() as stack:
        sources = stack.enter_context(Sources(folder, kernel))
        stations = _stations(request, sources, workloads, pools, gate_seed, inputs, watcher.warn)
        labs, *more_labs = stack.enter_context(stations)
        settings = Settings(
            kernel=kernel.reference,
            kernel_digest=kernel.digest,
            source=labs[0].source,
            device=labs[0].environment.device,
            toolchain=labs[0].environment.toolchain,
            start=start,
            seed=request.seed,
            gate_seed=gate_seed,
            inputs=inputs,
            max_error=max_error,
        )
        run = stack.enter_context(Run(folder, settings))
        mix = mix or _each_once(labs)
        if mix != kept_mix:
            mix.write(folder / MIX)
        costs = _costs(mix, labs)
        session = Session(run, sources, labs, watcher.tell, more_labs, costs, watcher.warn)
        watcher.opened(session)
        yield session


def _workloads(request: Request, folder: Path, mix: StoredMix | None) -> list[Workload]:
    if request.workloads and not (request.all_shapes or request.coverage):
        return list(request.workloads)
    planned = [parse_workload(each.shape) for each in mix.coverage.covered] if mix else []
    if request.coverage:
        return planned
    begun = map(parse_workload, dict.fromkeys(entry.shape for entry in entries_in(folder)))
    return [*request.workloads, *begun, *([] if request.all_shapes else planned)]


@contextmanager
def _stations(
    request: Request,
    sources: Sources,
    workloads: Sequence[Workload],
    pools: Sequence[Pool],
    seed: int,
    inputs: Sequence[SavedInputs],
    warn: Warn,
) -> Iterator[Stations]:
    kernel, gpus = sources.original, request.gpus or (0,)
    if request.ray:
        if not find_spec("ray"):
            raise RunFailed("Ray is not installed; fa4opt's `ray` extra brings it")
        from fa4opt.search.cluster import labs, node

        order = node.Order(node.Source.of(kernel), [w.key for w in workloads], seed, inputs, pools)
        with labs.open_cluster(request.ray, sources, order, request.jobs, warn) as stations:
            yield stations
    elif pools:
        cards = [f"replay {n}" if len(gpus) > 1 else None for n in gpus]
        yield [[RecordedLab(pool, sources, card) for pool in pools] for card in cards]
    else:
        with (
            open_runner(kernel, request.device, request.jobs, seed, gpus[0], inputs) as first,
            more_runners(first, request.gpus, seed, inputs, warn) as others,
        ):
            yield [[MeasuredLab(r, each, sources) for each in workloads] for r in (first, *others)]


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
