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
from fa4opt.core.stats import Comparison
from fa4opt.knobs import Config, Value
from fa4opt.trace.findings import Finding
from fa4opt.workloads import parse_workload
from fa4opt.workloads.gate import GateReport

Verdict = Literal["baseline", "accepted", "rejected"]
Reason = FailureReason | Literal["faster", "slower", "inconclusive", "same_binary"]

SEARCHERS = ("seed", "likely", "findings", "neighbour", "optuna")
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
    flops: float | None = None  # of a call, so that reading the ledger needs no family's code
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

    @property
    def call_flops(self) -> float:
        return parse_workload(self.shape).flops if self.flops is None else self.flops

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


def read_entries(path: Path) -> list[Entry]:
    """Takes no lock. It ignores a last line that is still being written, and warns of a damaged
    line and skips it."""
    return [entry for n, line in finished_lines(path) if (entry := entry_if_whole(line, path, n))]


def parse_line(line: bytes, path: Path, number: int) -> Entry:
    try:
        return Entry.parse(line, f"{path}, line {number},")
    except NewerFormat:
        raise
    except BadInput as error:
        raise BadInput(
            f"{error}. To go on with the run, mend or delete that line; no other entry is lost."
        ) from None


def entry_if_whole(line: bytes, path: Path, number: int) -> Entry | None:
    try:
        return parse_line(line, path, number)
    except NewerFormat:
        raise
    except BadInput as error:
        warn_once(str(error))
        return None


@cache
def warn_once(message: str) -> None:
    """One command may read a ledger several times."""
    logging.getLogger("fa4opt").warning("warning: %s", message)


def finished_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """With their numbers. The collector rests meanwhile: entries hold no cycles, and looking for
    some takes longer than parsing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace() and _is_finished(line):
                    yield number, line
    except OSError as error:
        raise BadInput(f"cannot read the ledger {path}: {error.strerror}") from None
    finally:
        if collecting:
            gc.enable()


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
        self.entries = [parse_line(line, path, number) for number, line in finished_lines(path)]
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
