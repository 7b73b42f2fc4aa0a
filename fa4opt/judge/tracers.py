"""Traces a pool's configs in several processes, which share one card.

Most of a trace's time goes to reading, splicing and decoding, which threads cannot share out.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fa4opt.core.errors import Fa4optError, GpuLost, RunFailed
from fa4opt.core.remote import Remote, RemoteError, serve
from fa4opt.device import card_lock
from fa4opt.device.choice import open_runner
from fa4opt.device.gpu import Gpu
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.judge import KEPT_FINDINGS
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.trace.findings import Finding
from fa4opt.trace.record import QUICK, record_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads import parse_workload

# Only the findings are kept, and they do not depend on what the probes cost.
FOR_FINDINGS = replace(QUICK, rounds=0, buffer_bytes=64 * 2**20)
TIMEOUT = 1800  # each launch has a limit of its own

Tracer = Callable[[Config], tuple[Finding, ...]]


def findings_of(runner: GpuRunner, shape: str, config: Config) -> tuple[Finding, ...]:
    try:
        trace = record_trace(runner, parse_workload(shape), config, FOR_FINDINGS)
        return summarize(trace).findings[:KEPT_FINDINGS]
    except GpuLost:
        raise
    except Fa4optError:  # a search would get none either, and `record` says how many have some
        return ()


@contextmanager
def open_tracers(runner: GpuRunner, shape: str, count: int) -> Iterator[list[Tracer]]:
    """On the card of `runner`, which must be left idle meanwhile. One alone needs no process."""
    if count <= 1:
        yield [partial(findings_of, runner, shape)]
        return
    with ExitStack() as stack:
        locks = stack.enter_context(tempfile.TemporaryDirectory(prefix="fa4opt-"))
        variables = runner.gpu.variables | {card_lock.VARIABLE: locks}
        threads = stack.enter_context(ThreadPoolExecutor(count))
        remotes = [stack.enter_context(closing(Remote(__name__, variables))) for _ in range(count)]
        given = {"kernel": runner.kernel.reference, "worker": runner.gpu.worker_module}
        list(threads.map(lambda remote: _call(remote, "open", shape=shape, **given), remotes))
        yield [partial(_findings, remote) for remote in remotes]


def _findings(remote: Remote, config: Config) -> tuple[Finding, ...]:
    return tuple(map(Finding.model_validate, _call(remote, "findings", config=config)))


def _call(remote: Remote, method: str, **arguments: Any) -> Any:
    try:
        return remote.call(method, TIMEOUT, **arguments)
    except RemoteError as error:
        raise RunFailed(f"a tracing process failed: {error}") from None


class _Service:
    def open(self, kernel: str, shape: str, worker: str) -> None:
        """Starting and drawing the inputs disturb nobody, since no trace has begun."""
        Gpu.worker_module = worker
        runner, workload = open_runner(Kernel.named(kernel), jobs=1), parse_workload(shape)
        runner.gpu.launch(runner.variant(workload, runner.kernel.info.plain), workload, 1)
        self.findings = partial(findings_of, runner, shape)


if __name__ == "__main__":
    serve(_Service())
