"""A launch as memory sees it: when the loads start, when the data is in, and what is left then.

The launch, the ramp, the streaming, the wait for the last CTA's data and the ending add up to the
time of one launch. Times are means over the CTAs that have events.
"""

from collections import Counter

import numpy as np

from fa4opt.binary.program import MERGE
from fa4opt.core.cards import BestOnH100
from fa4opt.core.records import Record
from fa4opt.trace.model import Trace
from fa4opt.trace.physics import LONGEST_LAUNCH_US, is_streaming, peak_tb_per_s, unexplained_us
from fa4opt.trace.spans import Warp
from fa4opt.trace.tables import Column, Table, run_starts, take


class Stream(Record):
    bytes: int  # that the workload must move
    memory_bound: bool  # whether they take far longer than its arithmetic
    peak_tb_per_s: float | None  # of the card, where it is known
    launch_us: float | None  # from one launch's last CTA to the next one's first, if it was timed
    ramp_us: float  # until an SM has asked for its first keys
    ramp_phases: dict[str, float]  # what its loader does until then, in µs
    streaming_us: float  # from then until it has its last keys
    straggling_us: float  # from then until every SM has
    ending_us: float  # from then until the last CTA ends
    ending_phases: dict[str, float]  # what that CTA does after its last keys, in µs
    merge_us: float  # that an SM spends merging split keys, whenever it does
    work_spread: float  # the most arithmetic on one SM, over the mean

    @property
    def excess_us(self) -> float:
        """For which keys flow beyond what their bytes must take."""
        return max(0, self.flowing_us - (self.least_us or self.streaming_us))

    @property
    def total_us(self) -> float:
        return (self.launch_us or 0) + self.span_us

    @property
    def span_us(self) -> float:
        return self.ramp_us + self.flowing_us + self.ending_us

    @property
    def flowing_us(self) -> float:
        return self.streaming_us + self.straggling_us

    @property
    def least_us(self) -> float | None:
        """What the bytes take at the best rate that a kernel gets from this card."""
        share = BestOnH100.SHARE_OF_MEMORY_RATE
        return self.peak_tb_per_s and self.bytes / (share * self.peak_tb_per_s * 1e6)


def _in_us(trace: Trace, warp: Warp) -> Warp:
    """Every warp is held at once, so each keeps only what is read later, in narrow columns."""
    spans = trace.placed(warp.spans)
    narrow = {name: spans[name].astype(np.int32) for name in ("sm", "cta", "key")}
    times = {"from": spans["start_ns"] / 1000, "to": spans["end_ns"] / 1000}
    return warp._replace(spans=narrow | times)


def _loads(warp: Warp) -> Column:
    return warp.each(lambda kind: "load" in kind.does or "load?" in kind.does)


def _data_waits(warp: Warp) -> Column:
    """The waits for data that arithmetic follows; after one for copies, a barrier comes first."""
    feeds = {each.start for each in warp.role.stretches if each.computes}
    waits = [s for s in warp.role.waits if s.kind == "mbarrier" and s.id in feeds]
    return warp.each(lambda kind: kind.site in waits or bool(feeds and kind.wait == "load"))


def _merging(warp: Warp) -> Column:
    """The merge, and the waits within it."""
    waits = {k.stretch.start for k in warp.kinds.values() if k.stretch and k.name == MERGE}
    return warp.each(lambda kind: kind.site.id in waits if kind.site else kind.name == MERGE)


def _phases(warp: Warp, chosen: Column, times: int) -> dict[str, float]:
    spans, merging = take(warp.spans, chosen), _merging(warp)[chosen]
    spent: Counter[str] = Counter()
    for key, us, merges in zip(spans["key"], spans["to"] - spans["from"], merging, strict=True):
        spent[MERGE if merges else warp.kinds[key].name] += us / times
    return {name: round(us, 3) for name, us in spent.most_common()}


def analyse_stream(trace: Trace) -> Stream | None:
    """None where the bytes are not known, or no probe shows data arriving. A kernel that is bound
    by arithmetic has none either, unless it can merge."""
    header = trace.header
    if not header.bytes or header.call or header.level == "grid":
        return None
    phases = {stretch.phase for role in header.program.roles for stretch in role.stretches}
    if not is_streaming(header.flops, header.bytes) and MERGE not in phases:
        return None
    lanes = [_in_us(trace, warp) for warp in trace.warps()]
    workers = [lane for lane in lanes if _data_waits(lane).any()]
    if not workers:
        return None
    worker = max(workers, key=lambda lane: _data_waits(lane).sum())
    loader = max(lanes, key=lambda lane: _loads(lane).sum())
    asking = _loads(loader) if _loads(loader).any() else _data_waits(loader)
    if not asking.any():
        loader, asking = worker, _data_waits(worker)
    asked = _by_sm(take(loader.spans, asking), last=False)
    fed = _by_sm(take(worker.spans, _data_waits(worker)), last=True)

    # An SM with no work, of those that have events, is done as soon as the others start.
    sampled = len(np.unique(trace.ctas["sm"][trace.sampled_ctas()]))
    sms = sampled * max(1, header.environment.sms / len(np.unique(trace.ctas["sm"])))
    ramp, last = float(asked["to"].mean()), float(fed["to"].max())
    mean_fed = (float(fed["to"].sum()) + (sms - len(fed["to"])) * ramp) / sms
    span = int(trace.ctas["end_ns"].max()) / 1000
    closer = max(workers, key=lambda lane: lane.spans["to"].max())
    ended = float(closer.spans["to"].max())
    final = closer.spans["cta"] == closer.spans["cta"][closer.spans["to"].argmax()]
    after = closer.spans["from"] >= closer.spans["to"][final & _data_waits(closer)].max(initial=0)
    before = loader.spans["to"] <= np.interp(loader.spans["sm"], asked["sm"], asked["to"])
    before &= np.isin(loader.spans["sm"], asked["sm"])
    busy = ((lane.spans["sm"], lane.each(lambda kind: kind.tensor, float)) for lane in workers)
    work = sum(np.bincount(*each, minlength=trace.ctas["sm"].max() + 1) for each in busy)
    merging = take(worker.spans, _merging(worker))
    gap = unexplained_us(header, span)
    return Stream(
        bytes=header.bytes,
        memory_bound=is_streaming(header.flops, header.bytes),
        peak_tb_per_s=peak_tb_per_s(header),
        launch_us=round(gap, 3) if header.fidelity.timed and gap <= LONGEST_LAUNCH_US else None,
        ramp_us=round(ramp, 3),
        ramp_phases=_phases(loader, before, len(asked["sm"])),
        streaming_us=round(max(0, mean_fed - ramp), 3),
        # SMs that have no events may end later than any that have.
        straggling_us=round(max(0, last - mean_fed) + max(0, span - ended), 3),
        ending_us=round(max(0, ended - last), 3),
        ending_phases=_phases(closer, final & after, 1),
        merge_us=round(float((merging["to"] - merging["from"]).sum()) / sms, 3),
        work_spread=round(float(np.max(work) * sms / max(1, np.sum(work))), 3),
    )


def _by_sm(spans: Table, last: bool) -> Table:
    """The first or the last of these spans on each SM."""
    spans = take(spans, np.lexsort((spans["to"], spans["sm"])))
    first = run_starts(spans["sm"])
    return take(spans, np.roll(first, -1) if last else first)
