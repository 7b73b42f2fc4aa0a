"""Traces another program's launches, which a library that is injected into it captures."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from fa4opt.binary.reader import Binary
from fa4opt.binary.splice import require_spliceable
from fa4opt.build.builder import default_jobs
from fa4opt.build.toolchain import CUDA_MAJOR, find_library, link
from fa4opt.core.children import Child
from fa4opt.core.errors import BadInput, Fa4optError, GpuLost, RunFailed
from fa4opt.core.records import Record
from fa4opt.core.symbols import kernel_name
from fa4opt.device.captured_launch import Captured, read_captured
from fa4opt.device.gpu import Gpu
from fa4opt.device.messages import Variant
from fa4opt.spec import Labels
from fa4opt.trace.counters import read_counters, read_dram_bytes
from fa4opt.trace.grid import analyse_grid
from fa4opt.trace.merge import merged_lanes
from fa4opt.trace.model import Trace
from fa4opt.trace.physics import may_hide_streaming
from fa4opt.trace.probing import Subject
from fa4opt.trace.record import Options, record_subject
from fa4opt.workloads import Workload

CUPTI = f"libcupti.so.{CUDA_MAJOR}"
TOOLKIT_FOLDERS = ("/usr/local/cuda/lib64", "/usr/local/cuda/extras/CUPTI/lib64")
MAX_BYTES = 8 * 2**30  # of one launch's memory; a relaunch holds it three times
LISTED_SYMBOLS, SYMBOL_WIDTH = 12, 100
NAME_WIDTH = 60
LOAD_TIMEOUT = 300  # for gigabytes of memory


@dataclass(frozen=True)
class Choice:
    """After `skip` matching launches, the first with each new kernel or grid, up to `limit`."""

    pattern: str = ""
    skip: int = 0
    limit: int = 4
    in_graphs: bool = False  # count only launches that a CUDA graph replays


class Untraced(Record):
    symbol: str
    reason: str

    @property
    def name(self) -> str:
        return kernel_name(self.symbol)[:NAME_WIDTH]


class RelaunchGpu(Gpu):
    worker_module = "fa4opt.worker.relaunch"

    def is_deterministic(self, plain: Variant) -> bool:
        """Loads the captured launch, and checks that it gives the program's result."""
        return bool(self._call("is_deterministic", LOAD_TIMEOUT, variant=plain))


class _Unknown(NamedTuple):
    """All that a trace needs of a workload."""

    key: str
    flops: float = 0


def cupti_library() -> Path:
    advice = f"Run pip install 'nvidia-cuda-cupti=={CUDA_MAJOR}.*'."
    return find_library(CUPTI, f"nvidia/cu{CUDA_MAJOR}/lib", advice, TOOLKIT_FOLDERS).absolute()


def capture(command: Sequence[str], choice: Choice, folder: Path) -> tuple[list[Captured], int]:
    """The launches, and the program's status. Its output goes to stderr: stdout is ours alone."""
    library, source = folder / "inject.so", Path(__file__).with_name("inject.c")
    link(["-O2", "-pthread", "-o", str(library), str(source), "-ldl"])
    settings = {
        "FA4OPT_CAPTURE_CUPTI": cupti_library(),
        "CUDA_INJECTION64_PATH": library,
        "FA4OPT_CAPTURE": folder,
        "FA4OPT_CAPTURE_PATTERN": choice.pattern or ".",
        "FA4OPT_CAPTURE_LIMITS": f"{choice.skip} {choice.limit} {MAX_BYTES} {choice.in_graphs:d}",
    }
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    try:
        program = Child(command, shares_terminal=True, env=environment, stdout=2)
    except OSError as error:
        raise BadInput(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        status = program.wait()
    finally:
        program.kill()
        program.wait()
    launches = [read_captured(path.parent) for path in sorted(folder.glob("*/0.symbol"))]
    if not launches:
        raise RunFailed(_why_nothing(folder, choice, status))
    return launches, status


def _why_nothing(folder: Path, choice: Choice, status: int) -> str:
    def lines(name: str) -> list[str]:
        path = folder / name
        return path.read_text(errors="replace").splitlines() if path.exists() else []

    ending = f" It ended with status {status}." if status else ""
    if refusals := lines("refusal"):
        return f"nothing was captured: {refusals[0]}"
    if not (symbols := list(dict.fromkeys(lines("symbols")))):
        return f"the program launched no kernel.{ending}"
    listing = "".join(f"\n  {symbol[:SYMBOL_WIDTH]}" for symbol in symbols[-LISTED_SYMBOLS:])
    skipping = f" after the first {choice.skip}" if choice.skip else ""
    skipping += " that a graph replayed" if choice.in_graphs else ""
    return f"no launch{skipping} matches {choice.pattern!r}.{ending} The last kernels:{listing}"


def trace_program(
    command: Sequence[str],
    choice: Choice,
    options: Options,
    workload: Workload | None,
    name: str | None,
    say: Callable[[str], None],
    counters: bool,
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
                    trace = record_subject(subject, options, lambda step: say(f"  {step}"))
                    if _needs_bytes(trace):
                        say("  counting its bytes")
                        trace = trace.with_header(dram_bytes=read_dram_bytes(subject.plain))
                    if counters:
                        say("Reading its counters")
                        trace = trace.with_header(counters=read_counters(subject.plain))
                    yield trace
                except GpuLost:
                    raise
                except Fa4optError as error:
                    yield Untraced(symbol=launch.symbol, reason=str(error))


def _needs_bytes(trace: Trace) -> bool:
    return may_hide_streaming(trace.header, merged_lanes(trace), analyse_grid(trace))


def _subject(
    gpu: RelaunchGpu, launch: Captured, known: Workload | None, name: str | None
) -> Subject:
    cubin, workload = launch.cubin(), known or cast(Workload, _Unknown(launch.key))
    require_spliceable(cubin)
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
