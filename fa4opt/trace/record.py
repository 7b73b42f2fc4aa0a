"""Makes a trace: size the buffer, splice, measure the probes' cost, and record."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from fa4opt.binary.buffer import HEADER, RECORD_BYTES
from fa4opt.binary.list_code import list_code
from fa4opt.binary.splice import obstacle
from fa4opt.core.errors import BadInput, Fa4optError, GpuLost, RunFailed
from fa4opt.core.records import now
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, changes
from fa4opt.spec import MAIN
from fa4opt.trace.decode import record_counts
from fa4opt.trace.file import MAX_EVENTS
from fa4opt.trace.model import Advice, Call, Fidelity, Header, Level, SelfTest, Trace
from fa4opt.trace.plan import Plan, plans, weight
from fa4opt.trace.probing import Probing, Recording, Subject, built_subject
from fa4opt.trace.selftest import self_test
from fa4opt.trace.stream import is_streaming
from fa4opt.workloads import Workload

CHOOSING_ROUNDS = 3
# The best of several short timings looks better than it is, so it must clear the limit by this.
CHOOSING_MARGIN = 0.85
ALIGNMENT_PCT = 1  # about the most that another alignment can save
GRID_OVERHEAD_PCT = 0.3
# A dynamic schedule gives a CTA other tiles on each launch.
HEADROOM, SPARE_RECORDS = 1.3, 64


@dataclass(frozen=True)
class Options:
    level: Level = "roles"
    max_events: int = 250_000  # kept in the file
    max_overhead_pct: float = 2  # past this, the waits are shared out among several launches
    buffer_bytes: int = 256 * 2**20
    alignments: int = 8  # instruction shifts to choose among; eight make a 128-byte cache line
    rounds: int = 10  # for measuring the overhead; 0 leaves it unknown
    borrow: bool = False
    listing: bool = True  # keep the instructions and their source lines


DEFAULT = Options()
QUICK = Options(max_events=40_000, alignments=1, rounds=3, listing=False)  # enough for findings


class Probed(NamedTuple):
    sites: Sequence[int]
    shift: int
    variant: Variant
    estimate_pct: float


def record_trace(
    runner: GpuRunner,
    workload: Workload,
    config: Config,
    options: Options = DEFAULT,
    say: Callable[[str], None] = lambda _: None,
) -> Trace:
    stages = runner.kernel.stages(workload, config)
    if options.max_events > (most := MAX_EVENTS // len(stages)):
        raise BadInput(f"a trace of this call can keep {most:,} events at most; ask for fewer")
    say("building")
    trace = record_subject(built_subject(runner, workload, config), options, say)
    advice = tuple(advise(runner.kernel, workload, config))
    trace = replace(trace, header=trace.header.but(advice=advice))
    if len(stages) == 1:
        return trace
    others, untraced = [], {}
    for stage in (name for name in stages if name != MAIN):
        say(f"tracing the {stage} stage")
        try:
            others.append(record_subject(built_subject(runner, workload, config, stage), options))
        except GpuLost:
            raise
        except Fa4optError as error:  # the other stages' traces are still worth having
            untraced[stage] = str(error)
    call = Call(stages=stages, ms=_call_ms(runner, workload, config, trace), untraced=untraced)
    return replace(_as_stage(trace, call), others=tuple(_as_stage(each, call) for each in others))


def _call_ms(runner: GpuRunner, workload: Workload, config: Config, main: Trace) -> float:
    if main.header.fidelity.timed:
        return main.header.ms
    return min(runner.gpu.time([runner.variant(workload, config)], workload, CHOOSING_ROUNDS).ms[0])


def _as_stage(trace: Trace, call: Call) -> Trace:
    """Only the whole call can be timed from outside, so a stage's time comes from its probes."""
    ns = max(int(trace.ctas["end_ns"].max()), 1)
    later = tuple(_as_stage(launch, call) for launch in trace.later)
    return replace(trace, header=trace.header.but(ms=ns / 1e6, call=call), later=later)


def record_subject(
    subject: Subject, options: Options = DEFAULT, say: Callable[[str], None] = lambda _: None
) -> Trace:
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        probing = Probing.of(subject, options.borrow, Path(folder))
        binary, tested = probing.binary, None
        choices = list(plans(binary.program, binary.labels, options.level))
        streams = is_streaming(subject.workload.flops, getattr(subject.workload, "bytes", 0))
        if streams and not subject.foreign:
            # Its loop waits anyway. The cost is at entry and exit, which every launch would pay.
            # That is not so for all of others' kernels, where probes may hold up the loads.
            choices = choices[:1]
        if subject.foreign or binary.unusual or obstacle(binary) or not choices[0][0]:
            say("testing the probes")
            tested = self_test(probing, choices[0][0], wants_waits=options.level == "roles")
        if probing.method.ends_only:
            choices, options = [[[]]], replace(options, level="grid")
        recorder = Recorder(probing, options, tested)
        if not probing.method.ends_only:
            say("counting records")
            recorder.size_buffer(choices[0][0])
        say("timing the probes")
        launches, overheads = _timed_launches(recorder, choices, options)
        say("recording")
        events = options.max_events // len(launches)
        recordings = [probing.run(launch.variant) for launch in launches]
        first, *later = map(partial(recorder.trace, events), launches, recordings, overheads)
    listed = options.listing and not probing.method.ends_only
    listing = list_code(binary, subject.sources or {}) if listed else None
    return replace(first, later=tuple(later), listing=listing)


def _timed_launches(
    recorder: "Recorder", choices: list[Plan], options: Options
) -> tuple[list[Probed], Sequence[Comparison | None]]:
    """The short timings that choose a plan may flatter it. Then the lightest takes its place."""
    limit = GRID_OVERHEAD_PCT if options.level == "grid" else options.max_overhead_pct
    launches = _lightest_needed(recorder, choices, limit * CHOOSING_MARGIN)
    overheads = recorder.overheads(launches)
    too_costly = any(each and each.gain_pct > limit for each in overheads)
    if too_costly and options.alignments > 1 and len(launches) < len(choices[-1]):
        launches = recorder.align(choices[-1], limit * CHOOSING_MARGIN)
        overheads = recorder.overheads(launches)
    return launches, overheads


def _lightest_needed(recorder: "Recorder", choices: list[Plan], limit: float) -> list[Probed]:
    """The first plan whose launches all stay under the limit, or else the last."""
    program, (single, *shared) = recorder.probing.program, choices
    (whole,) = recorder.align(single, limit)
    if whole.estimate_pct <= limit or not shared:
        return [whole]
    for plan in shared[:-1]:
        # Cost follows the number of probes in the loop closely enough to rule a plan out.
        if whole.estimate_pct * weight(program, plan) <= limit * weight(program, single):
            launches = recorder.align(plan, limit)
            if all(launch.estimate_pct <= limit for launch in launches):
                return launches
    return recorder.align(shared[-1], limit)


class Recorder:
    def __init__(self, probing: Probing, options: Options, tested: SelfTest | None) -> None:
        self.probing, self._options, self._tested = probing, options, tested
        self._gpu, self._workload, self._plain = probing.gpu, probing.workload, probing.plain
        probing.allocate()

    def size_buffer(self, sites: Sequence[int]) -> None:
        """A launch with no room still counts its records. Make room for the busiest warp in every
        CTA; if that is too much, in as many as fit."""
        layout, budget = self.probing.headers, self._options.buffer_bytes
        counted = self.probing.run(self.probing.variant(sites))
        wanted = int(record_counts(counted.buffer, counted.layout).max() * HEADROOM) + SPARE_RECORDS
        lanes = len(layout.recorded_warps)
        fitting = (budget // lanes - HEADER.itemsize) // RECORD_BYTES
        layout = layout.but(capacity=max(1, min(wanted, fitting)))
        ctas = max(1, min(layout.ctas, budget // (lanes * layout.slot_bytes)))
        self.probing.allocate(layout.capacity, ctas)

    def align(self, plan: Plan, enough_pct: float) -> list[Probed]:
        """The fastest alignment of each launch's probes: of the even shifts, and of the odd ones
        too if the best so far only just misses."""
        if self._options.alignments == 1:
            return [Probed(sites, 0, self.probing.variant(sites), 0) for sites in plan]
        best: dict[int, Probed] = {}
        undecided = list(range(len(plan)))
        for parity in (0, 1):
            tries = list(product(undecided, range(parity, self._options.alignments, 2)))
            if not tries:
                break
            variants = self.probing.variants([(plan[index], shift) for index, shift in tries])
            contenders = [*variants, self._plain]
            timings = self._gpu.time(contenders, self._workload, CHOOSING_ROUNDS, "short")
            *probed, plain = map(min, timings.ms)  # a disturbance only ever adds time
            for (index, shift), variant, ms in zip(tries, variants, probed, strict=True):
                tried = Probed(plan[index], shift, variant, 100 * (ms / plain - 1))
                best[index] = min(best.get(index, tried), tried, key=lambda each: each.estimate_pct)
            undecided = [i for i in best if 0 < best[i].estimate_pct - enough_pct < ALIGNMENT_PCT]
        return list(best.values())

    def overheads(self, launches: Sequence[Probed]) -> Sequence[Comparison | None]:
        """Of each launch, on rounds that did not choose its alignment."""
        if not (rounds := self._options.rounds):
            return [None] * len(launches)
        contenders = [self._plain, *(launch.variant for launch in launches)]
        # The first round follows the loading of the code, and is often slow.
        timings = self._gpu.time(contenders, self._workload, rounds + 1).undisturbed(rounds)
        return [compare(timings, 0, index) for index in range(1, len(contenders))]

    def trace(
        self,
        max_events: int,
        probed: Probed,
        recording: Recording,
        overhead: Comparison | None = None,
    ) -> Trace:
        subject, workload, options = self.probing.subject, self._workload, self._options
        decoded = self.probing.decode(recording, probed.sites, max_events)
        # Such probes are known to fail, and the self-test saw only the start of a few CTAs.
        if subject.binary.cubin.old_arch and (decoded.corrupt or not recording.identical):
            harm = "made corrupt records" if decoded.corrupt else "changed its output"
            advice = "; try --level grid" if probed.sites else ""
            raise RunFailed(f"probes in this binary of CUDA 12's format {harm}{advice}")
        header = Header(
            time=now(),
            environment=self._gpu.environment,
            kernel=subject.kernel,
            shape=workload.key,
            flops=workload.flops,
            bytes=getattr(workload, "bytes", 0),
            memory_bound=getattr(workload, "memory_bound", False),
            config=subject.plain.config,
            turned=subject.turned or {},
            identity=subject.identity,
            stage=subject.stage,
            level=options.level,
            ms=overhead.ms if overhead else int(decoded.ctas["end_ns"].max()) / 1e6,
            program=self.probing.program,
            probed=tuple(probed.sites),
            lanes=decoded.lanes,
            fidelity=Fidelity(
                overhead_pct=overhead.gain_pct if overhead else 0,
                overhead_low_pct=overhead.low_pct if overhead else 0,
                overhead_high_pct=overhead.high_pct if overhead else 0,
                bit_identical=recording.identical and subject.deterministic,
                within_budget=recording.identical and not subject.deterministic,
                by_spread=subject.foreign and not subject.deterministic,
                in_graph=subject.in_graph,
                records=decoded.records,
                dropped=decoded.dropped,
                corrupt=decoded.corrupt,
                recorded_ctas=recording.layout.recorded_ctas or recording.layout.ctas,
                empty_probe_cycles=decoded.empty_probe_cycles,
                timer_step_ns=decoded.timer_step_ns,
                code_shift=probed.shift,
                self_test=self._tested,
                timed=bool(overhead),
            ),
        )
        return Trace(header, decoded.ctas, decoded.tiles, decoded.events)


def advise(kernel: Kernel, workload: Workload, config: Config) -> Iterator[Advice]:
    """The remedies that would change this config into one that can run."""
    for remedy in kernel.info.remedies:
        if any(config.get(name) in values for name, values in remedy.unless.items()):
            continue
        allowed = (config | o for o in remedy.options if kernel.allows(workload, config | o))
        changed = next(allowed, config)
        if kernel.canonical(workload, changed) != kernel.canonical(workload, config):
            change = changes(config, changed)
            told = remedy.model_dump(include={"kind", "causes", "why", "recovers"})
            yield Advice(change=change, **told)
