"""A run that is open for writing, with a lab for each of its shapes on each of its GPUs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fa4opt.judge.judge import Judge
from fa4opt.judge.lab import Lab
from fa4opt.judge.patches.sources import Sources
from fa4opt.knobs import Config
from fa4opt.ledger.classes import LoadClass
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import current_patches
from fa4opt.ledger.run import Run

Stations = Sequence[Sequence[Lab]]  # by GPU, then by workload
Warn = Callable[[str], None]


@dataclass(frozen=True)
class Session:
    run: Run
    sources: Sources
    labs: Sequence[Lab]
    tell: Callable[[Entry], None]
    more_labs: Stations = ()  # the same workloads on the other GPUs
    costs: Sequence[float] = ()  # of each workload in its model, if the shapes came from one
    warn: Warn = lambda _: None
    classes: Mapping[str, LoadClass] = field(default_factory=dict)  # by their labs' workloads

    @property
    def patches(self) -> tuple[str, ...]:
        return current_patches(self.run.ledger.entries)

    def judge(
        self, lab: Lab, hurried: bool = False, explains: Callable[[Config], bool] = lambda _: True
    ) -> Judge:
        start, max_error = self.run.settings.start, self.run.settings.max_error
        return Judge(lab, self.run.ledger, start, self.tell, max_error, hurried, explains)
