"""Opens a run for writing, with a lab for each of its classes on each of its GPUs."""

import time
from collections.abc import Iterator, Mapping, Sequence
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
from fa4opt.judge.recorded_load import lab_of, pools_of
from fa4opt.judge.replay import recorded_pools
from fa4opt.judge.session import Session, Stations, Warn
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.ledger.classes import LoadClass
from fa4opt.ledger.history import current_patches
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
    coverage: Coverage | None = None  # a load, whose classes take the place of `workloads`
    arguments: Sequence[str] = ()  # that name that load on a command line
    inputs: Sequence[Path] = ()
    gpus: Sequence[int] | None = (0,)  # None is all that are visible
    ray: str | None = None  # a cluster's address
    max_error: float | None = None  # as a share of the output's norm

    @property
    def kernel_name(self) -> str | None:
        """The kernel that was asked for, or else the run's first."""
        stored = read_settings(self.folder) if self.folder else None
        return self.kernel or (stored.kernel if stored else None)

    @property
    def only_kernel(self) -> str | None:
        """The kernel for all of a load. With none, each class has the one the runtime calls."""
        mix = StoredMix.of(self.folder) if self.folder else None
        return self.kernel if mix and mix.own_kernels else self.kernel_name

    def source(self) -> Kernel:
        """The kernel that patches apply to. In a load, that of the costliest class."""
        name, workloads = self.kernel_name, self.workloads
        if self.coverage:
            workloads = [parse_workload(self.coverage.covered[0].shape)]
        return self.source_for(name, workloads)

    def source_for(self, name: str | None, workloads: Sequence[Workload]) -> Kernel:
        if self.ray or self.device == "recorded":  # this machine's GPU does not matter
            return Kernel.named(name or kernel_for(workloads).reference).for_pass(workloads)
        return Kernel.here(name, workloads)


@contextmanager
def open_session(request: Request, watcher: Watcher | None = None) -> Iterator[Session]:
    watcher = watcher or Watcher()
    folder, kernel = request.folder or _new_folder(), request.source()
    stored, kept_mix = read_settings(folder), StoredMix.of(folder)
    mix = _planned(request) if request.coverage else kept_mix
    workloads = _workloads(request, folder, mix)
    inputs = read_saved_inputs(request.inputs, workloads) or (stored.inputs if stored else ())
    workloads = list(dict.fromkeys(workloads or [parse_workload(each.shape) for each in inputs]))
    gate_seed = stored.gate_seed if stored else new_gate_seed()
    max_error = request.max_error or (stored.max_error if stored else None)
    start = request.start or (stored.start if stored else "tuned")
    if measures := uses_gpu(request.device) or (request.device == "auto" and request.ray):
        workloads = workloads or [*map(parse_workload, CORE_SUITE)]
    elif inputs:
        raise BadInput("--inputs needs a GPU: the recordings were made on random inputs")
    elif max_error:
        raise BadInput("--max-error needs a GPU: a replay cannot measure errors")
    else:
        workloads = workloads or [
            parse_workload(pool.shape)
            for pool in recorded_pools(kernel.reference, [], entries_in(folder))
        ]
        start = "plain"  # only that is sure to be in a pool

    classes = _classes(request, folder, kernel, workloads, mix, watcher.warn)
    kernels = {kernel.reference: kernel}
    kernels |= {
        c.kernel: request.source_for(c.kernel, []) for c in classes if c.kernel not in kernels
    }
    for each in classes if measures else ():
        kernels[each.kernel].require_supported(workload := parse_workload(each.shape))
        if max_error and (not isinstance(workload, Attention) or workload.backward):
            raise BadInput(f"--max-error is for attention's forward pass, not {each.name}")
    pools = [] if measures else pools_of(classes, list(entries_in(folder)))

    with ExitStack() as stack:
        sources = {name: stack.enter_context(Sources(folder, k)) for name, k in kernels.items()}
        stations = _stations(request, sources, classes, pools, gate_seed, inputs, watcher.warn)
        labs, *more_labs = stack.enter_context(stations)
        settings = Settings(
            kernel=kernel.reference,
            kernel_digest=kernel.digest,
            other_digests={name: each.digest for name, each in kernels.items() if each != kernel},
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
        mix = (mix or _each_once(labs)).including(kept_mix, classes, run.ledger.entries)
        if mix != kept_mix:
            mix.write(folder / MIX)
        session = Session(
            run,
            sources[kernel.reference],
            labs,
            watcher.tell,
            more_labs,
            [each.share for each in classes if mix.weighted],
            watcher.warn,
            {each.shape: each for each in classes},
        )
        watcher.opened(session)
        yield session


def _planned(request: Request) -> StoredMix:
    assert request.coverage
    name = request.only_kernel
    classes = LoadClass.all_in(request.coverage, lambda w: request.source_for(name, [w]).reference)
    return StoredMix(
        weighted=True,
        coverage=request.coverage,
        classes=classes,
        arguments=tuple(request.arguments),
        own_kernels=not name,
    )


def _workloads(request: Request, folder: Path, mix: StoredMix | None) -> list[Workload]:
    if request.workloads and not (request.all_shapes or request.coverage):
        return list(request.workloads)
    planned = [parse_workload(shape) for shape in mix.shapes] if mix else []
    if request.coverage:
        return planned
    begun = map(parse_workload, dict.fromkeys(entry.shape for entry in entries_in(folder)))
    return [*request.workloads, *begun, *([] if request.all_shapes else planned)]


def _classes(
    request: Request,
    folder: Path,
    kernel: Kernel,
    workloads: Sequence[Workload],
    mix: StoredMix | None,
    warn: Warn,
) -> list[LoadClass]:
    """One for each workload. A shape that was added by hand counts as much as the costliest."""
    known = {each.shape: each for each in mix.classes} if mix else {}
    rows = {each.shape: each for each in mix.coverage.covered} if mix else {}
    most = max((each.share for each in (known or rows).values()), default=1 / len(workloads))
    classes = []
    for workload in workloads:
        if not (found := known.get(workload.key)):
            row = rows.get(workload.key)
            calls, share = (row.calls, row.share) if row else (1, most)
            found = LoadClass.single(workload, kernel.reference, calls, share, workloads)
        classes.append(found)
    own = [each for each in classes if each.kernel == kernel.reference]
    if request.all_shapes or (own != classes and current_patches(entries_in(folder))):
        # Ideas and patches are of one kernel.
        if not request.all_shapes:
            warn(f"This run has patches, so it goes on with the {kernel.info.name} kernel alone.")
        for workload in request.workloads:
            kernel.require_supported(workload)
        return own
    return classes


@contextmanager
def _stations(
    request: Request,
    sources: Mapping[str, Sources],
    classes: Sequence[LoadClass],
    pools: Sequence[Pool],
    seed: int,
    inputs: Sequence[SavedInputs],
    warn: Warn,
) -> Iterator[Stations]:
    first_source, gpus = next(iter(sources.values())), request.gpus or (0,)
    if request.ray:
        if not find_spec("ray"):
            raise RunFailed("Ray is not installed; fa4opt's `ray` extra brings it")
        from fa4opt.search.cluster import labs, node

        kernels = [node.Source.of(each.original) for each in sources.values()]
        order = node.Order(kernels, classes, seed, inputs, pools)
        with labs.open_cluster(request.ray, sources, order, request.jobs, warn) as stations:
            yield stations
    elif pools:
        cards = [f"replay {n}" if len(gpus) > 1 else None for n in gpus]
        yield [[lab_of(pool, sources[pool.kernel], card) for pool in pools] for card in cards]
    else:
        kernel = first_source.original
        with (
            open_runner(kernel, request.device, request.jobs, seed, gpus[0], inputs) as first,
            more_runners(first, request.gpus, seed, inputs, warn) as others,
        ):
            yield [
                [MeasuredLab.of(runner, each, sources[each.kernel]) for each in classes]
                for runner in (first, *others)
            ]


def _each_once(labs: Sequence[Lab]) -> StoredMix:
    mix = Mix()
    for lab in labs:
        mix.add(lab.workload)
    return StoredMix(weighted=False, coverage=mix.coverage())


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (Path("runs", stamp + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(path for path in names if not path.exists())
