"""Where the judge gets its evidence: `measured.MeasuredLab` or `replay.RecordedLab`."""

from collections.abc import Mapping, Sequence

from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record, Source
from fa4opt.core.stats import Comparison
from fa4opt.device.messages import Regime, Timings
from fa4opt.device.survey import Survey
from fa4opt.kernel import Kernel, SpecFailed
from fa4opt.knobs import Config, Knob, Value, read_config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.run import Start
from fa4opt.runtime import tuned
from fa4opt.runtime.binaries import code_of
from fa4opt.runtime.choices import Choice
from fa4opt.trace.findings import Finding
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import GateReport
from fa4opt.workloads.sample import Sample


class Proposal(Record):
    config: Config
    proposer: str
    why: str
    patches: tuple[str, ...] = ()  # the whole stack
    patch: str | None = None  # the one that this proposal adds
    predicted_gain_pct: float | None = None


Reference = Entry | Proposal  # what a candidate is timed against


class Lab:
    """For one workload and one source. This class gives the answers that need only the kernel's
    spec, and a subclass measures. A variant that fails raises `KernelFailed`."""

    source: Source = "measured"
    regimes: Sequence[Regime] = ("burst", "sustained")
    baseline_name: str | None = None  # if it is not the config that the run starts from
    card: str | None = None  # which of the run's GPUs
    times_batches = True  # whether `time_each` can answer
    lookahead = 1  # how many configs are worth preparing ahead
    lanes = 1  # how many threads it takes to keep the GPU busy, while some wait for compiles
    resolution_pct = 0.0  # a smaller gain counts as noise, however steady the samples are

    def __init__(self, kernel: Kernel, workload: Workload, environment: Environment) -> None:
        self._kernel, self.workload, self.environment = kernel, workload, environment
        self.kernel, self.sample = kernel.reference, Sample.of(workload)
        self.knobs: Sequence[Knob] = kernel.info.knobs
        self.likely: Sequence[Sequence[Config]] = kernel.info.likely

    def baseline(self, start: Start) -> Config:
        if start == "plain":
            return self._kernel.info.plain
        return tuned.config_for(self._kernel, self.workload, self.environment.device)

    def in_use(self, batch: Workload, candidate: Config) -> Config:
        """What another batch of this class gets today. Raises `BadInput` unless that and the
        candidate both run it on their binaries for this lab's workload."""
        kernel = self._kernel
        theirs = tuned.config_for(kernel, batch, self.environment.device)
        for config in (candidate, theirs):
            kernel.check(batch, config)
            if len({code_of(Choice(kernel, each, config)) for each in (batch, self.workload)}) > 1:
                raise BadInput("the batches of this class need different binaries")
        return theirs

    def default(self) -> Config:
        """What the kernel's own rule chooses."""
        return self._kernel.default(self.workload)

    def complete(self, config: Config) -> Config:
        """With exactly this source's knobs: new ones at their plain value."""
        return self._kernel.complete(config)

    def read(self, settings: Mapping[str, Value]) -> Config:
        """Knob values as a user gave them. Raises `BadInput` for any that cannot be tried."""
        return read_config(self.knobs, settings)

    def check(self, config: Config) -> None:
        """Raise `BadInput` if the config cannot be tried."""
        self._kernel.check(self.workload, config)

    def allows(self, config: Config) -> bool:
        try:
            self.check(config)
        except SpecFailed:
            raise
        except BadInput:
            return False
        return True

    def canonical(self, config: Config) -> Config:
        return self._kernel.canonical(self.workload, config)

    def signature(self, config: Config) -> str:
        """Configs that share this share their identity too, and it needs no compile."""
        kernel, workload = self._kernel, self.workload
        stages = map(kernel.for_stage, kernel.stages(workload, config))
        code = [each.code_parameters(workload, config) for each in stages]
        return repr((code, kernel.launch(workload, config, self.environment.sms)))

    def prepare(self, configs: list[Config]) -> None:
        """A hint that these will be asked for soon."""

    def is_ready(self, config: Config) -> bool:
        """Whether it can be measured without waiting for a compile."""
        return True

    def compile_seconds(self) -> float:
        """How long a config that is not ready may be expected to take."""
        return 0

    def prepare_gate(self, config: Config) -> None:
        """A hint that a thorough gate may follow."""

    def forget(self) -> None:
        """Undo whatever the code that ran so far may have done to the lab."""

    def survey(self, config: Config, baseline: Config, peers: bool, hurried: bool) -> Survey | None:
        """Time and energy beside the baseline and the peers, if those can be measured."""

    def patched(self, patches: tuple[str, ...]) -> "Lab":
        """The lab for the original source with these patches."""
        raise NotImplementedError

    def identity(self, config: Config) -> str:
        raise NotImplementedError

    def gate(self, config: Config, thorough: bool) -> GateReport:
        raise NotImplementedError

    def check_target(self, config: Config) -> GateReport:
        """The gate on the workload itself, which is all that a loser needs."""
        return self.gate(config, thorough=False)

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        """Fresh paired samples, each a mean over the calls that `sample` stands for. A variant and
        itself are timed as two separately loaded copies."""
        raise NotImplementedError

    def time_each(
        self, configs: Sequence[Config], batches: Sequence[Workload], rounds: int
    ) -> list[Timings]:
        """By batch. The batches must run on the binaries of this lab's workload."""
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
