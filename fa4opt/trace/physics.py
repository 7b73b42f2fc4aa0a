"""Checks an analysis against what the hardware can do, so that a wrong one is not believed."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from fa4opt.core.environment import peak_bytes
from fa4opt.trace.grid import Grid
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Header
from fa4opt.workloads.attention import is_fp8

SM_FLOPS = {"sm_90a": 4096}  # a cycle, in 16-bit types
MANY_ITERATIONS = 16  # fewer say too little: a warpgroup may just have had no long tile
LONGEST_LAUNCH_US = 10  # between two launches of a graph; a longer gap has another cause
TOLERANCE = 0.05  # for counting instructions along a shortest path, and for sampling SMs


def pipe_needs(workers: Sequence[Lane], ctas: int) -> dict[str, float]:
    """The cycles of each pipe that an SM needs for one iteration of the slowest of these lanes.

    Each warpgroup has one warp on each quarter of the SM, so their needs add up.
    """
    longest = max(lane.iteration_cycles for lane in workers)
    laps = [max(1, round(longest / max(1, lane.iteration_cycles))) for lane in workers]
    return {
        pipe: ctas * sum(n * lane.pipes.get(pipe, 0) for n, lane in zip(laps, workers, strict=True))
        for pipe in workers[0].pipes
    }


def iteration_length(workers: Sequence[Lane]) -> float:
    """Of the slowest lanes. One that goes round twice as often has laps half as long."""
    longest = max(lane.iteration_cycles for lane in workers)
    lengths = (max(1, lane.iteration_cycles) for lane in workers)
    return fmean(length * max(1, round(longest / length)) for length in lengths)


def tensor_share(lanes: Sequence[Lane], grid: Grid) -> float | None:
    """How much of the launch the tensor cores are busy for, by the products that were counted."""
    workers = [lane for lane in lanes if lane.computes and lane.pipes.get("tensor")]
    if not workers or any(lane.standby_share for lane in workers):
        return None
    busy = (w.steady_share * w.pipes["tensor"] / max(1, w.iteration_cycles) for w in workers)
    return grid.occupied_share * grid.per_sm * sum(busy)


def least_share(header: Header, grid: Grid) -> float:
    """The share of the launch that no change can remove, by the workload's FLOPs and bytes."""
    rate = peak_bytes(header.environment)
    moving = header.bytes / (rate * grid.span_us / 1e6) if rate and header.memory_bound else 0
    return 0 if header.call else min(1, max(moving, _flops_share(header, grid)))


def _flops_share(header: Header, grid: Grid) -> float:
    if not (rate := SM_FLOPS.get(header.environment.arch)):
        return 0
    rate *= 2 if is_fp8(header.shape) else 1
    return header.flops / max(1, rate * grid.sms * grid.span_us * 1000 * grid.ghz)


def doubts(header: Header, lanes: Sequence[Lane], grid: Grid) -> Iterator[str]:
    """Why the figures of the main loop cannot be right."""
    workers = [lane for lane in lanes if lane.computes]
    if max((lane.iterations for lane in workers), default=0) < MANY_ITERATIONS:
        return
    roles = {role.name: role for role in header.program.roles}
    for lane in lanes:
        if not lane.iterations and any(worker.role == lane.role for worker in workers):
            yield f"{lane.name} has no whole iteration, so its work is not counted"
    for name in dict.fromkeys(lane.role for lane in workers):
        groups, seen = len(roles[name].warps) // 4, sum(lane.role == name for lane in lanes)
        if seen < groups:
            yield f"only {seen} of the {groups} warpgroups of {name} left records"
    length, needs = iteration_length(workers), pipe_needs(workers, grid.per_sm)
    busiest = max(needs, key=needs.__getitem__)
    # CTAs that come and go share an SM only some of the time.
    if needs[busiest] * min(1, grid.resident / grid.per_sm) > (1 + TOLERANCE) * length:
        yield (
            f"an iteration of {length:,.0f} cycles would need {needs[busiest]:,.0f} of the "
            f"{busiest} pipe"
        )
    counted, needed = tensor_share(lanes, grid), _flops_share(header, grid)
    if counted and not header.call and counted < (1 - 2 * TOLERANCE) * needed:
        yield (
            f"the products that were counted keep the tensor core {counted:.0%} busy, and the "
            f"workload's FLOPs need {needed:.0%}"
        )


def unexplained_us(header: Header, span_us: float) -> float:
    """How much longer a timed launch with probes took than the recorded one's CTAs."""
    return max(0, 1000 * header.ms * (1 + header.fidelity.overhead_pct / 100) - span_us)


def timing_doubt(header: Header, grid: Grid) -> str | None:
    gap = unexplained_us(header, grid.span_us)
    if header.call or gap <= max(LONGEST_LAUNCH_US, grid.span_us / 4):
        return None
    return (
        f"Timed launches took {gap:,.0f} µs longer than the recorded one, so the time and the "
        "overhead may be wrong. Was the card shared?"
    )
