"""The search: shares the budget among the shapes, and their tasks among the GPUs."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fa4opt.core.errors import GpuLost, RunFailed
from fa4opt.judge.lab import Lab
from fa4opt.judge.session import Session
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.search.campaign import Campaign, Task
from fa4opt.search.keeping import hold_to_max_error

FEWEST_TRIALS = 8  # for a cheap shape: enough for its seeds and its findings
EVEN_SHARE = 0.1  # of the time, which is shared equally whatever the shapes cost


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf  # for the costliest shape, counting those of earlier sittings
    seconds: float = math.inf  # for all shapes, from now
    patience: float = math.inf  # fruitless trials of Optuna's, after which a shape has converged


def search(session: Session, budget: Budget, peers: bool = True) -> list[ShapeHistory]:
    """The histories of the shapes that it reached. If a shape fails, the others finish first."""
    reached = _Sweep(session, budget, peers).run()
    hold_to_max_error(session)
    return reached


class _Sweep:
    def __init__(self, session: Session, budget: Budget, peers: bool) -> None:
        self._session, self._end = session, time.monotonic() + budget.seconds
        self._earlier = histories_by_shape(session.run.ledger.entries)
        costs = session.costs or [1.0] * len(session.labs)
        self._shares = [
            (1 - EVEN_SHARE) * cost / sum(costs) + EVEN_SHARE / len(costs) for cost in costs
        ]
        self._campaigns = [
            Campaign(session, trials, budget.patience, peers, self._winners)
            for trials in (_trials(budget.trials, cost / max(costs)) for cost in costs)
        ]
        # A patched source has one process to answer for it, and so one GPU.
        self._stations = [session.labs, *([] if session.patches else session.more_labs)]
        self._alive = len(self._stations)
        self._changed = threading.Condition(session.run.ledger.lock)
        self._error: BaseException | None = None

    def run(self) -> list[ShapeHistory]:
        first, *others = self._stations
        threads = [threading.Thread(target=self._serve, args=[o], daemon=True) for o in others]
        for thread in threads:
            thread.start()
        self._serve(first)
        for thread in threads:
            if not self._error:
                thread.join()
        failures = (campaign.failure for campaign in self._campaigns if campaign.failure)
        if error := self._error or next(failures, None):
            raise error
        return [campaign.history for campaign in self._campaigns if campaign.history]

    def _serve(self, labs: Sequence[Lab]) -> None:
        """One GPU's work, until there is none left or the GPU is lost."""
        last = None
        try:
            while picked := self._wait_for_task(labs, last):
                last = picked[0]
                self._do(*picked)
        except BaseException as error:
            with self._changed:
                self._alive -= 1
                if isinstance(error, GpuLost) and self._alive:
                    self._session.warn(f"Going on without {labs[0].card}: {error}")
                else:
                    self._error = self._error or error
                self._changed.notify_all()

    def _do(self, campaign: Campaign, task: Task) -> None:
        start = time.monotonic()
        try:
            task()
        except GpuLost:
            raise
        except RunFailed as failure:
            campaign.failure, campaign.done = failure, True
            if not all(each.done for each in self._campaigns) and not self._error:
                self._session.warn(f"Going on with the other shapes: {failure}")
        finally:
            with self._changed:
                campaign.running -= 1
                campaign.seconds = (campaign.seconds or 0) - (time.monotonic() - start)
                self._changed.notify_all()

    def _wait_for_task(
        self, labs: Sequence[Lab], last: Campaign | None
    ) -> tuple[Campaign, Task] | None:
        """GPUs spread over the shapes, and share one only when there are more GPUs than shapes."""
        with self._changed:
            while not self._error and (open_ones := list(self._open())):
                open_ones.sort(key=lambda pair: (pair[1].running, pair[1] is not last))
                for index, campaign in open_ones:
                    if campaign.seconds is None:
                        campaign.seconds = self._allowance(index)
                    if task := campaign.next_task(labs[index], time.monotonic() >= self._end):
                        campaign.running += 1
                        return campaign, task
                self._changed.wait()
        return None

    def _open(self) -> Iterator[tuple[int, Campaign]]:
        # A model may have hundreds of shapes. Once the time is up, only its first is begun.
        late = bool(self._session.costs) and time.monotonic() >= self._end
        for index, campaign in enumerate(self._campaigns):
            if not campaign.done and not (late and index and campaign.seconds is None):
                yield index, campaign

    def _allowance(self, index: int) -> float:
        """Its share of the GPU time that is not yet promised to another shape."""
        if math.isinf(self._end):
            return math.inf
        pairs = list(zip(self._campaigns, self._shares, strict=True))
        promised = sum(max(0, each.seconds or 0) for each, _ in pairs if not each.done)
        waiting = sum(share for each, share in pairs if each.seconds is None)
        free = (self._end - time.monotonic()) * self._alive - promised
        return free * self._shares[index] / waiting

    def _winners(self) -> list[Entry]:
        current = {s.baseline.shape: s for c in self._campaigns if c.done and (s := c.history)}
        known = (self._earlier | current).values()
        return [each.winner for each in known if each.winner is not each.baseline]


def _trials(most: float, fraction: float) -> float:
    return most if math.isinf(most) else max(min(most, FEWEST_TRIALS), math.ceil(most * fraction))
