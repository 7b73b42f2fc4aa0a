"""Parts a class's batches into those that a search times and those that confirm its winner."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

from fa4opt.workloads.attention import MAX_DECODE_QUERIES
from fa4opt.workloads.classes import CallClass
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import MAX_REQUESTS, Request
from fa4opt.workloads.sample import TUNING, UNSEEN, evenly_by_weight

FEWEST_TUNING, FEWEST_UNSEEN = 4, 8  # batches; variations make up what a class lacks
SPREAD = 2  # a variation's lengths and number of requests are within this factor of the batch's
LARGE_BYTES = 4 * 10**9  # a batch past this is varied only downwards
MAX_DRAWS = 400

Calls = dict[Batch, float]


class Split(NamedTuple):
    typical: Batch  # a real one, among `tuning`
    tuning: Calls
    unseen: Calls


def split(calls: Mapping[Batch, float]) -> Split:
    """Both sides are spread evenly over the class's time, from its small batches to its large."""
    few = len(calls) < 2 * FEWEST_TUNING
    tuning = _spread(calls, FEWEST_TUNING if few else min(TUNING, len(calls) // 2))
    unseen = _spread({each: n for each, n in calls.items() if each not in tuning}, UNSEEN)
    typical = [*tuning][
        evenly_by_weight([n * each.floor_us for each, n in tuning.items()], 1)[0][0]
    ]
    more, time = variations(_spread(calls, UNSEEN), set(calls)), _time(calls)
    if few:  # together they count for no more than the real ones
        tuning |= _sharing([*islice(more, FEWEST_TUNING - len(tuning))], time, FEWEST_TUNING)
    missing = max(0, FEWEST_UNSEEN - len(unseen))
    unseen |= _sharing([*islice(more, missing)], _time(unseen) or time, FEWEST_UNSEEN)
    return Split(typical, tuning, unseen)


def alone(batch: Batch, others: Sequence[Batch] = ()) -> Split:
    """For a search of one batch. `others` are of its class, and so share what is saved."""
    unseen = [*others, *islice(variations({batch: 1}, {batch, *others}), FEWEST_UNSEEN)]
    return Split(batch, {batch: 1}, _sharing(unseen, batch.floor_us, 1))


def variations(real: Mapping[Batch, float], known: set[Batch]) -> Iterator[Batch]:
    """New batches of the same class. The same real ones always give the same."""
    chance, known = Random(0), set(known)
    for batch, _ in zip(cycle(real), range(MAX_DRAWS)):
        most = 1 if batch.bytes < LARGE_BYTES else 0
        for _ in range(4):
            factors = [SPREAD ** chance.uniform(-1, most) for _ in range(3)]
            varied = batch.with_requests(_scaled(batch.requests, *factors))
            if varied not in known and CallClass.of(varied) == CallClass.of(batch):
                known.add(varied)
                yield varied
                break


def _scaled(requests: Sequence[Request], many: float, asked: float, past: float) -> list[Request]:
    """Requests are added or dropped at the end, but the one with the most queries stays."""
    longest = max(range(len(requests)), key=lambda index: requests[index][0])
    others = [each for index, each in enumerate(requests) if index != longest]
    kept = [*islice(cycle(others), min(MAX_REQUESTS - 1, round(len(others) * many)))]
    kept.insert(longest, requests[longest])
    scaled = []
    for queries, keys in kept:
        new = round(queries * asked) if queries > MAX_DECODE_QUERIES else queries
        scaled.append((new, max(min(keys, 1), new + round((keys - queries) * past))))
    return scaled


def _spread(calls: Mapping[Batch, float], most: int) -> Calls:
    """At most so many, smallest first, each with the calls that it stands for."""
    batches = sorted(calls, key=lambda each: each.floor_us)
    if len(batches) <= most:
        return {each: calls[each] for each in batches}
    picked: Calls = {}
    for index, _ in evenly_by_weight([calls[each] * each.floor_us for each in batches], most):
        batch = batches[index]
        picked[batch] = picked.get(batch, 0) + _time(calls) / most / batch.floor_us
    return picked


def _sharing(batches: Sequence[Batch], time: float, parts: int) -> Calls:
    """Calls that give each of them one part of the time."""
    return {each: time / parts / each.floor_us for each in batches}


def _time(calls: Mapping[Batch, float]) -> float:
    return sum(n * each.floor_us for each, n in calls.items())
