"""A launch as memory sees it: when the loads start, when the data is in, and what is left then.

The launch, the ramp, the streaming, the wait for the last CTA's data and the ending add up to the
time of one launch. Times are means over the CTAs that have events.
"""

from collections import Counter

import numpy as np

from fa4opt.binary.program import MERGE
from fa4opt.core.environment import peak_bytes
from fa4opt.core.records import Record
from fa4opt.trace.model import Table, Trace, run_starts, take
from fa4opt.trace.physics import LONGEST_LAUNCH_US, unexplained_us
from fa4opt.trace.spans import KEYS, Kind, kind_at, kinds_of, lane_spans, wait_key

ATTAINABLE = 0.925  # of the peak: attention kernels reach 3.1 of an H100's 3.35 TB/s at best
# An H100 does about 270 FLOPs in the time of a byte. Far below that, arithmetic hardly counts.
FEW_FLOPS_A_BYTE = 35


def is_streaming(flops: float, size: int) -> bool:
    return flops < FEW_FLOPS_A_BYTE * size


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
    def total_us(self) -> float:
        return (self.launch_us or 0) + self.span_us

    @property
    def span_us(self) -> float:
        return self.ramp_us + self.flowing_us + self.ending_us

    @property
    def flowing_us(self) -> float:
        return self.streaming_us + self.straggling_us

    @property
    def tb_per_s(self) -> float:
        """While the keys flow."""
        return self.bytes / max(1e-3, self.flowing_us) / 1e6

    @property
    def least_us(self) -> float | None:
        """What the bytes take at the best rate that a kernel gets from this card."""
        return self.peak_tb_per_s and self.bytes / (ATTAINABLE * self.peak_tb_per_s * 1e6)


class _Lane:
    """One recorded warp's spans, with their times in µs from the kernel's start."""

    def __init__(self, trace: Trace, warp: int) -> None:
        self.role = trace.header.program.roles[trace.header.lanes[warp]]
        self.kinds = kinds_of(self.role, trace.header.probed)
        spans = lane_spans(trace, warp)
        start, end = (
            trace.to_ns(spans["cta"], spans["start"] + cycles) / 1000
            for cycles in (0, spans["cycles"])
        )
        # Every lane is held at once, so each keeps only what is read later, in narrow columns.
        cta, key = (spans[name].astype(np.int32) for name in ("cta", "key"))
        self.spans: dict[str, np.ndarray] = {"cta": cta, "key": key, "from": start, "to": end}
        self.spans["sm"] = trace.ctas["sm"].astype(np.int32)[cta]

    def having(self, keys: list[int]) -> np.ndarray:
        wanted = np.zeros(KEYS, bool)
        wanted[keys] = True
        return wanted[self.spans["key"]]

    def loads(self) -> np.ndarray:
        does = {key: kind.stretch.does for key, kind in self.kinds.items() if kind.stretch}
        return self.having([key for key in does if {"load", "load?"} & set(does[key])])

    def data_waits(self) -> np.ndarray:
        """The waits for data that arithmetic follows."""
        kinds = {site.id: site.kind for site in self.role.waits}
        feeds = {each.start for each in self.role.stretches if each.computes}
        if feeds:  # a barrier lies between a wait for copies and the arithmetic
            feeds |= {site for site, kind in kinds.items() if kind == "load"}
        return self.having(
            [int(wait_key(site)) for site in feeds if kinds.get(site) in ("mbarrier", "load")]
        )

    def merging(self) -> np.ndarray:
        """The merge, and the waits within it."""
        own = {key: kind.stretch for key, kind in self.kinds.items() if kind.name == MERGE}
        waits = (int(wait_key(stretch.start)) for stretch in own.values() if stretch)
        return self.having([*own, *waits])

    def tensor_cycles(self) -> np.ndarray:
        by_key = np.zeros(KEYS)
        for key, kind in self.kinds.items():
            by_key[key] = kind.stretch.work.tensor if kind.stretch else 0
        return by_key[self.spans["key"]]

    def phases(self, chosen: np.ndarray, times: int) -> dict[str, float]:
        spans, merging = take(self.spans, chosen), self.merging()[chosen]
        spent: Counter[str] = Counter()
        for key, us, merges in zip(spans["key"], spans["to"] - spans["from"], merging, strict=True):
            kind = Kind(MERGE, False) if merges else kind_at(self.kinds, int(key))
            spent[kind.name] += us / times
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
    lanes = [_Lane(trace, warp) for warp in header.lanes]
    workers = [lane for lane in lanes if lane.data_waits().any()]
    if not workers:
        return None
    worker = max(workers, key=lambda lane: lane.data_waits().sum())
    loader = max(lanes, key=lambda lane: lane.loads().sum())
    asking = loader.loads() if loader.loads().any() else loader.data_waits()
    if not asking.any():
        loader, asking = worker, worker.data_waits()
    asked = _by_sm(take(loader.spans, asking), last=False)
    fed = _by_sm(take(worker.spans, worker.data_waits()), last=True)

    # An SM with no work, of those that have events, is done as soon as the others start.
    sampled = len(np.unique(trace.ctas["sm"][trace.sampled_ctas()]))
    sms = sampled * max(1, header.environment.sms / len(np.unique(trace.ctas["sm"])))
    ramp, last = float(asked["to"].mean()), float(fed["to"].max())
    mean_fed = (float(fed["to"].sum()) + (sms - len(fed["to"])) * ramp) / sms
    span = int(trace.ctas["end_ns"].max()) / 1000
    ended = float(max(lane.spans["to"].max() for lane in workers))
    closer = max(workers, key=lambda lane: lane.spans["to"].max())
    final = closer.spans["cta"] == closer.spans["cta"][closer.spans["to"].argmax()]
    after = closer.spans["from"] >= closer.spans["to"][final & closer.data_waits()].max(initial=0)
    before = loader.spans["to"] <= np.interp(loader.spans["sm"], asked["sm"], asked["to"])
    work = sum(
        np.bincount(lane.spans["sm"], lane.tensor_cycles(), minlength=trace.ctas["sm"].max() + 1)
        for lane in workers
    )
    merging = take(worker.spans, worker.merging())
    gap = unexplained_us(header, span)
    peak = peak_bytes(header.environment)
    return Stream(
        bytes=header.bytes,
        memory_bound=is_streaming(header.flops, header.bytes),
        peak_tb_per_s=peak and peak / 1e12,
        launch_us=round(gap, 3) if header.fidelity.timed and gap <= LONGEST_LAUNCH_US else None,
        ramp_us=round(ramp, 3),
        ramp_phases=loader.phases(
            before & np.isin(loader.spans["sm"], asked["sm"]), len(asked["sm"])
        ),
        streaming_us=round(max(0, mean_fed - ramp), 3),
        # SMs that have no events may end later than any that have.
        straggling_us=round(max(0, last - mean_fed) + max(0, span - ended), 3),
        ending_us=round(max(0, ended - last), 3),
        ending_phases=closer.phases(final & after, 1),
        merge_us=round(float((merging["to"] - merging["from"]).sum()) / sms, 3),
        work_spread=round(float(np.max(work) * sms / max(1, np.sum(work))), 3),
    )


def _by_sm(spans: Table, last: bool) -> Table:
    """The first or the last of these spans on each SM."""
    spans = take(spans, np.lexsort((spans["to"], spans["sm"])))
    first = run_starts(spans["sm"])
    return take(spans, np.roll(first, -1) if last else first)
