"""What keeps a launch from moving its bytes at the card's rate, from its start to its end."""

from collections.abc import Iterator, Sequence

from fa4opt.binary.program import MERGE
from fa4opt.trace.lanes import Lane
from fa4opt.trace.loss import UNKNOWN, Loss
from fa4opt.trace.stream import Stream

STARVED = 0.1  # a consumer that waits for data for less of its loop than this sets the pace itself
LISTED_PHASES = 3


def memory_losses(stream: Stream, workers: Sequence[Lane]) -> Iterator[Loss]:
    """Of work that is bound by memory. With what the bytes must take, these add up to the whole."""
    total = stream.total_us
    # SMs that are done early leave their bandwidth to the others, so only the excess is lost.
    excess = max(0, stream.flowing_us - (stream.least_us or stream.streaming_us))
    uneven = min(stream.straggling_us, excess)
    yield _bandwidth(stream, workers, (excess - uneven) / total)
    yield _splits(stream, uneven / total)
    if stream.launch_us:
        yield _launch(stream.launch_us, total)
    yield Loss(
        "ramp",
        next(iter(stream.ramp_phases), "other").replace("other", "setting up"),
        stream.ramp_us / total,
        f"An SM asks for its first keys after {stream.ramp_us:.2f} µs. Until then its loader "
        f"spends, in µs: {_listed(stream.ramp_phases)}.",
    )
    merges = MERGE in stream.ending_phases
    usual = f" An SM merges for {stream.merge_us:.2f} µs in all." if stream.merge_us else ""
    yield Loss(
        "merge",
        "split keys" if merges else "last store",
        stream.ending_us / total,
        f"The launch ends {stream.ending_us:.2f} µs after its last keys arrive. After its own, the "
        f"last CTA spends, in µs: {_listed(stream.ending_phases)}.{usual}",
    )


def _launch(us: float, total_us: float) -> Loss:
    evidence = (
        f"No CTA works for {us:.2f} of a launch's {total_us:,.2f} µs, "
        "between the end of one launch and the start of the next."
    )
    return Loss("launch", "between launches", us / total_us, evidence)


def merge_loss(stream: Stream) -> Loss:
    """Of work that is bound by arithmetic, which stops while an SM merges."""
    evidence = f"An SM spends {stream.merge_us:,.2f} µs merging the results of split keys."
    return Loss("merge", "split keys", stream.merge_us / stream.span_us, evidence)


def _bandwidth(stream: Stream, workers: Sequence[Lane], share: float) -> Loss:
    moved = (
        f"While keys flow, {stream.bytes / 1e6:,.1f} MB move in {stream.flowing_us:,.2f} µs: "
        f"{stream.tb_per_s:.2f} TB/s"
    )
    if not (peak := stream.peak_tb_per_s):
        return Loss("bandwidth", UNKNOWN, 0, f"{moved}. This card's own rate is not known.")
    moved += f", {stream.tb_per_s / peak:.0%} of the card's {peak:g}."
    if stream.tb_per_s > peak:
        evidence = f"{moved} Memory cannot do that, so some of them came from L2."
        return Loss("bandwidth", UNKNOWN, 0, evidence)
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


def _listed(phases: dict[str, float]) -> str:
    longest = list(phases.items())[:LISTED_PHASES]
    return ", ".join(f"{name} {us:.2f}" for name, us in longest)
