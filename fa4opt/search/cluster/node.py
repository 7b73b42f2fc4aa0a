"""What runs on a cluster's nodes. They share no files with the driver, so files travel as bytes."""

import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fa4opt import __version__
from fa4opt.build.builder import Builder
from fa4opt.build.cache import publishing, read_entry
from fa4opt.core.children import hide_api_key
from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, Fa4optError
from fa4opt.core.paths import cache_folder
from fa4opt.device.choice import open_runner
from fa4opt.judge.lab import Lab
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.pool import Pool
from fa4opt.judge.recorded_load import lab_of
from fa4opt.kernel import Kernel
from fa4opt.knobs import Value
from fa4opt.ledger.classes import LoadClass
from fa4opt.workloads.saved_inputs import SavedInputs

Files = dict[str, bytes]  # by name


class Source(NamedTuple):
    """Names a kernel, and lets a node prove that it has the driver's."""

    reference: str
    digest: str
    version: str

    @classmethod
    def of(cls, kernel: Kernel) -> "Source":
        return cls(kernel.reference, kernel.digest, __version__)

    def open(self) -> Kernel:
        hide_api_key()  # Ray's workers have the environment of `ray start`
        kernel = Kernel.named(self.reference)
        if Source.of(kernel) != self:
            raise BadInput(
                f"a node has fa4opt {__version__} with another {kernel.info.name} kernel than this "
                f"machine's fa4opt {self.version}; install the same one on every node"
            )
        return kernel


class Order(NamedTuple):
    """What each actor is to measure."""

    sources: Sequence[Source]
    classes: Sequence[LoadClass]  # their shapes are text, since a family may come with its kernel
    seed: int
    inputs: Sequence[SavedInputs]
    pools: Sequence[Pool]  # if there are any, it serves their recorded timings


def pack(folder: Path) -> Files:
    return {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}


def unpack(files: Files, folder: Path) -> None:
    with publishing(folder) as draft:
        for name, data in files.items():
            (draft / Path(name).name).write_bytes(data)


class _NodeBuilder(Builder):
    def files(self, kernel: Kernel, parameters: dict[str, Value], name: str) -> Files:
        if not read_entry(folder := cache_folder() / name):
            self._compile(kernel.for_arch(self.arch), parameters, folder)
        return pack(folder)


@cache
def _builder(arch: str) -> _NodeBuilder:
    """Ray keeps its worker processes, so each one's compiler imports the DSL only once."""
    return _NodeBuilder(arch, jobs=1)


def compile_variant(
    source: Source, arch: str, parameters: dict[str, Value], name: str, stage: str
) -> Files | Fa4optError:
    try:
        return _builder(arch).files(source.open().for_stage(stage), parameters, name)
    except Fa4optError as error:
        return error


class Station:
    """One GPU's labs, or labs of recordings. Errors are returned, since Ray rewraps raised ones."""

    def open(self, order: Order) -> Environment | Fa4optError:
        self._scratch = tempfile.TemporaryDirectory(prefix="fa4opt-")
        self._traces = Path(self._scratch.name, "traces")
        labs: Sequence[Lab]
        try:
            kernels = [each.open() for each in order.sources]
            if not (labs := [*map(lab_of, order.pools)]):
                runner = open_runner(kernels[0], "cuda", 1, order.seed, inputs=order.inputs)
                folder, arch = Path(self._scratch.name), runner.environment.arch
                sources = {each.reference: Sources(folder, each.for_arch(arch)) for each in kernels}
                labs = [MeasuredLab.of(runner, c, sources[c.kernel]) for c in order.classes]
        except Fa4optError as error:
            return error
        self._labs = {lab.workload.key: lab for lab in labs}
        return labs[0].environment

    def call(
        self, shape: str, method: str, arguments: Sequence[Any], builds: dict[str, Files]
    ) -> tuple[Any, Files]:
        """Install the builds that it needs, and return its answer and the traces that it made."""
        for name, files in builds.items():
            unpack(files, cache_folder() / name)
        try:
            answer = getattr(self._labs[shape], method)(*arguments)
        except Fa4optError as error:
            answer = error
        traces = pack(self._traces)
        shutil.rmtree(self._traces, ignore_errors=True)
        return answer, traces
