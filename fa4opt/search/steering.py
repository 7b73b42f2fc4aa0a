"""Proposals that come from evidence: other shapes' winners, the kernel's list, and traces."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple

from fa4opt.judge.lab import Lab, Proposal
from fa4opt.knobs import Config, changes, config_key, plain_config, spell_config, with_needs
from fa4opt.ledger.entries import FINDINGS, LIKELY, OPTUNA, SEED, Entry
from fa4opt.ledger.history import ShapeHistory
from fa4opt.search.proposers import Neighbours, Proposer, Tpe, Untried
from fa4opt.trace.findings import Finding
from fa4opt.workloads import parse_workload

SEEDS = 2
# Remedies for large findings are first tried all at once. Those of one finding compete for the same
# cycles, and together may lead up a lower hill, so each further one needs a larger bound.
BOLD_PCT = 5
BOLD_STEP_PCT = 15
BOLD_REMEDIES = 3  # of one finding
RETRACE_PCT = 2  # after a larger gain, something else may limit the kernel
OPTUNA_EVERY = 4  # trials, while the incumbent has untried neighbours; after that, every trial


def _searchable(lab: Lab, config: Config) -> Config:
    values = {knob.name: knob.values for knob in lab.knobs if len(knob.values) > 1}
    return {name: value for name, value in config.items() if value in values.get(name, ())}


def _once_each(history: ShapeHistory, name: str, configs: dict[str, Config]) -> Iterator[Proposal]:
    """`configs` go by their reasons, since each may change with the incumbent."""
    used = {entry.why for entry in history.trials if entry.proposer == name}
    for why, config in configs.items():
        if why not in used:
            yield Proposal(config=config, proposer=name, why=why)


@dataclass
class Seeds(Proposer):
    """The winners of the nearest shapes, once each."""

    winners: Callable[[], Iterable[Entry]]

    def proposals(self) -> Iterator[Proposal]:
        workload, start = self.lab.workload, self.lab.complete(self.history.baseline.config)
        others = [entry for entry in self.winners() if entry.shape != workload.key]
        others.sort(key=lambda entry: workload.distance(parse_workload(entry.shape)))
        configs = {
            f"the winner at {entry.shape}": self.turned(start, _searchable(self.lab, entry.config))
            for entry in others[:SEEDS]
        }
        return _once_each(self.history, SEED, configs)


class Likely(Proposer):
    """First the best allowed option of every entry in the kernel's list, in one config. Then each
    option that this left out, once."""

    def __init__(self, lab: Lab, history: ShapeHistory, untried: Untried) -> None:
        super().__init__(lab, history, untried)
        self._start = self._together = lab.complete(history.baseline.config)
        self._others: list[Config] = []
        names = plain_config(lab.knobs)  # a recorded pool has only some of the kernel's knobs
        for options in lab.likely:
            known = ({name: each[name] for name in each if name in names} for each in options)
            for option in (left := list(filter(None, known))):
                if untried.allowed(config := self.turned(self._together, option)):
                    self._together = config
                    left.remove(option)
                    break
            self._others += left

    def proposals(self) -> Iterator[Proposal]:
        best, configs = self.best, {}
        if self._together != self._start:
            configs["the kernel's likely winners together"] = self._together
        # If they lost even to the plain config, one of them is harmful here and hides the others.
        if plain_config(self.lab.knobs).items() <= best.items():
            best = self._together
        for option in self._others:
            configs[f"{spell_config(option)} wins on some workloads"] = self.turned(best, option)
        return _once_each(self.history, LIKELY, configs)


class _Remedy(NamedTuple):
    finding: Finding
    rank: int  # among its finding's
    change: Config


@dataclass
class Steered(Proposer):
    """What the newest trace suggests: first the remedies of its large findings together, then each
    remedy alone. One that loses waits for a new trace.

    Remedies that only tie together have often traded one limit for another, so they are traced
    too, and that trace's remedies are tried on top of them.
    """

    _lost: dict[str, int] = field(default_factory=dict)  # where each change was last rejected
    _tie: Entry | None = None  # the newest that was traced
    _read: int = 0

    def proposals(self) -> Iterator[Proposal]:
        history, parents = self.history, {entry.id: entry.config for entry in self.history.chain}
        for entry in history.trials[self._read :]:
            if entry.verdict == "rejected" and entry.parent in parents:
                self._lost[config_key(changes(parents[entry.parent], entry.config))] = entry.id
                if entry.proposer == FINDINGS and entry.findings:
                    self._tie = entry
        self._read = len(history.trials)
        if self._tie and self._tie.parent == history.incumbent.id:
            yield from self._together(self._tie)
        traced = next((entry for entry in reversed(history.chain) if entry.findings), None)
        if not traced:
            return
        start = self.best
        settled = changes(self.lab.complete(traced.config), start)  # since that trace was made
        if not settled:
            yield from self._together(traced)
        ranked = sorted(self._remedies(traced), key=lambda r: -r.finding.bound_pct / (1 + r.rank))
        for finding, _, change in ranked:
            config = with_needs(self.lab.knobs, start, change)
            lost = self._lost.get(config_key(changes(start, config)), -1) >= traced.id
            if not lost and not settled.keys() & change.keys():
                yield self._proposal(config, traced, [finding])

    def _remedies(self, traced: Entry) -> list[_Remedy]:
        return [
            _Remedy(finding, rank, suggestion.change)
            for finding in traced.findings
            for rank, suggestion in enumerate(finding.suggestions)
            if _searchable(self.lab, suggestion.change) == suggestion.change
        ]

    def _together(self, traced: Entry) -> Iterator[Proposal]:
        start, remedies = self.lab.complete(traced.config), self._remedies(traced)
        calls: defaultdict[str, float] = defaultdict(float)  # 1 is enough
        for finding, rank, change in remedies:
            if rank < BOLD_REMEDIES:
                calls[config_key(change)] += finding.bound_pct / (BOLD_PCT + rank * BOLD_STEP_PCT)
        together: Config = {}
        answered: list[Finding] = []
        for finding, _, change in remedies:
            config = with_needs(self.lab.knobs, start, change | together)
            if calls[config_key(change)] >= 1 and self.untried.allowed(config):
                together = change | together
                answered.append(finding)
        if together:
            config = with_needs(self.lab.knobs, start, together)
            yield self._proposal(config, traced, answered).but(bold=True)

    def _proposal(self, config: Config, traced: Entry, findings: list[Finding]) -> Proposal:
        causes = ", ".join(dict.fromkeys(f"{each.kind} ({each.cause})" for each in findings))
        why = f"the trace of #{traced.id} shows {causes}"
        return Proposal(config=self.lab.canonical(config), proposer=FINDINGS, why=why)


class Strategy:
    """Seeds, likely winners and findings first; then neighbours, with Optuna in between."""

    def __init__(
        self,
        lab: Lab,
        history: ShapeHistory,
        seed: int = 0,
        patches: tuple[str, ...] = (),
        winners: Callable[[], Iterable[Entry]] = tuple,
    ) -> None:
        self._history, self.untried = history, Untried(lab, history, patches)
        given = lab, history, self.untried
        self._guided = Seeds(*given, winners), Likely(*given), Steered(*given)
        self._near, self._far = Neighbours(*given), Tpe(*given, seed)

    def upcoming(self, count: int) -> list[Proposal]:
        guided = [each for proposer in self._guided for each in proposer.upcoming(count)]
        close = self._near.upcoming(count)
        queues = [close, self._far.upcoming(max(1, count // OPTUNA_EVERY, count - len(close)))]
        number = len(self._history.trials) + len(self.untried.in_flight)
        if number % OPTUNA_EVERY == OPTUNA_EVERY - 1:
            queues.reverse()
        blind = (each for each in chain(*zip_longest(*queues)) if each)
        return self.untried.first(chain(guided, blind), count)

    def converged(self, patience: float) -> bool:
        """No neighbour is left, and `patience` of Optuna's trials in a row have found nothing."""
        history, misses = self._history, 0
        for entry in reversed(history.trials):
            if entry.verdict != "rejected" or misses >= patience:
                break
            misses += entry.proposer == OPTUNA
        return misses >= patience and not self._near.upcoming(1)
