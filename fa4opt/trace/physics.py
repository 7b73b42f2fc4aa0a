"""Checks an analysis against what the hardware can do, so that a wrong one is not believed."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from fa4opt.core.cards import ARCHS, MEMORY_RATES
from fa4opt.core.environment import peak_bytes
from fa4opt.trace.grid import Grid
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Header
from fa4opt.workloads.attention import is_fp8

# An H100 does about 270 FLOPs in the time of a byte. Far below that, arithmetic hardly counts.
FEW_FLOPS_A_BYTE = 35
# Counted products include their padding, which in decode is most of them: FA3's then reach 35%.
SURELY_COMPUTING = 0.5  # of a launch, with the tensor core busy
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


def is_backward(header: Header) -> bool:
    return bool(re.search("bwd|backward|bprop", f"{header.shape} {header.kernel}", re.IGNORECASE))


def is_streaming(flops: float, size: float) -> bool:
    return flops < FEW_FLOPS_A_BYTE * size


def peak_tb_per_s(header: Header) -> float | None:
    return (rate := peak_bytes(header.environment)) and rate / 1e12


def may_hide_streaming(header: Header, lanes: Sequence[Lane], grid: Grid) -> bool:
    """Whether the bytes are not known, and could be so many that they set the launch's time."""
    if header.bytes or header.dram_bytes is not None:
        return False
    if not header.flops:
        return (tensor_share(lanes, grid) or 0) < SURELY_COMPUTING
    rate = peak_bytes(header.environment) or max(MEMORY_RATES.values())
    return is_streaming(header.flops, rate * (header.call or header).ms / 1000)


def bound_by_dram(header: Header, lanes: Sequence[Lane], grid: Grid) -> bool:
    """Whether the bytes that were counted keep memory busier than the tensor core, and busy."""
    rate = (peak_bytes(header.environment) or max(MEMORY_RATES.values())) * grid.span_us / 1e6
    return (header.dram_bytes or 0) / rate > max(SURELY_COMPUTING, tensor_share(lanes, grid) or 0)


def room(header: Header, grid: Grid) -> float:
    """The share of the launch that the time of the workload's FLOPs, and of its bytes, leaves."""
    arch, peak = ARCHS.get(header.environment.arch), peak_tb_per_s(header)
    cached = arch.l2_bytes if arch and not header.memory_bound else 0
    size = header.dram_bytes or header.bytes - cached
    moving = size / (peak * 1e6 * grid.span_us) if peak else 0
    whole = 1000 * header.call.ms / grid.span_us if header.call else 1
    return max(0, whole - max(moving, _flops_share(header, grid)))


def _flops_share(header: Header, grid: Grid) -> float:
    if not (arch := ARCHS.get(header.environment.arch)) or not arch.sm_flops_per_cycle:
        return 0
    rate = arch.sm_flops_per_cycle * (2 if is_fp8(header.shape) else 1)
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


def warnings(header: Header, lanes: Sequence[Lane], grid: Grid) -> Iterator[str]:
    gap = unexplained_us(header, grid.span_us)
    if not header.call and gap > max(LONGEST_LAUNCH_US, grid.span_us / 4):
        yield (
            f"Timed launches took {gap:,.0f} µs longer than the recorded one, so the time and the "
            "overhead may be wrong. Was the card shared?"
        )
    known = header.bytes or header.flops or header.dram_bytes is not None
    if not known and not may_hide_streaming(header, lanes, grid):
        yield "The trace lacks the launch's bytes, so it cannot tell if memory allows its bounds."
