"""A run's classes of calls: the batches of each, and what became of its winner."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from fa4opt.core.paths import file_stem
from fa4opt.core.records import Record, Stored
from fa4opt.core.stats import Comparison
from fa4opt.knobs import Config
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.classes import class_name, class_of
from fa4opt.workloads.mix import Coverage, Share
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.sample import Sample
from fa4opt.workloads.splitting import Split, alone, split


class LoadClass(Record):
    name: str
    kernel: str
    shape: str  # a typical batch, under which the ledger has the class
    share: float
    calls: int
    # The calls that each batch stands for. A class of one dense shape has nothing unseen.
    tuning: dict[str, float]
    unseen: dict[str, float] = {}
    floor_us: float | None = None  # of the mean call in `tuning`, on an H100
    weight: float  # as many such calls take as long as the whole class

    @property
    def sample(self) -> Sample:
        return Sample.read(self.tuning)

    @classmethod
    def single(
        cls, workload: Workload, kernel: str, calls: int, part: float, beside: Sequence[Workload]
    ) -> Self:
        """For a workload that was named by itself. Those `beside` it may be of its class."""
        share = Share(shape=workload.key, calls=calls, share=part)
        if not isinstance(workload, Batch):
            return cls._of([share], kernel, None)
        batches = (each for each in beside if isinstance(each, Batch) and each != workload)
        kin = [each for each in batches if class_of(each) == class_of(workload)]
        return cls._of([share], kernel, alone(workload, kin))

    @classmethod
    def all_in(cls, coverage: Coverage, kernel_of: Callable[[Workload], str]) -> tuple[Self, ...]:
        """The costliest first."""
        members: defaultdict[object, list[Share]] = defaultdict(list)
        for each in coverage.covered:
            members[class_of(parse_workload(each.shape))].append(each)
        classes = []
        for shares in members.values():
            calls = {parse_workload(each.shape): each.calls for each in shares}
            batches = {each: n for each, n in calls.items() if isinstance(each, Batch)}
            parts = split(batches) if batches else None
            classes.append(cls._of(shares, kernel_of(next(iter(calls))), parts))
        if coverage.basis != "GPU time" and all(each.unseen for each in classes):
            # A roofline leaves out the launch, which is most of a small step's time.
            times = [each.weight * (each.floor_us or 0) for each in classes]
            scaled = (coverage.share * time / sum(times) for time in times)
            classes = [c.but(share=share) for c, share in zip(classes, scaled, strict=True)]
        return tuple(sorted(classes, key=lambda each: -each.share))

    @classmethod
    def _of(cls, shares: Sequence[Share], kernel: str, parts: Split | None) -> Self:
        typical = parts.typical if parts else parse_workload(shares[0].shape)
        tuning = {each.key: n for each, n in parts.tuning.items()} if parts else {typical.key: 1}
        calls = sum(each.calls for each in shares)
        floor, weight = None, float(calls)
        if isinstance(typical, Attention):
            sample = Sample.read(tuning)
            floor = sample.mean(map(_floor_us, sample.batches))
            weight = sum(n.calls * _floor_us(parse_workload(n.shape)) for n in shares) / floor
        return cls(
            name=class_name(typical),
            kernel=kernel,
            shape=typical.key,
            share=sum(each.share for each in shares),
            calls=calls,
            tuning=tuning,
            unseen={each.key: n for each, n in parts.unseen.items()} if parts else {},
            floor_us=floor,
            weight=weight,
        )


def _floor_us(workload: Workload) -> float:
    assert isinstance(workload, Attention)
    return workload.floor_us


class Confirmation(Stored):
    """One of a class's winners against what was in use, on batches that the search never timed."""

    noun = "confirmation"

    shape: str
    time: str
    winner: int  # the id of the search's best entry at the time
    entry: int  # of the one that this is about: that, or an earlier one if that failed
    config: Config
    batches: int  # that were unseen; none for a dense shape
    whole: Comparison  # of the mean call
    parts: tuple[float, ...]  # the speed-up of each part, from the smallest batches to the largest
    refusal: str | None  # why it must not be used
    saved_in: Path | None = None
    earlier: float = 1  # the speed-up of what this run had saved for the class before

    @property
    def gain(self) -> float:
        """Its speed-up over what was in use before the run."""
        return self.earlier * self.whole.speedup

    def in_use(self, config: Config) -> bool:
        """Whether this is what was saved."""
        return bool(self.saved_in) and self.config == config

    @staticmethod
    def path(run: Path, shape: str) -> Path:
        return run / "confirmations" / f"{file_stem(shape)}.json"

    @classmethod
    def of(cls, run: Path, shape: str) -> Self | None:
        path = cls.path(run, shape)
        return cls.read(path) if path.exists() else None
