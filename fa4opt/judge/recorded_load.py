"""A load's classes as pools, so that a search of that load can be replayed with no GPU."""

from collections.abc import Sequence
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import pools_folder
from fa4opt.device.messages import Timings
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.pool import Pool
from fa4opt.judge.replay import RecordedLab, recorded_pools
from fa4opt.knobs import Config, config_key
from fa4opt.ledger.classes import LoadClass
from fa4opt.ledger.entries import Entry
from fa4opt.workloads import Workload
from fa4opt.workloads.sample import Sample


class ClassPool(Pool):
    """A point's `ms` is the mean over the calls in `tuning`."""

    tuning: dict[str, float]
    unseen: tuple[str, ...]
    unseen_ms: dict[str, tuple[tuple[float, ...], ...]]  # by a point's values, batch and round


class RecordedClassLab(RecordedLab):
    pool: ClassPool
    times_batches = True
    baseline_name = "the default config"

    def __init__(self, pool: ClassPool, sources: Sources | None, card: str | None) -> None:
        super().__init__(pool, sources, card)
        self.sample = Sample.read(pool.tuning)

    def in_use(self, batch: Workload, candidate: Config) -> Config:
        return self.pool.baseline

    def time_each(
        self, configs: Sequence[Config], batches: Sequence[Workload], rounds: int
    ) -> list[Timings]:
        sides = [self.pool.unseen_ms[config_key(self._point(each).values)] for each in configs]
        places = [self.pool.unseen.index(batch.key) for batch in batches]
        return [Timings(ms=tuple(side[place][:rounds] for side in sides)) for place in places]


def lab_of(pool: Pool, sources: Sources | None = None, card: str | None = None) -> RecordedLab:
    if isinstance(pool, ClassPool):
        return RecordedClassLab(pool, sources, card)
    return RecordedLab(pool, sources, card)


def load_folder() -> Path:
    return pools_folder() / "load"


def pools_of(classes: Sequence[LoadClass], entries: Sequence[Entry]) -> list[Pool]:
    """One for each class: of its very batches, or else of its typical shape alone."""
    sampled = any(len(each.tuning) > 1 for each in classes)
    paths = sorted(load_folder().glob("*.json")) if sampled else []
    pools: dict[str, Pool] = {}
    for pool in map(ClassPool.read, paths):
        wanted = ((each.kernel, [*each.tuning], tuple(each.unseen)) for each in classes)
        if (pool.kernel, [*pool.tuning], pool.unseen) in wanted:
            pools[pool.shape] = pool
    rest = [each for each in classes if each.shape not in pools]
    for kernel in dict.fromkeys(each.kernel for each in rest):
        shapes = [each.shape for each in rest if each.kernel == kernel]
        try:
            found = recorded_pools(kernel, shapes, [e for e in entries if e.shape in shapes])
        except BadInput:
            if not (unknown := [each for each in rest if len(each.tuning) > 1]):
                raise
            raise BadInput(
                f"with no GPU, only recorded loads can be searched, and these batches of "
                f"{unknown[0].name} were not recorded. The guide to tuning gives one that was."
            ) from None
        pools |= {pool.shape: pool for pool in found}
    return [pools[each.shape] for each in classes]
