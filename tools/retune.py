"""Remakes the shipped tables of the serving, FP8, latent and backward kernels, by a search.

    python tools/retune.py [KERNEL...] [--time 20m]

Each kernel's search starts from its rule, and learns from the runs in the same folder, which hold
the last search. The same `--out` resumes. `--from-run` only writes the table, and needs no GPU.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

from fa4opt.cli.live import watching
from fa4opt.cli.options import seconds
from fa4opt.commands.searching import search
from fa4opt.commands.session import Request
from fa4opt.core.paths import bundled, cache_folder
from fa4opt.core.records import now
from fa4opt.kernel import Kernel, kernel_for
from fa4opt.ledger.classes import Confirmation
from fa4opt.ledger.history import histories_by_shape
from fa4opt.ledger.run import read_run
from fa4opt.runtime import tuned
from fa4opt.runtime.tuned import Measured, Store, Tuned
from fa4opt.search.loop import Budget
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.classes import class_name
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.ragged import Batch

KERNELS = ("serving", "fp8", "latent", "backward")
# The other suites show how far the tables carry.
SUITES = ("serving", "model", "edge", "latent", "backward", "backward-deterministic")
MAX_ERROR = {"fp8": 0.01}  # the gate alone would let P be rounded to e4m3, which errs by 2.7%


def rows_of(kernel: str) -> list[Workload]:
    rows = read_mix([], [*map(Path, SUITES)]).workloads
    return [each for each in rows if kernel_for([each], "sm_90a").reference == kernel]


def entries_of(run: Path) -> Iterator[Tuned]:
    """Each class's confirmed winner. Where the rule stood, that is entered, so that the class does
    not borrow a neighbour's winner which it was never timed with. A class whose rule has
    changed since the run is left to the rule."""
    settings, entries = read_run(run)
    if settings.source != "measured" or settings.start != "tuned":
        raise SystemExit(f"{run} is not a search on a GPU from the configs in use")
    kernel = Kernel.named(settings.kernel)
    for shape, history in histories_by_shape(entries).items():
        if history.baseline.config != kernel.default(workload := parse_workload(shape)):
            continue
        entry, measured, found = history.baseline, None, Confirmation.of(run, shape)
        if found and not found.refusal:
            entry = next(each for each in entries if each.id == found.entry)
            speedup, worst = round(found.whole.speedup, 4), min(found.parts)
            measured = Measured(speedup=speedup, worst=worst, batches=found.batches, run=run.name)
        batch = workload if isinstance(workload, Batch) else None
        yield Tuned(
            kernel=settings.kernel,
            time=entry.time or now(),
            for_class=class_name(batch) if batch else None,
            # The rule fits its blocks to a window's width, and a latent tile to the heads.
            lends=bool(batch and not (batch.window or batch.latent)),
            measured=measured,
            kernel_digest=settings.kernel_digest,
            **entry.model_dump(include={"shape", "config", "identity"}),
            **entry.environment.model_dump(include={"device", "arch", "sms", "toolchain"}),
        )


def enter(run: Path, table: Path) -> None:
    """In place of its kernel's entries, whichever card those were tuned on."""
    made, kernel = list(entries_of(run)), read_run(run)[0].kernel
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / f".{table.name}.lock"):
        before = Store.read(table if table.exists() else tuned.shipped_file()).entries
        kept = (entry for entry in before if entry.kernel != kernel)
        ordered = sorted([*kept, *made], key=lambda e: (e.kernel in KERNELS, e.kernel, e.title))
        Store(entries=tuple(ordered)).write(table)


def search_from_the_rule(kernel: str, folder: Path, options: argparse.Namespace) -> None:
    """With no tuned configs in sight, the rule is the baseline and the config in use."""
    rows = [each for each in rows_of(kernel) if each not in options.leave_out]
    request = Request(folder, rows, kernel, device="cuda", jobs=options.jobs)
    request = replace(request, max_error=MAX_ERROR.get(kernel))
    with (
        patch.dict(os.environ, FA4OPT_TUNED=os.devnull),
        patch.object(tuned, "_shipped", tuple),
        watching() as live,
    ):
        search(request, Budget(seconds=options.time), peers=False, watcher=live)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=KERNELS)
    parser.add_argument("--time", type=seconds, default="20m", help="for each kernel")
    parser.add_argument("--out", default=f"tables-{now()[:10]}", help="how the runs' names begin")
    parser.add_argument("--runs", type=Path, default=bundled("experiments") / "runs")
    parser.add_argument("--table", type=Path, default=tuned.shipped_file(), help="to write")
    parser.add_argument("--leave-out", type=parse_workload, nargs="+", default=[], metavar="ROW")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--from-run", type=Path, action="append", default=[])
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(KERNELS):
        parser.error(f"{min(unknown)} has no table; these do: {', '.join(KERNELS)}")
    for run in options.from_run:
        enter(run, options.table)
    for kernel in () if options.from_run else options.kernels:
        run = options.runs / f"{options.out}-{kernel}"
        search_from_the_rule(kernel, run, options)
        enter(run, options.table)


if __name__ == "__main__":
    main()
