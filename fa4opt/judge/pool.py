"""A pool: a full grid of configs, really measured, for a search to run on with no GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from math import prod
from pathlib import Path
from statistics import median

from pydantic import Field

from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, FailureReason, KernelFailed, RunFailed
from fa4opt.core.paths import bundled
from fa4opt.core.records import Record, Stored, now
from fa4opt.core.sharing import share_out
from fa4opt.core.stats import Telemetry
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.judge import DECIDING_ROUNDS, SCREENING_ROUNDS
from fa4opt.judge.measured import is_timed_quickly
from fa4opt.judge.tracers import open_tracers
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, Knob, Value, config_key, spell_config
from fa4opt.trace.findings import Finding
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import GateReport

ROUNDS = SCREENING_ROUNDS + DECIDING_ROUNDS
MAX_CONFIGS = 5000
MAX_GATES = 4  # at once; each holds over 4 GB of inputs for the thorough gate


class Point(Record):
    values: Config  # of the pool's axes
    identity: str | None = None
    errors: GateReport | None = None  # the thorough gate's, or the target's if its binary had that
    failure: tuple[FailureReason, str] | None = None
    ms: tuple[float, ...] = ()  # all points were timed in the same shuffled rounds
    findings: tuple[Finding, ...] = ()
    same_as: Config | None = None  # it differs from this point only in knobs that do nothing here


class Pool(Stored):
    """It carries its own knobs, so it stays usable when the kernel changes."""

    noun = "recorded pool"

    kernel: str
    kernel_digest: str
    shape: str
    time: str
    environment: Environment
    telemetry: Telemetry | None
    axes: tuple[Knob, ...]
    baseline: Config  # its axes are plain; the other knobs keep these values
    baseline_copy_ms: tuple[float, ...]
    points: tuple[Point, ...]
    short_bursts: bool = False
    # The kernel's advice at the time. A pool without it is searched with today's.
    likely: tuple[tuple[Config, ...], ...] = ()
    default: Config | None = None


class Grid(Stored):
    """A pool's definition, which is committed before anything is measured."""

    noun = "grid"

    kernel: str
    shape: str
    axes: dict[str, tuple[Value, ...]]
    fixed: Config = {}  # knobs that are not axes, where they leave their plain values
    held_out: bool = False  # no rule of the search was set on it
    short_bursts: bool = False  # a third as long, or the search's own quick ones where it has those
    rounds: int = Field(ROUNDS, ge=ROUNDS, le=1000)


class Gated(Stored):
    """The points of a pool that is not yet timed, as far as the gate has got."""

    noun = "list of gated configs"

    shape: str
    device: str
    points: tuple[Point, ...] = ()


def bundled_pools(kernel: str) -> dict[str, Pool]:
    return pools_in(bundled("experiments") / "pools", kernel)


def pools_in(folder: Path, kernel: str) -> dict[str, Pool]:
    paths = sorted(folder.glob("*.json"))
    return {pool.shape: pool for pool in map(Pool.read, paths) if pool.kernel == kernel}


def grid_of(kernel: Kernel, axes: Mapping[str, Sequence[Value]]) -> tuple[list[Knob], list[Config]]:
    """Every axis also takes its plain value, so that the grid holds the baseline."""
    knobs = [
        knob.but(
            values=tuple(v for v in knob.allowed if v in (knob.plain, *axes[knob.name])), also=()
        )
        for knob in kernel.info.knobs
        if knob.name in axes
    ]
    if prod(len(knob.values) for knob in knobs) > MAX_CONFIGS:
        raise BadInput(f"the grid has over {MAX_CONFIGS} configs; give fewer values")
    names, rows = [knob.name for knob in knobs], product(*(knob.values for knob in knobs))
    return knobs, [dict(zip(names, values, strict=True)) for values in rows]


def record_pool(
    runner: GpuRunner,
    workload: Workload,
    axes: Mapping[str, Sequence[Value]],
    say: Callable[[str], None],
    checkpoint: Path,
    workers: int = 1,
    short_bursts: bool = False,
    fixed: Config | None = None,
    rounds: int = ROUNDS,
) -> Pool:
    """Gate and time a grid. `workers` share out the gates, whose verdicts `checkpoint` keeps. The
    timing has the card to itself."""
    kernel, plain = runner.kernel, runner.kernel.info.plain | (fixed or {})
    knobs, grid = grid_of(kernel, axes)
    points = _with_aliases(kernel, workload, plain, grid)
    distinct = [point.values for point in points.values() if not point.same_as]
    for values in distinct:
        if kernel.allows(workload, plain | values):
            runner.builder.submit(kernel, workload, plain | values)
    with _gating_runners(runner, min(workers, MAX_GATES)) as runners:
        for point in _gate_grid(runners, workload, plain, distinct, say, checkpoint):
            points[config_key(point.values)] = point
    sound = [point for point in points.values() if not (point.failure or point.same_as)]
    if not any(plain | point.values == plain for point in sound):
        raise RunFailed(f"the plain config fails at {workload.key}, so the pool has no baseline")
    say(f"timing {len(sound)} configs in {rounds} rounds")
    variants = [runner.variant(workload, plain | point.values) for point in sound]
    variants.append(runner.variant(workload, plain).but(instance=1))
    if short_bursts and is_timed_quickly(workload):
        (timings,) = runner.gpu.time_batches(variants, [workload], rounds)
    else:
        timings = runner.gpu.time(variants, workload, rounds, "short" if short_bursts else "burst")
    for point, ms in zip(sound, timings.ms[:-1], strict=True):
        points[config_key(point.values)] = point.but(ms=ms)
    return Pool(
        kernel=kernel.reference,
        kernel_digest=kernel.digest,
        shape=workload.key,
        time=now(),
        environment=runner.environment,
        telemetry=timings.telemetry,
        axes=tuple(knobs),
        baseline=plain,
        baseline_copy_ms=timings.ms[-1],
        points=tuple(points.values()),
        short_bursts=short_bursts,
        likely=kernel.info.likely,
        default=kernel.default(workload),
    )


def _with_aliases(
    kernel: Kernel, workload: Workload, plain: Config, grid: Sequence[Config]
) -> dict[str, Point]:
    """The grid's points by key, unmeasured."""
    points = {config_key(values): Point(values=values) for values in grid}
    for key, point in points.items():
        canonical = kernel.canonical(workload, plain | point.values)
        values = {name: canonical[name] for name in point.values}
        if values != point.values and config_key(values) in points:
            points[key] = point.but(same_as=values)
    return points


def add_findings(
    runner: GpuRunner, pool: Pool, traced: int | None, say: Callable[[str], None], workers: int = 1
) -> Iterator[Pool]:
    """The pool after each trace. The baseline and the `traced` fastest configs get findings, if
    they have none yet; by default, all do."""
    points = list(pool.points)
    timed = sorted((i for i, p in enumerate(points) if p.ms), key=lambda i: median(points[i].ms))
    baseline = [i for i in timed if pool.baseline | points[i].values == pool.baseline]
    wanted = [i for i in dict.fromkeys(baseline + timed[:traced]) if not points[i].findings]
    with open_tracers(runner, pool.shape, min(workers, len(wanted))) as tracers:
        done = share_out(tracers, lambda trace, i: trace(pool.baseline | points[i].values), wanted)
        for number, (index, found) in enumerate(done, 1):
            say(f"traced {number} of {len(wanted)}")
            points[index] = points[index].but(findings=found)
            yield pool.but(points=tuple(points))


@contextmanager
def _gating_runners(runner: GpuRunner, count: int) -> Iterator[list[GpuRunner]]:
    """A gate times nothing, so these use the card at once. They are gone before the timing."""
    with ExitStack() as stack:

        def start(_: int) -> GpuRunner:
            gpu = stack.enter_context(runner.gpu.twin())
            gpu.lock = nullcontext
            return runner.with_gpu(gpu)

        with ThreadPoolExecutor() as threads:
            others = list(threads.map(start, range(count - 1)))
        yield [runner, *others]


def _gate_grid(
    runners: Sequence[GpuRunner],
    workload: Workload,
    plain: Config,
    grid: Sequence[Config],
    say: Callable[[str], None],
    checkpoint: Path,
) -> Iterator[Point]:
    gated = Gated(shape=workload.key, device=runners[0].environment.device)
    earlier = Gated.read(checkpoint) if checkpoint.exists() else gated
    if earlier.but(points=()) != gated:
        raise BadInput(
            f"{checkpoint} is for {earlier.shape} on an {earlier.device}; "
            "delete it, or choose a new --output"
        )
    known = {point.identity: point for point in earlier.points}
    passed: set[object] = set()

    def gate(runner: GpuRunner, index: int) -> Point:
        say(f"gating {index + 1} of {len(grid)}: {spell_config(grid[index])}")
        return _gate_point(runner, workload, plain, grid[index], known, passed)

    for _, point in share_out(runners, gate, range(len(grid))):
        if point.identity and point.identity not in known:
            known[point.identity] = point
            gated.but(points=tuple(known.values())).write(checkpoint, indent=None)
        yield point


def _gate_point(
    runner: GpuRunner,
    workload: Workload,
    plain: Config,
    values: Config,
    known: Mapping[str | None, Point],
    passed: set[object],
) -> Point:
    """A verdict belongs to an identity, so one in `known` stands only for the same binary and
    launch. Once a binary has `passed`, its other launches are checked on the target alone."""
    config, point = plain | values, Point(values=values)
    try:
        runner.kernel.check(workload, config)
        point = point.but(identity=runner.identity(workload, config))
        binary = tuple(runner.variant(workload, config).stages.values())
        if earlier := known.get(point.identity):
            passed.update([] if earlier.failure else [binary])
            return earlier.but(values=values)
        if binary in passed:
            report = runner.check_target(workload, config)
        elif not (report := runner.gate(workload, config, thorough=True, companions=False)).failure:
            passed.add(binary)
    except BadInput as error:
        return point.but(failure=("invalid", str(error)))
    except KernelFailed as error:
        return point.but(failure=(error.reason, str(error)))
    return point.but(errors=report, failure=report.failure and ("incorrect", report.failure))
