"""`log`, which reads a run. It takes no lock, so it works while it goes on."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pydantic import Field

from fa4opt.commands import export
from fa4opt.core.outputs import require_outputs
from fa4opt.knobs import Config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory, histories_by_shape
from fa4opt.ledger.report import Report, make_report
from fa4opt.ledger.run import entries_in, read_run, require_settings

LONG_LOG = 1000  # entries; past this, an abridged log leaves out the older rejections

PageWriter = Callable[[Report, Sequence[Entry], Mapping[str, ShapeHistory], Path], None]


class Log(Report):
    entries: tuple[Entry, ...]
    parent_configs: dict[int, Config] = Field(exclude=True)  # by id, to say what an entry changed
    notes: tuple[str, ...] = Field(exclude=True)  # on what was written, and what was left out


def log(
    folder: Path,
    *,
    accepted: bool = False,
    last: int | None = None,
    abridge: bool = False,
    csv: Path | None = None,
    optuna: Path | None = None,
    patch: Path | None = None,
    page: tuple[Path, PageWriter] | None = None,
) -> Log:
    """A run's results and entries, and any exports of them.

    `abridge` leaves out the rejections that would flood a screen. `page` is a file with the
    function that draws the report into it, since drawing is not this layer's work.
    """
    written = [path for path in (patch, page and page[0], csv, optuna) if path]
    settings = require_settings(folder)
    require_outputs(*written)
    entries = read_run(folder)[1] if written else []  # only the exports need them all at once
    abridge = abridge and last is None
    lineage, newest = list[Entry](), deque[Entry](maxlen=LONG_LOG + 1 if abridge else last)

    def noted(entry: Entry) -> Entry:
        if entry.verdict != "rejected":
            lineage.append(entry)
        if entry.verdict != "rejected" or not (accepted or (abridge and written)):
            newest.append(entry)
        return entry

    stream = map(noted, entries if written else entries_in(folder))
    histories = histories_by_shape(stream, keep_trials=bool(written))
    report = make_report(folder, settings, histories.values())
    if patch:
        export.export_patch(folder, settings, entries, patch)
    if page:
        path, write_page = page
        write_page(report, entries, histories, path)
    if csv:
        export.export_csv(entries, csv)
    if optuna:
        export.export_studies(histories.values(), optuna)
    shown, notes = list(newest), [f"Wrote {path}." for path in written]
    if abridge and len(shown) > LONG_LOG:
        shown = shown[-LONG_LOG // 10 :]
        shown = [*(entry for entry in lineage if entry.id < shown[0].id), *shown]
        notes.append(f"Older rejections are left out; --last {shown[-1].id + 1} shows all.")
    configs = {entry.id: entry.config for entry in lineage}
    return Log(**dict(report), entries=tuple(shown), parent_configs=configs, notes=tuple(notes))
