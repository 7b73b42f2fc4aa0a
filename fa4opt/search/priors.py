"""What is expected of a config before it is measured, as a sum over its knobs' values."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from fa4opt.judge.lab import Lab
from fa4opt.knobs import Config, Knob, Value, changes, plain_config, spell_config, with_needs
from fa4opt.ledger.entries import FINDINGS, LIKELY, SEED, Entry
from fa4opt.trace.findings import Finding
from fa4opt.workloads import parse_workload
from fa4opt.workloads.classes import class_name

# All in percent of the speed.
TURN_LOSS = 0.8  # most changes lose
TUNED_TURN_LOSS = 1.0  # and more so to a config that someone chose, and the further they go
LIKELY_GAIN = 10.0  # of the first of the kernel's likely winners over the plain value
DECAY = 0.5  # with each place in the list, which begins with what matters most
RUNNER_UP_GAIN = 0.5  # over a change of which nothing is known
SEED_GAIN = 2.0
RECOVERED = 0.15  # of a finding's bound, by its first remedy
LARGEST_BOUND = 30
# How far a change may be from what is expected of it, where that of a plain config counts as 1.
TUNED_DOUBT = 0.67
LEAST_DOUBT, DOUBT_OF_LOSS = 0.1, 0.15  # for going back on a likely winner: by each percent of it
WINNERS = "the kernel's likely winners"


class Hint(NamedTuple):
    """Someone's reason to expect a gain from these values, or a loss."""

    change: Config
    gain: float  # of each of its values
    proposer: str
    why: str


class Prior:
    def __init__(self, knobs: Sequence[Knob], centre: Config, hints: Iterable[Hint]) -> None:
        """`knobs` are those that are searched, and `centre` is the best guess at their values."""
        is_plain = plain_config(knobs).items() <= centre.items()
        loss, power = (TURN_LOSS, 0.5) if is_plain else (TUNED_TURN_LOSS, 1.5)
        self._gains: dict[tuple[str, Value], float] = {
            (knob.name, value): -loss * _steps(knob, value, centre[knob.name]) ** power
            for knob in knobs
            for value in knob.allowed
        }
        self._centre = centre
        self._doubts = dict.fromkeys(self._gains, 1.0 if is_plain else TUNED_DOUBT)
        self.hints: list[Hint] = []
        best: dict[tuple[str, tuple[str, Value]], float] = {}  # hints of one kind do not add up
        for hint in hints:
            if hint.gain < 0:
                for setting in hint.change.items() & self._gains.keys():
                    self._gains[setting] = min(self._gains[setting], hint.gain)
                    self._doubts[setting] = LEAST_DOUBT - DOUBT_OF_LOSS * hint.gain
                continue
            if change := {k: v for k, v in hint.change.items() if (k, v) in self._gains}:
                self.hints.append(hint._replace(change=change))
            for setting in changes(centre, change).items() if hint.gain else ():
                key = hint.proposer, setting
                best[key] = max(best.get(key, 0), hint.gain)
        for (_, setting), gain in best.items():
            self._gains[setting] = max(self._gains[setting], -loss) + gain

    def gains(self, knob: Knob) -> list[float]:
        return [self._gains[knob.name, value] for value in knob.allowed]

    def doubts(self, knob: Knob) -> list[float]:
        """Of each choice; for a number, of each step to the next, by its outer end."""
        values, centre = knob.allowed, self._centre[knob.name]
        if not isinstance(knob.plain, str):
            outer = partial(max, key=partial(_steps, knob, centre))
            values = [*map(outer, pairwise(values))]
        return [self._doubts[knob.name, value] for value in values]


def _steps(knob: Knob, one: Value, other: Value) -> int:
    if isinstance(knob.plain, str) or not {one, other} <= {*knob.allowed}:
        return int(one != other)
    return abs(knob.allowed.index(one) - knob.allowed.index(other))


def opening(lab: Lab, start: Config) -> Config | None:
    """What a search from the plain config tries first: the kernel's own choice, or else all its
    likely winners that can run together."""
    if not plain_config(lab.knobs).items() <= start.items():
        return None
    if not changes(start, chosen := lab.default()) or not lab.allows(chosen):
        chosen = start
        for options in _listed(lab):
            turned = (lab.canonical(with_needs(lab.knobs, chosen, each)) for each in options)
            chosen = next(filter(lab.allows, turned), chosen)
    return chosen if changes(start, chosen) else None


def _listed(lab: Lab) -> Iterator[list[Config]]:
    """A recorded pool has only some of the kernel's knobs."""
    names = {knob.name for knob in lab.knobs}
    for options in lab.likely:
        known = ({name: each[name] for name in each if name in names} for each in options)
        yield [each for each in known if each]


def _worths(lab: Lab) -> dict[str, float]:
    """Of each listed knob's winning value over its plain one."""
    worths: dict[str, float] = {}
    for place, options in enumerate(_listed(lab)):
        for option in options:
            worths = dict.fromkeys(option, LIKELY_GAIN / (1 + DECAY * place)) | worths
    return worths


def likely_hints(lab: Lab, centre: Config) -> Iterator[Hint]:
    """The kernel's choice has been made, so only the other options of its list are left, or going
    back on it. A rule that looks at the workload has already weighed those options."""
    gain = 0 if changes(lab.default(), plain_config(lab.knobs)) else RUNNER_UP_GAIN
    worths, listed = _worths(lab), set[tuple[str, Value]]()
    for option in (each for options in _listed(lab) for each in options):
        yield Hint(option, gain, LIKELY, f"{spell_config(option)} wins on some workloads")
        listed.update(option.items())
    for name, value in changes(centre, plain_config(lab.knobs)).items():
        if name in worths and (name, value) not in listed:
            yield Hint({name: value}, -worths[name], LIKELY, WINNERS)


def salvage_hints(lab: Lab, failed: Config) -> Iterator[Hint]:
    """Most of an opening that failed is still likely to win."""
    for name, worth in _worths(lab).items():
        yield Hint({name: failed[name]}, worth, LIKELY, WINNERS)


def finding_hints(traced: int, findings: Iterable[Finding], listed: bool) -> Iterator[Hint]:
    """A finding's remedies compete for the same cycles, so each further one counts for less.
    Where likely winners are `listed` too, remedies mostly repeat those."""
    for finding in findings:
        why = f"the trace of #{traced} shows {finding.kind} ({finding.cause})"
        for rank, suggestion in enumerate(finding.suggestions):
            gain = RECOVERED * min(finding.bound_pct, LARGEST_BOUND) / (1 + rank)
            gain /= 1.5 * (1 + rank) if listed else 1
            yield Hint(suggestion.change, gain, FINDINGS, why)


def seed_hint(baseline: Entry, winner: Entry) -> Hint:
    change = changes(baseline.config, winner.config)
    return Hint(
        change, SEED_GAIN, SEED, f"the winner at {class_name(parse_workload(winner.shape))}"
    )
