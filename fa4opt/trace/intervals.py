"""A diff from several rounds of two variants, in which each row has an interval.

Phases are counted in cycles and turned into µs at one clock, since the clock differs from launch
to launch by more than a small change does. What the clock did has a row of its own.
"""

import math
import re
from collections.abc import Sequence
from statistics import fmean, stdev

from fa4opt.core.stats import CONFIDENCE, Comparison
from fa4opt.trace.diff import Diff, Row, diff, next_try
from fa4opt.trace.rivals import compare
from fa4opt.trace.summary import Summary

CLOCK, UNSEEN = "clock", "launch, less probes"
SMALLEST = 0.0005  # of the launch: a smaller change is not worth a mark, however sure it is


def diff_of_rounds(a: Sequence[Summary], b: Sequence[Summary], timing: Comparison) -> Diff:
    """The intervals hold for all rows together: with no change at all, the chance that any of them
    leaves out zero is 5%."""
    ghz = fmean(each.grid.ghz for each in (*a, *b))
    rounds = [diff(*(_at_clock(each, ghz) for each in pair)) for pair in zip(a, b, strict=True)]
    # Each round takes one of the timings without probes, so that their scatter counts too.
    pairs = [
        (x.but(ms=x_ms), y.but(ms=y_ms))
        for x, y, x_ms, y_ms in zip(a, b, timing.candidate_ms, timing.reference_ms, strict=True)
    ]
    tables = [
        [
            *(rows for role in found.roles for rows in (role.phases, role.boundary)),
            (*found.scheduling, *_clock_rows(pair, ghz)),
        ]
        for found, pair in zip(rounds, pairs, strict=True)
        if [role.name for role in found.roles] == [role.name for role in rounds[0].roles]
    ]
    tests, floor = sum(map(len, tables[0])), 1000 * a[0].ms * SMALLEST
    *by_role, scheduling = (_pooled(table, tests, floor) for table in zip(*tables, strict=True))
    whole, within_noise = diff(a[0], b[0]), timing.low_pct <= 0 <= timing.high_pct
    roles = tuple(
        role.but(phases=by_role[2 * index], boundary=by_role[2 * index + 1])
        for index, role in enumerate(whole.roles)
    )
    warnings = [text for found in (whole, *rounds) for text in found.warnings]  # one of each kind
    warnings += (
        _uneven_probes(row) for row in scheduling if row.name == UNSEEN and not row.within_noise
    )
    return whole.but(
        delta_pct=round(timing.gain_pct, 2),
        interval_pct=(timing.low_pct, timing.high_pct),
        within_noise=within_noise,
        rounds=len(tables),
        roles=roles,
        next_try=next_try(b[0] if timing.gain_pct <= 0 or within_noise else a[0]),
        scheduling=scheduling,
        warnings=tuple({re.sub(r"[\d,]+", "", text): text for text in warnings}.values()),
        comparison=compare(a[0], b[0], within_noise),
    )


def _uneven_probes(unseen: Row) -> str:
    dearer, cheaper = "BA" if unseen.delta_us < 0 else "AB"
    return (
        f"Probes cost {dearer} {abs(unseen.delta_us):.3g} µs more than {cheaper}. That may lie in "
        "any row, so trust only larger changes."
    )


def _at_clock(summary: Summary, ghz: float) -> Summary:
    return summary.but(ms=summary.grid.span_us * summary.grid.ghz / ghz / 1000)


def _clock_rows(pair: tuple[Summary, Summary], ghz: float) -> list[Row]:
    """With these, a role's rows add up to the time of a launch without probes."""
    clock = [each.grid.span_us - 1000 * _at_clock(each, ghz).ms for each in pair]
    unseen = [1000 * each.ms - each.grid.span_us for each in pair]
    return [
        Row(name=name, a_us=x, b_us=y, delta_us=y - x, within_noise=True)
        for name, (x, y) in ((CLOCK, clock), (UNSEEN, unseen))
    ]


def _pooled(rounds: Sequence[Sequence[Row]], tests: int, floor: float) -> tuple[Row, ...]:
    """Student's t intervals on the paired differences, widened for `tests` rows (Bonferroni)."""
    from scipy.special import stdtrit

    count, pooled = len(rounds), []
    factor = float(stdtrit(count - 1, 1 - (1 - CONFIDENCE) / (2 * tests))) / math.sqrt(count)
    named = [{row.name: (row.a_us, row.b_us) for row in rows} for rows in rounds]
    for name in dict.fromkeys(name for rows in named for name in rows):
        mine, theirs = zip(*(rows.get(name, (0, 0)) for rows in named), strict=True)
        deltas = [y - x for x, y in zip(mine, theirs, strict=True)]
        delta, margin = fmean(deltas), factor * stdev(deltas)
        pooled.append(
            Row(
                name=name,
                a_us=round(fmean(mine), 3),
                b_us=round(fmean(theirs), 3),
                delta_us=round(delta, 3),
                within_noise=abs(delta) <= max(margin, floor),
                interval_us=(round(delta - margin, 3), round(delta + margin, 3)),
            )
        )
    return tuple(pooled)
