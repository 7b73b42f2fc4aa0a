"""Records the pools with which the guide to tuning replays a small load. It needs a GPU.

    python -m tools.record_load CONFIG TRAFFIC OUT

Each class gets a grid around its default config, timed on the batches that a search would use.
"""

import argparse
from itertools import product
from pathlib import Path

from fa4opt.core.records import now
from fa4opt.device.choice import open_runner
from fa4opt.device.runner import GpuRunner
from fa4opt.judge.pool import ROUNDS, Point
from fa4opt.judge.recorded_load import ClassPool
from fa4opt.kernel import Kernel
from fa4opt.knobs import Knob, Value, config_key
from fa4opt.ledger.classes import LoadClass
from fa4opt.search.keeping import UNSEEN_ROUNDS
from fa4opt.workloads import parse_workload
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.models import Model
from fa4opt.workloads.traffic import Traffic

Axes = dict[str, tuple[Value, ...]]

DECODE: Axes = {"tile_n": (64, 128), "kv_stages": (2, 3), "least_share_keys": (128, 256, 512)}
PREFILL: Axes = {"share_cost": (50, 70, 100), "split_keys": (256, 1024), "lead_keys": (256, 1024)}


def _axis(knob: Knob, start: Value, values: tuple[Value, ...]) -> Knob:
    """A replay starts from the plain values of its axes."""
    return knob.but(values=tuple(sorted({start, *values})), plain=start, also=())


def record(runner: GpuRunner, tuned: LoadClass) -> ClassPool:
    kernel, workload, sample = runner.kernel, parse_workload(tuned.shape), tuned.sample
    default = kernel.default(workload)
    wanted = DECODE if tuned.name.startswith("decode") else PREFILL
    axes = [
        _axis(knob, default[knob.name], wanted[knob.name])
        for knob in kernel.info.knobs
        if knob.name in wanted
    ]
    names, rows = [knob.name for knob in axes], product(*(knob.values for knob in axes))
    grid = [dict(zip(names, row, strict=True)) for row in rows]
    grid = [values for values in grid if kernel.allows(workload, default | values)]
    runner.builder.prefetch(kernel, workload, [default | values for values in grid])
    variants = [runner.variant(workload, default | values) for values in grid]
    first = {each.library: each for each in reversed(variants)}  # of each binary
    with runner.gpu.holding():
        reports = [
            runner.gate(workload, each.config, thorough=False)
            if each is first[each.library]
            else runner.check_target(workload, each.config)
            for each in variants
        ]
        if failures := [report.failure for report in reports if report.failure]:
            raise SystemExit(f"{tuned.name} fails the gate: {failures[0]}")

        copy = runner.variant(workload, default).but(instance=1)
        timed = runner.gpu.time_batches([*variants, copy], sample.batches, ROUNDS)
        unseen = runner.gpu.time_batches(
            variants, [*map(parse_workload, tuned.unseen)], UNSEEN_ROUNDS
        )

    def means(index: int) -> tuple[float, ...]:
        rounds = zip(*(each.ms[index] for each in timed), strict=True)
        return tuple(float(f"{sample.mean(each):.6g}") for each in rounds)

    identities = [runner.identity(workload, default | values) for values in grid]
    return ClassPool(
        kernel=kernel.reference,
        kernel_digest=kernel.digest,
        shape=tuned.shape,
        time=now(),
        environment=runner.environment,
        telemetry=timed[0].telemetry,
        axes=tuple(axes),
        baseline=default,
        baseline_copy_ms=means(-1),
        points=tuple(
            Point(values=values, identity=identities[n], errors=reports[n], ms=means(n))
            for n, values in enumerate(grid)
        ),
        short_bursts=True,
        tuning=tuned.tuning,
        unseen=tuple(tuned.unseen),
        unseen_ms={config_key(v): tuple(each.ms[n] for each in unseen) for n, v in enumerate(grid)},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config", "traffic", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    coverage = read_mix(
        [], model=Model(options.config, options.tp, traffic=Traffic(options.traffic))
    ).coverage()
    kernel = Kernel.here("serving")
    options.out.mkdir(parents=True, exist_ok=True)
    with open_runner(kernel, jobs=options.jobs) as runner:
        for each in LoadClass.all_in(coverage, lambda _: kernel.reference):
            path = options.out / f"{'-'.join(each.name.split()[:-1]).replace('+', '')}.json"
            record(runner, each).write(path, indent=None)


if __name__ == "__main__":
    main()
