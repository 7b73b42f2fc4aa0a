"""A diff from shuffled rounds of two variants, so that a small change shows in its own phase.

Phases are counted in cycles and turned into µs at one clock, since the clock differs from launch
to launch by more than a small change does. What the clock did has a row of its own.
"""

import random
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from fa4opt.binary.list_code import list_code
from fa4opt.core.errors import RunFailed
from fa4opt.core.stats import Comparison, compare, margin_of
from fa4opt.trace import rivals
from fa4opt.trace.census import take_census
from fa4opt.trace.diff import Diff, Row, diff, next_try
from fa4opt.trace.model import Trace
from fa4opt.trace.probing import Probed, Probing, Subject
from fa4opt.trace.record import Options
from fa4opt.trace.summary import Summary

ROUNDS = 16
SPARE_ROUNDS = 2  # of timing; now and then one sample takes 5 to 20% longer
COST_ROUNDS = 3  # the probes' cost is only shown, and nothing rests on it
# Every wait is probed in one launch. That costs more, but it costs both sides alike.
PAIRED = Options(max_events=400_000, buffer_bytes=8 * 2**20, rounds=0)
CLOCK, UNSEEN = "clock", "launch, less probes"
SMALLEST = 0.0005  # of the launch: a smaller change is not worth a mark, however sure it is


def record_rounds(
    a: Subject, b: Subject, rounds: int, say: Callable[[str], None]
) -> tuple[list[Trace], list[Trace], Comparison]:
    """Each side's traces, and a timing without probes in which a gain is the time that B adds.

    Moving code can change its speed by 1%, so each round has another alignment. That luck then
    widens the intervals, and is not taken for a change.
    """
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        say("counting records")
        sides = [_prepared(Probing(subject, Path(folder))) for subject in (a, b)]
        # A worker has one buffer, so the two take turns in the larger.
        address = a.gpu.allocate(max(side.layout.size for side in sides))
        probed: dict[Probing, list[Probed]] = {}
        traces: dict[Probing, list[Trace]] = {side: [] for side in sides}
        for side in sides:
            side.address, sites = address, side.binary.program.probeable
            shifts = range(min(rounds, PAIRED.alignments))
            probed[side] = side.splice_all([(sites, shift) for shift in shifts])
        for first in range(0, rounds, PAIRED.alignments):
            say(f"recording from round {first + 1} of {rounds}")
            # Decoding waits until a whole run of rounds is over, so the card has no time to drift.
            recordings = [
                (side, probed[side][shift], side.run(probed[side][shift]))
                for shift in range(min(PAIRED.alignments, rounds - first))
                for side in random.sample(sides, 2)
            ]
            for side, launch, recording in recordings:
                traces[side].append(side.trace(launch, recording, "roles", PAIRED.max_events))
        say("timing")
        plain = [a.plain, b.plain.but(instance=1) if a.plain == b.plain else b.plain]
        timings = a.gpu.time(plain, a.workload, rounds + SPARE_ROUNDS).undisturbed(rounds)
        with_probes = [probed[side][0].variant for side in sides]
        costs = a.gpu.time([*plain, *with_probes], a.workload, COST_ROUNDS, "short")
        for side in sides:
            listing = list_code(side.binary, side.subject.sources or {}, take_census(side))
            traces[side][0] = replace(traces[side][0], listing=listing)
    mine, theirs = (
        [each.with_cost(compare(costs, n, n + 2), median(timings.ms[n])) for each in traces[side]]
        for n, side in enumerate(sides)
    )
    return mine, theirs, compare(timings, 0, 1)


def _prepared(probing: Probing) -> Probing:
    if probing.needs_test(sites := probing.binary.program.probeable):
        probing.tested = probing.self_test(sites, wants_waits=True)
        if failure := probing.tested.failure:
            raise RunFailed(f"a diff by phase needs probes at the waits, and {failure}")
    probing.size_buffer(sites, PAIRED.buffer_bytes)
    return probing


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
    if not (unseen := scheduling[-1]).within_noise:
        dearer, cheaper = "BA" if unseen.delta_us < 0 else "AB"
        warnings.append(
            f"Probes cost {dearer} {abs(unseen.delta_us):.3g} µs more than {cheaper}. That may lie "
            "in any row, so trust only larger changes."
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
        comparison=rivals.compare(a[0], b[0], within_noise),
    )


def _at_clock(summary: Summary, ghz: float) -> Summary:
    return summary.but(ms=summary.grid.span_us * summary.grid.ghz / ghz / 1000)


def _clock_rows(pair: tuple[Summary, Summary], ghz: float) -> list[Row]:
    """With these, a role's rows add up to the time of a launch without probes."""
    clock = [each.grid.span_us - 1000 * _at_clock(each, ghz).ms for each in pair]
    unseen = [1000 * each.ms - each.grid.span_us for each in pair]
    return [Row.of(name, x, y, 0) for name, (x, y) in ((CLOCK, clock), (UNSEEN, unseen))]


def _pooled(rounds: Sequence[Sequence[Row]], tests: int, floor: float) -> tuple[Row, ...]:
    """With intervals on the paired differences, which hold for `tests` rows together."""
    pooled = []
    named = [{row.name: (row.a_us, row.b_us) for row in rows} for rows in rounds]
    for name in dict.fromkeys(name for rows in named for name in rows):
        mine, theirs = zip(*(rows.get(name, (0, 0)) for rows in named), strict=True)
        deltas = [y - x for x, y in zip(mine, theirs, strict=True)]
        delta, margin = fmean(deltas), margin_of(deltas, tests)
        row = Row.of(name, fmean(mine), fmean(theirs), max(margin, floor))
        pooled.append(row.but(interval_us=(round(delta - margin, 3), round(delta + margin, 3))))
    return tuple(pooled)
