"""One shape's search, as tasks for whichever GPU is free: the baseline, trials, and the close."""

from collections.abc import Callable, Iterable
from functools import partial

from fa4opt.core.environment import peak_bytes
from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.device.survey import read_survey, survey_path
from fa4opt.judge.gates import SideGates
from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Lab, Proposal
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.session import Session
from fa4opt.knobs import config_key
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory, Stop
from fa4opt.search.keeping import keep_winner
from fa4opt.search.strategy import Strategy, is_worth_a_trace
from fa4opt.workloads.attention import Attention

Task = Callable[[], None]

HURRIED_SECONDS = 50  # of a GPU. With fewer, traces and the like would take most of a shape's time


class Campaign:
    """Tasks are handed out under the ledger's lock, and run outside it."""

    def __init__(
        self,
        session: Session,
        trials: float,
        patience: float,
        peers: bool,
        others: Callable[[], Iterable[ShapeHistory]],
        gates: SideGates | None = None,
    ) -> None:
        """With `gates`, a winner that has yet to be gated waits there, and the close is put off."""
        self._gates = gates
        self.put_off: Task | None = None
        self._session, self._patches, self._others = session, session.patches, others
        self._trials, self._patience, self._peers = trials, patience, peers
        self._judge: Judge | None = None
        self._compiling: list[Proposal] = []
        self.spent = 0.0  # seconds of its tasks
        self.gap: float | None = None  # the share of its time that lies above the floor
        self.running = 0  # tasks
        self.begun = self.done = self._closing = False
        self.failure: RunFailed | None = None

    @property
    def history(self) -> ShapeHistory | None:
        return self._judge.history if self._judge else None

    def next_task(self, lab: Lab, seconds: float, compilers: int) -> Task | None:
        """None while it has to wait for the tasks that are running. `seconds` of a GPU are left to
        it, and it may keep that many `compilers` busy."""
        if not self._judge:
            self.begun, hurried = True, seconds < HURRIED_SECONDS and lab.source == "measured"
            return None if self.running else partial(self._open, lab, hurried)
        if self._closing and self.running:
            return None
        judge, history, strategy = self._judge.on(lab), self._judge.history, self._strategy
        lab = lab.patched(self._patches)
        left = self._trials - len(history.trials) - len(strategy.pending)
        stop: Stop | None = None
        if seconds <= 0:
            stop = "time"
            self._compiling = [each for each in self._compiling if lab.is_ready(each.config)]
        elif left <= 0:
            stop = "trials"
        elif strategy.misses >= self._patience:
            stop = "converged"
        elif not judge.hurried and (entry := strategy.wants_trace()):
            return partial(self._trace, lab, entry)
        if late := seconds * lab.lanes < lab.compile_seconds():
            compilers = 0
        if proposal := self._next_trial(lab, 0 if stop else left, compilers):
            return partial(self._try, judge, proposal)
        history.stopped = stop or ("time" if late else "exhausted")
        self._closing = not self.running
        return partial(self._stop, judge) if self._closing else None

    def _next_trial(self, lab: Lab, left: float, compilers: int) -> Proposal | None:
        """The most hopeful configs are compiled ahead. Meanwhile others are tried, which differ
        from a binary that is at hand only in their launch. With no `compilers`, only those are."""
        queue, strategy = self._compiling, self._strategy
        ready = next((each for each in queue if lab.is_ready(each.config)), None)
        while left > 0 and len(queue) - bool(ready) < compilers and (new := strategy.propose()):
            queue.append(new)
            left -= 1
            if lab.is_ready(new.config):
                ready = ready or new
                break
        lab.prepare([each.config for each in queue])
        idle = not ready and (queue or not compilers)
        if idle and left > 0 and (spare := strategy.propose(lab.is_ready)):
            return spare
        return queue.pop(queue.index(ready) if ready else 0) if queue else None

    def _open(self, lab: Lab, hurried: bool) -> None:
        judge = self._session.judge(lab, hurried, partial(is_worth_a_trace, lab))
        lab, seed = lab.patched(self._patches), self._session.run.settings.seed
        self._strategy = Strategy(lab, judge.history, seed, self._patches, self._others)
        self._judge = judge
        self._measure_gap(lab, judge.history)

    def _try(self, judge: Judge, proposal: Proposal) -> None:
        try:
            judge.judge(proposal.but(patches=self._patches), frugal=True)
        finally:
            with self._session.run.ledger.lock:
                del self._strategy.pending[config_key(proposal.config)]
        self._measure_gap(judge.lab, judge.history)

    def _trace(self, lab: Lab, entry: Entry) -> None:
        self._strategy.learn(lab.findings(lab.complete(entry.config)))

    def _measure_gap(self, lab: Lab, history: ShapeHistory) -> None:
        calls = [each for each in lab.sample.batches if isinstance(each, Attention)]
        floors = [each.floor_us_with(peak_bytes(lab.environment)) for each in calls]
        if floors and (timing := history.incumbent.timing):
            self.gap = 1 - lab.sample.mean(floors) / (1000 * timing.ms)

    def _stop(self, judge: Judge) -> None:
        best, lab = judge.history.incumbent, judge.lab
        ungated = judge.hurried and best.verdict == "accepted" and not judge.history.final
        if self._gates and ungated and not best.patches and isinstance(lab, MeasuredLab):
            if (config := judge.lean().config) != judge.history.baseline.config:
                with self._session.run.ledger.lock:
                    self._gates.add(lab, config)
            self.put_off, self.done = partial(self._close, judge), True
        else:
            self._close(judge)

    def _close(self, judge: Judge) -> None:
        judge.confirm()
        keep_winner(self._session, judge.lab, judge.history)
        if self._peers or not judge.hurried:
            self._survey(judge.lab, judge.history, judge.hurried)
        self.done = True

    def _survey(self, lab: Lab, history: ShapeHistory, hurried: bool) -> None:
        folder, best = self._session.run.folder, history.winner
        if best.patches or read_survey(folder, best.shape, best.identity):
            return
        try:
            survey = lab.survey(best.config, history.baseline.config, self._peers, hurried)
        except KernelFailed as error:
            return self._session.warn(f"No peers or energy for {best.shape}: {error}")
        if survey:
            survey.write(survey_path(folder, best.shape))
