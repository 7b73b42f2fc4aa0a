"""A model's attention calls: which workloads it runs, how often, and what they cost."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fa4opt.core.cards import BestOnH100
from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.ragged import Batch


class Foreign(NamedTuple):
    """A call that no workload describes."""

    what: str
    reason: str
    flops: float = 0  # where that is known
    cost: float = 0  # as `_cost` gives it, where that is not `flops`

    @classmethod
    def like(cls, workload: Workload, reason: str, dtype: str | None = None) -> "Foreign":
        """A call that costs about as much as the workload, and differs from it for that reason."""
        what = workload.key.replace("bf16", dtype or "bf16")
        return cls(what, reason, workload.flops, _cost(workload))


Call = Workload | Foreign


class Share(Record):
    shape: str
    calls: int
    share: float
    reason: str | None = None  # why it is not supported
    name: str | None = None  # of its row in a table

    @property
    def title(self) -> str:
        return self.name or self.shape


class Coverage(Record):
    """Both lists have the costliest first, and their shares add up to one."""

    basis: Literal["GPU time", "FLOPs", "roofline time"]
    covered: tuple[Share, ...]
    unsupported: tuple[Share, ...]
    notes: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        return sum(each.share for each in self.covered)


@dataclass
class Mix:
    calls: defaultdict[Call, int] = field(default_factory=lambda: defaultdict(int))
    gpu_us: defaultdict[Call, float] = field(default_factory=lambda: defaultdict(float))
    notes: list[str] = field(default_factory=list)
    names: dict[Call, str] = field(default_factory=dict)
    estimated: set[Call] = field(default_factory=set)  # whose requests' lengths are estimates
    sampled: set[Call] = field(default_factory=set)  # from the class that names them

    def add(self, call: Call, times: int = 1, gpu_us: float = 0, name: str | None = None) -> None:
        """`gpu_us` is for all of the `times` together. A call keeps its first name."""
        self.calls[call] += times
        self.gpu_us[call] += gpu_us
        if name:
            self.names.setdefault(call, name)

    def extend(self, other: "Mix") -> None:
        for call, times in other.calls.items():
            self.add(call, times, other.gpu_us[call], other.names.get(call))
        self.notes += [note for note in other.notes if note not in self.notes]
        self.estimated |= other.estimated
        self.sampled |= other.sampled

    @property
    def workloads(self) -> list[Workload]:
        """In order of first mention."""
        return [call for call in self.calls if not isinstance(call, Foreign)]

    def sampled_classes(self) -> dict[str, list[Workload]]:
        """The batches of each by its name, from the smallest. The costliest class is first."""
        classes: dict[str, list[Workload]] = {}
        for each in sorted((each for each in self.workloads if each in self.sampled), key=_cost):
            classes.setdefault(self.names[each], []).append(each)
        costs = {name: sum(_cost(b) * self.calls[b] for b in own) for name, own in classes.items()}
        return {name: classes[name] for name in sorted(costs, key=lambda name: -costs[name])}

    def coverage(self, check: Callable[[Workload], object] = lambda _: None) -> Coverage:
        """`check` raises `BadInput` for a workload that is not supported."""
        timed = any(self.gpu_us.values()) and all(self.gpu_us[each] for each in self.workloads)
        costs = {
            call: self.gpu_us[call] if timed else _cost(call) * times
            for call, times in self.calls.items()
        }
        total = sum(costs.values()) or 1
        shares = [
            Share(
                shape=call.what if isinstance(call, Foreign) else call.key,
                calls=self.calls[call],
                share=costs[call] / total,
                reason=_objection(call, check),
                name=self.names.get(call),
            )
            for call in sorted(costs, key=lambda each: -costs[each])
        ]
        notes = list(self.notes)
        if not timed and not all(costs.values()):
            notes.append("Calls whose cost is not known count as nothing.")
        if count := len(self.estimated & costs.keys()):
            notes.append(
                f"The lengths of the requests in {count:,} batch{'es' if count > 1 else ''} are "
                "estimated, from their totals, means or maxima."
            )
        by_flops = all(_cost(call) == call.flops for call in costs)
        return Coverage(
            basis="GPU time" if timed else "FLOPs" if by_flops else "roofline time",
            covered=tuple(each for each in shares if not each.reason),
            unsupported=tuple(each for each in shares if each.reason),
            notes=tuple(notes),
        )


class RequestBudget:
    """A few characters can stand for thousands of requests, so a file may have only so many."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spent = limit, 0

    def spend(self, call: Call | None) -> None:
        self._spent += len(call.requests) if isinstance(call, Batch) else 0
        if self._spent > self._limit:
            raise BadInput(f"the file's batches are over the limit of {self._limit:,} requests")


def _cost(call: Call) -> float:
    """The longer of the arithmetic and the memory traffic, in FLOPs that take as long in bf16."""
    if isinstance(call, Foreign):
        return call.cost or call.flops
    if not isinstance(call, Attention):
        return call.flops
    rate = BestOnH100.FP8_FLOPS_PER_US if call.query_dtype == "fp8" else BestOnH100.FLOPS_PER_US
    arithmetic = call.flops * (BestOnH100.FLOPS_PER_US / rate)
    return max(arithmetic, call.bytes * BestOnH100.FLOPS_PER_US / BestOnH100.BYTES_PER_US)


def _objection(call: Call, check: Callable[[Workload], object]) -> str | None:
    if isinstance(call, Foreign):
        return call.reason
    try:
        check(call)
    except BadInput as error:
        return str(error)
    return None


def require_covered(coverage: Coverage, where: object) -> None:
    if not coverage.covered:
        reasons = list(dict.fromkeys(f"{s.title}: {s.reason}" for s in coverage.unsupported))
        raise BadInput(f"{where} holds no supported shapes. {'; '.join(reasons[:3])}".strip())
