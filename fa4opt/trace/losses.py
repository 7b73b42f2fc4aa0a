"""What a launch loses its time to, whether it is bound by arithmetic or by memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from fa4opt.binary.program import MERGE, other_side
from fa4opt.trace import physics
from fa4opt.trace.findings import UNKNOWN, Loss
from fa4opt.trace.grid import Grid
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Header
from fa4opt.trace.stream import Stream

NOTABLE = 0.05  # of an iteration
FEW_TILES = 4  # a CTA; with more, the luck of the deal evens out
CORRELATED = 0.3
STARVED = 0.1  # a consumer that waits for data for less of its loop than this sets the pace itself
LISTED_PHASES = 3


def losses(
    header: Header, lanes: Sequence[Lane], grid: Grid, stream: Stream | None, doubts: Sequence[str]
) -> Iterator[Loss]:
    """With `doubts` about the main loop, or where memory may set its pace, nothing that rests on
    it is found. No loss is more than the card's limits leave room for."""
    workers, room = [lane for lane in lanes if lane.computes], physics.room(header, grid)
    if stream and stream.memory_bound:
        yield from _memory_losses(stream, workers)
        return
    if doubts:
        evidence = f"The main loop's figures cannot be right: {'; '.join(doubts)}."
        yield Loss("pipe", UNKNOWN, 0, evidence)
    if memory := _memory_unseen(header, lanes, grid, room):
        yield memory
    for loss in _compute_losses([] if doubts or memory else workers, lanes, grid):
        yield loss._replace(share=min(loss.share, room))
    if stream:  # the arithmetic stops while an SM merges
        evidence = f"An SM spends {stream.merge_us:,.2f} µs merging the results of split keys."
        yield Loss("merge", "split keys", min(stream.merge_us / stream.span_us, room), evidence)


def _memory_unseen(header: Header, lanes: Sequence[Lane], grid: Grid, room: float) -> Loss | None:
    """For a launch that memory bounds, or may, where the probes cannot say more of its bytes."""
    if physics.may_hide_streaming(header, lanes, grid):
        evidence = (
            "The trace does not know how many bytes the launch moves, and its arithmetic is too "
            "little to rule out that memory bounds it, so any other bound may be out of reach. "
            "Trace it again with --shape, or where Nsight Compute can count them."
        )
        return Loss("bandwidth", UNKNOWN, 0, evidence)
    streams = not header.call and physics.is_streaming(header.flops, header.bytes)
    if not streams and not physics.bound_by_dram(header, lanes, grid):
        return None
    size = header.dram_bytes or header.bytes
    moved, credible = _moved(size, grid.span_us, physics.peak_tb_per_s(header))
    evidence = f"The launch is bound by memory. In all, {moved}"
    return Loss("bandwidth", "memory" if credible else UNKNOWN, room if credible else 0, evidence)


def _compute_losses(workers: Sequence[Lane], lanes: Sequence[Lane], grid: Grid) -> Iterator[Loss]:
    # Work that takes less time also leaves a shorter tail, so shares leave the tail out.
    in_ctas = grid.occupied_share / max(1e-9, 1 - grid.tail_share)
    boundary = in_ctas * fmean(lane.boundary_share for lane in workers) if workers else 0
    yield from _grid_losses(grid, boundary)
    if workers:
        steady = in_ctas * fmean(lane.steady_share for lane in workers)
        yield from _loop_losses(workers, lanes, steady, grid.per_sm)
        yield _boundary_loss(workers, grid, boundary)
        if workers[0].standby_waits:
            yield _standby_loss(workers[0], in_ctas)


def _standby_loss(lane: Lane, in_ctas: float) -> Loss:
    """Tiles with few rows do little arithmetic for their bytes, so it is the waits that count."""
    waiting = sum(lane.standby_waits.values())
    each = _at_each(lane.standby_waits)
    evidence = (
        f"For {lane.standby_share:.0%} of the time, a tile has too few rows for every {lane.role}. "
        f"An iteration then takes {lane.standby_iteration:,.0f} cycles, with {each}."
    )
    share = in_ctas * lane.standby_share * waiting / lane.standby_iteration
    return Loss("standby", next(iter(lane.standby_waits)), share, evidence)


def _filler(wait: str, lead: Lane, lanes: Sequence[Lane]) -> str | None:
    """Who ends a wait at an mbarrier: the role that waits at its other side, or that it names."""
    loaders = [e for e in lanes if not e.computes and any("load" in s.does for s in e.steps)]
    for lane in (lead, *lanes):
        if other_side(wait) in lane.by_phase() | lane.outside or wait == f"wait {lane.role}":
            if lane is lead:
                return f"another {lane.role}"
            return "its loaders" if len(loaders) > 1 and lane in loaders else f"the {lane.role}"
    return None


def _loop_losses(
    workers: Sequence[Lane], lanes: Sequence[Lane], steady: float, ctas: int
) -> Iterator[Loss]:
    length, needs = physics.iteration_length(workers), physics.pipe_needs(workers, ctas)
    busiest = max(needs, key=needs.__getitem__)

    def share(cycles: float) -> float:
        return steady * max(0, cycles) / max(1, length)

    used = _listed({pipe: cycles for pipe, cycles in needs.items() if cycles})
    does = {name for step in workers[0].steps for name in step.does}
    # Without a count of the branches, only the shortest way through the loop is known.
    needed = "needs at least" if "exp?" in does and "exp" not in does else "needs"
    evidence = f"An iteration takes {length:,.0f} cycles and {needed}: {used}."
    if "tensor" not in needs:
        evidence += " Its other pipes are not counted."
        yield Loss("pipe", busiest, share(min(length, needs[busiest])), evidence)
        if waits := _waits(workers[0]):
            yield Loss("stall", next(iter(waits)), share(sum(waits.values())), _who_waits(lanes))
        return
    excess = length - needs["tensor"] if busiest != "tensor" else 0
    yield Loss("pipe", busiest, share(excess), evidence)

    lead, slack, starved = workers[0], length - needs[busiest], 0.0
    lateness: dict[str | None, dict[str, float]] = defaultdict(dict)
    for step in (step for step in lead.steps if step.late):
        lateness[_filler(step.name, lead, lanes)][step.name] = step.late
    for filler, late in lateness.items():
        lost = sum(late.values())
        if filler != f"another {lead.role}":  # that one is at work meanwhile
            # A late operand holds up every warpgroup, and sends them to the tensor core in a bunch.
            lost *= len(workers)
            starved += lost
        evidence = (
            f"In an iteration of {length:,.0f} cycles, the leading {lead.role} waits"
            f"{f' for {filler}' if filler else ''}: {_at_each(late)}."
        )
        yield Loss("stall", max(late, key=late.__getitem__), share(min(slack, lost)), evidence)
    if starved < slack / 2:
        evidence = _idle_evidence(workers, length, needs["tensor"])
        yield Loss("stall", "tensor idle", share(slack), evidence)


def _waits(lane: Lane) -> dict[str, float]:
    """Cycles an iteration, longest first."""
    names = {step.name for step in lane.steps if step.kind != "work"}
    return {name: n for name, n in Counter(lane.by_phase()).most_common() if name in names}


def _who_waits(lanes: Sequence[Lane]) -> str:
    """With the tensor core's need unknown, all that can be said is how long each role waits."""
    firsts = {lane.role: lane for lane in reversed(lanes) if lane.iteration_cycles and _waits(lane)}
    ranked = sorted(firsts.values(), key=lambda lane: lane.waiting_cycles / lane.iteration_cycles)
    shares = "; ".join(
        f"{lane.role} {lane.waiting_cycles / lane.iteration_cycles:.0%}, "
        f"most at {next(iter(_waits(lane)))}"
        for lane in ranked
    )
    return f"The share of its loop that each role waits: {shares}."


def _idle_evidence(workers: Sequence[Lane], length: float, tensor: float) -> str:
    def longest(kinds: Sequence[str]) -> tuple[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for step in (step for lane in workers for step in lane.steps if step.kind in kinds):
            totals[step.name] += (step.cycles - step.blocked) / len(workers)
        return max(totals.items(), key=lambda item: item[1], default=("nothing", 0))

    (phase, busy), (wait, waited) = longest(["work"]), longest(["product", "barrier"])
    also = f" and {wait} ({waited:,.0f})" if waited >= NOTABLE * length else ""
    return (
        f"The tensor core idles {length - tensor:,.0f} of each iteration's {length:,.0f} cycles. "
        f"A {workers[0].role}'s pace is set by {phase} ({busy:,.0f}){also}."
    )


def _boundary_loss(workers: Sequence[Lane], grid: Grid, share: float) -> Loss:
    # The loop's own work, and its waits for products, would be spent with no boundary too.
    usual = {step.name for step in workers[0].steps if step.kind != "mbarrier"}
    names = dict.fromkeys(
        name for lane in workers for name in lane.outside if not set(name.split("+")) <= usual
    )
    seen = [lane for lane in workers if lane.outside] or workers
    tile_cycles, unit = grid.tile_cycles, "tile" if grid.knows_tiles else "CTA"
    costs = {n: tile_cycles * fmean(lane.outside.get(n, 0) for lane in seen) for n in names}
    lost = tile_cycles * fmean(lane.boundary_share for lane in workers)
    evidence = (
        f"A {unit} of {tile_cycles:,.0f} cycles takes {lost:,.0f} more than at the main loop's "
        f"pace. Outside the loop: {_listed(costs, 4)}."
    )
    return Loss("boundary", max(costs, key=costs.__getitem__, default="other"), share, evidence)


def _grid_losses(grid: Grid, boundary: float) -> Iterator[Loss]:
    if grid.ctas > grid.slots:
        gap_ns = grid.between_share * grid.span_us * 1000 * grid.sms / grid.ctas
        evidence = (
            f"{grid.ctas:,} CTAs run in {grid.ctas / grid.slots:.1f} waves. An SM idles "
            f"{gap_ns:,.0f} ns between two, and nothing overlaps a CTA's first loads or last store."
        )
        between = grid.between_share / max(1e-9, 1 - grid.tail_share)
        yield Loss("waves", "one CTA a tile", boundary + between, evidence)
    if grid.partial_wave_share:
        last = (grid.tiles - 1) % grid.slots + 1
        evidence = f"{grid.tiles:,} equal tiles leave a last wave of {last} for {grid.sms} SMs."
        yield Loss("waves", "partial wave", grid.partial_wave_share, evidence)

    tail = grid.tail_share - grid.partial_wave_share
    spread = (
        f"SMs finish between {grid.first_done_us:,.1f} and {grid.span_us:,.1f} µs, "
        f"idle for {grid.tail_share:.1%} of the run."
    )
    if grid.done_us:
        last_sms = ", ".join(map(str, grid.stragglers))
        spread += f" Half are done by {grid.done_us.p50:,.1f}; the last are SM {last_sms}."
    if grid.pairing > CORRELATED and grid.tiles_per_cta <= FEW_TILES:
        evidence = (
            f"Long tiles share a CTA with long tiles (correlation {grid.pairing:.2f}, "
            f"{grid.tiles_per_cta:.1f} tiles a CTA). {spread}"
        )
        yield Loss("pairing", "long with long", tail, evidence)
    elif grid.even_tiles:
        yield Loss("imbalance", "uneven SMs", tail, spread)
    else:
        yield Loss("imbalance", "uneven tiles", tail, f"Tiles differ in length, and {spread}")


def _memory_losses(stream: Stream, workers: Sequence[Lane]) -> Iterator[Loss]:
    """Of work that is bound by memory. With what the bytes must take, these add up to the whole."""
    total = stream.total_us
    # SMs that are done early leave their bandwidth to the others, so only the excess is lost.
    excess = stream.excess_us
    uneven = min(stream.straggling_us, excess)
    yield _bandwidth(stream, workers, (excess - uneven) / total)
    yield _splits(stream, uneven / total)
    if stream.launch_us:
        evidence = (
            f"No CTA works for {stream.launch_us:.2f} of a launch's {total:,.2f} µs, "
            "between the end of one launch and the start of the next."
        )
        yield Loss("launch", "between launches", stream.launch_us / total, evidence)
    first, last = (_listed(e, LISTED_PHASES, 2) for e in (stream.ramp_phases, stream.ending_phases))
    evidence = (
        f"An SM asks for its first keys after {stream.ramp_us:.2f} µs. Until then its loader "
        f"spends, in µs: {first}."
    )
    cause = next(iter(stream.ramp_phases), "other").replace("other", "setting up")
    yield Loss("ramp", cause, stream.ramp_us / total, evidence)
    usual = f" An SM merges for {stream.merge_us:.2f} µs in all." if stream.merge_us else ""
    evidence = (
        f"The launch ends {stream.ending_us:.2f} µs after its last keys arrive. After its own, the "
        f"last CTA spends, in µs: {last}.{usual}"
    )
    cause = "split keys" if MERGE in stream.ending_phases else "last store"
    yield Loss("merge", cause, stream.ending_us / total, evidence)


def _moved(size: int, us: float, peak: float | None) -> tuple[str, bool]:
    """How fast the bytes moved, and whether that can be judged by the card's own rate."""
    rate = size / max(1e-3, us) / 1e6
    moved = f"{size / 1e6:,.1f} MB move in {us:,.2f} µs: {rate:.2f} TB/s"
    if not peak:
        return f"{moved}. This card's own rate is not known.", False
    moved += f", {rate / peak:.0%} of the card's {peak:g}."
    if rate > peak:
        return f"{moved} Memory cannot do that, so some of them came from L2.", False
    return moved, True


def _bandwidth(stream: Stream, workers: Sequence[Lane], share: float) -> Loss:
    moved, credible = _moved(stream.bytes, stream.flowing_us, stream.peak_tb_per_s)
    moved = f"While keys flow, {moved}"
    if not credible:
        return Loss("bandwidth", UNKNOWN, 0, moved)
    lane = max(workers, key=lambda each: each.iterations, default=None)
    if lane is None or not lane.iterations:
        return Loss("bandwidth", "too few loads", share, moved)
    late = sum(step.cycles if step.kind == "load" else step.late for step in lane.steps)
    waits = f"The {lane.role} waits for data for {late / lane.iteration_cycles:.0%} of its loop."
    cause = "too few loads" if late >= STARVED * lane.iteration_cycles else "slow consumer"
    return Loss("bandwidth", cause, share, f"{moved} {waits}")


def _splits(stream: Stream, share: float) -> Loss:
    more_work = stream.work_spread - 1
    more_time = stream.straggling_us / max(1e-3, stream.streaming_us)
    evidence = (
        f"The last SM has its keys {stream.straggling_us:,.2f} µs after the average one. The "
        f"busiest has {more_work:.0%} more to compute than the average."
    )
    cause = "uneven shares" if more_work >= more_time / 2 else "uneven SMs"
    return Loss("splits", cause, share, evidence)


def _listed(costs: dict[str, float], most: int | None = None, digits: int = 0) -> str:
    """The largest first."""
    return ", ".join(f"{name} {n:,.{digits}f}" for name, n in Counter(costs).most_common(most))


def _at_each(waits: dict[str, float]) -> str:
    return " and ".join(f"{cycles:,.0f} at {name}" for name, cycles in waits.items())
