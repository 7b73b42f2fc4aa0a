"""`record`."""

from collections.abc import Sequence
from pathlib import Path

from fa4opt.commands.arguments import Say, ignore, workloads_of
from fa4opt.core.errors import BadInput
from fa4opt.core.outputs import JSON, require_outputs
from fa4opt.core.records import MAX_STORED_BYTES, Record, read_text
from fa4opt.device.choice import open_runner
from fa4opt.judge.pool import Grid, Pool, add_findings, grid_of, record_pool
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.knobs import find_knob, read_config, split_settings


class Recorded(Record):
    """How many distinct configs the pool at `path` has, and how many have times and findings."""

    path: Path
    shape: str
    configs: int
    timed: int
    traced: int


def record(
    output: Path,
    *,
    shape: str | None = None,
    axes: Sequence[str] = (),
    grid: Path | None = None,
    findings: int | None = None,
    kernel: str | None = None,
    jobs: int | None = None,
    workers: int = 1,
    say: Say = ignore,
) -> Recorded:
    """Measure a full grid of configs into a pool, or go on with the pool that `output` holds."""
    wanted = _definition(shape, axes, grid, kernel)
    source, (workload,) = Kernel.here(wanted.kernel), workloads_of([wanted.shape])
    given = [(find_knob(source.info.knobs, name), listed) for name, listed in wanted.axes.items()]
    values = {knob.name: [*map(knob.read, listed)] for knob, listed in given}
    knobs, configs = grid_of(source, values)
    if len(configs) < 2:
        raise BadInput("the grid holds only the plain config; give an axis another value")
    fixed = read_config(source.info.knobs, wanted.fixed)
    if both := fixed.keys() & values.keys():
        raise BadInput(f"{min(both)} is both fixed and an axis")
    source.check(workload, source.info.plain | fixed)
    require_outputs(output, kind=JSON, inputs=[grid])  # what is no pool is refused next
    pool = Pool.read(output) if output.exists() else None
    same = (workload.key, source.digest, tuple(knobs), source.info.plain | fixed)
    if pool and (pool.shape, pool.kernel_digest, pool.axes, pool.baseline) != same:
        raise BadInput(f"{output} holds another grid or another kernel's; choose a new --output")

    with open_runner(source, jobs=jobs) as runner:
        if pool and pool.environment.device != runner.environment.device:
            raise BadInput(f"{output} was begun on an {pool.environment.device}")
        if not pool:
            gated = output.with_name(f"{output.name}.gated")
            how = wanted.short_bursts, fixed, wanted.rounds
            pool = record_pool(runner, workload, values, say, gated, workers, *how)
            pool.write(output, indent=None)
            gated.unlink(missing_ok=True)
        for traced in add_findings(runner, pool, findings, say, workers):
            (pool := traced).write(output, indent=None)
    return Recorded(
        path=output,
        shape=pool.shape,
        configs=sum(not point.same_as for point in pool.points),
        timed=sum(bool(point.ms) for point in pool.points),
        traced=sum(bool(point.findings) for point in pool.points),
    )


def _definition(
    shape: str | None, axes: Sequence[str], path: Path | None, kernel: str | None
) -> Grid:
    if path and not (shape or axes or kernel):
        return Grid.parse(read_text(path, Grid.noun, MAX_STORED_BYTES), path)
    if path or not (shape and axes):
        raise BadInput("give either --grid, or --shape and at least one --axis")
    listed = {name: tuple(text.split(",")) for name, text in split_settings(list(axes)).items()}
    kernel = kernel or kernel_for(list(workloads_of([shape]))).reference
    return Grid(kernel=kernel, shape=shape, axes=listed)
