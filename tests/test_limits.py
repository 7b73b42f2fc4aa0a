"""Small files that expand or nest without end are refused before the memory is spent."""

import gzip
import io
import json
import random
import re
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fa4opt.core.errors import BadInput
from fa4opt.core.records import read_text
from fa4opt.trace.file import load_trace
from fa4opt.trace.model import COLUMNS
from fa4opt.workloads import events
from fa4opt.workloads.lists import read_mix
from tests.conftest import RELEASED, ROOT

TRACE = ROOT / "traces" / "faults" / "no-overlap.fa4trace"
NOISE = random.Random(0).randbytes(2**19).hex().encode()  # 1 MiB that gzip can only halve


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@contextmanager
def refused_cheaply(cause):
    start, before = time.process_time(), peak_megabytes()
    with pytest.raises(BadInput, match=cause):
        yield
    assert peak_megabytes() - before < 200
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("start", "repeated", "cause"),
    [
        (b'{"traceEvents":', b"[" * 5000 + NOISE, "nests too deep"),
        (b"[", b"[" * 5000 + NOISE, "nests too deep"),
        (b'{"other":', b'{"a]}":' * 10_000, "expands more than 300 times"),
        (b'{"traceEvents":[{"name":"', b"a" * 2**20, "expands more than 300 times"),
        (b'{"traceEvents":[{"args":[', b"0," * 2**19, "expands more than 300 times"),
        (b'{"traceEvents":[', b"{}," * 2**18, "expands more than 300 times"),
        (b'{"traceEvents":[{"name":"', NOISE, "more than 4 MiB"),
        (b'{"other":[', b'"%s",' % NOISE, "no traceEvents"),
    ],
    ids=range(8),
)
def test_a_profile_past_a_limit_is_refused_cheaply(tmp_path, start, repeated, cause):
    packed = gzip.compress(repeated)
    copies = min(2000, 8_000_000 // len(packed))
    (path := tmp_path / "a.json.gz").write_bytes(gzip.compress(start) + packed * copies)
    with refused_cheaply(cause):
        read_mix([], [path])


def test_a_profile_just_within_the_limits_is_read(tmp_path):
    event = {"name": NOISE.decode() * 3, "args": json.loads("[" * 97 + "]" * 97)}
    (path := tmp_path / "a.json").write_text(json.dumps({"traceEvents": [event] * 7}))
    assert list(events.read_events(path)) == [event] * 7


def trace_with(path, members, launches=1, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(TRACE) as old, zipfile.ZipFile(path, "w", method) as new:
        for folder in ["", *(f"launch-{n}/" for n in range(2, launches + 1))]:
            for name in ("header.json", *(f"{table}.parquet" for table in COLUMNS)):
                new.writestr(folder + name, members.get(name) or old.read(name))
    return path


def parquet(column, groups=1):
    table, file = pa.table(dict.fromkeys(COLUMNS["events"], column)), io.BytesIO()
    with pq.ParquetWriter(file, table.schema, compression="zstd") as writer:
        for _ in range(groups):
            writer.write_table(table)
    return {"events.parquet": file.getvalue()}


def test_a_trace_is_refused_from_the_rows_of_all_its_launches(tmp_path, monkeypatch):
    path = trace_with(tmp_path / "a", parquet(np.zeros(500_000, np.int64), groups=2), launches=40)
    assert path.stat().st_size < 2e6
    monkeypatch.delattr(pq.ParquetFile, "read")
    with refused_cheaply(r"expands to 40,\d{3},\d{3} rows; the limit is 12,000,000"):
        load_trace(path)


def test_a_trace_is_refused_for_what_its_members_could_expand_to(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="bytes of headers; the limit is 16,777,216"):
        load_trace(trace_with(tmp_path / "a", {"header.json": b" " * 2**20}, launches=17))
    with pytest.raises(BadInput, match="other than deflate"):
        load_trace(trace_with(tmp_path / "b", {}, method=zipfile.ZIP_BZIP2))
    with pytest.raises(BadInput, match=r"events\.cta is not a column of integers"):
        load_trace(trace_with(tmp_path / "c", parquet(pa.array(["text"]))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_text_reads_the_same_in_each_unicode_encoding(tmp_path, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    (path := tmp_path / "a").write_bytes(f'{mark}[{{"name": "µs"}}]\r\n'.encode(encoding))
    assert read_text(path, "file", 100) == '[{"name": "µs"}]\r\n'
    assert list(events.read_events(path)) == [{"name": "µs"}]


def test_a_large_file_may_hold_more_rows_than_a_small_one(monkeypatch):
    monkeypatch.setattr("fa4opt.trace.file.MAX_ROWS", 1000)
    assert len(load_trace(RELEASED / "b8s8192.fa4trace").events["cta"]) > 1000
