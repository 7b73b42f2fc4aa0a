"""Proposers. Each works from the ledger and the knobs' own descriptions, and names no knob."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState, create_trial

from fa4opt.core.errors import BadInput
from fa4opt.judge.lab import Lab, Proposal
from fa4opt.kernel import SpecFailed
from fa4opt.knobs import Config, Knob, Value, changes, config_key, spell_config, with_needs
from fa4opt.ledger.entries import NEIGHBOUR, OPTUNA, Entry
from fa4opt.ledger.history import ShapeHistory

STARTUP_TRIALS = 6
FREE_KNOBS = 3  # that TPE may turn at once; with more, one bad move hides the good ones
ASKS = 20  # for one new config; Optuna repeats itself on discrete spaces
RANDOM_DRAWS = 2000
FAILED_SCORE = -1.0  # a log speed-up that no working config is as bad as


class Untried:
    """Tells which configs can run and are not in the ledger."""

    def __init__(self, lab: Lab, history: ShapeHistory, patches: tuple[str, ...] = ()) -> None:
        self._lab, self._history, self._patches = lab, history, patches
        self._keys: set[str] = set()
        self._read = 0
        self.in_flight: set[str] = set()  # keys of configs that some GPU is judging now

    def __contains__(self, config: Config) -> bool:
        if self._read <= len(self._history.trials):
            unread, lab = self._history.entries[self._read :], self._lab
            self._read += len(unread)
            configs = (entry.config for entry in unread if entry.patches == self._patches)
            self._keys |= {config_key(lab.canonical(lab.complete(each))) for each in configs}
        key = config_key(config)
        return key not in self._keys and key not in self.in_flight and self.allowed(config)

    def allowed(self, config: Config) -> bool:
        try:
            self._lab.check(config)
        except SpecFailed:
            raise
        except BadInput:
            return False
        return True

    def first(self, proposals: Iterable[Proposal], count: int) -> list[Proposal]:
        fresh: dict[str, Proposal] = {}
        for proposal in proposals:
            if len(fresh) >= count:
                break
            if proposal.config in self:
                fresh.setdefault(config_key(proposal.config), proposal)
        return list(fresh.values())


@dataclass
class Proposer:
    lab: Lab
    history: ShapeHistory
    untried: Untried

    def upcoming(self, count: int) -> list[Proposal]:
        return self.untried.first(self.proposals(), count)

    def proposals(self) -> Iterable[Proposal]:
        """In order of promise, whether or not they have been tried."""
        raise NotImplementedError

    @property
    def best(self) -> Config:
        return self.lab.complete(self.history.incumbent.config)

    def turned(self, config: Config, change: Config) -> Config:
        """With what the change needs, and without what it makes idle."""
        return self.lab.canonical(with_needs(self.lab.knobs, config, change))


class _Move(NamedTuple):
    knob: Knob
    value: Value
    crowded: bool  # another knob had to make room
    proposal: Proposal


@dataclass
class Neighbours(Proposer):
    """The incumbent with one knob turned, and any that it needs. Moves of which nothing is known
    come first, then those that did best when they were tried, and last those that only polish.

    Where a constraint refuses a move, one other knob makes room for it. Two knobs that compete for
    registers or memory would otherwise stay as the first to win had left them.
    """

    _gains: dict[tuple[str, Value], float] = field(default_factory=dict)  # each move's latest
    _read: int = 0
    _queue: tuple[Entry | None, list[_Move]] = (None, [])  # the moves from an incumbent

    def proposals(self) -> Iterable[Proposal]:
        self._catch_up()
        incumbent, start = self.history.incumbent, self.best
        if self._queue[0] is not incumbent:
            self._queue = incumbent, list(self._possible(start, incumbent.id))

        def order(move: _Move) -> tuple[bool, float, bool]:
            return move.knob.polish, -self._hope(move.knob, move.value, start), move.crowded

        return (move.proposal for move in sorted(self._queue[1], key=order))

    def _possible(self, start: Config, parent: int) -> Iterator[_Move]:
        for knob, value in self._moves(start):
            config = self.turned(start, {knob.name: value})
            why = f"one knob away from #{parent}"
            if crowded := not self.untried.allowed(config):
                if not (room := self._room_for(config, knob)):
                    continue
                config = self.lab.canonical(config | room)
                why += f", with {spell_config(room)} to make room"
            yield _Move(knob, value, crowded, Proposal(config=config, proposer=NEIGHBOUR, why=why))

    def _room_for(self, refused: Config, turned: Knob) -> Config | None:
        """The move of another knob that is known to lose least, and then the slightest."""
        ways: list[tuple[tuple[float, ...], Config]] = []
        for knob, value in self._moves(refused):
            config = self.lab.canonical(refused | {knob.name: value})
            if config[turned.name] == refused[turned.name] and self.untried.allowed(config):
                loss, disturbed = -self._gains.get((knob.name, value), 0), changes(refused, config)
                steps = _others(knob, refused[knob.name]).index(value)
                ways.append(((loss, len(disturbed), not knob.gives_way, steps), {knob.name: value}))
        return min(ways, key=lambda way: way[0])[1] if ways else None

    def _moves(self, config: Config) -> Iterator[tuple[Knob, Value]]:
        """One value of every knob, then a second of every knob, and so on."""
        searched = (knob for knob in self.lab.knobs if len(knob.values) > 1)
        queues = [(knob, _others(knob, config[knob.name])) for knob in searched]
        for rank in range(max((len(queue) for _, queue in queues), default=0)):
            yield from ((knob, queue[rank]) for knob, queue in queues if rank < len(queue))

    def _hope(self, knob: Knob, value: Value, start: Config) -> float:
        """A move past a value that lost is expected to lose more."""
        current = start[knob.name]
        if (knob.name, value) in self._gains:
            return self._gains[knob.name, value]
        if isinstance(value, str) or isinstance(current, str):
            return math.inf
        low, high = sorted((value, current))
        passed = (each for each in knob.values if low < float(each) < high)
        worst = min((self._gains.get((knob.name, each), 0) for each in passed), default=0)
        return 2 * worst if worst < -self.history.noise_floor_pct else math.inf

    def _catch_up(self) -> None:
        history = self.history
        parents = {entry.id: entry.config for entry in history.chain}
        for entry in history.trials[self._read :]:
            before = parents.get(entry.parent or 0, entry.config)
            turned = {} if entry.patch else changes(before, entry.config)
            gain = entry.timing.gain_pct if entry.timing else -100.0
            for name, value in turned.items():
                if len(turned) == 1:
                    self._gains[name, value] = gain
                if entry.verdict == "accepted" and name in before:
                    self._gains[name, before[name]] = -gain / len(turned)
        self._read = len(history.trials)


def _others(knob: Knob, current: Value) -> list[Value]:
    """The nearest values first. From the plain value, which is often far off, the middle ones."""
    tuned = current != knob.plain and current in knob.values
    centre = knob.values.index(current) if tuned else (len(knob.values) - 1) / 2
    ranked = sorted(enumerate(knob.values), key=lambda pair: (abs(pair[0] - centre), -pair[0]))
    return [value for _, value in ranked if value != current]


class Tpe(Proposer):
    """Optuna's TPE, through ask and tell. The study is rebuilt from the ledger.

    Each ask holds all but a few knobs at the incumbent's values.
    """

    def __init__(self, lab: Lab, history: ShapeHistory, untried: Untried, seed: int) -> None:
        super().__init__(lab, history, untried)
        seed = (seed + len(history.trials)) % 2**32  # or a resumed run would repeat its draws
        self._chance = random.Random(seed)
        self._knobs = [knob for knob in lab.knobs if len(knob.values) > 1]
        self._space: dict[str, BaseDistribution] = {
            knob.name: CategoricalDistribution(knob.values) for knob in self._knobs
        }
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        self._asked: dict[str, tuple[optuna.Trial, Proposal]] = {}
        self._told, self._around = 0, history.incumbent

    def upcoming(self, count: int) -> list[Proposal]:
        self._catch_up()
        if self._around is not self.history.incumbent:
            self._around = self.history.incumbent
            for key in self._asked.keys() - self.untried.in_flight:
                self.study.tell(self._asked.pop(key)[0], state=TrialState.FAIL)
        while len(waiting := self._waiting()) < count and self._ask():
            pass
        return waiting[:count]

    def _waiting(self) -> list[Proposal]:
        return [each for _, each in self._asked.values() if each.config in self.untried]

    def _catch_up(self) -> None:
        """Tell the study of every new entry, whoever proposed it."""
        entries = self.history.entries[self._told :]
        self._told += len(entries)
        for entry in entries:
            config = self.lab.complete(entry.config)
            asked = self._asked.pop(config_key(self.lab.canonical(config)), None)
            speedup = self.history.sound_speedup(entry)
            score = math.log(speedup) if speedup else FAILED_SCORE
            if entry.reason == "same_binary":
                if asked:
                    self.study.tell(asked[0], state=TrialState.FAIL)
            elif asked:
                self.study.tell(asked[0], score)
            elif not entry.patch and all(config[k.name] in k.values for k in self._knobs):
                params = {name: config[name] for name in self._space}
                trial = create_trial(params=params, distributions=self._space, value=score)
                self.study.add_trial(trial)

    def _ask(self) -> bool:
        for attempt in range(ASKS + 1):
            if (fixed := self._draw() if attempt == ASKS else self._held()) is None:
                return False
            self.study.enqueue_trial({name: fixed[name] for name in self._space if name in fixed})
            trial = self.study.ask(self._space)
            config = self._complete(trial.params)
            if self._is_new(config):
                why = "drawn at random" if attempt == ASKS else "suggested by TPE"
                proposal = Proposal(config=config, proposer=OPTUNA, why=why)
                self._asked[config_key(config)] = trial, proposal
                return True
            self.study.tell(trial, state=TrialState.FAIL)
        return False

    def _held(self) -> Config:
        config, knobs = self.best, self._knobs
        names = [knob.name for knob in knobs if not knob.polish]
        free = self._chance.sample(names, min(FREE_KNOBS, len(names)))
        held = (knob for knob in knobs if knob.name not in free)
        return {knob.name: config[knob.name] for knob in held if config[knob.name] in knob.values}

    def _draw(self) -> Config | None:
        draws = (
            self._complete({knob.name: self._chance.choice(knob.values) for knob in self._knobs})
            for _ in range(RANDOM_DRAWS)
        )
        return next(filter(self._is_new, draws), None)

    def _complete(self, params: Config) -> Config:
        """Knobs that are not searched stay as in the incumbent, unless a turned one needs them."""
        best = self.best
        return self.lab.canonical(with_needs(self.lab.knobs, best, changes(best, params)) | params)

    def _is_new(self, config: Config) -> bool:
        return config_key(config) not in self._asked and config in self.untried
