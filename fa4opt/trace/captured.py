"""Traces the launches that a program made."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from fa4opt.binary.reader import Binary
from fa4opt.build.builder import default_jobs
from fa4opt.core.errors import Fa4optError, GpuLost
from fa4opt.core.records import Record
from fa4opt.core.remote import module_command
from fa4opt.core.symbols import kernel_name
from fa4opt.device.captured_launch import Captured
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Variant
from fa4opt.spec import Labels
from fa4opt.trace.capture import Choice, capture
from fa4opt.trace.counters import read_relaunch_counters
from fa4opt.trace.model import Trace
from fa4opt.trace.probing import Subject
from fa4opt.trace.record import Options, record_subject
from fa4opt.workloads import Workload

NAME_WIDTH = 60
LOAD_TIMEOUT = 300  # for gigabytes of memory


class Untraced(Record):
    symbol: str
    reason: str


class RelaunchGpu(Gpu):
    worker_module = "fa4opt.worker.relaunch"

    def is_deterministic(self, plain: Variant) -> bool:
        """Loads the captured launch, and checks that it gives the program's result."""
        return bool(self._call("is_deterministic", LOAD_TIMEOUT, variant=plain))


class _Unknown(NamedTuple):
    """All that a trace needs of a workload."""

    key: str
    flops: float = 0


def peer_command(name: str, workload: Workload) -> list[str]:
    return [*module_command("fa4opt.worker.peer_call"), name, workload.key]


def trace_program(
    command: Sequence[str],
    choice: Choice,
    options: Options,
    workload: Workload | None = None,
    name: str | None = None,
    say: Callable[[str], None] = lambda _: None,
    counters: bool = False,
) -> Iterator[Trace | Untraced]:
    """`workload` and `name` say what the launches are, if that is known."""
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        launches, status = capture(command, choice, Path(folder))
        if status:
            say(f"The program ended with status {status}.")
        with RelaunchGpu() as gpu:
            for launch in launches:
                if launch.problem:
                    yield Untraced(symbol=launch.symbol, reason=launch.problem)
                    continue
                say(f"Tracing {kernel_name(launch.symbol)[:NAME_WIDTH]}")
                try:
                    subject = _subject(gpu, launch, workload, name)
                    trace = record_subject(subject, options)
                    if counters:
                        say("Reading its counters")
                        trace = trace.with_counters(read_relaunch_counters(subject.plain))
                    yield trace
                except GpuLost:
                    raise
                except Fa4optError as error:
                    yield Untraced(symbol=launch.symbol, reason=str(error))


def _subject(
    gpu: RelaunchGpu, launch: Captured, known: Workload | None, name: str | None
) -> Subject:
    cubin, workload = launch.cubin(), known or cast(Workload, _Unknown(launch.key))
    binary = Binary(cubin, Labels(), launch.block)
    (path := launch.folder / "plain").write_bytes(cubin.data)
    plain = Variant(kernel=launch.folder, library=path, config={})
    return Subject(
        gpu=gpu,
        workload=workload,
        plain=plain,
        binary=binary,
        grid=launch.grid,
        block=launch.block,
        jobs=default_jobs(),
        kernel=name or kernel_name(launch.symbol)[:NAME_WIDTH],
        identity=cubin.code_sha256[:24],
        foreign=True,
        deterministic=gpu.is_deterministic(plain),
        in_graph=launch.in_graph,
    )
