"""Traces a pool's configs in several processes, which take turns on one card.

Most of a trace's time goes to reading, splicing and decoding, which threads cannot share out.
"""

import fcntl
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fa4opt.device.choice import open_rig
from fa4opt.device.gpu import Gpu
from fa4opt.device.rig import Rig
from fa4opt.errors import Fa4optError, GpuLost, RunFailed
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.remote import Remote, RemoteError, serve
from fa4opt.search.judge import KEPT_FINDINGS
from fa4opt.trace.findings import Finding
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import Workload, parse_workload

# Only the findings are kept, and they do not depend on what the probes cost.
FOR_FINDINGS = replace(QUICK, rounds=0, buffer_bytes=64 * 2**20)
TIMEOUT = 1800  # it includes the wait for the card; each launch has a limit of its own

Tracer = Callable[[Config], tuple[Finding, ...]]


def findings_of(rig: Rig, workload: Workload, config: Config) -> tuple[Finding, ...]:
    try:
        return summarize(record_trace(rig, workload, config, FOR_FINDINGS)).findings[:KEPT_FINDINGS]
    except GpuLost:
        raise
    except Fa4optError:  # a search would get none either
        return ()


@contextmanager
def open_tracers(rig: Rig, workload: Workload, count: int) -> Iterator[list[Tracer]]:
    """On the card of `rig`, which must be left idle meanwhile."""
    with ExitStack() as stack:
        lock = stack.enter_context(tempfile.NamedTemporaryFile(prefix="fa4opt-")).name
        threads = stack.enter_context(ThreadPoolExecutor(count))
        remotes = [Remote(__name__, rig.gpu.variables) for _ in range(count)]
        for remote in remotes:
            stack.callback(remote.close)
        request = {"kernel": rig.kernel.reference, "shape": workload.key, "lock": lock}
        request["worker"] = rig.gpu.worker_module
        list(threads.map(lambda remote: _call(remote, "open", **request), remotes))
        yield [partial(_findings, remote) for remote in remotes]


def _findings(remote: Remote, config: Config) -> tuple[Finding, ...]:
    return tuple(map(Finding.model_validate, _call(remote, "findings", config=config)))


def _call(remote: Remote, method: str, **arguments: Any) -> Any:
    try:
        return remote.call(method, TIMEOUT, **arguments)
    except RemoteError as error:
        raise RunFailed(f"a tracing process failed: {error}") from None


class FileTurn:
    """A lock between processes. It is given up when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


class _Service:
    def open(self, kernel: str, shape: str, lock: str, worker: str) -> None:
        """Starting and drawing the inputs disturb nobody, since no trace has begun."""
        Gpu.worker_module = worker
        self._rig = rig = open_rig(Kernel.named(kernel), jobs=1)
        self._workload = workload = parse_workload(shape)
        rig.gpu.launch(rig.variant(workload, rig.kernel.info.plain), workload, 1)
        rig.gpu.turn = FileTurn(Path(lock))

    def findings(self, config: Config) -> tuple[Finding, ...]:
        return findings_of(self._rig, self._workload, config)


if __name__ == "__main__":
    serve(_Service())
