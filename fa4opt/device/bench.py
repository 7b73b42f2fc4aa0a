"""Our kernel beside its peers, in the same shuffled rounds."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, median

from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.core.records import Record, Stored, now
from fa4opt.core.stats import Comparison, Telemetry, compare, tflops
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import COLD_L2_POLICY, L2_POLICY, PeerChoice, Regime, Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, spell_config
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.families import family_of
from fa4opt.workloads.suites import name_of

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


class SideBySide(Record):
    """Our variants and the peers on one workload, all timed in the same rounds."""

    ms: dict[str, float]  # the median time of one launch, by contender
    against: dict[str, Comparison]  # the gain of our first variant over each peer
    peers: dict[str, PeerChoice]  # those that ran
    skipped: dict[str, str]  # why a peer did not run
    telemetry: Telemetry | None


def time_beside_peers(
    gpu: Gpu,
    workload: Workload,
    ours: Mapping[str, Variant],
    peers: Sequence[str],
    rounds: int,
    regime: Regime = "burst",
    rivals: Mapping[str, PeerChoice] | None = None,
) -> SideBySide:
    """The one measurement behind both `bench` and a search's closing survey. `rivals` are those of
    `ours` that count as peers."""
    chosen, skipped = {}, {}
    for peer in peers:
        try:
            chosen[peer] = gpu.choose_peer(peer, workload)
        except RunFailed as error:
            skipped[peer] = str(error)
    names = [*ours, *chosen]
    timings = gpu.time([*ours.values(), *chosen], workload, rounds, regime)
    chosen |= rivals or {}
    return SideBySide(
        ms=dict(zip(names, map(median, timings.ms), strict=True)),
        against={peer: compare(timings, 0, names.index(peer)) for peer in chosen},
        peers=chosen,
        skipped=skipped,
        telemetry=timings.telemetry,
    )


def run_bench(
    runner: GpuRunner,
    ours: Mapping[Workload, tuple[Kernel, Config]],
    regime: Regime,
    say: Callable[[str], None],
    peers: Sequence[str] | None,
    rounds: int | None,
    rivals: Sequence[Kernel],
) -> Bench:
    """`peers` limits the peers, and `rivals` are other kernels to count among them."""
    for workload, (kernel, config) in ours.items():
        runner.builder.submit(kernel, workload, config)
    rows, rounds = [], rounds or ROUNDS[regime]
    for workload, (kernel, config) in ours.items():
        say(f"timing {workload.key}")
        known = family_of(workload).peers_of(workload)
        names = [name for name in known if peers is None or name in peers]
        own = runner.with_kernel(kernel)
        rows.append(_row(own, workload, config, names, regime, rounds, rivals))
    builds: dict[str, dict[str, None]] = {}
    for name, choice in (each for row in rows for each in row.peers.items()):
        builds.setdefault(name, {})[choice.build] = None
    speedups = [row.against_fastest.speedup for row in rows if row.against_fastest]
    return Bench(
        device=runner.environment.device,
        environment=runner.environment,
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
