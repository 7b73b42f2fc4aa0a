"""A server's requests, from a table or from JSON lines."""

import csv
import gzip
import math
import os
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from fa4opt.core.errors import BadInput
from fa4opt.core.text import decode
from fa4opt.workloads.cells import number, whole
from fa4opt.workloads.requests import MAX_LENGTH

BLOCK_TOKENS = 512  # that each of a request's `hash_ids` stands for
MAX_LINES, MAX_BLOCKS = 5_000_000, 60_000_000
MAX_LINE, MAX_TITLE_LINES = 2**20, 50

# Names of columns, without case, spaces or punctuation.
_ARRIVAL = re.compile(r"(timestamp|time|arrival|arrivaltime|arrivedat)(s|sec|seconds|ms|us|ns)?")
_IN = re.compile(r"(num)?(context|input|prompt|prefill|request)(tokens|length|len)|tokensin")
_OUT = re.compile(
    r"(num)?(generated|output|completion|decode|response)(tokens|length|len)|tokensout"
)
_BLOCKS = re.compile(r"hashids")
_SUGGESTS_SHARING = re.compile(r"prefix|cache|hash")
_LINE_END = re.compile(r"\r\r?\n|\r(?=\r?[^\r\n]|\r\r)")
_EPOCH = datetime(1970, 1, 1)
_PER_SECOND = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NEEDED = (
    "Traffic needs each request's arrival and its tokens in and out, in columns such as TIMESTAMP, "
    "ContextTokens and GeneratedTokens, or timestamp, input_length and output_length."
)


@dataclass(frozen=True)
class Traffic:
    """A file of requests, and how the engine batches them."""

    file: Path
    max_batched_tokens: int = 8192  # as vLLM's server has it on an H100
    max_requests: int = 1024  # likewise
    step_ms: float = 8  # to read the weights once: those of 8B parameters, on an H100


BATCHING = ("max_batched_tokens", "max_requests", "step_ms")


class _Columns(NamedTuple):
    """By their names in the file."""

    arrival: str
    tokens_in: str
    tokens_out: str
    blocks: str | None
    others: tuple[str, ...]
    per_second: float | None  # units of an arrival, if its column says


class Requests:
    """In the file's order. Arrays keep a million of them in some tens of megabytes."""

    def __init__(self) -> None:
        self.arrivals, self.tokens_in, self.tokens_out = array("d"), array("i"), array("i")
        self.ignored: dict[str, None] = {}  # columns
        self.per_second = 1.0  # units of `arrivals`
        self._blocks, self._block_starts = array("q"), array("i", [0])
        self._dated: bool | None = None

    def __len__(self) -> int:
        return len(self.arrivals)

    def blocks(self, index: int) -> Sequence[int]:
        """The whole blocks of a prompt. Prompts that start with the same ones share a prefix."""
        start, end = self._block_starts[index : index + 2]
        return self._blocks[start : min(end, start + self.tokens_in[index] // BLOCK_TOKENS)]

    def add(self, columns: _Columns, row: dict[str, Any]) -> None:
        arrival, dated = _arrival(row[columns.arrival], columns.arrival)
        if self._dated is None:
            self._dated, self.per_second = dated, 1 if dated else _per_second(columns, arrival)
        elif dated != self._dated:
            raise BadInput(f"{columns.arrival} has both dates and plain numbers")
        self.arrivals.append(arrival)
        self.tokens_in.append(tokens := _tokens(row[columns.tokens_in], columns.tokens_in))
        self.tokens_out.append(_tokens(row[columns.tokens_out], columns.tokens_out))
        if columns.blocks and (blocks := row[columns.blocks]):
            self._add_blocks(_json(blocks) if isinstance(blocks, str) else blocks, tokens)
        self._block_starts.append(len(self._blocks))

    def _add_blocks(self, blocks: Any, tokens: int) -> None:
        try:
            self._blocks.fromlist(blocks)
        except (TypeError, OverflowError):
            if not isinstance(blocks, list) or not {*map(type, blocks)} <= {int, str}:
                raise BadInput("hash_ids is not a list of whole numbers") from None
            self._blocks.extend(map(hash, blocks))
        if len(blocks) > tokens // BLOCK_TOKENS + 1:
            raise BadInput(
                f"it has {len(blocks)} hash_ids for {tokens} tokens, and each must stand for "
                f"{BLOCK_TOKENS}"
            )
        if len(self._blocks) > MAX_BLOCKS:
            raise BadInput(f"the file is over the limit of {MAX_BLOCKS:,} hash_ids; give a part")


class _Lines:
    """A file's lines, and the number of the last one that was taken."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self.number = chunks, 0

    def __iter__(self) -> Iterator[str]:
        rest = ""
        for text in chain(decode(self._chunks, "replace"), "\n"):
            text = rest + text
            *lines, rest = (_LINE_END.sub("\n", text) if "\r" in text else text).split("\n")
            for line in lines:
                self.number += 1
                yield line
            if len(rest) > MAX_LINE:
                self.number += 1
                raise BadInput(f"it is over the limit for a line, {MAX_LINE:,} characters")
            if self.number > MAX_LINES:
                raise BadInput(f"the file is over the limit of {MAX_LINES:,} lines; give a part")


def read_traffic(path: Path, most: int | None = None) -> Requests:
    requests = Requests()
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            lines = _Lines(iter(partial(file.read, 2**16), b""))
            filled = (line for line in lines if line.strip(' \t,;|"') and line[0] != "#")
            first = next(filled, "")
            rows = _json_rows if first.lstrip().startswith(("{", "[")) else _table_rows
            for columns, row in islice(rows(chain([first], filled)), most) if first else ():
                requests.add(columns, row)
                if columns.others:
                    requests.ignored |= dict.fromkeys(columns.others[: 20 - len(requests.ignored)])
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"cannot read the traffic {path}: {cause}") from None
    except _NoHeader:
        raise BadInput(f"{path}, line 1: it has no header that is known. {_NEEDED}") from None
    except BadInput as error:
        raise BadInput(f"{path}, line {lines.number}: {error}") from None
    if not requests:
        raise BadInput(f"{path} holds no requests")
    return requests


def is_traffic(path: Path) -> bool:
    try:
        return os.path.isfile(path) and bool(read_traffic(path, most=1))  # noqa: PTH113 (never raises)
    except BadInput:
        return False


class _NoHeader(Exception):
    """No line at the top of a table names any column of traffic."""


Rows = Iterator[tuple[_Columns, dict[str, Any]]]


def _json_rows(lines: Iterator[str]) -> Rows:
    for line in lines:
        if line.lstrip().startswith("[") or not isinstance(row := _json(line), dict):
            raise BadInput("each line must be one request, as a JSON object")
        yield _columns(tuple(row)), row


def _json(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError as error:
        raise BadInput(f"it is not JSON: {str(error).replace('line 1 ', '')}") from None


def _table_rows(lines: Iterator[str]) -> Rows:
    header, separator = _header(lines)
    columns = _columns(tuple(header))
    for line in lines:
        cells = _cells(line, separator)
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise BadInput(f"it has {len(cells)} values, and the header has {len(header)}")
        if cells[: len(header)] != header:
            yield columns, dict(zip(header, cells, strict=False))


def _header(lines: Iterator[str]) -> tuple[list[str], str]:
    for line in islice(lines, MAX_TITLE_LINES):
        for separator in ",;\t|":
            cells = _cells(line, separator) if line.count('"') % 2 == 0 else []
            if any(known.fullmatch(_plain(cell)) for cell in cells for known in (_IN, _OUT)):
                while not cells[-1]:
                    cells.pop()
                return cells, separator
    raise _NoHeader


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    if line.count('"') % 2:
        raise BadInput('a quote (") opens here, and is not closed')
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise BadInput(str(error)) from None
    return [cell.strip() for cell in cells]


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> _Columns:
    found = []
    for known, what in ((_ARRIVAL, "arrival"), (_IN, "tokens in"), (_OUT, "tokens out")):
        named = [name for name in names if known.fullmatch(_plain(name))]
        if len(named) > 1:
            raise BadInput(f"both {named[0][:40]!r} and {named[1][:40]!r} give the {what}")
        if not named:
            raise BadInput(f"nothing gives the {what}. {_NEEDED}")
        found += named
    blocks = next((name for name in names if _BLOCKS.fullmatch(_plain(name))), None)
    others = tuple(name[:40] for name in names if name and name not in (*found, blocks))
    for name in filter(lambda name: _SUGGESTS_SHARING.search(name.lower()), others):
        raise BadInput(f"{name!r} is not read. Give shared prefixes as hash_ids, or remove it.")
    unit = _ARRIVAL.sub(r"\2", _plain(found[0]))
    return _Columns(found[0], found[1], found[2], blocks, others, _PER_SECOND.get(unit))


def _per_second(columns: _Columns, first: float) -> float:
    """A Unix time shows its unit by its size. Mooncake's names come with milliseconds."""
    if columns.per_second:
        return columns.per_second
    if first >= 1e9:
        return 1000.0 ** math.floor(math.log10(first / 1e9) / 3)
    is_mooncake = [*map(_plain, columns[:2])] == ["timestamp", "inputlength"]
    return 1000 if is_mooncake else 1


def _arrival(value: Any, name: str) -> tuple[float, bool]:
    """With whether it was a date."""
    if isinstance(value, str) and (value[4:5] in "-/" or ":" in value) and len(value) >= 10:
        try:
            moment = datetime.fromisoformat(value.replace("/", "-"))
            return (
                moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()
            ), True
        except ValueError:
            pass
    elif type(value) in (int, float, str):
        found = _decimal(value) if isinstance(value, str) else value
        if found is not None and 0 <= found < 1e20:
            return found, False
    raise BadInput(f"{name} is {str(value)[:40]!r}, not a time like 12.5 or 2024-01-31 18:15:46.68")


def _decimal(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,20}(\.[0-9]*)?", text) else number(text.lower())


def _tokens(value: Any, name: str) -> int:
    count = value
    if type(value) is not int:
        text = " ".join(str(value).split())
        count = int(text) if text.isdecimal() and len(text) < 20 else whole(text.lower())
    if count is None or not 0 <= count <= MAX_LENGTH:
        raise BadInput(
            f"{name} is {str(value)[:40]!r}, not a number of tokens up to {MAX_LENGTH:,}"
        )
    return count
