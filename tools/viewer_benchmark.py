"""Times `fa4opt view` on a trace of a million events, in a pseudo-terminal of 200 by 50.

The trace is a real recording laid end to end until it is long enough, so that few SMs hold all of
its events. That is the hardest case for the viewer. Opening counts from the start of the process
to its first whole screen. A redraw counts from a key to the last byte that it causes.
"""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from fa4opt.core.paths import bundled
from fa4opt.trace.file import load_trace, save_trace
from fa4opt.trace.model import Trace
from fa4opt.trace.tables import Table

RECORDING = bundled("traces") / "b8s8192-tuned.fa4trace"
EVENTS = 1_000_000
COLUMNS, LINES = 200, 50
RIGHT, DOWN = "\x1b[C", "\x1b[B"
KEYS = [RIGHT, RIGHT, ".", ".", DOWN, "+", "b", "f", "f", "]", "[", "s", "s", "0", "+", "+", RIGHT]
QUIET_SECONDS = 0.3  # with no output for this long, a redraw is over
PATIENCE_SECONDS = 60


class Took(NamedTuple):
    seconds: float
    cpu_seconds: float  # the viewer's own, which other programs on the machine change less


def lengthened(trace: Trace, events: int) -> Trace:
    times = -(-events // sum(len(launch.events["cta"]) for launch in trace.launches))
    first, *later = (_repeated(launch, times) for launch in trace.launches)
    return replace(first, later=tuple(later))


def _repeated(trace: Trace, times: int) -> Trace:
    count, span = len(trace.ctas["cta"]), int(trace.ctas["end_ns"].max())
    steps = {"cta": count, "start_ns": span, "end_ns": span}

    def repeat(table: Table) -> Table:
        return {
            name: np.concatenate([column + n * steps.get(name, 0) for n in range(times)])
            for name, column in table.items()
        }

    fidelity = trace.header.fidelity
    header = trace.header.but(fidelity=fidelity.but(recorded_ctas=times * fidelity.recorded_ctas))
    tables = {name: repeat(getattr(trace, name)) for name in ("ctas", "tiles", "events")}
    return Trace(header, tables["ctas"], tables["tiles"], tables["events"], listing=trace.listing)


def time_viewer(path: Path) -> tuple[Took, list[Took]]:
    """How long it took to open, and to answer each of `KEYS`."""
    terminal, its_end = pty.openpty()
    fcntl.ioctl(its_end, termios.TIOCSWINSZ, struct.pack("4H", LINES, COLUMNS, 0, 0))
    size = {"TERM": "xterm-256color", "COLUMNS": str(COLUMNS), "LINES": str(LINES)}
    command, began = [sys.executable, "-m", "fa4opt", "view", str(path)], time.perf_counter()
    viewer = subprocess.Popen(
        command, stdin=its_end, stdout=its_end, stderr=its_end, env=os.environ | size
    )
    os.close(its_end)
    try:
        opened = Took(_drawn_at(terminal, b"slowest SM") - began, _cpu_seconds(viewer.pid))
        redraws = []
        for key in KEYS:
            began, used = time.perf_counter(), _cpu_seconds(viewer.pid)
            os.write(terminal, key.encode())
            seconds = _drawn_at(terminal, b"whole run") - began
            redraws.append(Took(seconds, _cpu_seconds(viewer.pid) - used))
    finally:
        viewer.kill()
        viewer.wait()
        os.close(terminal)
    return opened, redraws


def _drawn_at(terminal: int, sign: bytes) -> float:
    """When the last byte came of the output that holds `sign`."""
    output, last = b"", 0.0
    while select.select([terminal], [], [], QUIET_SECONDS if sign in output else PATIENCE_SECONDS)[
        0
    ]:
        output += os.read(terminal, 2**20)
        last = time.perf_counter()
    if sign not in output:
        raise RuntimeError(f"the viewer drew no {sign!r}: {output[-500:]!r}")
    return last


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(source: Path = RECORDING) -> dict[str, float]:
    trace = lengthened(load_trace(source), EVENTS)
    with tempfile.TemporaryDirectory() as folder:
        save_trace(trace, path := Path(folder, "long.fa4trace"))
        opened, redraws = time_viewer(path)
    return {
        "events": sum(len(launch.events["cta"]) for launch in trace.launches),
        "open_s": round(opened.seconds, 2),
        "open_cpu_s": round(opened.cpu_seconds, 2),
        "median_redraw_ms": round(1000 * median(each.seconds for each in redraws)),
        "worst_redraw_ms": round(1000 * max(each.seconds for each in redraws)),
        "median_redraw_cpu_ms": round(1000 * median(each.cpu_seconds for each in redraws)),
        "worst_redraw_cpu_ms": round(1000 * max(each.cpu_seconds for each in redraws)),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(Path, sys.argv[1:])), indent=2))
