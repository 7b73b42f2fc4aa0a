"""Proposes the config of which the surrogate hopes most. It names no knob."""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile

from fa4opt.core.errors import BadInput
from fa4opt.judge.lab import Lab, Proposal
from fa4opt.knobs import Config, changes, config_key, with_needs
from fa4opt.ledger.entries import LIKELY, SURROGATE, Entry
from fa4opt.ledger.history import ShapeHistory
from fa4opt.search.priors import (
    WINNERS,
    Hint,
    Prior,
    finding_hints,
    likely_hints,
    opening,
    salvage_hints,
    seed_hint,
)
from fa4opt.search.surrogate import SHAPE_LENGTH, Series, Surrogate
from fa4opt.trace.findings import Finding
from fa4opt.workloads import parse_workload
from fa4opt.workloads.families import family_of

SEEDS = 2  # the nearest shapes whose winners are priors
STARTS = 3  # the best configs, from whose neighbours the climb begins
CLIMBS = 6  # steps, of one knob each
BEAM = 2
RANDOM_DRAWS = 2000
OWN_POINTS, OTHER_POINTS = 200, 150  # that are fitted, since the work grows with their cube
FEWEST_POINTS = 12  # of another shape; each may have a third of those that are left
LEAST_HOPE = 0.02  # percent, for which a config that is at hand goes ahead of a better one
STALLED = 8  # fruitless trials, after which a new trace may say what limits the kernel now
UNLISTED = 3  # likewise, for a kernel that lists no likely winners


def is_worth_a_trace(lab: Lab, baseline: Config) -> bool:
    """What limits a plain config says little about the kernel's own choice, which comes next."""
    return not opening(lab, baseline)


class Strategy:
    def __init__(
        self,
        lab: Lab,
        history: ShapeHistory,
        seed: int = 0,
        patches: tuple[str, ...] = (),
        others: Callable[[], Iterable[ShapeHistory]] = tuple,
    ) -> None:
        """`others` are the same kernel's, at other shapes and in earlier runs."""
        self._lab, self._history, self._patches, self._others = lab, history, patches, others
        self._knobs = [knob for knob in lab.knobs if len(knob.values) > 1]
        self._start, self._seed = lab.complete(history.baseline.config), seed
        self._opening = opening(lab, self._start)
        centre = self._opening or self._start
        self._centre_on(centre, likely_hints(lab, centre))
        self._runnable: dict[Hashable, Config | None] = {}
        self._signatures: dict[Hashable, str] = {}
        self._tried: set[str] = set()  # signatures
        self._read = 0
        self._traced = next((e for e in reversed(history.chain) if e.findings), history.baseline)
        self._findings: Sequence[Finding] = self._traced.findings
        self.pending: dict[str, Config] = {}  # proposed, and not yet in the ledger

    @property
    def misses(self) -> int:
        """Trials since the last that won."""
        trials = reversed(self._history.trials)
        return sum(1 for _ in takewhile(lambda entry: entry.verdict == "rejected", trials))

    def wants_trace(self) -> Entry | None:
        """The incumbent, once it is far from the last that was traced, and nothing else helps."""
        history, best = self._history, self._history.incumbent
        gain = history.speedups[best.id] / history.speedups[self._traced.id]
        if gain < 1.02 or self.misses < (STALLED if self._lab.likely else UNLISTED):
            return None
        self._traced, self._findings = best, ()
        return best

    def learn(self, findings: Sequence[Finding]) -> None:
        """From the trace that was asked for."""
        self._findings = findings

    def propose(self, at_hand: Callable[[Config], bool] | None = None) -> Proposal | None:
        """An untried config that can run. It is pending until the caller removes it.

        With `at_hand`, one that this accepts, if any of those is worth a trial."""
        first = self._opening
        if first and self.is_untried(first) and (not at_hand or at_hand(first)):
            self.pending[config_key(first)] = first
            return Proposal(config=first, proposer=LIKELY, why=WINNERS)
        self._catch_up()
        near = self._near_shapes()
        prior = self._prior([history for _, history in near])
        own = self._series(self._history, [0.0] * len(self._lab.workload.coordinates()), OWN_POINTS)
        others, room = [], OTHER_POINTS
        for offset, history in near:
            if room >= FEWEST_POINTS:
                others.append(self._series(history, offset, max(FEWEST_POINTS, room // 3)))
                room -= len(others[-1].configs)
        self._surrogate.fit([own, *others], prior.gains, [*self.pending.values()])
        best = self._lab.complete(self._history.incumbent.config)
        starts = [best, *(each for each in own.configs[:STARTS] if each != best)]
        found = self._climb(starts, prior, at_hand)
        if at_hand and found and found[0] < LEAST_HOPE:
            return None
        if not (config := found[1] if found else None if at_hand else self._draw(best)):
            return None
        self.pending[config_key(config)] = config
        return self._explained(config, best, prior)

    def is_untried(self, config: Config) -> bool:
        self._catch_up()
        signature = self._signature(config)
        pending = map(self._signature, self.pending.values())
        return signature not in self._tried and signature not in pending

    def _centre_on(self, centre: Config, likely: Iterable[Hint]) -> None:
        self._centre, self._likely = centre, list(likely)
        self._surrogate = Surrogate(self._knobs, Prior(self._knobs, centre, self._likely).doubts)

    def _signature(self, config: Config) -> str:
        if (key := tuple(config.items())) not in self._signatures:
            spell = self._lab.signature if self._lab.allows(config) else config_key
            self._signatures[key] = spell(config)
        return self._signatures[key]

    def _catch_up(self) -> None:
        if self._read <= len(self._history.trials):
            unread, lab = self._history.entries[self._read :], self._lab
            self._read += len(unread)
            configs = (entry.config for entry in unread if entry.patches == self._patches)
            self._tried |= {self._signature(lab.canonical(lab.complete(each))) for each in configs}
            for entry in unread:
                if entry.config == self._opening and not self._history.sound_speedup(entry):
                    self._centre_on(self._start, salvage_hints(lab, entry.config))

    def _near_shapes(self) -> list[tuple[list[float], ShapeHistory]]:
        """Those that have something to teach, from the nearest, with the way to each."""
        workload, near = self._lab.workload, []
        for history in (each for each in self._others() if each.trials):
            with suppress(BadInput):  # its family may not be known here
                other = parse_workload(history.baseline.shape)
                if history is not self._history and family_of(other) is family_of(workload):
                    pairs = zip(other.coordinates(), workload.coordinates(), strict=True)
                    near.append(([theirs - mine for theirs, mine in pairs], history))
        near.sort(key=lambda pair: math.hypot(*pair[0]))
        return [pair for pair in near if math.hypot(*pair[0]) < 2 * SHAPE_LENGTH]

    def _prior(self, near: Sequence[ShapeHistory]) -> Prior:
        seeds = (seed_hint(h.baseline, h.winner) for h in near if h.winner is not h.baseline)
        findings = finding_hints(self._traced.id, self._findings, bool(self._lab.likely))
        return Prior(self._knobs, self._centre, [*islice(seeds, SEEDS), *self._likely, *findings])

    def _series(self, history: ShapeHistory, offset: Sequence[float], most: int) -> Series:
        """The best first, and if there are too many, half of the best and half of the newest."""
        entries = [e for e in history.entries if not e.patch and e.reason != "same_binary"]
        ranked = sorted(entries, key=lambda entry: -(history.sound_speedup(entry) or 0))
        kept = ranked[: most // 2]
        kept += sorted(ranked[most // 2 :], key=lambda entry: -entry.id)[: most - len(kept)]
        gains = [(up := history.sound_speedup(entry)) and 100 * math.log(up) for entry in kept]
        return Series(offset, [self._lab.complete(entry.config) for entry in kept], gains)

    def _climb(
        self, starts: list[Config], prior: Prior, at_hand: Callable[[Config], bool] | None
    ) -> tuple[float, Config] | None:
        """The greatest hope that a climb from the best configs and the hints comes to."""
        hinted = [self._turned(starts[0], hint.change) for hint in prior.hints]
        raw = [*hinted, *(each for start in starts for each in self._neighbours(start))]
        found: tuple[float, Config] | None = None
        for _ in range(CLIMBS):
            beam = self._best_of(raw, at_hand)
            if not beam or (found and beam[0][0] <= found[0]):
                break
            found = beam[0]
            raw = [each for _, config in beam for each in self._neighbours(config)]
        return found

    def _best_of(
        self, raw: list[Config], at_hand: Callable[[Config], bool] | None
    ) -> list[tuple[float, Config]]:
        """Asking the kernel is the dear part, so that is left until a config looks hopeful."""
        order = (-self._surrogate.hopes(raw)).argsort(kind="stable") if raw else ()
        fit: dict[str, Config] = {}
        for rank, index in enumerate(order):
            if not (config := self._resolved(raw[index])) and rank < BEAM:
                config = self._with_room(raw[index])
            if config and (not at_hand or at_hand(config)) and self.is_untried(config):
                fit[self._signature(config)] = config
            if len(fit) > 2 * BEAM:
                break
        lean = [*map(self._lean, fit.values())]
        hopes = self._surrogate.hopes(lean) if lean else ()
        return sorted(zip(hopes, lean, strict=True), key=lambda pair: -pair[0])[:BEAM]

    def _with_room(self, refused: Config) -> Config | None:
        """Two knobs that compete for registers or memory would otherwise stay as the first to win
        had left them."""
        raw = list(self._neighbours(refused))
        order = (-self._surrogate.hopes(raw)).argsort(kind="stable")
        ways = filter(None, (self._resolved(raw[index]) for index in order))
        return next(filter(self.is_untried, ways), None)

    def _neighbours(self, config: Config) -> Iterator[Config]:
        for knob in self._knobs:
            for value in (each for each in knob.values if each != config[knob.name]):
                change = {knob.name: value}
                yield self._turned(config, change) if knob.needs else config | change

    def _turned(self, config: Config, change: Config) -> Config:
        return with_needs(self._lab.knobs, config, change)

    def _resolved(self, config: Config) -> Config | None:
        """Without what is idle in it; None if it cannot run."""
        if (key := tuple(config.items())) not in self._runnable:
            canonical = self._lab.canonical(config)
            self._runnable[key] = canonical if self._lab.allows(canonical) else None
        return self._runnable[key]

    def _lean(self, config: Config) -> Config:
        """With the incumbent's value for each knob that changes neither the code nor the launch,
        since the surrogate would hope to learn something from that."""
        best = self._lab.complete(self._history.incumbent.config)
        for name in (knob.name for knob in self._knobs if config[knob.name] != best[knob.name]):
            back = self._resolved(config | {name: best[name]})
            if back and self._signature(back) == self._signature(config):
                config = back
        return config

    def _draw(self, best: Config) -> Config | None:
        chance = random.Random(self._seed + len(self._tried))
        for _ in range(RANDOM_DRAWS):
            drawn = {knob.name: chance.choice(knob.values) for knob in self._knobs}
            config = self._resolved(self._turned(best, changes(best, drawn)) | drawn)
            if config and self.is_untried(config):
                return config
        return None

    def _explained(self, config: Config, best: Config, prior: Prior) -> Proposal:
        """It is credited to the weightiest hint that it is the first to follow, if there is one."""
        entries = self._history.entries
        new = {
            s
            for s in changes(best, config).items()
            if all(s not in e.config.items() for e in entries)
        }
        weights = ((hint.gain * len(new & hint.change.items()), hint) for hint in prior.hints)
        weight, hint = max(weights, key=lambda pair: pair[0], default=(0, None))
        if hint and weight:
            return Proposal(config=config, proposer=hint.proposer, why=hint.why)
        why = f"the surrogate's choice after {len(entries) - 1} trials"
        return Proposal(config=config, proposer=SURROGATE, why=why)
