"""The `.fa4trace` file: a zip of `header.json` and one Parquet file a table.

Later launches have the same in `launch-2/` and so on. The other stages of a call have all of that
in `stage-2/` and so on. A stage's instructions and source lines are in its `listing.json`.
"""

import io
import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fa4opt.binary.listing import Listing
from fa4opt.binary.program import ENTRY, EXIT
from fa4opt.core.errors import BadInput
from fa4opt.core.records import replacing
from fa4opt.trace.model import COLUMNS, Header, Trace
from fa4opt.trace.tables import Table, run_starts

SUFFIX = ".fa4trace"
HEADER, LISTING = "header.json", "listing.json"
# The limits are for all launches together. A recording keeps 250,000 events, in about 1 MiB.
MAX_HEADER_BYTES = 16 * 2**20
MAX_TABLE_BYTES = 256 * 2**20
MAX_EVENTS = 20_000_000  # that a recording may ask for
MAX_ROWS = 12_000_000  # in a file of any size
ROWS_PER_BYTE = 2  # a larger file may have more; real events take over a byte each


def save_trace(trace: Trace, path: Path) -> None:
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for number, stage in enumerate((trace, *trace.others)):
            for index, launch in enumerate(stage.launches):
                _write_launch(archive, _folder(number, "stage") + _folder(index), launch)


def _write_launch(archive: zipfile.ZipFile, folder: str, launch: Trace) -> None:
    for name, record in ((HEADER, launch.header), (LISTING, launch.listing)):
        if record:
            archive.writestr(folder + name, record.model_dump_json(), zipfile.ZIP_DEFLATED)
    rising = ("cta", "start", "start_ns", "end_ns")
    for name, columns in COLUMNS.items():
        pq.write_table(
            pa.table(getattr(launch, name)).select(columns),
            encoded := io.BytesIO(),
            compression="zstd",
            use_dictionary=[each for each in columns if each not in rising],
            column_encoding={each: "DELTA_BINARY_PACKED" for each in columns if each in rising},
        )
        archive.writestr(f"{folder}{name}.parquet", encoded.getvalue())


def _folder(index: int, kind: str = "launch") -> str:
    return f"{kind}-{index + 1}/" if index else ""


def load_header(path: Path) -> Header:
    with _opened(path) as archive:
        return Header.parse(_member(archive, HEADER), path)


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Read a saved trace. Raises `ValueError`, with the cause, for anything that is not one."""
    path = Path(path)
    with _opened(path) as archive:
        _require_few_rows(archive, path)
        headers = [name for name in archive.namelist() if name.endswith(HEADER)]
        counts = Counter(
            name.partition("/")[0] if name.startswith("stage-") else "" for name in headers
        )
        main, *others = (
            _read_stage(archive, path, folder, counts[folder.rstrip("/")])
            for folder in (_folder(number, "stage") for number in range(len(counts)))
        )
    return replace(main, others=tuple(others))


def _read_stage(archive: zipfile.ZipFile, path: Path, folder: str, launches: int) -> Trace:
    first, *later = (_read_launch(archive, path, folder + _folder(n)) for n in range(launches))
    if any(launch.header.program != first.header.program for launch in later):
        raise ValueError("its launches are of different kernels")
    listed = folder + LISTING in archive.namelist()
    listing = Listing.parse(_member(archive, folder + LISTING), path) if listed else None
    return replace(first, later=tuple(later), listing=listing)


def _read_launch(archive: zipfile.ZipFile, path: Path, folder: str) -> Trace:
    header = Header.parse(_member(archive, folder + HEADER), path)
    ctas, tiles, events = (_read_table(archive, folder, name) for name in COLUMNS)
    _check(trace := Trace(header, ctas, tiles, events))
    return trace


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read the trace {path}: {error.strerror}") from None
    with file:
        if file.read(2) != b"PK":
            raise BadInput(f"{path} is not an fa4opt trace; `fa4opt trace` writes {SUFFIX} files")
        try:
            with zipfile.ZipFile(file) as archive:
                if HEADER not in archive.namelist():
                    raise BadInput(f"{path} is not an fa4opt trace: it has no {HEADER}")
                _require_few_bytes(archive, path)
                yield archive
        except BadInput:
            raise
        except Exception as error:  # zipfile, zlib and pyarrow raise many kinds on damaged input
            raise BadInput(f"the trace {path} is truncated or damaged: {error}") from None


def _require_few_bytes(archive: zipfile.ZipFile, path: Path) -> None:
    members = archive.infolist()
    headers = sum(each.file_size for each in members if each.filename.endswith(".json"))
    tables = sum(each.file_size for each in members) - headers
    _require_within(path, "bytes of headers", headers, MAX_HEADER_BYTES)
    _require_within(path, "bytes of tables", tables, MAX_TABLE_BYTES)
    # With other methods, zipfile expands a member whole, whatever size the archive claims.
    if {each.compress_type for each in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError("it is zipped by a method other than deflate")


def _require_few_rows(archive: zipfile.ZipFile, path: Path) -> None:
    """Parquet can hold millions of rows in a few bytes, so add up its metadata before reading."""
    rows = size = 0
    for name in archive.namelist():
        if name.endswith(".parquet"):
            metadata = _parquet(archive, name).metadata
            for group in map(metadata.row_group, range(metadata.num_row_groups)):
                columns = [*map(group.column, range(group.num_columns))]
                rows += max(0, group.num_rows, *(each.num_values for each in columns))
                size += sum(abs(each.total_uncompressed_size) for each in columns)
    stored = sum(each.compress_size for each in archive.infolist())
    _require_within(path, "rows", rows, max(MAX_ROWS, min(ROWS_PER_BYTE * stored, 3 * MAX_EVENTS)))
    _require_within(path, "bytes of tables", size, MAX_TABLE_BYTES)


def _require_within(path: Path, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise BadInput(f"the trace {path} expands to {count:,} {what}; the limit is {limit:,}")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """No more is expanded than the size that the archive claims."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _parquet(archive: zipfile.ZipFile, name: str) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(_member(archive, name)))


def _read_table(archive: zipfile.ZipFile, folder: str, name: str) -> Table:
    file = _parquet(archive, f"{folder}{name}.parquet")
    table = {}
    for column in COLUMNS[name]:
        if file.schema_arrow.field(column).type != pa.int64():
            raise ValueError(f"{name}.{column} is not a column of integers")
        # The buffer is read directly: pyarrow's own conversion would import pandas.
        parts = file.read([column], use_threads=False).column(column)
        values = parts.chunk(0) if parts.num_chunks == 1 else parts.combine_chunks()
        if values.null_count:
            raise ValueError(f"{name}.{column} has gaps")
        data = values.buffers()[1] or b""
        table[column] = np.frombuffer(data, np.int64, len(values), 8 * values.offset)
    return table


def _check(trace: Trace) -> None:
    """What the analysis relies on."""
    header, ctas, events = trace.header, trace.ctas, trace.events
    sites, count = header.program.sites, len(ctas["cta"])
    if not count or not len(events["cta"]):
        raise ValueError("it has no events. Record it again")
    if any(len(c) and c.min() < 0 for t in (ctas, trace.tiles, events) for c in t.values()):
        raise ValueError("it has negative times or indices")
    if ((ctas["cta"] != np.arange(count)) | (ctas["end_ns"] < ctas["start_ns"])).any():
        raise ValueError("its CTAs are out of order")
    if max(table["cta"].max(initial=0) for table in (events, trace.tiles)) >= count:
        raise ValueError("it mentions CTAs that it does not list")
    if not all(0 <= role < len(header.program.roles) for role in header.lanes.values()):
        raise ValueError("its warps have unknown roles")
    if not set(header.probed) <= sites.keys():
        raise ValueError("its probes are at unknown sites")
    if not np.isin(events["site"], [ENTRY, EXIT, *sites]).all():
        raise ValueError("its events are at unknown sites")
    if not np.isin(events["warp"], list(header.lanes)).all():
        raise ValueError("its events are from unknown warps")
    if not np.array_equal(run_starts(events["cta"], events["warp"]), events["site"] == ENTRY):
        raise ValueError("its events are out of order")
