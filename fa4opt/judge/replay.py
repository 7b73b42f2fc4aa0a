"""A lab that serves a recorded pool. Every sample that it gives was measured on a GPU."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.paths import bundled, pools_folder
from fa4opt.device.messages import Regime, Timings
from fa4opt.judge.lab import Lab, Reference
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.pool import Point, Pool, pools_in
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, Knob, Value, changes, config_key, read_config, spell, spell_config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.run import Start
from fa4opt.trace.findings import Finding
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import GateReport
from fa4opt.workloads.sample import Sample


class RecordedLab(Lab):
    """It answers from the pool alone, which outlives changes to its kernel."""

    source = "recorded"
    regimes = ("burst",)
    times_batches = False

    def __init__(self, pool: Pool, sources: Sources | None = None, card: str | None = None) -> None:
        self._sources, self.kernel, self.card = sources, pool.kernel, card
        self.pool, self.environment = pool, pool.environment
        self.workload, self.knobs, self.likely = parse_workload(pool.shape), pool.axes, pool.likely
        self.sample, chosen = Sample.of(self.workload), pool.default
        with suppress(BadInput):  # a pool can be searched without its kernel
            kernel = Kernel.named(pool.kernel).for_arch(pool.environment.arch)
            info = kernel.info
            needs = {knob.name: knob.needs for knob in info.knobs}
            self.knobs = tuple(axis.but(needs=needs.get(axis.name, {})) for axis in pool.axes)
            # The list says what wins together, so it cannot speak for a kernel that lacked a part.
            listed = {name for entry in info.likely for each in entry for name in each}
            if not chosen and listed <= pool.baseline.keys():
                self.likely, chosen = info.likely, kernel.default(self.workload)
        self._default = pool.baseline | {
            axis.name: _nearest(axis, (chosen or pool.baseline).get(axis.name))
            for axis in pool.axes
        }
        self._points = {config_key(pool.baseline | point.values): point for point in pool.points}
        self._served: Counter[str] = Counter()

    def patched(self, patches: tuple[str, ...]) -> "RecordedLab":
        if patches:
            if self._sources:
                self._sources.files(patches)  # one that could never be tried has its own reason
            raise KernelFailed("invalid", "a patch needs a GPU to be judged; this run is a replay")
        return self

    def baseline(self, start: Start) -> Config:
        """Always the plain config: what is tuned today need not be in the grid."""
        return self.pool.baseline

    def default(self) -> Config:
        return self.canonical(self._default)

    def complete(self, config: Config) -> Config:
        return config

    def read(self, settings: Mapping[str, Value]) -> Config:
        info = Kernel.named(self.pool.kernel).info
        retired = [axis for axis in self.knobs if axis.name not in info.plain]
        config = read_config([*info.knobs, *retired], settings)
        self._point(self.pool.baseline | config)
        return config

    def check(self, config: Config) -> None:
        failure = self._point(config).failure
        if failure and failure[0] == "invalid":
            raise BadInput(failure[1])

    def canonical(self, config: Config) -> Config:
        point = self._points.get(config_key(config))
        return config | (point.same_as or {}) if point else config

    def signature(self, config: Config) -> str:
        return config_key(self.canonical(config))

    def identity(self, config: Config) -> str:
        point = self._point(config)
        if not point.identity:
            raise KernelFailed(*point.failure or ("compile_error", "it has no binary"))
        return point.identity

    def gate(self, config: Config, thorough: bool) -> GateReport:
        point = self._point(config)
        if not point.errors:
            raise KernelFailed(*point.failure or ("crashed", "it has no gate result"))
        return point.errors

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        """The candidate's next rounds, so that a trial's screening and its verdict share none."""
        theirs = self._point(reference.config).ms
        twins = config == reference.config == self.pool.baseline
        mine = self.pool.baseline_copy_ms if twins else self._point(config).ms
        first = self._served[config_key(config)]
        self._served[config_key(config)] += rounds
        chosen = [(first + step) % len(mine) for step in range(min(rounds, len(mine)))]
        ms = tuple(tuple(samples[index] for index in chosen) for samples in (mine, theirs))
        return Timings(ms=ms, telemetry=self.pool.telemetry)

    def findings(self, config: Config) -> tuple[Finding, ...]:
        return self._point(config).findings

    def _point(self, config: Config) -> Point:
        if point := self._points.get(config_key(self.canonical(config))):
            return point
        axes = "; ".join(f"{k.name}={','.join(map(spell, k.values))}" for k in self.knobs)
        turned = spell_config(changes(self.pool.baseline, config))
        raise BadInput(f"{turned} was not recorded. The recorded grid is {axes}")


def _nearest(axis: Knob, wanted: Value | None) -> Value:
    if wanted is None or isinstance(wanted, str):
        return wanted if wanted in axis.values and wanted else axis.plain
    return min(axis.values, key=lambda value: abs(float(value) - wanted))


def recorded_pools(kernel: str, shapes: Sequence[str], entries: Iterable[Entry]) -> list[Pool]:
    """With no shapes, all that are recorded. A shape that has a baseline among the run's `entries`
    stays with the pool that this came from."""
    pools = pools_in(pools_folder(), kernel)
    for baseline in (e for e in entries if e.parent is None and e.source == "recorded"):
        if not _began_on(pools.get(shape := baseline.shape), baseline):
            small = pools_in(bundled("experiments") / "pools" / "small", kernel)
            if not _began_on(small.get(shape), baseline):
                raise BadInput(
                    f"this run replayed a pool for {shape} that is not in {pools_folder()}. "
                    "Set FA4OPT_POOLS to its folder, or choose a new --out."
                )
            pools[shape] = small[shape]
    missing = [shape for shape in shapes if shape not in pools]
    if missing or not pools:
        raise BadInput(
            f"with no GPU, only recorded shapes can be searched, and "
            f"{', '.join(missing) or kernel} was not recorded. "
            f"The recorded shapes are: {', '.join(pools) or 'none'}"
        )
    return [pools[shape] for shape in shapes or pools]


def _began_on(pool: Pool | None, baseline: Entry) -> bool:
    """The baseline's entry holds samples of the pool's own."""
    samples = baseline.timing.candidate_ms if baseline.timing else ()
    return bool(pool and set(samples) <= set(pool.baseline_copy_ms))
