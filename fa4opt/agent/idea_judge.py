"""Judges an idea on all of a run's shapes.

Knob values are accepted shape by shape. The source is the whole run's, so a patch is accepted only
if some shape gains and none is harmed. A shape that does not gain keeps its own knob values, which
lets a patch put a change behind a new knob for the shapes that want it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fa4opt.agent.change import newly_unpaired
from fa4opt.agent.idea import Idea
from fa4opt.agent.memory import Remembered, recall, remember, repeats
from fa4opt.agent.onto import on_incumbent
from fa4opt.build.artifact import Artifact
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.records import Record
from fa4opt.judge.judge import Judge, Outcome
from fa4opt.judge.lab import Proposal
from fa4opt.judge.measured import MeasuredLab
from fa4opt.judge.patches.races import new_race
from fa4opt.judge.patches.sources import Sources, Stack
from fa4opt.judge.session import Session
from fa4opt.ledger.entries import Entry
from fa4opt.search.keeping import hold_to_max_error, keep_winner
from fa4opt.trace.findings import Finding

RUNNER_UP = (
    "it is faster, but another idea of its batch gained more; `onto` tries it on top of that"
)


class Movement(Record):
    """A finding's bound, in percent, for the incumbent and for the candidate."""

    kind: str
    cause: str
    before_pct: float | None
    after_pct: float | None


class Answer(Entry):
    findings_moved: tuple[Movement, ...] = ()
    other_shapes: tuple["Answer", ...] = ()
    repeats: tuple[Remembered, ...] = ()  # earlier ideas that are much like this one


@dataclass
class _Trial:
    """One idea on its way to the ledger, with a proposal and an outcome for each shape."""

    idea: Idea
    cases: list[tuple[Judge, Proposal]]
    repeats: list[Remembered]
    outcomes: list[Outcome] = field(default_factory=list)
    imposed: bool = False

    def gain(self) -> float:
        won = (each for each in self.outcomes if each.reason == "faster")
        return sum(each.evidence["timing"].gain_pct for each in won)


def stack_for(idea: Idea, current: Stack, sources: Sources) -> tuple[Stack, str | None]:
    """The patches that the idea leads to, and the name of the one that it adds."""
    if idea.drop:
        if idea.drop not in current:
            raise BadInput(
                f"{idea.drop!r} is not an accepted patch; those are: {', '.join(current) or 'none'}"
            )
        return tuple(name for name in current if name != idea.drop), None
    added = sources.store(idea.patch, current) if idea.patch else None
    return ((*current, added) if added else current), added


class IdeaJudge:
    def __init__(self, session: Session, proposer: str, trace: bool = True) -> None:
        """Without `trace`, answers come sooner and do not say how the findings moved."""
        if not proposer.isprintable():  # as bytes that are not UTF-8 are, among others
            raise BadInput(f"the proposer's name must be plain UTF-8 text, not {proposer[:80]!r}")
        self._session, self._proposer, self._trace = session, proposer, trace
        self.judges = [session.judge(lab) for lab in session.labs]

    def try_idea(self, idea: Idea) -> Answer:
        """The first shape's entry, with the others'. Bad input raises, and leaves no entry."""
        return self.try_batch([idea])[0]

    def try_batch(self, ideas: Sequence[Idea]) -> list[Answer]:
        """Rivals, which are built side by side and each judged against today's incumbent. Of
        those that beat it, only the best is accepted."""
        if len(ideas) > 1 and any(idea.drop for idea in ideas):
            raise BadInput("a patch is dropped by itself, and not in a batch of ideas")
        trials = [self._begin(idea) for idea in ideas]
        before = [self._findings_now(judge) if self._trace else () for judge in self.judges]
        for trial in trials:
            self._decide(trial)
        best = max(trials, key=_Trial.gain)
        for outcome in (each for trial in trials if trial is not best for each in trial.outcomes):
            if outcome.reason == "faster":
                outcome.reason, outcome.detail = "inconclusive", RUNNER_UP
        return [self._write(trial, before) for trial in trials]

    def _begin(self, idea: Idea) -> _Trial:
        session = self._session
        idea = on_incumbent(idea, session.run.ledger.entries, session.sources)
        stack, added = stack_for(idea, session.patches, session.sources)
        shapes = [lab.workload.key for lab in session.labs]
        earlier = repeats(idea, recall(session.run.settings.kernel), shapes)
        for each in earlier:
            session.warn(each.reminder)
        cases = [(judge, self._propose(judge, idea, stack, added)) for judge in self.judges]
        return _Trial(idea, cases, earlier)

    def _decide(self, trial: _Trial) -> None:
        idea, cases = trial.idea, trial.cases
        try:
            trial.outcomes = outcomes = [_outcome(idea, *case) for case in cases]
            objection = _objection(idea, cases, outcomes)
            for (judge, proposal), outcome in zip(cases, outcomes, strict=True):
                if objection and (outcome.reason == "faster" or (idea.drop and outcome.sound)):
                    outcome.reason, outcome.detail = objection.reason, objection.detail
                if self._trace:
                    judge.explain(proposal, outcome)
            trial.imposed = bool(idea.drop) and not objection
        finally:
            if idea.patch:
                self._session.labs[0].forget()

    def _write(self, trial: _Trial, before: Sequence[Sequence[Finding]]) -> Answer:
        answers = []
        for (judge, proposal), outcome, old in zip(
            trial.cases, trial.outcomes, before, strict=True
        ):
            entry = judge.write_entry(proposal, outcome, trial.imposed)
            answers.append(Answer(**dict(entry), findings_moved=_moved(old, entry)))
        if not trial.idea.drop:
            self._remember(answers)
        return answers[0].but(other_shapes=tuple(answers[1:]), repeats=tuple(trial.repeats))

    def conclude(self) -> None:
        for judge in self.judges:
            judge.confirm()
            keep_winner(self._session, judge.lab, judge.history)
        hold_to_max_error(self._session)

    def _remember(self, judged: Sequence[Entry]) -> None:
        run = self._session.run
        try:
            remember(run.settings.kernel, run.folder, judged, run.ledger.entries)
        except (BadInput, OSError) as error:
            self._session.warn(f"The verdict is in the ledger, but not in the memory: {error}")

    def _findings_now(self, judge: Judge) -> Sequence[Finding]:
        best = judge.history.incumbent
        return judge.history.findings or judge.lab.patched(best.patches).findings(best.config)

    def _propose(self, judge: Judge, idea: Idea, stack: Stack, added: str | None) -> Proposal:
        config = judge.history.incumbent.config
        with suppress(KernelFailed):  # if the source does not load, the judge will record that
            lab = judge.lab.patched(stack)
            config = lab.complete(config) | lab.read(idea.set)
            lab.prepare([config])
        return Proposal(
            config=config,
            proposer=self._proposer,
            why=idea.why,
            patches=stack,
            patch=added,
            predicted_gain_pct=idea.predicted_gain_pct,
        )


def _objection(
    idea: Idea, cases: Sequence[tuple[Judge, Proposal]], outcomes: Sequence[Outcome]
) -> Outcome | None:
    """Why a change of source cannot be made, although some shape would have it."""
    if not idea.drop and not (idea.patch and any(each.reason == "faster" for each in outcomes)):
        return None
    for (judge, proposal), outcome in zip(cases, outcomes, strict=True):
        # A new knob that a constraint refuses for this shape does it no harm.
        harmless = outcome.sound or outcome.reason == "invalid"
        if idea.patch and harmless and outcome.reason != "faster":
            own = judge.lab.patched(proposal.patches).complete(judge.history.incumbent.config)
            outcome = judge.vet(proposal.but(config=own))
        if not outcome.sound or (idea.patch and outcome.reason == "slower"):
            why = outcome.detail or "a knob would let each shape choose"
            return Outcome(outcome.reason, f"{outcome.reason} at {judge.lab.workload.key}: {why}")
    return None


def _outcome(idea: Idea, judge: Judge, proposal: Proposal) -> Outcome:
    if idea.drop:
        return judge.vet(proposal)
    if not (idea.patch and isinstance(judge.lab, MeasuredLab)):
        return judge.evaluate(proposal)
    best = judge.history.incumbent
    try:
        lab, old = judge.lab.patched(proposal.patches), judge.lab.patched(best.patches)
        before, after = old.built(best.config), lab.built(proposal.config)
    except (BadInput, KernelFailed):
        return judge.evaluate(proposal)  # which records why it cannot be built
    if idea.check_barriers and (faults := newly_unpaired(before, after)):
        detail = (
            f"it was not run, since it may hang: {'; '.join(f.detail for f in faults)}. "
            "If that is mistaken, turn check_barriers off."
        )
        return Outcome("invalid", detail, {"parent": best.id})
    if _code(before) == _code(after):
        return judge.evaluate(proposal)
    note, failure = new_race((old.runner, best.config), (lab.runner, proposal.config), lab.workload)
    if failure:
        known = {"parent": best.id, "identity": lab.identity(proposal.config)}
        return Outcome(failure.reason, str(failure), known)
    outcome = judge.evaluate(proposal)
    if outcome.reason == "faster":
        outcome.detail = f"{outcome.detail}; {note}"
    return outcome


def _code(built: Artifact) -> list[str]:
    return [stage.manifest.code_sha256 for stage in built.stages.values()]


def _moved(before: Sequence[Finding], entry: Entry) -> tuple[Movement, ...]:
    if not before or not entry.findings:
        return ()
    old, new = ({(f.kind, f.cause): f.bound_pct for f in each} for each in (before, entry.findings))
    return tuple(
        Movement(kind=key[0], cause=key[1], before_pct=old.get(key), after_pct=new.get(key))
        for key in old | new
        if old.get(key) or new.get(key)
    )
