"""Inside a CTA: how each role spends an iteration of its main loop, and the time outside it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field

from fa4opt.binary.program import ENTRY, SOFTMAX, Loop, Role
from fa4opt.core.records import Record
from fa4opt.trace.model import Table, Trace, take
from fa4opt.trace.spans import KEYS, Kind, kind_at, kinds_of, lane_spans, stretch_key, wait_key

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
    visits: float = Field(default=1, exclude=True)  # to a wait, in an iteration


class Lane(Record):
    """One recorded warp, which stands for those of its warpgroup that share its role."""

    name: str
    role: str
    iterations: int  # whole ones, in the sampled CTAs
    iteration_cycles: float = 0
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


def work_step(key: int, kind: Kind, cycles: float, visits: float) -> Step:
    """`visits` is how often an iteration runs it."""
    step = Step(key=key, name=kind.name, kind="work", cycles=round(cycles, 1))
    if not (stretch := kind.stretch):
        return step
    blocked = max(0, cycles - visits * stretch.work.unhindered) if stretch.work.tensor else 0
    return step.but(blocked=round(blocked, 1), does=stretch.does, lines=stretch.lines)


def analyse_lanes(trace: Trace) -> list[Lane]:
    """Of the trace's first launch alone."""
    header = trace.header
    cta_cycles = max(1, int(trace.ctas["cycles"][trace.sampled_ctas()].sum()))
    lanes = []
    for index, role in enumerate(header.program.roles):
        warps = [warp for warp, its_role in header.lanes.items() if its_role == index]
        spans = {warp: lane_spans(trace, warp) for warp in warps}
        aside = _standing_by(role, spans)
        standby = {warp: take(spans[warp], aside[warp]) for warp in warps}
        spans |= {warp: take(spans[warp], ~aside[warp]) for warp in warps if aside[warp].any()}
        late = {
            int(wait_key(site.id)): _lateness(list(spans.values()), int(wait_key(site.id)))
            for site in role.waits
            if site.kind == "mbarrier"
            and warps
            and any(site.id in loop.sites for loop in role.loops)
        }
        kinds, names = kinds_of(role, header.probed), header.lane_names()
        for warp in warps:
            lane = _analyse(names[warp], role, kinds, spans[warp], cta_cycles, late)
            lanes.append(_with_standby(lane, role, standby[warp], cta_cycles))
    return lanes


def _standing_by(role: Role, lanes: dict[int, Table]) -> dict[int, np.ndarray]:
    """Each lane's spans in loops that it, or another lane of the role, sits out. Those go at
    another pace. A lane that never computes just has the idle loop as its main one."""
    idle = [loop for loop in role.loops if role.stands_by(loop)]
    busy = [loop for loop in role.loops if role.computes(loop)]
    inside = {w: [_loop_keys(x)[s["key"]] for x in (idle, busy)] for w, s in lanes.items()}
    marked = {warp: own & working.any() for warp, (own, working) in inside.items()}
    if not any(each.any() for each in marked.values()):
        return marked
    pauses = [_runs(lanes[warp], marked[warp]) for warp in lanes]
    for warp, (_, working) in inside.items():
        starts, ends, run = _runs(lanes[warp], working)
        middles, paused = (starts + ends) // 2, np.zeros(len(starts), bool)
        for first, last, _ in pauses:
            paused |= np.searchsorted(first, middles, "right") > np.searchsorted(last, middles)
        marked[warp][working] = paused[run]
    return marked


def _runs(spans: Table, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """When each run of chosen spans starts and ends, with the CTAs laid end to end; and the run
    that each chosen span is in."""
    start = (spans["cta"] << 40) + spans["start"]
    first, last = chosen & ~np.roll(chosen, 1), chosen & ~np.roll(chosen, -1)
    return start[first], (start + spans["cycles"])[last], np.cumsum(first)[chosen] - 1


def _with_standby(lane: Lane, role: Role, spans: Table, cta_cycles: int) -> Lane:
    key, cycles = spans["key"], spans["cycles"]
    laps = int(np.isin(key, np.array([wait_key(loop.spine[0]) for loop in role.loops])).sum())
    if not laps:
        return lane
    waits: Counter[str] = Counter()
    for site in role.waits:
        if site.kind == "mbarrier" and (visits := key == wait_key(site.id)).any():
            waits[site.name] += int(np.maximum(0, cycles[visits] - OPEN_BARRIER_CYCLES).sum())
    return lane.but(
        standby_share=round(int(cycles.sum()) / cta_cycles, 5),
        standby_iteration=round(int(cycles.sum()) / laps, 1),
        standby_waits={name: round(spent / laps, 1) for name, spent in waits.most_common()},
    )


def _lateness(lanes: list[Table], key: int) -> float:
    """A barrier is open once one warp is through, however long the others' waits read."""
    visits = [take(spans, spans["key"] == key) for spans in lanes]
    visits = [each for each in visits if len(each["key"])] or visits
    if len({len(each["key"]) for each in visits}) > 1:
        visits = [max(visits, key=lambda each: len(each["key"]))]
    arrive = np.min([each["start"] for each in visits], axis=0)
    leave = np.min([each["start"] + each["cycles"] for each in visits], axis=0)
    shut = int(np.maximum(0, leave - arrive - OPEN_BARRIER_CYCLES).sum())
    return round(shut / max(1, len(arrive)), 1)


def _analyse(
    name: str,
    role: Role,
    kinds: dict[int, Kind],
    spans: Table,
    cta_cycles: int,
    late: dict[int, float],
) -> Lane:
    key, cycles = spans["key"], spans["cycles"]
    counts = np.bincount(key, minlength=KEYS)
    loop = main_loop(role, counts)
    whole, iterations = whole_iterations(key, loop)
    inside = np.bincount(key[whole], cycles[whole], minlength=KEYS)
    visits = np.bincount(key[whole], minlength=KEYS)
    sites = {int(wait_key(site.id)): site for site in role.waits}

    steps = []
    for at in _in_order(np.flatnonzero(visits).tolist(), loop):
        kind, mean = kind_at(kinds, at), inside[at] / iterations
        if at in sites:
            wait = Step(key=at, name=kind.name, kind=sites[at].kind, cycles=round(mean, 1))
            steps.append(wait.but(late=late.get(at, 0), visits=float(visits[at] / iterations)))
        else:
            steps.append(work_step(at, kind, mean, visits[at] / iterations))

    length = float(inside.sum()) / max(1, iterations)
    pipes = {pipe: load / max(1, iterations) for pipe, load in _load(role, kinds, visits).items()}
    # The first product of a tile and its last make up one more iteration's work between them.
    gauge = "tensor" if "tensor" in pipes else "exp2" if loop and role.computes(loop) else ""
    laps = _load(role, kinds, counts)[gauge] / pipes[gauge] if pipes.get(gauge) else iterations
    outside: Counter[str] = Counter()
    for at, spent in enumerate(np.bincount(key[~whole], cycles[~whole]).tolist()):
        if spent:
            outside[kind_at(kinds, at).name] += spent
    return Lane(
        name=name,
        role=role.name,
        iterations=iterations,
        pipes={pipe: round(load, 1) for pipe, load in pipes.items()},
        steady_share=round(min(1, laps * length / cta_cycles), 5),
        outside={phase: round(spent / cta_cycles, 5) for phase, spent in outside.most_common()},
    ).with_steps(steps)


def main_loop(role: Role, counts: np.ndarray) -> Loop | None:
    """The most visited of those that compute; failing that, of all. `counts` is by key.

    A lane that skips the loop's first wait has its iterations counted from one that it passes.
    """

    def anchored(loop: Loop) -> Loop:
        visits = [int(counts[wait_key(site)]) for site in loop.spine]
        passed = (s for s, n in zip(loop.spine, visits, strict=True) if 2 * n >= max(visits))
        return loop.starting_at(next(passed))

    def rank(loop: Loop) -> tuple[bool, int]:
        visits = int(counts[wait_key(loop.spine[0])])
        return visits > 0 and role.computes(loop), visits

    return max(map(anchored, role.loops), key=rank, default=None)


def loop_of(role: Role, lane: Lane) -> Loop | None:
    """The loop that a lane's steps are of, starting where they do."""
    first = int(lane.steps[0].key - wait_key(0)) if lane.steps else ENTRY
    return next((loop.starting_at(first) for loop in role.loops if first in loop.spine), None)


def _loop_keys(loops: Sequence[Loop]) -> np.ndarray:
    """Whether each key is a wait of one of these loops, or a stretch between two of its waits."""
    inside = np.zeros(KEYS, dtype=bool)
    for sites in (np.array(loop.sites) for loop in loops):
        inside[wait_key(sites)] = inside[stretch_key(sites[:, None], sites)] = True
    return inside


def whole_iterations(key: np.ndarray, loop: Loop | None) -> tuple[np.ndarray, int]:
    """The spans from one visit of the loop's first wait to the next, where none leaves the loop."""
    if loop is None:
        return np.zeros(len(key), dtype=bool), 0
    in_loop = _loop_keys([loop])
    lap = np.cumsum(key == wait_key(loop.spine[0]))
    complete = np.bincount(lap, ~in_loop[key], minlength=1) == 0
    complete[0] = False
    return complete[lap], int(complete.sum())


def _in_order(keys: list[int], loop: Loop | None) -> list[int]:
    """In the order of the code, from the loop's first wait: each wait, then what follows it."""

    def place(key: int) -> tuple[int, bool]:
        assert loop
        is_stretch = bool(key < wait_key(0))
        return ((key // 256 if is_stretch else key % 256) - loop.spine[0]) % 256, is_stretch

    return sorted(keys, key=place)


def _load(role: Role, kinds: dict[int, Kind], visits: np.ndarray) -> dict[str, float]:
    works = [
        (int(visits[at]), kind.stretch.work.by_pipe()) for at, kind in kinds.items() if kind.stretch
    ]
    return {pipe: sum(times * work[pipe] for times, work in works) for pipe in role.rated}
