"""The lab that uses a GPU."""

from fa4opt.binary.cubin import Cubin
from fa4opt.build.artifact import Artifact
from fa4opt.core.errors import Fa4optError
from fa4opt.core.stats import Comparison
from fa4opt.device.messages import Regime, Timings, Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.device.survey import Survey, take_survey
from fa4opt.device.tools import check_memory
from fa4opt.judge import audit
from fa4opt.judge.lab import Lab, Reference
from fa4opt.judge.patches.sources import Sources, Stack
from fa4opt.knobs import Config
from fa4opt.ledger.entries import warn_once
from fa4opt.ledger.run import trace_path
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.findings import Finding
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import GateReport


class MeasuredLab(Lab):
    def __init__(self, runner: GpuRunner, workload: Workload, sources: Sources) -> None:
        super().__init__(runner.kernel, workload, runner.environment)
        self.runner, self.lookahead, self._sources = runner, runner.builder.jobs, sources
        self.card = f"GPU {runner.gpu.index}"

    def patched(self, patches: Stack) -> "MeasuredLab":
        runner = self.runner.with_kernel(self._sources.kernel(patches))
        return MeasuredLab(runner, self.workload, self._sources)

    def prepare(self, configs: list[Config]) -> None:
        self.runner.builder.prefetch(self.runner.kernel, self.workload, configs)

    def built(self, config: Config) -> Artifact:
        return self.runner.builder.build(self.runner.kernel, self.workload, config)

    def identity(self, config: Config) -> str:
        return self.runner.identity(self.workload, config)

    def prepare_gate(self, config: Config) -> None:
        self.runner.prepare_gate(self.workload, config)

    def gate(self, config: Config, thorough: bool) -> GateReport:
        return self.runner.gate(self.workload, config, thorough)

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        return self.runner.gpu.time(self._pair(config, reference), self.workload, rounds, regime)

    def time_aligned(self, config: Config, reference: Reference) -> Comparison:
        pair = self._pair(config, reference)
        return audit.across_alignments(self.runner.gpu, self.workload, pair)

    def audit(self, config: Config, reference: Reference, claimed: Comparison) -> str:
        pair = self._pair(config, reference)
        audit.cross_check(self.runner.gpu, self.workload, pair, claimed)
        symbols = [Cubin.read(stage.cubin).kernel for stage in self.built(config).stages.values()]
        return check_memory(pair[0], self.workload, symbols, **self.runner.gpu.variables)

    def findings(self, config: Config) -> tuple[Finding, ...]:
        """The trace stays in the run's folder, for `show` and `diff`."""
        path = trace_path(self._sources.folder, self.workload.key, self.identity(config))
        try:
            if not path.exists():
                save_trace(record_trace(self.runner, self.workload, config, QUICK), path)
            return summarize(load_trace(path)).findings
        except Fa4optError as error:  # a verdict never depends on a trace
            warn_once(f"no trace of {self.workload.key}, and so no findings: {error}")
            return ()

    def survey(self, config: Config, baseline: Config, peers: bool) -> Survey:
        return take_survey(self.runner, self.workload, config, baseline, peers)

    def forget(self) -> None:
        self.runner.gpu.renew()

    def _pair(self, config: Config, reference: Reference) -> list[Variant]:
        mine = self.runner.variant(self.workload, config)
        theirs = self.patched(reference.patches).runner.variant(self.workload, reference.config)
        return [mine.but(instance=int(mine == theirs)), theirs]
