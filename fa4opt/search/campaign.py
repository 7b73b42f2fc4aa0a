"""One shape's search, as tasks for whichever GPU is free: the baseline, trials, and the close."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.device.survey import read_survey, survey_path
from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Lab, Proposal
from fa4opt.judge.session import Session
from fa4opt.knobs import config_key
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory, Stop
from fa4opt.search.keeping import keep_winner
from fa4opt.search.steering import RETRACE_PCT, Strategy

Task = Callable[[], None]


class Campaign:
    """Tasks are handed out under the ledger's lock, and run outside it."""

    def __init__(
        self,
        session: Session,
        trials: float,
        patience: float,
        peers: bool,
        winners: Callable[[], Iterable[Entry]],
    ) -> None:
        self._session, self._patches, self._winners = session, session.patches, winners
        self._trials, self._patience, self._peers = trials, patience, peers
        self._judge: Judge | None = None
        self.seconds: float | None = None  # of GPU time that it has left, once it has some
        self.running = 0  # tasks
        self.done = self._closing = False
        self.failure: RunFailed | None = None

    @property
    def history(self) -> ShapeHistory | None:
        return self._judge.history if self._judge else None

    def next_task(self, lab: Lab, out_of_time: bool) -> Task | None:
        """None while it has to wait for the tasks that are running."""
        if not self._judge:
            return None if self.running else partial(self._open, lab)
        if self._closing and self.running:
            return None
        history, strategy = self._judge.history, self._strategy
        left = self._trials - len(history.trials) - len(strategy.untried.in_flight)
        stop: Stop = "exhausted"
        if left <= 0:
            stop = "trials"
        elif out_of_time or (self.seconds or 0) <= 0:
            stop = "time"
        elif math.isfinite(self._patience) and strategy.converged(self._patience):
            stop = "converged"
        elif proposals := strategy.upcoming(int(min(lab.lookahead, left))):
            lab.patched(self._patches).prepare([each.config for each in proposals])
            strategy.untried.in_flight.add(config_key(proposals[0].config))
            return partial(self._try, self._judge.on(lab), proposals[0])
        history.stopped, self._closing = stop, not self.running
        return partial(self._close, self._judge.on(lab)) if self._closing else None

    def _open(self, lab: Lab) -> None:
        judge, seed = self._session.judge(lab), self._session.run.settings.seed
        lab = lab.patched(self._patches)
        self._strategy = Strategy(lab, judge.history, seed, self._patches, self._winners)
        self._judge = judge

    def _try(self, judge: Judge, proposal: Proposal) -> None:
        try:
            judge.judge(proposal.but(patches=self._patches), RETRACE_PCT, frugal=True)
        finally:
            with self._session.run.ledger.lock:
                self._strategy.untried.in_flight.remove(config_key(proposal.config))

    def _close(self, judge: Judge) -> None:
        judge.confirm()
        keep_winner(judge.lab, judge.history)
        self._survey(judge.lab, judge.history)
        self.done = True

    def _survey(self, lab: Lab, history: ShapeHistory) -> None:
        folder, best = self._session.run.folder, history.winner
        if best.patches or read_survey(folder, best.shape, best.identity):
            return
        try:
            survey = lab.survey(best.config, history.baseline.config, self._peers)
        except KernelFailed as error:
            return self._session.warn(f"No peers or energy for {best.shape}: {error}")
        if survey:
            survey.write(survey_path(folder, best.shape))
