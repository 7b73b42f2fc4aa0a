"""What two kernels do differently on one shape, in terms that need no names from either."""

from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Literal

from fa4opt.core.records import Record
from fa4opt.trace.lanes import Lane
from fa4opt.trace.summary import Summary

Aspect = Literal["residency", "waves", "balance", "pairing", "iteration", "boundaries"]

WORTH_LISTING = 0.005  # of the slower kernel's time
PAIRING_GAP = 0.3  # between two correlations
CLOCK_GAP = 0.02


class Measure(Record):
    aspect: Aspect
    name: str
    digits: int  # that mean something
    a: float | None  # None where the trace cannot tell
    b: float | None


class Difference(Record):
    aspect: Aspect
    text: str  # about the faster kernel
    saves_us: float | None = None  # negative where it loses; None where no time can be put to it


class Comparison(Record):
    faster: Literal["A", "B"] | None  # None within noise, or for different shapes
    measures: tuple[Measure, ...]
    differences: tuple[Difference, ...]  # the largest saving first


class _Side:
    """The loop, the boundaries, the gaps and the tail add up to a launch's time."""

    def __init__(self, summary: Summary) -> None:
        grid = self.grid = summary.grid
        self.us = 1000 * summary.ms
        self.gaps_us, self.tail_us = self.us * grid.between_share, self.us * grid.tail_share
        self.spread_us = grid.span_us - grid.first_done_us
        self.waves = grid.ctas / grid.slots
        self.tiles = grid.tiles if grid.knows_tiles else None
        self.tiles_per_cta = self.tiles and grid.tiles_per_cta
        paired = self.tiles and not grid.even_tiles and grid.tiles_per_cta > 1
        self.pairing = grid.pairing if paired else None
        workers = [lane for lane in summary.roles if lane.computes and lane.iterations]
        self.warpgroups = len(workers) * grid.per_sm or None
        self.tensor = grid.per_sm * sum(lane.pipes.get("tensor", 0) for lane in workers) or None

        def mean(of: Callable[[Lane], float]) -> float | None:
            return fmean(map(of, workers)) if workers else None

        self.iteration = mean(lambda lane: lane.iteration_cycles)
        self.waiting_pct = mean(lambda w: 100 * w.waiting_cycles / max(1, w.iteration_cycles))
        self.tensor_pct = self.tensor and self.iteration and 100 * self.tensor / self.iteration
        self.loop_us = mean(lambda lane: self.us * grid.occupied_share * (1 - lane.boundary_share))
        self.boundary_us = mean(lambda lane: self.us * grid.occupied_share * lane.boundary_share)
        self.boundary_cycles = self.tiles and mean(lambda w: grid.tile_cycles * w.boundary_share)


_MEASURES: tuple[tuple[Aspect, str, int, Callable[[_Side], float | None]], ...] = (
    ("residency", "CTAs on an SM at once", 1, lambda s: s.grid.resident),
    ("residency", "computing warpgroups an SM", 0, lambda s: s.warpgroups),
    ("residency", "tiles a CTA", 1, lambda s: s.tiles_per_cta),
    ("waves", "waves of CTAs", 1, lambda s: s.waves),
    ("waves", "µs between CTAs", 1, lambda s: s.gaps_us),
    ("balance", "µs idle at the end", 1, lambda s: s.tail_us),
    ("balance", "µs from first SM done to last", 1, lambda s: s.spread_us),
    ("pairing", "correlation of a CTA's tile lengths", 2, lambda s: s.pairing),
    ("iteration", "cycles", 0, lambda s: s.iteration),
    ("iteration", "% of them with the tensor core busy", 0, lambda s: s.tensor_pct),
    ("iteration", "% of them spent waiting", 0, lambda s: s.waiting_pct),
    ("iteration", "GHz", 2, lambda s: s.grid.ghz),
    ("iteration", "µs at the main loop's pace", 1, lambda s: s.loop_us),
    ("boundaries", "tiles", 0, lambda s: s.tiles),
    ("boundaries", "cycles lost a tile", 0, lambda s: s.boundary_cycles),
    ("boundaries", "µs lost", 1, lambda s: s.boundary_us),
)


def compare(a: Summary, b: Summary, within_noise: bool) -> Comparison:
    sides, measures = (_Side(a), _Side(b)), []
    for aspect, name, digits, read in _MEASURES:
        x, y = (None if (value := read(side)) is None else round(value, digits) for side in sides)
        measures.append(Measure(aspect=aspect, name=name, digits=digits, a=x, b=y))
    if within_noise or a.shape != b.shape:
        return Comparison(faster=None, measures=tuple(measures), differences=())
    fast, slow = sorted(sides, key=lambda side: side.us)
    timed = (
        Difference(aspect=aspect, text=text, saves_us=round(us, 1))
        for aspect, us, text in _savings(fast, slow)
        if abs(round(us, 1)) >= WORTH_LISTING * slow.us
    )
    untimed = (Difference(aspect=aspect, text=text) for aspect, text in _ways(fast, slow))
    return Comparison(
        faster="A" if fast is sides[0] else "B",
        measures=tuple(measures),
        differences=(*sorted(timed, key=lambda d: -(d.saves_us or 0)), *untimed),
    )


def _savings(fast: _Side, slow: _Side) -> Iterator[tuple[Aspect, float, str]]:
    if fast.waves <= 1 < slow.waves:
        waves = f"It keeps one wave of CTAs resident, where the other starts {slow.waves:.1f}."
    else:
        waves = (
            f"Its SMs wait {fast.gaps_us:,.1f} µs for {fast.waves:.1f} waves of CTAs to start, "
            f"against {slow.gaps_us:,.1f} for {slow.waves:.1f}."
        )
    yield "waves", slow.gaps_us - fast.gaps_us, waves
    first, other = fast.spread_us, slow.spread_us
    balance = f"Its SMs finish within {first:,.1f} µs of each other, against {other:,.1f}."
    yield "balance", slow.tail_us - fast.tail_us, balance
    if fast.loop_us is not None and slow.loop_us is not None:
        yield "iteration", slow.loop_us - fast.loop_us, _loop_text(fast, slow)
    if fast.boundary_us is not None and slow.boundary_us is not None:
        if fast.boundary_cycles and slow.boundary_cycles:
            lost = (
                f"It loses {fast.boundary_cycles:,.0f} cycles on each of {fast.tiles:,} tiles, "
                f"against {slow.boundary_cycles:,.0f} on each of {slow.tiles:,}."
            )
        else:
            lost = (
                f"It loses {fast.boundary_us:,.1f} µs outside its main loop, "
                f"against {slow.boundary_us:,.1f}."
            )
        yield "boundaries", slow.boundary_us - fast.boundary_us, lost


def _loop_text(fast: _Side, slow: _Side) -> str:
    if fast.tensor_pct and slow.tensor_pct and fast.tensor and slow.tensor:
        text = (
            f"Its loop keeps the tensor core {fast.tensor_pct:.0f}% busy, against "
            f"{slow.tensor_pct:.0f}%"
        )
        if fast.tensor != slow.tensor:
            text += f", with {fast.tensor / slow.tensor:.2f} times the work in an iteration"
    else:
        text = f"An iteration takes {fast.iteration:,.0f} cycles, against {slow.iteration:,.0f}"
    if abs(fast.grid.ghz - slow.grid.ghz) > CLOCK_GAP * slow.grid.ghz:
        text += f". Its clock ran at {fast.grid.ghz:.2f} GHz, against {slow.grid.ghz:.2f}"
    return f"{text}."


def _ways(fast: _Side, slow: _Side) -> Iterator[tuple[Aspect, str]]:
    """Ways of working whose effect is already counted in one of the times."""
    if fast.grid.per_sm != slow.grid.per_sm:
        text = f"An SM holds {fast.grid.per_sm} of its CTAs at once, against {slow.grid.per_sm}."
        yield "residency", text
    if fast.warpgroups and slow.warpgroups and fast.warpgroups != slow.warpgroups:
        text = f"It computes with {fast.warpgroups} warpgroups an SM, against {slow.warpgroups}."
        yield "residency", text
    mine, theirs = fast.pairing, slow.pairing
    if mine is not None and theirs is not None and abs(mine - theirs) >= PAIRING_GAP:
        often = "less" if mine < theirs else "more"
        text = (
            f"It follows a long tile with another long one {often} often (correlation {mine:.2f}, "
            f"against {theirs:.2f})."
        )
        yield "pairing", text
