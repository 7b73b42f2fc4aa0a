"""The ledger: one JSON line a verdict, only ever appended to."""

import gc
import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

from fa4opt.core.environment import Environment
from fa4opt.core.errors import BadInput, FailureReason, NewerFormat, RunFailed
from fa4opt.core.records import Record, Source, Stored
from fa4opt.core.stats import Comparison, tflops
from fa4opt.knobs import Config, Value
from fa4opt.trace.findings import Finding
from fa4opt.trace.physics import is_streaming
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import GateReport

Verdict = Literal["baseline", "accepted", "rejected"]
Reason = FailureReason | Literal["faster", "slower", "inconclusive", "same_binary"]

# What the search credits a trial to. The last two are only in older ledgers.
SEARCHERS = ("seed", "likely", "findings", "surrogate", "neighbour", "optuna")
SEED, LIKELY, FINDINGS, SURROGATE = SEARCHERS[:4]
DRIFT_PCT = 3  # separate runs differ by up to 2%


class Credit(Record):
    """What one of a winner's knobs is worth: the winner against itself with that knob reset."""

    knob: str
    value: Value
    reset_to: Value
    worth: Comparison | None  # None if the reset was not timed; `note` says why
    kept: bool
    note: str = ""


class Entry(Stored):
    noun = "ledger entry"

    id: int = 0
    parent: int | None  # the entry that it was measured against
    time: str = ""
    # A `final` entry measures a shape's winner again, against the baseline.
    stage: Literal["trial", "final"] = "trial"
    proposer: str
    why: str
    shape: str
    kernel: str | None = None  # older entries lack it, and are of their run's kernel
    flops: float | None = None  # of a call, so that reading the ledger needs no family's code
    bytes: int | None = None  # likewise
    config: Config
    patch: str | None = None  # the patch that it proposed: `patches/<name>.patch` in the run
    patches: tuple[str, ...] = ()  # all the patches in its source, in order
    predicted_gain_pct: float | None = None
    verdict: Verdict
    reason: Reason | None
    detail: str = ""
    identity: str | None = None
    timing: Comparison | None = None  # for a baseline: against a second copy of itself
    sustained: Comparison | None = None
    aligned: Comparison | None = None  # one sample a code alignment
    noise_floor_pct: float | None = None
    errors: GateReport | None = None
    findings: tuple[Finding, ...] = ()
    credits: tuple[Credit, ...] = ()  # of a `final` entry, whose config has the kept knobs only
    drift_pct: float | None = None  # of the parent's time, since it was first timed on this card
    card: str | None = None  # which of the run's GPUs
    source: Source
    environment: Environment

    def rates(self, ms: float) -> tuple[float, float | None]:
        """In TFLOPS, and in TB/s if it is memory that limits such a call."""
        flops, size = self.flops, self.bytes or 0
        if flops is None or (self.bytes is None and ":" not in self.shape):  # an older entry
            workload = parse_workload(self.shape)
            flops, size = workload.flops, workload.bytes
        return tflops(flops, ms), size / ms / 1e9 if is_streaming(flops, size) else None

    @property
    def error(self) -> float | None:
        """As a share of the output's norm, in the gate's worst case."""
        return self.errors.error if self.errors else None

    @property
    def searched(self) -> bool:
        """It came from one of the search's own proposers, and not from somebody's idea."""
        return self.proposer in SEARCHERS

    @property
    def drifted(self) -> bool:
        return abs(self.drift_pct or 0) > DRIFT_PCT

    @property
    def shared_gpu(self) -> bool:
        return bool(self.timing and self.timing.telemetry and self.timing.telemetry.other_processes)


def spell_rate(tflops: float, tb_per_s: float | None) -> str:
    return f"{tb_per_s:.2f} TB/s" if tb_per_s else f"{tflops:.0f} TFLOPS"


def each_entry(path: Path, strict: bool = False) -> Iterator[Entry]:
    """Takes no lock, and ignores a last line that is still being written. A damaged line is skipped
    with a warning, or if `strict` refused."""
    place = f"{path}, line"
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if not line.isspace() and _is_finished(line):
                        yield Entry.parse(line, f"{place} {number},")
                except NewerFormat:
                    raise
                except BadInput as error:
                    advice = "To go on with the run, mend or delete that line; no other is lost."
                    if strict:
                        raise BadInput(f"{error}. {advice}") from None
                    warn_once(f"{error}. {advice}")
    except OSError as error:
        raise BadInput(f"cannot read the ledger {path}: {error.strerror}") from None


def read_entries(path: Path, strict: bool = False) -> list[Entry]:
    collecting = gc.isenabled()
    gc.disable()  # entries hold no cycles, and looking for some takes longer than parsing
    try:
        return list(each_entry(path, strict))
    finally:
        if collecting:
            gc.enable()


@cache
def warn_once(message: str) -> None:
    """One command may read a ledger several times."""
    logging.getLogger("fa4opt").warning("warning: %s", message)


def _is_finished(line: bytes) -> bool:
    """One that lacks only its newline is whole."""
    try:
        return line.endswith(b"\n") or json.loads(line) is not None
    except (ValueError, RecursionError):
        return False


class Ledger:
    """The writer's side. Whoever holds the run's lock may open it, if no line is damaged."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self.entries = read_entries(path, strict=True)
        # Lines may have been deleted, and an id is never given twice.
        self._next_id = 1 + max((entry.id for entry in self.entries), default=-1)
        self.lock, self._closed = threading.RLock(), False  # the lock also guards histories
        with path.open("r+b") as file:
            if last := file.read().rpartition(b"\n")[2]:
                if _is_finished(last):
                    file.write(b"\n")
                else:
                    file.truncate(file.tell() - len(last))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """An interrupted write may leave the file ahead of memory, so no other may follow."""
        with self.lock:
            try:
                yield
            except BaseException:
                self._closed = True
                raise

    def append(self, entry: Entry) -> Entry:
        with self.writing():
            if self._closed:
                raise RunFailed(f"{self._path} is closed")
            entry = entry.but(id=self._next_id)
            size = self._path.stat().st_size
            try:
                with self._path.open("ab") as file:
                    file.write(entry.model_dump_json().encode() + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                os.truncate(self._path, size)  # or the next line would be joined to half of this
                raise OSError(error.errno, error.strerror, str(self._path)) from None
            self.entries.append(entry)
            self._next_id += 1
            return entry

    def close(self) -> None:
        """A trial that is cut short after this leaves no verdict."""
        with self.lock:
            self._closed = True
