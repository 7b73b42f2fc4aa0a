"""Where the time went between two traces.

Phases are matched by name, and counted in microseconds of the whole launch. So kernels compare
even when their tiles, their warpgroups or their order of phases differ. Where two kernels name
things differently, roles are matched by what they do, and phases by their kind.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import get_args

from fa4opt.core.records import Record
from fa4opt.knobs import Value
from fa4opt.trace.findings import OfLines, Suggestion
from fa4opt.trace.lanes import Lane, Step
from fa4opt.trace.line_diff import LineChange, traced_lines
from fa4opt.trace.model import Trace
from fa4opt.trace.physics import pipe_needs
from fa4opt.trace.rivals import Comparison, compare
from fa4opt.trace.summary import Summary

RUN_TO_RUN = 0.015  # how far one kernel's time differs between separate runs
OUTSIDE_LOOP = "outside the loop"
END_BLOCKS = "first and last block"
STANDING_BY = "with a warpgroup idle"
# All other work is products.
_PLAIN_WORK = {"softmax", "rescale", "load", "store", "merge", "other", "running"}
_WAIT_KINDS = {"mbarrier": "data", "load": "data", "product": "MMA"}


class Row(Record):
    name: str
    a_us: float
    b_us: float
    delta_us: float
    within_noise: bool
    interval_us: tuple[float, float] | None = None  # of the change, from several rounds

    @classmethod
    def of(cls, name: str, a_us: float, b_us: float, noise_us: float) -> "Row":
        x, y, delta = (round(us, 3) for us in (a_us, b_us, b_us - a_us))
        quiet = abs(b_us - a_us) <= noise_us
        return cls(name=name, a_us=x, b_us=y, delta_us=delta, within_noise=quiet)


class Moved(Record):
    """A finding's bound in A and in B; None where it was not found."""

    kind: str
    cause: str
    bound_pct: tuple[float | None, float | None]


class RoleDiff(Record):
    """Its phases add up to the time that SMs are occupied."""

    name: str
    computes: bool
    iteration_cycles: tuple[float | None, float | None]
    phases: tuple[Row, ...]
    names: tuple[str | None, str | None] = (None, None)  # in A and in B
    boundary: tuple[Row, ...] = ()  # the steps of its time outside the loop


class Diff(Record):
    a: Summary
    b: Summary
    delta_pct: float  # of A's time; negative when B is faster
    within_noise: bool
    knobs: dict[str, tuple[Value | None, Value | None]]
    roles: tuple[RoleDiff, ...]
    scheduling: tuple[Row, ...]  # with any one role's phases, these add up to the whole time
    warnings: tuple[str, ...]
    comparison: Comparison
    rounds: int = 1
    interval_pct: tuple[float, float] | None = None  # of `delta_pct`, from several rounds
    work_ratio: float | None = None  # the arithmetic in an iteration of B, over that in one of A
    findings: tuple[Moved, ...] = ()
    next_try: Suggestion | None = None  # for the faster side, with the largest expected gain
    lines: tuple[LineChange, ...] = ()  # of source, that gained or lost instructions

    @property
    def at_boundary(self) -> bool:
        """Whether the largest change of the roles that compute is outside their loop."""
        rows = [row for role in self.roles if role.computes for row in role.phases]
        top = max(rows, key=lambda row: abs(row.delta_us), default=None)
        return bool(top and top.name == OUTSIDE_LOOP and not top.within_noise)


def with_lines(found: Diff, a: Trace, b: Trace) -> Diff:
    """Where the code changed and no knob did, a knob with no record of a gain is no answer."""
    lines, advice = traced_lines(a, b, found.a.roles, found.b.roles), found.next_try
    beside_the_point = lines and not found.knobs and advice and advice.expected_pct is None
    return found.but(lines=lines, next_try=None if beside_the_point else advice)


def diff(a: Summary, b: Summary) -> Diff:
    # The probes' cost may have landed in any one phase.
    probe_us = max(1000 * each.ms * max(0, each.fidelity.overhead_pct) / 100 for each in (a, b))

    def rows(mine: dict[str, float], theirs: dict[str, float], blur: float) -> tuple[Row, ...]:
        pairs = {name: (mine.get(name, 0), theirs.get(name, 0)) for name in mine | theirs}
        return tuple(Row.of(n, x, y, RUN_TO_RUN * max(x, y) + blur) for n, (x, y) in pairs.items())

    roles = []
    for partners in _aligned(a, b):
        mine, theirs = map(Summary.lanes_of, (a, b), partners)
        by_kind = a.kernel != b.kernel and not _name_alike(mine, theirs)
        roles.append(
            RoleDiff(
                name=" / ".join(dict.fromkeys(filter(None, partners))),
                names=partners,
                computes=any(lane.computes for lane in mine + theirs),
                iteration_cycles=(_iteration(mine), _iteration(theirs)),
                phases=rows(_phases_us(a, mine, by_kind), _phases_us(b, theirs, by_kind), probe_us),
                boundary=rows(_steps_us(a, mine, by_kind), _steps_us(b, theirs, by_kind), probe_us),
            )
        )
    within_noise = abs(b.ms / a.ms - 1) <= RUN_TO_RUN
    knobs = {name: (a.config.get(name), b.config.get(name)) for name in a.config | b.config}
    # One launch was recorded, and the tail differs from launch to launch.
    tail_us = 1000 * max(a.ms, b.ms) * RUN_TO_RUN / 3
    return Diff(
        a=a,
        b=b,
        delta_pct=round(100 * (b.ms / a.ms - 1), 2),
        within_noise=within_noise,
        knobs={name: (x, y) for name, (x, y) in knobs.items() if x != y},
        roles=tuple(roles),
        scheduling=rows(_scheduling_us(a), _scheduling_us(b), tail_us),
        warnings=tuple(_warnings(a, b)),
        comparison=compare(a, b, within_noise),
        work_ratio=_work_ratio(a, b),
        findings=_moved(a, b),
        next_try=next_try(b if b.ms <= a.ms or within_noise else a),
    )


def _work_ratio(a: Summary, b: Summary) -> float | None:
    """By the tensor core's cycles, which follow the FLOPs; on Blackwell, by the exponentials."""
    sides = [([lane for lane in each.roles if lane.computes], each.grid.per_sm) for each in (a, b)]
    if not all(workers for workers, _ in sides):
        return None
    mine, theirs = (pipe_needs(*side) for side in sides)
    pipe = "tensor" if "tensor" in mine and "tensor" in theirs else "exp2"
    return round(theirs[pipe] / mine[pipe], 3) if mine[pipe] and theirs[pipe] else None


def _moved(a: Summary, b: Summary) -> tuple[Moved, ...]:
    """The largest move first. Of the kinds that a trace has once, a new cause is no new finding."""
    several = ("stall", "waves", *get_args(OfLines))
    mine, theirs = (
        {(f.kind, f.cause if f.kind in several else ""): f for f in reversed(each.findings)}
        for each in (a, b)
    )
    moved = []
    for key, finding in (mine | theirs).items():
        x, y = (side[key].bound_pct if key in side else None for side in (mine, theirs))
        moved.append(Moved(kind=finding.kind, cause=finding.cause, bound_pct=(x, y)))
    return tuple(sorted(moved, key=lambda m: -abs((m.bound_pct[0] or 0) - (m.bound_pct[1] or 0))))


def next_try(summary: Summary) -> Suggestion | None:
    suggestions = (each for finding in summary.findings for each in finding.suggestions)
    return max(suggestions, key=lambda each: each.expected_pct or 0, default=None)


def _aligned(a: Summary, b: Summary) -> list[tuple[str | None, str | None]]:
    """Roles in pairs: by name and duty, then by duty, then by name. The others stand alone."""
    mine, theirs = ({lane.role: _duty(each, lane.role) for lane in each.roles} for each in (a, b))
    partners: dict[str, str] = {}
    for by_name, by_duty in ((True, True), (False, True), (True, False)):
        for name, other in product(mine, theirs):
            free = name not in partners and other not in partners.values()
            same_duty = mine[name] is not None and mine[name] == theirs[other]
            if free and (name == other or not by_name) and (same_duty or not by_duty):
                partners[name] = other
    alone = [(None, other) for other in theirs if other not in partners.values()]
    return [*((name, partners.get(name)) for name in mine), *alone]


def _duty(summary: Summary, role: str) -> str | None:
    lanes = summary.lanes_of(role)
    if any(lane.computes for lane in lanes):
        return "compute"
    does = {name.rstrip("?") for lane in lanes for step in lane.steps for name in step.does}
    return next((name for name in ("load", "store") if name in does), None)


def _name_alike(mine: list[Lane], theirs: list[Lane]) -> bool:
    """Whether their waits for data have names in common, as two labelled kernels' do."""
    x, y = (
        {step.name for lane in lanes for step in lane.steps if step.kind in ("mbarrier", "load")}
        for lanes in (mine, theirs)
    )
    return x <= y or y <= x if x and y else not (mine and theirs)


def _kind(step: Step) -> str:
    if step.kind != "work":
        return f"wait {_WAIT_KINDS.get(step.kind, step.kind)}"
    return step.name if set(step.name.split("+")) <= _PLAIN_WORK else "MMA"


def _iteration(lanes: list[Lane]) -> float | None:
    return round(fmean(lane.iteration_cycles for lane in lanes), 1) if lanes else None


def _phases_us(summary: Summary, lanes: list[Lane], by_kind: bool) -> dict[str, float]:
    phases: defaultdict[str, float] = defaultdict(float)
    for lane in lanes:
        occupied_us = 1000 * summary.ms * summary.grid.occupied_share / len(lanes)
        for step in lane.steps:
            share = lane.steady_share * step.cycles / max(1, lane.iteration_cycles)
            phases[_kind(step) if by_kind else step.name] += occupied_us * share
        phases[OUTSIDE_LOOP] += occupied_us * lane.boundary_share
        if lane.standby_share:
            phases[STANDING_BY] += occupied_us * lane.standby_share
    return phases


def _steps_us(summary: Summary, lanes: list[Lane], by_kind: bool) -> dict[str, float]:
    """Outside the loop. Only what a step takes beyond the loop's pace counts, so a tile's first and
    last block count for little. Where they beat that pace, the other steps share the saving."""
    steps: defaultdict[str, float] = defaultdict(float)
    for lane in lanes:
        occupied_us = 1000 * summary.ms * summary.grid.occupied_share / len(lanes)
        usual = {part for s in lane.steps if s.kind != "mbarrier" for part in s.name.split("+")}
        paced = max(0, sum(lane.outside.values()) - lane.boundary_share)
        pace = {n: paced * c / max(1, lane.iteration_cycles) for n, c in lane.by_phase().items()}
        shares = {
            name: max(0, share - pace.get(name, 0))
            for name, share in lane.outside.items()
            if not set(name.split("+")) <= usual - {"other"}
        }
        shares[END_BLOCKS] = max(0, lane.boundary_share - sum(shares.values()))
        us = occupied_us * lane.boundary_share / (sum(shares.values()) or 1)
        for name, share in shares.items():
            steps["waits" if by_kind and name.startswith("wait ") else name] += us * share
    return steps


def _scheduling_us(summary: Summary) -> dict[str, float]:
    us, grid = 1000 * summary.ms, summary.grid
    return {"between CTAs": us * grid.between_share, "idle at the end": us * grid.tail_share}


def _warnings(a: Summary, b: Summary) -> Iterator[str]:
    fields = {"cards": "device", "shapes": "shape", "trace levels": "level", "stages": "stage"}
    for what, field in fields.items():
        if getattr(a, field) != getattr(b, field):
            yield f"The {what} differ: {getattr(a, field)} against {getattr(b, field)}."
    for label, each in (("A", a), ("B", b)):
        if each.call:
            yield f"{label} is the {each.stage} stage of a call of {1000 * each.call.ms:.4g} µs."
        yield from (f"{label}: {warning}" for warning in each.warnings)
