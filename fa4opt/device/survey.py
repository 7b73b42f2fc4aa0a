"""A shape's result beside its baseline and the installed peers, in time and in energy."""

from pathlib import Path

from fa4opt.core.paths import file_stem
from fa4opt.core.records import Stored, now
from fa4opt.core.stats import Comparison
from fa4opt.device.bench import time_beside_peers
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


def survey_path(run: Path, shape: str) -> Path:
    return run / "surveys" / f"{file_stem(shape)}.json"


def read_survey(run: Path, shape: str, identity: str | None) -> Survey | None:
    """The survey of exactly this variant."""
    path = survey_path(run, shape)
    survey = Survey.read(path) if path.exists() else None
    return survey if survey and survey.identity == identity else None


def take_survey(
    runner: GpuRunner, workload: Workload, config: Config, baseline: Config, peers: bool
) -> Survey:
    ours = {TUNED: runner.variant(workload, config), BASELINE: runner.variant(workload, baseline)}
    names = family_of(workload).peers_of(workload) if peers else ()
    timed = time_beside_peers(runner.gpu, workload, ours, names, ROUNDS)
    joules: dict[str, float | None] = {}
    for name in timed.ms:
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
