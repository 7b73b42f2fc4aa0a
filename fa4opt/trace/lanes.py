"""Inside a CTA: how each role spends an iteration of its main loop, and the time outside it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Self

import numpy as np
from pydantic import Field

from fa4opt.binary.program import ENTRY, SOFTMAX, Loop, Role
from fa4opt.core.records import Record
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import KEYS, WAIT, Kind, Warp, in_code_order, stretch_key
from fa4opt.trace.tables import Column, Percentiles, Table, take

# An mbarrier wait reads 50 to 80 cycles on a busy H100 SM when the barrier is already open.
OPEN_BARRIER_CYCLES = 80


class Step(Record):
    """One wait or stretch of the main loop. Cycles are means over whole iterations."""

    key: int = Field(exclude=True)  # as in `spans`
    name: str
    kind: str  # the kind of wait, or "work"
    cycles: float
    blocked: float = 0  # in work that issues products: cycles beyond what issuing takes
    late: float = 0  # in an mbarrier wait: how long the role's first warp to arrive found it shut
    does: tuple[str, ...] = ()
    lines: str = ""
    visits: float = Field(default=1, exclude=True)  # in an iteration
    percentiles: Percentiles | None = None  # of one visit's cycles, if one launch measured them


class Lane(Record):
    """Where one recorded warp's time goes."""

    name: str
    role: str
    loop: Loop | None = Field(default=None, exclude=True)  # its steps', starting where they do
    iterations: int  # whole ones, in the sampled CTAs
    iteration_cycles: float = 0
    percentiles: Percentiles | None = None  # of an iteration's cycles
    busy_cycles: float = 0
    waiting_cycles: float = 0  # at waits, or blocked in issuing to the tensor core
    steps: tuple[Step, ...] = ()
    pipes: dict[str, float]  # cycles that one iteration needs of each that is rated
    steady_share: float  # of its CTAs' time: what their work would take at the main loop's pace
    outside: dict[str, float]  # shares of its CTAs' time outside whole iterations, by name
    standby_share: float = 0  # of its CTAs' time: in loops that part of its role sits out
    standby_iteration: float = 0  # the cycles of one iteration there
    standby_waits: dict[str, float] = {}  # and those that it spends at each wait for data

    @property
    def boundary_share(self) -> float:
        return max(0, 1 - self.steady_share - self.standby_share)

    @property
    def computes(self) -> bool:
        softmax = any(name in step.does for step in self.steps for name in SOFTMAX)
        return softmax or self.pipes.get("tensor", 0) > 0

    def with_steps(self, steps: Sequence[Step]) -> Self:
        length = sum(step.cycles for step in steps)
        waiting = sum(step.blocked if step.kind == "work" else step.cycles for step in steps)
        return self.but(
            steps=tuple(steps),
            iteration_cycles=round(length, 1),
            busy_cycles=round(length - waiting, 1),
            waiting_cycles=round(waiting, 1),
        )

    def by_phase(self) -> dict[str, float]:
        phases: defaultdict[str, float] = defaultdict(float)
        for step in self.steps:
            phases[step.name] += step.cycles
        return dict(phases)


def step_of(key: int, kind: Kind, cycles: float, visits: float = 1) -> Step:
    """`visits` is how often an iteration runs it."""
    how = kind.wait or "work"
    step = Step(key=key, name=kind.name, kind=how, cycles=round(cycles, 1), visits=visits)
    if not (stretch := kind.stretch):
        return step
    blocked = max(0, cycles - visits * stretch.work.unhindered) if stretch.work.tensor else 0
    return step.but(blocked=round(blocked, 1), does=stretch.does, lines=stretch.lines)


def analyse_lanes(trace: Trace) -> Iterator[Lane]:
    """Of the trace's first launch alone."""
    cta_cycles = max(1, int(trace.ctas["cycles"][trace.sampled_ctas()].sum()))
    for role in trace.header.program.roles:
        warps = list(trace.warps(role.name))
        marks = _standing_by(role, [warp.spans for warp in warps])
        standby = [take(warp.spans, aside) for warp, aside in zip(warps, marks, strict=True)]
        for index, aside in enumerate(marks):
            if aside.any():
                warps[index] = warps[index]._replace(spans=take(warps[index].spans, ~aside))
        late = cache(partial(_lateness, warps))
        for warp, spans in zip(warps, standby, strict=True):
            yield _with_standby(_analyse(warp, cta_cycles, late), role, spans, cta_cycles)


def _standing_by(role: Role, lanes: list[Table]) -> list[Column]:
    """Each lane's spans in loops that it, or another lane of the role, sits out. Those go at
    another pace. A lane that never computes just has the idle loop as its main one."""
    idle, busy = (_loop_keys(filter(test, role.loops)) for test in (role.stands_by, role.computes))
    marks = [idle[spans["key"]] & busy[spans["key"]].any() for spans in lanes]
    if not any(marked.any() for marked in marks):
        return marks
    pauses = list(map(_runs, lanes, marks))
    for spans, marked in zip(lanes, marks, strict=True):
        starts, ends, run = _runs(spans, working := busy[spans["key"]])
        middles, paused = (starts + ends) // 2, np.zeros(len(starts), bool)
        for first, last, _ in pauses:
            paused |= np.searchsorted(first, middles, "right") > np.searchsorted(last, middles)
        marked[working] = paused[run]
    return marks


def _runs(spans: Table, chosen: Column) -> tuple[Column, Column, Column]:
    """When each run of chosen spans starts and ends, with the CTAs laid end to end; and the run
    that each chosen span is in."""
    start = (spans["cta"] << 40) + spans["start"]
    first, last = chosen & ~np.roll(chosen, 1), chosen & ~np.roll(chosen, -1)
    return start[first], (start + spans["cycles"])[last], np.cumsum(first)[chosen] - 1


def _with_standby(lane: Lane, role: Role, spans: Table, cta_cycles: int) -> Lane:
    key, cycles = spans["key"], spans["cycles"]
    laps = int(np.isin(key, [WAIT + loop.spine[0] for loop in role.loops]).sum())
    if not laps:
        return lane
    waits: Counter[str] = Counter()
    for site in role.waits:
        if site.kind == "mbarrier" and (visits := key == WAIT + site.id).any():
            waits[site.name] += int(np.maximum(0, cycles[visits] - OPEN_BARRIER_CYCLES).sum())
    return lane.but(
        standby_share=round(int(cycles.sum()) / cta_cycles, 5),
        standby_iteration=round(int(cycles.sum()) / laps, 1),
        standby_waits={name: round(spent / laps, 1) for name, spent in waits.most_common()},
    )


def _lateness(warps: list[Warp], key: int) -> float:
    """A barrier is open once one warp is through, however long the others' waits read."""
    visits = [take(warp.spans, warp.spans["key"] == key) for warp in warps]
    visits = [each for each in visits if len(each["key"])] or visits
    if len({len(each["key"]) for each in visits}) > 1:
        visits = [max(visits, key=lambda each: len(each["key"]))]
    arrive = np.min([each["start"] for each in visits], axis=0)
    leave = np.min([each["start"] + each["cycles"] for each in visits], axis=0)
    shut = int(np.maximum(0, leave - arrive - OPEN_BARRIER_CYCLES).sum())
    return round(shut / max(1, len(arrive)), 1)


def _analyse(warp: Warp, cta_cycles: int, lateness: Callable[[int], float]) -> Lane:
    role, key, cycles = warp.role, warp.spans["key"], warp.spans["cycles"]
    counts = np.bincount(key, minlength=KEYS)
    loop = main_loop(role, counts)
    whole = whole_iterations(key, loop)
    looped, lengths = key[whole], cycles[whole]
    inside, visits = (np.bincount(looped, each, KEYS) for each in (lengths, None))
    first = loop.spine[0] if loop else ENTRY
    iterations, steps = int(visits[WAIT + first]), []
    for at in in_code_order(np.flatnonzero(visits).tolist(), first):
        step = step_of(at, warp.kinds[at], inside[at] / iterations, visits[at] / iterations)
        step = step.but(percentiles=Percentiles.of(lengths.compress(looped == at)))
        steps.append(step.but(late=lateness(at)) if step.kind == "mbarrier" else step)

    starts = np.flatnonzero(looped == WAIT + first)
    length = float(inside.sum()) / max(1, iterations)
    pipes = {pipe: load / max(1, iterations) for pipe, load in _load(warp, visits).items()}
    # The first product of a tile and its last make up one more iteration's work between them.
    gauge = "tensor" if "tensor" in pipes else "exp2" if loop and role.computes(loop) else ""
    laps = _load(warp, counts)[gauge] / pipes[gauge] if pipes.get(gauge) else iterations
    outside: Counter[str] = Counter()
    totals = np.bincount(key[~whole], cycles[~whole])
    for at in np.flatnonzero(totals).tolist():
        outside[warp.kinds[at].name] += totals[at].item()
    return Lane(
        name=warp.name,
        role=role.name,
        loop=loop if steps else None,
        iterations=iterations,
        percentiles=Percentiles.of(np.add.reduceat(lengths, starts)) if steps else None,
        pipes={pipe: round(load, 1) for pipe, load in pipes.items()},
        steady_share=round(min(1, laps * length / cta_cycles), 5),
        outside={phase: round(spent / cta_cycles, 5) for phase, spent in outside.most_common()},
    ).with_steps(steps)


def main_loop(role: Role, counts: Column) -> Loop | None:
    """The most visited of those that compute; failing that, of all. `counts` is by key.

    A lane that skips the loop's first wait has its iterations counted from one that it passes.
    """

    def anchored(loop: Loop) -> Loop:
        visits = [int(counts[WAIT + site]) for site in loop.spine]
        passed = (s for s, n in zip(loop.spine, visits, strict=True) if 2 * n >= max(visits))
        return loop.starting_at(next(passed))

    def rank(loop: Loop) -> tuple[bool, int]:
        visits = int(counts[WAIT + loop.spine[0]])
        return visits > 0 and role.computes(loop), visits

    return max(map(anchored, role.loops), key=rank, default=None)


def _loop_keys(loops: Iterable[Loop]) -> Column:
    """Whether each key is a wait of one of these loops, or a stretch between two of its waits."""
    inside = np.zeros(KEYS, dtype=bool)
    for sites in (np.array(loop.sites) for loop in loops):
        inside[WAIT + sites] = inside[stretch_key(sites[:, None], sites)] = True
    return inside


def whole_iterations(key: Column, loop: Loop | None) -> Column:
    """The spans from one visit of the loop's first wait to the next, where none leaves the loop."""
    if loop is None:
        return np.zeros(len(key), dtype=bool)
    starts = np.flatnonzero(key == WAIT + loop.spine[0])
    complete = np.logical_and.reduceat(_loop_keys([loop])[key], starts)
    return np.repeat(np.append(False, complete), np.diff(starts, prepend=0, append=len(key)))


def _load(warp: Warp, visits: Column) -> dict[str, float]:
    works = {at: kind.stretch.work.by_pipe() for at, kind in warp.kinds.items() if kind.stretch}
    return {p: sum(int(visits[at]) * works[at][p] for at in works) for p in warp.role.rated}
