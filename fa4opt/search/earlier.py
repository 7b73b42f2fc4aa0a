"""What the runs beside this one have measured."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fa4opt.core.errors import Fa4optError
from fa4opt.core.paths import LEDGER
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.run import read_run

MOST_BYTES = 20 * 10**6  # of ledgers, from the newest


def earlier_histories(folder: Path) -> dict[str, list[ShapeHistory]]:
    """By kernel. They only guide the search, so a run that cannot be read is passed over."""
    ledgers = {}
    for path in folder.resolve().parent.glob(f"*/{LEDGER}"):
        with suppress(OSError):
            if path.is_file() and path.parent != folder.resolve():
                ledgers[path] = path.stat()
    found: defaultdict[str, list[ShapeHistory]] = defaultdict(list)
    room = MOST_BYTES
    for path in sorted(ledgers, key=lambda path: -ledgers[path].st_mtime):
        with suppress(Fa4optError, OSError):
            if ledgers[path].st_size <= room:
                room -= ledgers[path].st_size
                settings, entries = read_run(path.parent)
                measured = (each for each in entries if each.source == "measured")
                for history in histories_by_shape(measured).values():
                    found[history.baseline.kernel or settings.kernel].append(history)
    return found
