"""`bench`: our kernel beside its peers, in the same shuffled rounds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

from fa4opt.commands.arguments import (
    Say,
    config_of,
    coverage_by_any,
    ignore,
    load_family,
    workloads_of,
)
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.records import Record, Stored, now
from fa4opt.core.stats import Comparison, Telemetry, tflops
from fa4opt.device.choice import open_runner
from fa4opt.device.messages import COLD_L2_POLICY, L2_POLICY, PeerChoice, Regime, Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.device.survey import time_beside_peers
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, spell_config
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.batching import MINOR_SHARE
from fa4opt.workloads.families import family_of
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import Coverage, Mix
from fa4opt.workloads.models import Model
from fa4opt.workloads.suites import CORE_SUITE, name_of

OURS = "fa4opt"
ROUNDS: dict[Regime, int] = {"burst": 12, "sustained": 5}


class Row(Record):
    shape: str
    config: Config
    identity: str
    tflops: dict[str, float | None]
    error_ratio: dict[str, float]  # over the gate's floor
    skipped: dict[str, str]  # why a peer is missing
    fastest_peer: str | None
    against_fastest: Comparison | None
    telemetry: Telemetry | None
    name: str | None = None  # of the suite's row
    kernel: str | None = None
    us: dict[str, float | None] = {}  # the median time of one launch, by contender
    floor_us: float | None = None  # on an H100
    memory_bound: bool = False
    peers: dict[str, PeerChoice] = {}
    # The error as a share of the output's norm, by contender: on the timed inputs, and in FP8 on
    # the same lengths with V of non-zero mean, which shows what an accumulator loses.
    error: dict[str, float] = {}
    nonzero_mean_error: dict[str, float] = {}


class Bench(Stored):
    noun = "benchmark"

    device: str
    environment: Environment
    time: str
    regime: Regime
    l2_policy: str = L2_POLICY
    peers: dict[str, str]
    rows: tuple[Row, ...]
    geomean_speedup: float | None  # over the fastest peer of each shape


def bench(
    shapes: Sequence[str] = (),
    *,
    shape_file: Path | None = None,
    model: Model | None = None,
    settings: Sequence[str] = (),
    sustained: bool = False,
    start: str | None = None,
    kernel: str | None = None,
    jobs: int | None = None,
    peers: Sequence[str] | None = None,
    rounds: int | None = None,
    say: Say = ignore,
    covered: Callable[[Coverage], None] = ignore,
) -> Bench:
    """Time our kernel beside its peers. `covered` is told which of the file's calls will be."""
    load_family(kernel)
    mix = read_mix(shapes, [shape_file] if shape_file else [], model)
    source = Kernel.here(kernel, mix.workloads)
    titles: dict[str, str] = {}
    if shape_file or model:
        covered(coverage := coverage_by_any(kernel, mix, shape_file or model))
        titles = _typical_batches(mix, coverage)
        sampled = {each.key for each in mix.workloads if each in mix.sampled}
        shapes = [*titles, *(each.shape for each in coverage.covered if each.shape not in sampled)]
    workloads = workloads_of(shapes or CORE_SUITE)
    sources = {each: Kernel.here(kernel, [each]) for each in workloads}
    # Bad input is refused before the GPU is started.
    for workload, each in sources.items():
        config_of(each, workload, start, settings)
    known = {name.lower(): name for each in workloads for name in family_of(each).peers_of(each)}
    rivals = [Kernel.here(name) for name in peers or () if "/" in name]
    peers = peers and [name for name in peers if "/" not in name]
    names = [OURS, *known, *(each.info.name.lower() for each in rivals)]
    if len(set(names)) < len(names):
        raise BadInput(f"each contender needs a name of its own, and they are {', '.join(names)}")
    if unknown := [name for name in peers or () if name.lower() not in known]:
        raise BadInput(f"there is no peer named {unknown[0]!r}; the peers are {', '.join(known)}")
    peers = peers and [known[name.lower()] for name in peers]
    regime: Regime = "sustained" if sustained else "burst"
    rounds = rounds or ROUNDS[regime]
    with open_runner(source, jobs=jobs) as runner:
        device, rows = runner.environment.device, []
        configs = {w: config_of(k, w, start, settings, device) for w, k in sources.items()}
        for workload, config in configs.items():
            runner.builder.submit(sources[workload], workload, config)
        for workload, config in configs.items():
            say(f"timing {workload.key}")
            usual = family_of(workload).peers_of(workload)
            names = [name for name in usual if peers is None or name in peers]
            own = runner.with_kernel(sources[workload])
            row = _row(own, workload, config, names, regime, rounds, rivals)
            rows.append(row.but(name=titles.get(row.shape, row.name)))
    return _bench(rows, runner.environment, regime)


def _typical_batches(mix: Mix, coverage: Coverage) -> dict[str, str]:
    """One batch of each class that matters in a server's traffic, with the class's name."""
    shares, typical = {each.shape: each.share for each in coverage.covered}, dict[str, str]()
    for name, batches in mix.sampled_classes().items():
        keys = [each.key for each in batches if each.key in shares]
        if keys and (not typical or sum(shares[key] for key in keys) >= MINOR_SHARE):
            typical[keys[len(keys) // 2]] = name
    return typical


def _bench(rows: Sequence[Row], environment: Environment, regime: Regime) -> Bench:
    builds: dict[str, dict[str, None]] = {}
    for name, choice in (each for row in rows for each in row.peers.items()):
        builds.setdefault(name, {})[choice.build] = None
    speedups = [row.against_fastest.speedup for row in rows if row.against_fastest]
    return Bench(
        device=environment.device,
        environment=environment,
        time=now(),
        regime=regime,
        l2_policy=COLD_L2_POLICY if any(row.memory_bound for row in rows) else L2_POLICY,
        peers={name: " or ".join(each) for name, each in builds.items()},
        rows=tuple(rows),
        geomean_speedup=round(geometric_mean(speedups), 4) if speedups else None,
    )


def _gated(runner: GpuRunner, workload: Workload, config: Config) -> tuple[Variant, PeerChoice]:
    """A variant that passes the gate, described as a peer is."""
    report = runner.gate(workload, config, thorough=False)
    if problem := report.failure:
        raise KernelFailed("incorrect", f"the kernel fails the gate at {workload.key}: {problem}")
    choice = PeerChoice(
        build=runner.kernel.reference,
        mode=spell_config(config),
        error_ratio=report.ratio,
        error=report.target_error,
        nonzero_mean_error=report.nonzero_mean_error,
    )
    return runner.variant(workload, config), choice


def _row(
    runner: GpuRunner,
    workload: Workload,
    config: Config,
    peers: Sequence[str],
    regime: Regime,
    rounds: int,
    rivals: Sequence[Kernel],
) -> Row:
    variant, own = _gated(runner, workload, config)
    ours, chosen, skipped = {OURS: variant}, {}, {}
    for rival in map(runner.with_kernel, rivals):
        name = rival.kernel.info.name
        try:
            tuned = config_for(rival.kernel, workload, rival.environment.device)
            ours[name], chosen[name] = _gated(rival, workload, tuned)
        except (BadInput, KernelFailed) as error:
            skipped[name] = str(error)
    timed = time_beside_peers(runner.gpu, workload, ours, peers, rounds, regime, chosen)
    absent: dict[str, float | None] = dict.fromkeys((OURS, *peers, *(k.info.name for k in rivals)))
    fastest = min(timed.peers, key=timed.ms.__getitem__, default=None)
    rates = {name: round(tflops(workload.flops, ms), 1) for name, ms in timed.ms.items()}

    def by_contender(field: str) -> dict[str, float]:
        found = {name: getattr(each, field) for name, each in ({OURS: own} | timed.peers).items()}
        return {name: value for name, value in found.items() if value is not None}

    return Row(
        shape=workload.key,
        config=config,
        identity=runner.identity(workload, config),
        tflops=absent | rates,
        error_ratio=by_contender("error_ratio"),
        skipped=timed.skipped | skipped,
        fastest_peer=fastest,
        against_fastest=timed.against[fastest] if fastest else None,
        telemetry=timed.telemetry,
        name=name_of(workload.key),
        kernel=runner.kernel.info.name,
        us=absent | {name: round(1000 * ms, 2) for name, ms in timed.ms.items()},
        floor_us=round(workload.floor_us, 1) if isinstance(workload, Attention) else None,
        memory_bound=isinstance(workload, Attention) and workload.memory_bound,
        peers=timed.peers,
        error=by_contender("error"),
        nonzero_mean_error=by_contender("nonzero_mean_error"),
    )
