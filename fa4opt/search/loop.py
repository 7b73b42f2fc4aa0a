"""The search: shares the budget among the shapes, and their tasks among the GPUs."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from fa4opt.core.errors import GpuLost, RunFailed
from fa4opt.judge.gates import SideGates
from fa4opt.judge.lab import Lab
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.session import Session
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.search.campaign import HURRIED_SECONDS, Campaign, Task
from fa4opt.search.earlier import earlier_histories
from fa4opt.search.keeping import hold_to_max_error

FEWEST_TRIALS = 8  # for a cheap shape: enough for its seeds and its findings
EVEN_SHARE = 0.1  # of the time, which is shared equally whatever the shapes cost
# Shares of a shape's time that lie above the floor: until it is measured, and however near it is.
USUAL_GAP, LEAST_GAP = 0.2, 0.08
FEWEST_SECONDS = 10  # of a thread. With fewer, a class would get no further than its first compile
GRACE_TRIALS, GRACE_SECONDS = 4, 0.1  # for a starved shape, in which no compile could end
SHORT_RUN = 900  # seconds, up to which winners are saved at the end, so that their gates overlap
CLOSING_SECONDS, CLOSING_SHARE = 1.5, 0.25  # that are kept for that: for each shape, and at most


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf  # for the costliest shape, counting those of earlier sittings
    seconds: float = math.inf  # for all shapes, from now
    patience: float = math.inf  # fruitless trials in a row, after which a shape has converged


def search(session: Session, budget: Budget, peers: bool = True) -> list[ShapeHistory]:
    """The histories of the shapes that it reached. If a shape fails, the others finish first."""
    with _side_gates(session, budget) or nullcontext() as gates:
        reached = _Sweep(session, budget, peers, gates).run()
    hold_to_max_error(session)
    return reached


def _side_gates(session: Session, budget: Budget) -> SideGates | None:
    """Several cards close their shapes side by side anyway."""
    first, *others = session.labs
    is_short = budget.seconds <= min(SHORT_RUN, HURRIED_SECONDS * len(session.labs))
    if is_short and others and not session.more_labs and isinstance(first, MeasuredLab):
        return SideGates(first.runner.gpu)
    return None


class _Sweep:
    def __init__(
        self, session: Session, budget: Budget, peers: bool, gates: SideGates | None
    ) -> None:
        self._session, self._gates, self._end = session, gates, time.monotonic() + budget.seconds
        if gates:
            self._end -= min(CLOSING_SECONDS * len(session.labs), CLOSING_SHARE * budget.seconds)
        self._before = histories_by_shape(session.run.ledger.entries)
        measured = session.labs[0].source == "measured"
        self._earlier = earlier_histories(session.run.folder) if measured else {}
        self._fewest_seconds = FEWEST_SECONDS if measured else 0
        costs = session.costs or [1.0] * len(session.labs)
        self._shares = [
            (1 - EVEN_SHARE) * cost / sum(costs) + EVEN_SHARE / len(costs) for cost in costs
        ]
        self._campaigns = [
            Campaign(
                session,
                _trials(budget.trials, cost / max(costs)),
                budget.patience,
                peers,
                partial(self._others, lab.kernel),
                gates,
            )
            for lab, cost in zip(session.labs, costs, strict=True)
        ]
        # A patched source has one process to answer for it, and so one thread.
        self._lanes = 1 if session.patches else min(lab.lanes for lab in session.labs)
        gpus = [session.labs, *([] if session.patches else session.more_labs)]
        self._stations = gpus * self._lanes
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
        if self._gates and not self._error:
            self._gates.run()
            for campaign in self._campaigns:
                if campaign.put_off:
                    campaign.running += 1
                    self._do(campaign, campaign.put_off)
        failures = (campaign.failure for campaign in self._campaigns if campaign.failure)
        if error := self._error or next(failures, None):
            raise error
        return [campaign.history for campaign in self._campaigns if campaign.history]

    def _serve(self, labs: Sequence[Lab]) -> None:
        """One thread's work on a GPU, until there is none left or the GPU is lost."""
        last = None
        try:
            while picked := self._wait_for_task(labs, last):
                last = picked[0]
                self._do(*picked)
        except BaseException as error:
            with self._changed:
                self._alive -= 1
                if isinstance(error, GpuLost) and self._alive:
                    if not self._alive % self._lanes:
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
                campaign.spent += time.monotonic() - start
                self._changed.notify_all()

    def _wait_for_task(
        self, labs: Sequence[Lab], last: Campaign | None
    ) -> tuple[Campaign, Task] | None:
        with self._changed:
            while not self._error and (left := self._seconds_left()):
                for index in sorted(left, key=lambda index: self._turn(index, last)):
                    campaign, lab = self._campaigns[index], labs[index]
                    threads = max(campaign.running + 1, self._alive / len(left))
                    compilers = math.ceil(lab.lookahead * min(1, threads / self._alive))
                    if task := campaign.next_task(lab, left[index], compilers):
                        campaign.running += 1
                        return campaign, task
                self._changed.wait()
        return None

    def _turn(self, index: int, last: Campaign | None) -> tuple[float, bool]:
        """Against the clock, shapes have threads by their shares. Otherwise threads spread over
        the shapes, and share one only when they outnumber them."""
        campaign = self._campaigns[index]
        share = 1 if math.isinf(self._end) else self._shares[index]
        return (campaign.running + 1) / share, campaign is not last

    def _seconds_left(self) -> dict[int, float]:
        """Of a GPU, for each shape that is to be worked on. They share the time by what each could
        gain. A load may have hundreds, and those that would get too little are not begun."""
        campaigns, left = self._campaigns, self._end - time.monotonic()
        worth = {n: self._shares[n] * _room(c.gap) for n, c in enumerate(campaigns) if not c.done}
        optional = [n for n in worth if n and self._session.costs and not campaigns[n].begun]
        if left <= 0 or math.isinf(left):
            return dict.fromkeys(sorted(worth.keys() - {*(optional if left <= 0 else ())}), left)
        whole = left * self._alive + sum(campaigns[n].spent for n in worth)
        total = sum(worth.values())
        for index in sorted(optional, key=lambda n: (worth[n], -n)):
            if len(worth) > 1 and whole * worth[index] / total < self._fewest_seconds:
                total -= worth.pop(index)
        due = {n: (whole * worth[n] / total - campaigns[n].spent) / self._lanes for n in worth}
        return {n: max(due[n], GRACE_SECONDS) if self._is_starved(n) else due[n] for n in due}

    def _is_starved(self, index: int) -> bool:
        """A small share may be gone by the time that the baseline has had its turns on the card."""
        history = self._campaigns[index].history
        return bool(self._fewest_seconds and history and len(history.trials) < GRACE_TRIALS)

    def _others(self, kernel: str) -> list[ShapeHistory]:
        pairs = zip(self._session.labs, self._campaigns, strict=True)
        current = {
            lab.workload.key: each.history
            for lab, each in pairs
            if each.history and lab.kernel == kernel
        }
        usual = self._session.run.settings.kernel
        before = {s: h for s, h in self._before.items() if (h.baseline.kernel or usual) == kernel}
        return [*(before | current).values(), *self._earlier.get(kernel, ())]


def _room(gap: float | None) -> float:
    return USUAL_GAP if gap is None else max(gap, LEAST_GAP)


def _trials(most: float, fraction: float) -> float:
    return most if math.isinf(most) else max(min(most, FEWEST_TRIALS), math.ceil(most * fraction))
