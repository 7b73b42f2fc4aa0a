"""A few calls that stand for many."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from fa4opt.workloads.families import parse_workload
from fa4opt.workloads.interfaces import Workload

TUNING, UNSEEN = 6, 12  # batches of a class that a search times, and that confirm its winner


class Sample(NamedTuple):
    batches: tuple[Workload, ...]
    weights: tuple[float, ...]  # each one's share of the calls

    @classmethod
    def of(cls, workload: Workload) -> "Sample":
        return cls((workload,), (1.0,))

    @classmethod
    def read(cls, calls: Mapping[str, float]) -> "Sample":
        """From the number of calls that each key stands for."""
        total = sum(calls.values())
        return cls(tuple(map(parse_workload, calls)), tuple(n / total for n in calls.values()))

    def mean(self, values: Iterable[float]) -> float:
        """Over all calls, of something that is given for each batch."""
        return sum(weight * value for weight, value in zip(self.weights, values, strict=True))


def evenly_by_weight(weights: Sequence[float], count: int) -> list[tuple[int, float]]:
    """The places at which `count` equal parts of the total weight have their middles. Each is an
    index, and how far into that item's weight it lies, from 0 to 1."""
    ends = list(accumulate(weights))
    places = []
    for part in range(count):
        middle = ends[-1] * (part + 0.5) / count
        index = bisect_right(ends, middle)
        places.append((index, 1 - (ends[index] - middle) / weights[index]))
    return places
