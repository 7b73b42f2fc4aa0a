"""What a launch stands to win if a role spends fewer cycles somewhere."""

from collections.abc import Sequence
from statistics import fmean

from fa4opt.trace import physics
from fa4opt.trace.executed import Executed
from fa4opt.trace.grid import Grid
from fa4opt.trace.lanes import OPEN_BARRIER_CYCLES, Lane
from fa4opt.trace.source import Part
from fa4opt.trace.stream import Stream

BEST_PACE, BACKWARD_PACE = 1.01, 1.2  # the best loops take this many times their tensor cycles
SETTLING = 0.2  # of an iteration, that a computing role loses in each tile until it is in step
# Once its tensor cores are this busy, a card is at its power limit and lowers its clock. On an
# H200, its speed then grows with this power of their share.
POWER_LIMIT, AFTER_CLOCK = 0.72, 0.55


class Stakes:
    """Each answer is two shares of the launch: the most that can be won, and what is likely."""

    def __init__(
        self, lanes: Sequence[Lane], grid: Grid, stream: Stream | None, backward: bool
    ) -> None:
        self._pace = BACKWARD_PACE if backward else BEST_PACE
        self._workers = [lane for lane in lanes if lane.computes and lane.iterations]
        self._grid, self._stream = grid, stream
        self._busy = physics.tensor_share(lanes, grid) or 0
        self.memory_bound = bool(stream and stream.memory_bound)

    def of(self, ran: Executed, part: Part, cycles: float) -> tuple[float, float]:
        """Of that many cycles in each iteration, or outside the loop in each tile."""
        share = self._grid.occupied_share * cycles * ran.rates[part]
        if not self._workers:
            return 0, 0
        if self._stream and self.memory_bound:
            feeds = part == "loop" and self._keeps_pace(ran)
            share = min(share, self._stream.excess_us / self._stream.total_us) if feeds else 0
            return share, share
        if part == "outside":
            return (share, self._in_time(share)) if ran.computes else (0, 0)
        if not ran.computes:
            cycles = min(cycles, self.starved() if self._keeps_pace(ran) else self._awaited(ran))
        length = physics.iteration_length(self._workers)
        needs = physics.pipe_needs(self._workers, self._grid.per_sm)
        steady = self._grid.occupied_share * fmean(lane.steady_share for lane in self._workers)
        slack = max(0, length - needs.get("tensor", 0))
        tiles = min(1, ran.rates["outside"] / max(1e-12, ran.rates["loop"]))  # for an iteration
        pace = self._pace + (SETTLING * tiles if ran.computes else 0)
        likely = min(cycles, max(0, length - pace * needs.get("tensor", 0)))
        return steady * min(slack, 2 * cycles) / length, self._in_time(steady * likely / length)

    def _in_time(self, share: float) -> float:
        """The share of the time that goes with that share of the cycles."""
        faster = 1 / max(0.01, 1 - share)
        freely = min(faster, max(1, POWER_LIMIT / self._busy)) if self._busy else faster
        return float(1 - 1 / (freely * (faster / freely) ** AFTER_CLOCK))

    def at_the_end(self, cycles: float) -> tuple[float, float]:
        """Of cycles that only the last CTA spends."""
        assert self._stream
        share = min(cycles / self._grid.ghz / 1000, self._stream.ending_us) / self._stream.total_us
        return share, share

    def starved(self, wait: str | None = None) -> float:
        """The cycles of an iteration that go to that wait for data, or to any. A late operand holds
        up every warpgroup, and sends them to the tensor core in a bunch."""
        steps = self._workers[0].steps if self._workers else ()
        return len(self._workers) * sum(step.late for step in steps if wait in (None, step.name))

    def _awaited(self, ran: Executed) -> float:
        """The cycles of an iteration that go to a wait which is named after that role."""
        waits = (lane.by_phase().get(f"wait {ran.role.name}", 0) for lane in self._workers)
        return max(0, fmean(waits) - OPEN_BARRIER_CYCLES)

    def _keeps_pace(self, ran: Executed) -> bool:
        """Whether it computes or loads, once for each iteration of the main loop."""
        often = 2 * max(e.iterations for e in ran.lanes) > max(e.iterations for e in self._workers)
        loads = any("load" in name for span in ran.parts["loop"] for name in span.kind.does)
        stores = any("store" in name for span in ran.parts["loop"] for name in span.kind.does)
        return often and (ran.computes or (loads and not stores))
