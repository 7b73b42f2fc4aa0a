"""One built kernel on a GPU, with the buffer that its probes write to."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fa4opt.binary.buffer import Layout
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.program import Program, ends_only
from fa4opt.binary.reader import Binary
from fa4opt.binary.splice import splice, splice_ends
from fa4opt.build.artifact import Artifact
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, changes
from fa4opt.spec import MAIN, Labels
from fa4opt.trace.decode import Buffer, Decoded, decode, decode_ends, without_cancelled
from fa4opt.workloads import Workload
from fa4opt.workloads.families import family_of


class Method(NamedTuple):
    ends_only: bool = False  # probe entry and exit, and no wait
    drop_capsule: bool = False  # see `Cubin.without_capsule`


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


class Subject(NamedTuple):
    """A kernel that a GPU worker can launch, and what its trace is to say of it."""

    gpu: Gpu
    workload: Workload
    plain: Variant
    binary: Binary
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    jobs: int
    kernel: str
    identity: str
    turned: Config | None = None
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
        stage=stage,
        deterministic=family_of(workload).deterministic(workload),
        sources=runner.kernel.sources,
    )


class Probing:
    def __init__(
        self, runner: GpuRunner, workload: Workload, config: Config, borrow: bool, folder: Path
    ) -> None:
        self.runner = runner
        self._open(built_subject(runner, workload, config), borrow, folder)

    @classmethod
    def of(cls, subject: Subject, borrow: bool, folder: Path) -> Self:
        probing = cls.__new__(cls)
        probing._open(subject, borrow, folder)
        return probing

    def _open(self, subject: Subject, borrow: bool, folder: Path) -> None:
        self.subject, self.gpu, self.workload = subject, subject.gpu, subject.workload
        self.plain, self.binary, self.method = subject.plain, subject.binary, Method()
        self._borrow, self._folder, self._serial = borrow, folder, count()
        shift = 0 if self.binary.has_lone_warps else 2
        self.headers = Layout(grid=subject.grid, block=subject.block, warp_shift=shift)

    @property
    def program(self) -> Program:
        if self.method.ends_only:
            return ends_only(self.binary.cubin.registers)
        return self.binary.program

    def allocate(self, capacity: int = 0, ctas: int = 0) -> None:
        """Room for that many records in each slot of that many CTAs: those of mid-grid, or the
        first where later ones may never start. Variants that were made before are void."""
        first = 0 if self.binary.cancels_ctas or not ctas else (self.headers.ctas - ctas) // 2
        self._layout = self.headers.but(capacity=capacity, recorded_ctas=ctas, first_cta=first)
        self._address = self.gpu.allocate(self._layout.size)

    @property
    def layout(self) -> Layout:
        return self._layout

    def move_to(self, address: int) -> None:
        """Use a buffer that was allocated later, and is at least as large."""
        self._address = address

    def variant(self, sites: Sequence[int], shift: int = 0) -> Variant:
        path = self._folder / f"{next(self._serial)}.cubin"
        if self.method.ends_only:
            cubin = splice_ends(self.binary, self._layout, self._address, shift)
        else:
            cubin = splice(self.binary, sites, self._layout, self._address, shift, self._borrow)
        if self.method.drop_capsule:
            cubin = cubin.without_capsule() or cubin
        path.write_bytes(cubin.data)
        return self.plain.with_cubin(self.subject.stage, path)

    def variants(self, wanted: Sequence[tuple[Sequence[int], int]]) -> list[Variant]:
        """One for each pair of sites and shift, spliced side by side."""
        with ThreadPoolExecutor(self.subject.jobs) as threads:
            return list(threads.map(lambda each: self.variant(*each), wanted))

    def run(self, variant: Variant) -> Recording:
        dump = self._folder / "buffer"
        identical = self.gpu.record(variant, self.plain, self.workload, dump)
        buffer = np.fromfile(dump, np.uint8)
        if self.binary.cancels_ctas:
            return Recording(identical, *without_cancelled(buffer, self._layout))
        return Recording(identical, buffer, self._layout)

    def decode(self, recording: Recording, sites: Sequence[int], max_events: int) -> Decoded:
        if self.method.ends_only:
            return decode_ends(recording.buffer, recording.layout, max_events)
        unnamed = self.binary.tile_sites if self.binary.labels.tile_offset is None else ()
        return decode(recording.buffer, recording.layout, self.program, sites, max_events, unnamed)
