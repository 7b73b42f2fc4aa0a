"""Where the judge gets its evidence: `measured.MeasuredLab` or `replay.RecordedLab`."""

from collections.abc import Mapping, Sequence

from fa4opt.core.environment import Environment
from fa4opt.core.records import Record, Source
from fa4opt.core.stats import Comparison
from fa4opt.device.messages import Regime, Timings
from fa4opt.device.survey import Survey
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, Knob, Value, read_config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.run import Start
from fa4opt.runtime import tuned
from fa4opt.trace.findings import Finding
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import GateReport


class Proposal(Record):
    config: Config
    proposer: str
    why: str
    patches: tuple[str, ...] = ()  # the whole stack
    patch: str | None = None  # the one that this proposal adds
    predicted_gain_pct: float | None = None
    bold: bool = False  # it answers large findings, so a tie means that something else now limits


Reference = Entry | Proposal  # what a candidate is timed against


class Lab:
    """For one workload and one source. This class gives the answers that need only the kernel's
    spec, and a subclass measures. A variant that fails raises `KernelFailed`."""

    source: Source = "measured"
    regimes: Sequence[Regime] = ("burst", "sustained")
    card: str | None = None  # which of the run's GPUs
    lookahead = 1  # how many configs are worth preparing ahead

    def __init__(self, kernel: Kernel, workload: Workload, environment: Environment) -> None:
        self._kernel, self.workload, self.environment = kernel, workload, environment
        self.kernel = kernel.reference
        self.knobs: Sequence[Knob] = kernel.info.knobs
        self.likely: Sequence[Sequence[Config]] = kernel.info.likely

    def baseline(self, start: Start) -> Config:
        if start == "plain":
            return self._kernel.info.plain
        return tuned.config_for(self._kernel, self.workload, self.environment.device)

    def complete(self, config: Config) -> Config:
        """With exactly this source's knobs: new ones at their plain value."""
        return self._kernel.complete(config)

    def read(self, settings: Mapping[str, Value]) -> Config:
        """Knob values as a user gave them. Raises `BadInput` for any that cannot be tried."""
        return read_config(self.knobs, settings)

    def check(self, config: Config) -> None:
        """Raise `BadInput` if the config cannot be tried."""
        self._kernel.check(self.workload, config)

    def canonical(self, config: Config) -> Config:
        return self._kernel.canonical(self.workload, config)

    def prepare(self, configs: list[Config]) -> None:
        """A hint that these will be asked for soon."""

    def prepare_gate(self, config: Config) -> None:
        """A hint that a thorough gate may follow."""

    def forget(self) -> None:
        """Undo whatever the code that ran so far may have done to the lab."""

    def survey(self, config: Config, baseline: Config, peers: bool) -> Survey | None:
        """Time and energy beside the baseline and the peers, if those can be measured."""

    def patched(self, patches: tuple[str, ...]) -> "Lab":
        """The lab for the original source with these patches."""
        raise NotImplementedError

    def identity(self, config: Config) -> str:
        raise NotImplementedError

    def gate(self, config: Config, thorough: bool) -> GateReport:
        raise NotImplementedError

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        """Fresh paired samples. A variant and itself are timed as two separately loaded copies."""
        raise NotImplementedError

    def findings(self, config: Config) -> tuple[Finding, ...]:
        """From a trace; none if it cannot be made."""
        raise NotImplementedError

    def time_aligned(self, config: Config, reference: Reference) -> Comparison:
        """For a patch, whose small gain may be owed to where its code happens to lie."""
        raise NotImplementedError

    def audit(self, config: Config, reference: Reference, claimed: Comparison) -> str:
        """The last checks before a patch is accepted. Returns a note on what was done."""
        raise NotImplementedError
