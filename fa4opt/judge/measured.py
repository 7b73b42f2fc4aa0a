"""The lab that uses a GPU."""

from collections.abc import Sequence

from fa4opt.binary.cubin import Cubin
from fa4opt.build.artifact import Artifact
from fa4opt.core.errors import Fa4optError
from fa4opt.core.stats import Comparison
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Regime, Timings, Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.device.survey import Survey, take_survey
from fa4opt.device.tools import check_memory
from fa4opt.judge import audit
from fa4opt.judge.lab import Lab, Reference
from fa4opt.judge.patches.sources import Sources, Stack
from fa4opt.knobs import Config, config_key
from fa4opt.ledger.classes import LoadClass
from fa4opt.ledger.entries import warn_once
from fa4opt.ledger.run import trace_path
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.findings import Finding
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.gate import GateReport
from fa4opt.workloads.sample import Sample

LANES = 6
QUICK_RESOLUTION_PCT = 0.25


def is_timed_quickly(workload: Workload) -> bool:
    """The dense forward pass is tuned to tenths of a percent, which only long bursts resolve."""
    return isinstance(workload, Attention) and (workload.ragged or workload.backward)


class MeasuredLab(Lab):
    def __init__(
        self, runner: GpuRunner, workload: Workload, sources: Sources, sample: Sample | None = None
    ) -> None:
        super().__init__(runner.kernel, workload, runner.environment)
        self.runner, self.lookahead, self._sources = runner, runner.builder.jobs, sources
        self.card, self.sample = f"GPU {runner.gpu.index}", sample or Sample.of(workload)
        self._quick = is_timed_quickly(workload)
        self._passed: dict[tuple[str, str], GateReport] = {}  # by source and config
        if self._quick:
            self.lanes, self.resolution_pct = min(LANES, self.lookahead), QUICK_RESOLUTION_PCT
            if all(getattr(each, "memory_bound", False) for each in self.sample.batches):
                self.regimes = ("burst",)  # moving bytes does not reach the power cap

    @classmethod
    def of(cls, runner: GpuRunner, tuned: LoadClass, sources: Sources) -> "MeasuredLab":
        """For a class, on its own kernel."""
        workload = parse_workload(tuned.shape)
        return cls(runner.with_kernel(sources.original), workload, sources, tuned.sample)

    def patched(self, patches: Stack) -> "MeasuredLab":
        runner = self.runner.with_kernel(self._sources.kernel(patches))
        other = MeasuredLab(runner, self.workload, self._sources, self.sample)
        other._passed = self._passed
        return other

    def prepare(self, configs: list[Config]) -> None:
        self.runner.builder.prefetch(self.runner.kernel, self.workload, configs)

    def built(self, config: Config) -> Artifact:
        return self.runner.builder.build(self.runner.kernel, self.workload, config)

    def is_ready(self, config: Config) -> bool:
        return self.runner.builder.has_built(self.runner.kernel, self.workload, config)

    def compile_seconds(self) -> float:
        return self.runner.builder.compile_seconds

    def identity(self, config: Config) -> str:
        return self.runner.identity(self.workload, config)

    def prepare_gate(self, config: Config) -> None:
        if not self._quick:  # or the verdict comes long before the compile would
            self.runner.prepare_gate(self.workload, config)

    def check_target(self, config: Config) -> GateReport:
        return self.runner.check_target(self.workload, config)

    def gate(self, config: Config, thorough: bool) -> GateReport:
        passed = self._passed.pop((self.runner.kernel.digest, config_key(config)), None)
        return passed or self.runner.gate(self.workload, config, thorough)

    def gate_ahead(self, worker: Gpu, config: Config) -> None:
        """Run the whole gate on another worker of this card. A pass answers the next `gate`."""
        report = self.runner.with_gpu(worker).gate(self.workload, config, thorough=True)
        if not report.failure:
            self._passed[self.runner.kernel.digest, config_key(config)] = report

    def time(self, config: Config, reference: Reference, rounds: int, regime: Regime) -> Timings:
        pair, gpu, batches = self._pair(config, reference), self.runner.gpu, self.sample.batches
        if self._quick and not any(each.patched for each in pair):
            by_batch = gpu.time_batches(pair, batches, rounds, regime)
        else:
            by_batch = [gpu.time(pair, each, rounds, regime) for each in batches]
        ms = tuple(
            tuple(float(f"{self.sample.mean(each):.6g}") for each in zip(*side, strict=True))
            for side in zip(*(timings.ms for timings in by_batch), strict=True)
        )
        return by_batch[-1].but(ms=ms)

    def time_each(
        self, configs: Sequence[Config], batches: Sequence[Workload], rounds: int
    ) -> list[Timings]:
        self.prepare(list(configs))
        variants = [self.runner.variant(self.workload, config) for config in configs]
        return self.runner.gpu.time_batches(variants, batches, rounds)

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
                with self.runner.gpu.calling:  # the worker has one buffer for probes
                    save_trace(record_trace(self.runner, self.workload, config, QUICK), path)
            return summarize(load_trace(path)).findings
        except Fa4optError as error:  # a verdict never depends on a trace
            warn_once(f"no trace of {self.workload.key}, and so no findings: {error}")
            return ()

    def survey(self, config: Config, baseline: Config, peers: bool, hurried: bool) -> Survey:
        with self.runner.gpu.calling:  # the worker keeps the peers of one workload
            return take_survey(self.runner, self.workload, config, baseline, peers, hurried)

    def forget(self) -> None:
        self.runner.gpu.renew()

    def _pair(self, config: Config, reference: Reference) -> list[Variant]:
        mine = self.runner.variant(self.workload, config)
        theirs = self.patched(reference.patches).runner.variant(self.workload, reference.config)
        return [mine.but(instance=int(mine == theirs)), theirs]
