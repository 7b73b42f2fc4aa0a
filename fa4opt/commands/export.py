"""Takes a run's result home."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.paths import PATCHES
from fa4opt.core.records import replacing
from fa4opt.judge.patches.sources import Sources
from fa4opt.knobs import Value, spell
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import current_patches
from fa4opt.ledger.run import Settings, kernel_of

_FIELDS = ["id", "parent", "time", "shape", "stage", "proposer", "verdict", "reason", "why"]
_FIELDS += ["detail", "patch", "identity", "source", "card"]
_TIMING = ("ms", "gain_pct", "low_pct", "high_pct")


def export_patch(folder: Path, settings: Settings, entries: Sequence[Entry], path: Path) -> None:
    """All accepted patches as one diff against the installed kernel."""
    if not (stack := current_patches(entries)):
        raise BadInput(f"{folder} has no accepted patch to export")
    try:
        diff = Sources(folder, kernel_of(settings, entries)).diff(stack)
    except KernelFailed as error:
        raise BadInput(
            f"the run's patches no longer apply to the installed kernel: {error}. "
            f"They are in {folder / PATCHES}, in this order: {' '.join(stack)}"
        ) from None
    with replacing(path) as draft:
        draft.write_text(diff, encoding="utf-8")


def export_csv(entries: Sequence[Entry], path: Path) -> None:
    knobs = list(dict.fromkeys(name for entry in entries for name in entry.config))
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_inert, [*_FIELDS, *_TIMING, *knobs, "error"]))
        for entry in entries:
            cells = [getattr(entry, name) for name in _FIELDS]
            cells += [entry.timing and getattr(entry.timing, name) for name in _TIMING]
            cells += [entry.config.get(name) for name in knobs]
            writer.writerow(map(_inert, [*cells, entry.error]))


def _inert(cell: Value | None) -> Value | None:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    if isinstance(cell, str):
        return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
    return spell(cell) if isinstance(cell, bool) else cell
