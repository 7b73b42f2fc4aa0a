"""A shape's result beside its baseline and the installed peers, in time and in energy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from fa4opt.core.errors import RunFailed
from fa4opt.core.paths import file_stem
from fa4opt.core.records import Record, Stored, now
from fa4opt.core.stats import Comparison, Telemetry, compare
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import PeerChoice, Regime, Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.knobs import Config
from fa4opt.workloads import Workload
from fa4opt.workloads.families import family_of

TUNED, BASELINE = "tuned", "baseline"
ROUNDS = 6


class Survey(Stored):
    """`ms` and `joules` are for one launch of `tuned`, `baseline` and each peer."""

    noun = "survey"

    shape: str
    time: str
    identity: str  # of the tuned variant
    ms: dict[str, float]  # in bursts, in the same rounds
    joules: dict[str, float]  # under sustained load; empty if the card does not say
    against: dict[str, Comparison]  # the tuned variant's gain over each peer
    skipped: dict[str, str]  # why a peer is missing

    @property
    def faster_peers(self) -> list[str]:
        return [peer for peer, gain in self.against.items() if gain.high_pct < 0]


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


def survey_path(run: Path, shape: str) -> Path:
    return run / "surveys" / f"{file_stem(shape)}.json"


def read_survey(run: Path, shape: str, identity: str | None) -> Survey | None:
    """The survey of exactly this variant."""
    path = survey_path(run, shape)
    survey = Survey.read(path) if path.exists() else None
    return survey if survey and survey.identity == identity else None


def take_survey(
    runner: GpuRunner,
    workload: Workload,
    config: Config,
    baseline: Config,
    peers: bool,
    hurried: bool = False,
) -> Survey:
    """A `hurried` one has short bursts, and leaves out the energy."""
    ours = {TUNED: runner.variant(workload, config), BASELINE: runner.variant(workload, baseline)}
    names = family_of(workload).peers_of(workload) if peers else ()
    regime: Regime = "short" if hurried else "burst"
    timed = time_beside_peers(runner.gpu, workload, ours, names, ROUNDS, regime)
    joules: dict[str, float | None] = {}
    for name in () if hurried else timed.ms:
        same = name == BASELINE and config == baseline
        joules[name] = joules[TUNED] if same else runner.gpu.joules(ours.get(name, name), workload)
    return Survey(
        shape=workload.key,
        time=now(),
        identity=runner.identity(workload, config),
        ms=timed.ms,
        joules={name: each for name, each in joules.items() if each},
        against=timed.against,
        skipped=timed.skipped,
    )
