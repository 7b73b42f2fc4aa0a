"""Runs the whole gates of a short search's winners side by side, when nothing is being timed.

Most of a gate's seconds are the host's, so several on one card take little longer than one."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress

from fa4opt.core.children import Closing
from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.sharing import share_out
from fa4opt.device.card_lock import CardLock
from fa4opt.device.gpu import Gpu
from fa4opt.judge.measured import MeasuredLab
from fa4opt.knobs import Config

MOST_WORKERS = 6  # each holds over 4 GB of inputs

Winner = tuple[MeasuredLab, Config]


class SideGates(Closing):
    """A gate that does not pass here is left to the judge, who runs it again alone."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._threads = gpu, ThreadPoolExecutor(MOST_WORKERS)
        self._winners: list[Winner] = []
        self._starts: list[Future[Gpu]] = []

    def close(self) -> None:
        for worker in self._workers():
            worker.close()
        self._starts.clear()
        self._threads.shutdown()

    def add(self, lab: MeasuredLab, config: Config) -> None:
        """Its other binaries compile meanwhile, and its worker starts."""
        lab.runner.prepare_gate(lab.workload, config)
        self._winners.append((lab, config))
        while len(self._winners) > 1 and len(self._starts) < min(len(self._winners), MOST_WORKERS):
            self._starts.append(self._threads.submit(self._gpu.twin))

    def run(self) -> None:
        """The workers are gone afterwards, so that they disturb no timing."""
        if workers := self._workers():
            self._gpu.release()
            with CardLock.of_card(self._gpu.index).together():
                for _ in share_out(workers, _gate, self._winners):
                    pass
        self.close()

    def _workers(self) -> list[Gpu]:
        return [start.result() for start in self._starts if not start.exception()]


def _gate(worker: Gpu, winner: Winner) -> None:
    lab, config = winner
    worker.lock = nullcontext
    with suppress(KernelFailed, RunFailed):
        lab.gate_ahead(worker, config)
