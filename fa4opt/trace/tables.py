"""Tables as dicts of columns, and arithmetic on their intervals. pandas is too slow to import."""

from collections.abc import Iterable
from typing import Self, TypeVar

import numpy as np

from fa4opt.core.records import Record

Column = np.ndarray
Table = dict[str, Column]
Span = TypeVar("Span", bound=tuple)


class Percentiles(Record):
    p50: float
    p90: float
    p99: float
    most: float

    @classmethod
    def of(cls, values: Column) -> Self:
        ranks = np.array([0.5, 0.9, 0.99, 1]) * (len(values) - 1)
        ordered, below = np.sort(values), ranks.astype(int)  # np.percentile takes five times longer
        low, high = ordered[below], ordered[np.ceil(ranks).astype(int)]
        found = (low + (high - low) * (ranks - below)).round(3).tolist()
        return cls(**dict(zip(cls.model_fields, found, strict=True)))


def take(table: Table, rows: np.ndarray) -> Table:
    if rows.dtype == bool:
        rows = np.flatnonzero(rows)  # searching a mask once is faster than once for each column
    return {name: column[rows] for name, column in table.items()}


def run_starts(*keys: Column) -> Column:
    """True at each row where any of the sorted keys changes."""
    starts = np.zeros(len(keys[0]), dtype=bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def holding(start: Column, end: Column, times: Column) -> Column:
    """The interval that holds each time, or -1. The intervals are in order of their starts."""
    found = np.searchsorted(start, times, side="right") - 1
    return np.where((found >= 0) & (times < end[found]), found, -1) if len(start) else found


def covered(start: Column, end: Column, edges: Column, weights: Column | None = None) -> Column:
    """The time that the intervals spend between each two edges, each counted by its weight."""
    weights = np.ones(len(start)) if weights is None else weights

    def since(times: Column) -> Column:
        """At each edge, the weighted time that has passed since each of the earlier `times`."""
        order = np.argsort(times)
        earlier = np.searchsorted(times[order], edges)
        count, total = (np.append(0, each[order]).cumsum() for each in (weights, weights * times))
        return count[earlier] * edges - total[earlier]

    return np.maximum(0, np.diff(since(start) - since(end)))


def without_overlap(spans: Iterable[Span]) -> list[list[Span]]:
    """Deals spans, each a start, an end and anything more, onto as few rows as they need."""
    rows: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span[:2]):
        free = next((row for row in rows if row[-1][1] <= span[0]), None)
        if free is None:
            rows.append(free := [])
        free.append(span)
    return rows
