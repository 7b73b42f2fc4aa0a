"""Traces the tuned kernel on the core suite at both levels, and keeps each trace's fidelity.

    python tools/probe_overhead.py [ROOT]

Writes ROOT/experiments/overhead.json.
"""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, get_args

from pydantic_core import to_json

from fa4opt.core.records import replacing
from fa4opt.device.choice import open_runner
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import config_for
from fa4opt.trace.file import save_trace
from fa4opt.trace.model import Level, Trace
from fa4opt.trace.record import Options, record_trace
from fa4opt.workloads import parse_workload
from fa4opt.workloads.suites import CORE_SUITE

RUNNERS = 4  # they take turns on the card: one measures while the others splice and decode

Job = tuple[Level, str]


def measure(kernel: Kernel, jobs: SimpleQueue[Job], keep: Callable[[Trace], None]) -> None:
    with open_runner(kernel) as runner, suppress(Empty):
        while True:
            level, shape = jobs.get_nowait()
            workload = parse_workload(shape)
            config = config_for(kernel, workload, runner.environment.device)
            keep(record_trace(runner, workload, config, Options(level)))


def _row(trace: Trace) -> dict[str, Any]:
    header = trace.header
    in_loops = {site for role in header.program.roles for loop in role.loops for site in loop.sites}
    probed = {site for launch in trace.launches for site in launch.header.probed}
    kept = header.model_dump(include={"shape", "level", "identity", "ms", "time"})
    with tempfile.TemporaryDirectory() as folder:
        save_trace(trace, path := Path(folder, "trace"))
        size = path.stat().st_size
    return kept | {
        "device": header.environment.device,
        "covers_main_loops": in_loops <= probed,
        "file_bytes": size,
        "fidelity": trace.fidelity,
    }


def main(root: Path) -> None:
    kernel, rows, lock = Kernel.named("hopper"), [], Lock()
    order = [parse_workload(shape).key for shape in CORE_SUITE]
    jobs: SimpleQueue[Job] = SimpleQueue()
    for job in product(get_args(Level), CORE_SUITE):
        jobs.put(job)

    def keep(trace: Trace) -> None:
        row = _row(trace)
        with lock, replacing(root / "experiments" / "overhead.json") as draft:
            rows.append(row)
            rows.sort(key=lambda each: order.index(each["shape"]))
            draft.write_bytes(to_json({"traces": rows}, indent=1) + b"\n")
            print(to_json(row).decode(), flush=True)

    with ThreadPoolExecutor(RUNNERS) as threads:
        for done in [threads.submit(measure, kernel, jobs, keep) for _ in range(RUNNERS)]:
            done.result()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
