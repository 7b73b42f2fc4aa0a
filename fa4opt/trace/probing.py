"""One built kernel on a GPU, with the buffer that its probes write to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fa4opt.binary.blocks import with_counters
from fa4opt.binary.buffer import HEADER, RECORD_BYTES, Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.program import ends_only
from fa4opt.binary.reader import Binary
from fa4opt.binary.sass import call_stacks
from fa4opt.binary.splice import obstacle, splice, splice_ends
from fa4opt.build.artifact import Artifact
from fa4opt.build.builder import cached_artifact
from fa4opt.core.errors import BadInput, GpuLost, KernelFailed, RunFailed
from fa4opt.core.records import now
from fa4opt.core.stats import margin_of
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, changes
from fa4opt.spec import MAIN, Labels
from fa4opt.trace.decode import (
    Buffer,
    Decoded,
    decode,
    decode_ends,
    longest_seconds,
    record_counts,
    resolution,
    without_cancelled,
)
from fa4opt.trace.findings import Advice
from fa4opt.trace.model import Fidelity, Header, Level, SelfTest, Trace
from fa4opt.workloads import Workload
from fa4opt.workloads.families import family_of

# A dynamic schedule gives a CTA other tiles on each launch.
HEADROOM, SPARE_RECORDS = 1.3, 64
TEST_CAPACITY, TEST_CTAS = 1024, 8  # enough to see every role go round its loop
LONGEST_SECONDS = 2  # a warp's count wraps at 2^28 records, which takes longer than this
_serial = count()  # a worker knows a cubin by its path


class Probed(NamedTuple):
    sites: Sequence[int]
    shift: int
    variant: Variant


class Recording(NamedTuple):
    identical: bool  # the output, to that without probes; or within budget, if bits never repeat
    buffer: Buffer
    layout: Layout  # of the CTAs that ran


def read_binary(artifact: Artifact, kernel: Kernel) -> Binary:
    labels = artifact.manifest.labels or kernel.info.labels
    return _binary(artifact.cubin, labels.model_dump_json())


@lru_cache(maxsize=8)
def _binary(cubin: Path, labels: str) -> Binary:
    return Binary(Cubin.read(cubin), Labels.model_validate_json(labels))


@contextmanager
def reading_ahead(
    kernel: Kernel, workload: Workload, config: Config
) -> Iterator[Callable[[], object]]:
    """Reads and splices that variant, if it is built, while a worker starts.

    Yields what waits for the end of that.
    """

    def read() -> None:
        if artifact := cached_artifact(kernel, workload, config):
            binary = read_binary(artifact, kernel)
            with ThreadPoolExecutor(2) as lines:
                lines.submit(margin_of, (0, 1))  # which imports SciPy
                lines.submit(call_stacks, binary.cubin, binary.code)
                counting, firsts = with_counters(binary)
                layout = Layout(grid=(1, 1, 1), block=binary.cubin.block or (32, 1, 1))
                splice(counting, [*binary.program.probeable, *firsts], layout, 0)

    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(read).exception  # whoever reads it again is told what went wrong


class Subject(NamedTuple):
    """A kernel that a GPU worker can launch, and what its trace is to say of it."""

    gpu: Gpu
    workload: Workload
    plain: Variant
    binary: Binary
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    kernel: str
    identity: str
    jobs: int
    turned: Config | None = None
    advice: tuple[Advice, ...] = ()
    foreign: bool = False  # it has no spec, so nothing vouches that probes suit it
    stage: str = MAIN  # the one of the call's launches that `binary` is the code of
    deterministic: bool = True
    sources: Mapping[str, bytes] | None = None  # the files that it was compiled from, by name
    in_graph: bool = False  # it was captured in a replay of a CUDA graph


def built_subject(
    runner: GpuRunner, workload: Workload, config: Config, stage: str = MAIN
) -> Subject:
    runner.kernel.require_binary("to trace")
    artifact = runner.builder.build(runner.kernel, workload, config).stages[stage]
    launch = runner.kernel.for_stage(stage).launch(workload, config, runner.environment.sms)
    binary = read_binary(artifact, runner.kernel)
    return Subject(
        gpu=runner.gpu,
        workload=workload,
        plain=runner.variant(workload, config),
        binary=binary,
        grid=launch.grid,
        block=binary.cubin.block or launch.block,  # CUDA Tile's compiler chooses the block
        jobs=runner.builder.jobs,
        kernel=runner.kernel.info.name,
        identity=runner.identity(workload, config),
        turned=changes(runner.kernel.info.plain, config),
        advice=tuple(advise(runner.kernel, workload, config)) if stage == MAIN else (),
        stage=stage,
        deterministic=family_of(workload).deterministic(workload),
        sources=runner.kernel.sources,
    )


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


class Probing:
    def __init__(self, subject: Subject, folder: Path, borrow: bool = False) -> None:
        self.subject, self.gpu, self.binary = subject, subject.gpu, subject.binary
        self._borrow, self._folder = borrow, folder
        self.ends_only = False  # probe entry and exit, and no wait
        self._drop_capsule = False  # see `Cubin.without_capsule`
        self.tested: SelfTest | None = None
        shift = 0 if self.binary.has_lone_warps else 2
        self.layout = Layout(grid=subject.grid, block=subject.block, warp_shift=shift)
        if self.layout.ctas * self.layout.warps >= 2**32:
            raise BadInput("probes number a grid's warps in 32 bits, and this grid has more")

    def of(self, binary: Binary) -> Self:
        """For the same code with other sites."""
        other = copy(self)
        other.binary = binary
        return other

    def keep_to_ends(self, reason: str) -> None:
        """Give up the probes at the waits, after they have passed their self-test. Code with no
        loop is short, so even a stamp in every warp would cost too much."""
        assert self.tested
        if self.layout.warps > 2 and not self.binary.cancels_ctas:
            self.layout = self.layout.but(outer_warps=True)
            reason += ", and only a CTA's first and last warps are timed"
        self.ends_only, self.tested = True, self.tested.but(failure=reason)
        self._allocate()

    def _allocate(self, capacity: int = 0, ctas: int = 0) -> None:
        """Room for that many records in each slot of that many CTAs: those of mid-grid, or the
        first where later ones may never start. Variants that were made before are void."""
        first = 0 if self.binary.cancels_ctas or not ctas else (self.layout.ctas - ctas) // 2
        self.layout = self.layout.but(capacity=capacity, recorded_ctas=ctas, first_cta=first)
        self.address = self.gpu.allocate(self.layout.size)

    def size_buffer(self, sites: Sequence[int], budget: int) -> None:
        """A launch with no room still counts its records. Make room for the busiest warp in every
        CTA; if that is more bytes than `budget`, in as many as fit."""
        self._allocate()
        if self.ends_only:
            return
        _, buffer, layout = self.run(self.splice(sites))
        if (seconds := longest_seconds(buffer, layout)) > LONGEST_SECONDS:
            raise BadInput(
                f"a CTA runs for {seconds:.1f} s, and probes can count the records of "
                f"{LONGEST_SECONDS} s at most. Trace a smaller launch"
            )
        self.make_room(int(record_counts(buffer, layout).max() * HEADROOM) + SPARE_RECORDS, budget)

    def make_room(self, wanted: int, budget: int) -> None:
        lanes = len(self.layout.recorded_warps)
        fitting = (min(budget // lanes, 2**31) - HEADER.itemsize) // RECORD_BYTES  # room is signed
        layout = self.layout.but(capacity=max(1, min(wanted, fitting)))
        ctas = max(1, min(layout.ctas, budget // (lanes * layout.slot_bytes)))
        self._allocate(layout.capacity, ctas)

    def splice(self, sites: Sequence[int], shift: int = 0) -> Probed:
        if self.ends_only:
            cubin = splice_ends(self.binary, self.layout, self.address, shift)
        else:
            cubin = splice(self.binary, sites, self.layout, self.address, shift, self._borrow)
        if self._drop_capsule:
            cubin = cubin.without_capsule() or cubin
        (path := self._folder / f"{next(_serial)}.cubin").write_bytes(cubin.data)
        return Probed(sites, shift, self.subject.plain.with_cubin(self.subject.stage, path))

    def splice_all(self, wanted: Sequence[tuple[Sequence[int], int]]) -> list[Probed]:
        """For each pair of sites and shift, side by side."""
        with ThreadPoolExecutor(self.subject.jobs) as threads:
            return list(threads.map(lambda each: self.splice(*each), wanted))

    def run(self, probed: Probed) -> Recording:
        dump = self._folder / "buffer"
        identical = self.gpu.record(probed.variant, self.subject.plain, self.subject.workload, dump)
        buffer = np.fromfile(dump, np.uint8)
        if self.binary.cancels_ctas:
            return Recording(identical, *without_cancelled(buffer, self.layout))
        return Recording(identical, buffer, self.layout)

    def _decode(self, recording: Recording, sites: Sequence[int], max_events: int) -> Decoded:
        binary, (_, buffer, layout) = self.binary, recording
        if self.ends_only:
            return decode_ends(buffer, layout, max_events)
        unnamed = binary.tile_sites if binary.labels.tile_offset is None else ()
        return decode(buffer, layout, binary.program, sites, max_events, unnamed)

    def needs_test(self, sites: Sequence[int]) -> bool:
        binary = self.binary
        return not sites or self.subject.foreign or binary.unusual or bool(obstacle(binary))

    def self_test(self, sites: Sequence[int], wants_waits: bool) -> SelfTest:
        """Settle on the fullest probes that pass. With no `sites`, those are at the ends."""
        subject, binary = self.subject, self.binary
        self.gpu.launch(subject.plain, subject.workload, 1)  # its own faults are not the probes'
        if sites:
            failure = obstacle(binary)
        else:
            failure = "none of its waits can be probed" if wants_waits else None
        for ends in (False, True) if sites and not failure else (True,):
            problems = []
            for drop in (False, True) if binary.cubin.without_capsule() else (False,):
                self.ends_only, self._drop_capsule = ends, drop
                if not (problem := self._try(sites)):
                    return SelfTest(caveat=binary.caveat, failure=failure, dropped_capsule=drop)
                problems.append(problem)
            found = ", and without the binary's Mercury sections ".join(dict.fromkeys(problems))
            if not ends:
                failure = f"with probes at its waits, {found}"
        advice = "" if subject.foreign else ", and `fa4opt bench` can time it"
        raise RunFailed(
            f"the probes failed their self-test on this {self.gpu.environment.device}, so there is "
            f"no trace: {f'{failure}; ' if failure else ''}with entry and exit probes alone, "
            f"{found}. The kernel itself runs{advice}."
        )

    def _try(self, sites: Sequence[int]) -> str | None:
        """What goes wrong in one probed launch. A worker that fails takes its buffer with it."""
        room = (0, 0) if self.ends_only else (TEST_CAPACITY, min(TEST_CTAS, self.layout.ctas))
        self._allocate(*room)
        try:
            recording = self.run(self.splice(sites))
        except KernelFailed as error:
            return f"the launch {error.reason} ({error})"
        except GpuLost:
            raise
        except RunFailed as error:
            return f"it could not be launched ({error})"
        if not recording.identical:
            return "its output changed"
        if not recording.buffer.any():
            return "no records were written"
        try:
            corrupt = self._decode(recording, sites, max_events=1).corrupt
        except RunFailed as error:
            return str(error).partition(". ")[0]
        return f"{corrupt:,} records were corrupt" if corrupt else None

    def trace(self, probed: Probed, recording: Recording, level: Level, max_events: int) -> Trace:
        """The probes' cost is not yet known, so the launch's time is the recorded one's."""
        subject, binary, workload = self.subject, self.binary, self.subject.workload
        decoded = self._decode(recording, probed.sites, max_events)
        # Such probes are known to fail, and the self-test saw only the start of a few CTAs.
        if binary.cubin.old_arch and (decoded.corrupt or not recording.identical):
            harm = "made corrupt records" if decoded.corrupt else "changed its output"
            advice = "; try --level grid" if probed.sites else ""
            raise RunFailed(f"probes in this binary of CUDA 12's format {harm}{advice}")
        empty, step = resolution(recording.buffer, recording.layout)
        fidelity = Fidelity(
            bit_identical=recording.identical and subject.deterministic,
            within_budget=recording.identical and not subject.deterministic,
            by_spread=subject.foreign and not subject.deterministic,
            in_graph=subject.in_graph,
            records=decoded.records,
            dropped=decoded.dropped,
            corrupt=decoded.corrupt,
            recorded_ctas=recording.layout.recorded_ctas or recording.layout.ctas,
            empty_probe_cycles=empty,
            timer_step_ns=step,
            code_shift=probed.shift,
            self_test=self.tested,
            timed=False,
        )
        header = Header(
            time=now(),
            environment=self.gpu.environment,
            kernel=subject.kernel,
            shape=workload.key,
            flops=workload.flops,
            bytes=getattr(workload, "bytes", 0),
            memory_bound=getattr(workload, "memory_bound", False),
            config=subject.plain.config,
            turned=subject.turned or {},
            advice=subject.advice,
            identity=subject.identity,
            stage=subject.stage,
            level=level,
            ms=max(1, int(decoded.ctas["end_ns"].max())) / 1e6,
            program=ends_only(binary.cubin.registers) if self.ends_only else binary.program,
            probed=tuple(probed.sites),
            lanes=decoded.lanes,
            fidelity=fidelity,
        )
        return Trace(header, decoded.ctas, decoded.tiles, decoded.events)
