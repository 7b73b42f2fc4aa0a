"""Makes a trace: size the buffer, splice, measure the probes' cost, and record."""

import math
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, zip_longest
from pathlib import Path

from fa4opt.binary.list_code import Counts, list_code
from fa4opt.binary.marks import read_place
from fa4opt.binary.reader import PATIENCE
from fa4opt.core.errors import BadInput, Fa4optError, GpuLost
from fa4opt.core.stats import Comparison, compare
from fa4opt.device.runner import GpuRunner
from fa4opt.knobs import Config
from fa4opt.spec import MAIN
from fa4opt.trace.census import as_run, take_census
from fa4opt.trace.file import MAX_EVENTS
from fa4opt.trace.model import Call, Level, Trace
from fa4opt.trace.physics import is_streaming
from fa4opt.trace.plan import Plan, loop_ends, plans, weight
from fa4opt.trace.probing import Probed, Probing, Subject, built_subject
from fa4opt.trace.variant_lines import with_variant_lines
from fa4opt.trace.whatif import Effort, measure
from fa4opt.workloads import Workload

CHOOSING_ROUNDS = 3
# The best of several short timings looks better than it is, so it must clear the limit by this.
CHOOSING_MARGIN = 0.85
ALIGNMENT_PCT = 1  # about the most that another alignment can save
GRID_OVERHEAD_PCT = 0.3
FOREIGN_PCT = 3  # past this and past the limit, a kernel with no spec loses some of its probes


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
    probes: tuple[str, ...] = ()  # lines of source or addresses to probe besides the waits
    whatif: Effort | None = None  # also measure what delays do

    def __post_init__(self) -> None:
        for text in self.probes:
            read_place(text)
        if self.probes and self.level == "grid":
            raise BadInput("--level grid probes no code, so it takes no --probe")


DEFAULT = Options()
QUICK = Options(max_events=40_000, alignments=1, rounds=3, listing=False)  # enough for findings


def record_trace(
    runner: GpuRunner,
    workload: Workload,
    config: Config,
    options: Options = DEFAULT,
    say: Callable[[str], None] = lambda _: None,
) -> Trace:
    kept = runner.kernel.kept_stages(workload)
    stages = tuple(name for name in runner.kernel.stages(workload, config) if name not in kept)
    if options.max_events > (most := MAX_EVENTS // len(stages)):
        raise BadInput(f"a trace of this call can keep {most:,} events at most; ask for fewer")
    say("building")
    trace = record_subject(main := built_subject(runner, workload, config), options, say)
    if len(stages) == 1:
        return trace
    others, untraced, plain = [], {}, replace(options, probes=())
    for stage in (name for name in stages if name != MAIN):
        say(f"tracing the {stage} stage")
        try:
            others.append(record_subject(built_subject(runner, workload, config, stage), plain))
        except GpuLost:
            raise
        except Fa4optError as error:  # the other stages' traces are still worth having
            untraced[stage] = str(error)
    ms = trace.header.ms
    if not trace.header.fidelity.timed:
        ms = min(runner.gpu.time([main.plain], workload, CHOOSING_ROUNDS).ms[0])
    call = Call(stages=stages, ms=ms, untraced=untraced)
    return replace(_as_stage(trace, call), others=tuple(_as_stage(each, call) for each in others))


def _as_stage(trace: Trace, call: Call) -> Trace:
    """Only the whole call can be timed from outside, so a stage's time comes from its probes."""
    ns = max(int(trace.ctas["end_ns"].max()), 1)
    later = tuple(_as_stage(launch, call) for launch in trace.later)
    return replace(trace.with_header(ms=ns / 1e6, call=call), later=later)


def record_subject(
    subject: Subject, options: Options = DEFAULT, say: Callable[[str], None] = lambda _: None
) -> Trace:
    say(f"reading {len(subject.binary.code):,} instructions, for at most {PATIENCE} s")
    if options.probes:
        subject = subject._replace(binary=subject.binary.with_probes(options.probes))
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        probing, binary = Probing(subject, Path(folder), options.borrow), subject.binary
        choices = list(plans(binary.program, binary.labels, options.level))
        streams = is_streaming(subject.workload.flops, getattr(subject.workload, "bytes", 0))
        if streams and not subject.foreign:
            # Its loop waits anyway. The cost is at entry and exit, which every launch would pay.
            # That is not so for all of others' kernels, where probes may hold up the loads.
            choices = choices[:1]
        if probing.needs_test(sites := choices[0][0]):
            say("testing the probes")
            probing.tested = probing.self_test(sites, wants_waits=options.level == "roles")
        if probing.ends_only:
            choices, options = [[[]]], replace(options, level="grid", listing=False)
        else:
            say("counting records")
        probing.size_buffer(sites, options.buffer_bytes)
        say("timing the probes")
        traces = _timed_traces(probing, choices, options, say)
        if probing.ends_only:
            options = replace(options, listing=False)
        counts = take_census(probing) if options.listing and options.level == "roles" else {}
    trace = replace(traces[0], later=tuple(traces[1:]))
    if options.listing:
        trace = _with_listing(trace, subject, counts)
    if options.whatif and subject.stage == MAIN:
        return measure(subject, trace, options.whatif, say=say)
    return trace


def _with_listing(trace: Trace, subject: Subject, counts: Counts) -> Trace:
    listing = list_code(subject.binary, subject.sources or {}, counts)
    program = as_run(subject.binary, listing) if counts else trace.header.program
    first, *later = (launch.with_header(program=program) for launch in trace.launches)
    return replace(first, later=tuple(later), listing=with_variant_lines(listing, subject.workload))


def _timed_traces(
    probing: Probing, choices: list[Plan], options: Options, say: Callable[[str], None]
) -> list[Trace]:
    """The short timings that choose a plan may flatter it. Then the lightest takes its place."""
    limit = GRID_OVERHEAD_PCT if options.level == "grid" else options.max_overhead_pct
    aim, binary = limit * CHOOSING_MARGIN, probing.binary
    launches = _lightest_needed(probing, choices, options.alignments, aim)
    traces = _recorded(probing, launches, options, say)

    def costs_over(most: float) -> bool:
        return options.alignments > 1 and any(t.header.fidelity.overhead_pct > most for t in traces)

    def again(plan: Plan) -> list[Trace]:
        return _recorded(probing, _align(probing, plan, options.alignments, aim)[0], options, say)

    if costs_over(limit) and len(launches) < len(choices[-1]):
        traces = again(choices[-1])
    most = max(limit, FOREIGN_PCT)
    if not (costs_over(most) and probing.subject.foreign and options.level == "roles"):
        return traces
    if traces[0].header.fidelity.overhead_pct <= most:
        return [each for each in traces if each.header.fidelity.overhead_pct <= most]
    if ends := loop_ends(binary.program, binary.labels):
        return again([ends])
    probing.keep_to_ends(f"probes at its waits cost {traces[0].header.fidelity.overhead_pct:.0f}%")
    return _timed_traces(probing, [[[]]], replace(options, level="grid"), say)


def _recorded(
    probing: Probing, launches: Sequence[Probed], options: Options, say: Callable[[str], None]
) -> list[Trace]:
    """The recordings are decoded while their probes' cost is timed."""
    say("recording")
    recordings, most = [*map(probing.run, launches)], options.max_events // len(launches)
    with ThreadPoolExecutor(1) as thread:
        decode = partial(probing.trace, level=options.level, max_events=most)
        traces = thread.map(decode, launches, recordings)
        costs = _overheads(probing.subject, launches, options.rounds)
        pairs = zip_longest(traces, costs)
        return [trace.with_cost(cost, cost.ms) if cost else trace for trace, cost in pairs]


def _lightest_needed(
    probing: Probing, choices: list[Plan], alignments: int, limit: float
) -> list[Probed]:
    """The first plan whose launches all stay under the limit, or else the last."""
    program, (single, *shared) = probing.binary.program, choices
    launches, whole_pct = _align(probing, single, alignments, limit)
    for plan in shared if whole_pct > limit else ():
        # Cost follows the number of probes in the loop closely enough to rule a plan out.
        hopeful = whole_pct * weight(program, plan) <= limit * weight(program, single)
        if hopeful or plan is shared[-1]:
            launches, worst_pct = _align(probing, plan, alignments, limit)
            if worst_pct <= limit:
                break
    return launches


def _align(probing: Probing, plan: Plan, count: int, limit: float) -> tuple[list[Probed], float]:
    """The fastest of `count` alignments of each launch's probes, and the most that any of those
    seems to cost. The odd shifts are tried only where the best even one just misses the limit."""
    if count == 1:
        return [probing.splice(sites) for sites in plan], 0
    subject, undecided = probing.subject, list(range(len(plan)))
    best: dict[int, Probed] = {}
    costs = [math.inf] * len(plan)
    for parity in (0, 1):
        if not (tries := list(product(undecided, range(parity, count, 2)))):
            break
        tried = probing.splice_all([(plan[index], shift) for index, shift in tries])
        contenders = [*(each.variant for each in tried), subject.plain]
        timings = subject.gpu.time(contenders, subject.workload, CHOOSING_ROUNDS, "short")
        *times, plain = map(min, timings.ms)  # a disturbance only ever adds time
        for (index, _), probed, ms in zip(tries, tried, times, strict=True):
            if (cost := 100 * (ms / plain - 1)) < costs[index]:
                best[index], costs[index] = probed, cost
        undecided = [index for index in best if 0 < costs[index] - limit < ALIGNMENT_PCT]
    return list(best.values()), max(costs)


def _overheads(subject: Subject, launches: Sequence[Probed], rounds: int) -> list[Comparison]:
    """Of each launch, on rounds that did not choose its alignment."""
    if not rounds:
        return []
    contenders = [subject.plain, *(launch.variant for launch in launches)]
    # The first round follows the loading of the code, and is often slow.
    timings = subject.gpu.time(contenders, subject.workload, rounds + 1).undisturbed(rounds)
    return [compare(timings, 0, index) for index in range(1, len(contenders))]
