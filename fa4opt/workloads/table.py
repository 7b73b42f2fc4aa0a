"""Shapes in a text file: one a line, or a table as a spreadsheet or a benchmark saves it."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.core.records import read_text
from fa4opt.workloads.cells import Row, numbers, whole
from fa4opt.workloads.columns import LABELS, meanings_of, read_header
from fa4opt.workloads.families import parse_workload
from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.mix import Call, Foreign, Mix, RequestBudget
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.rows import Reading, is_other_work

MAX_BYTES, MAX_LINES = 64 * 2**20, 1_000_000  # serving simulators write tables of some MiB
MAX_TITLE_LINES = 50
MAX_COLUMNS = 1000
MAX_REQUESTS = 500_000  # in all of a file's batches together
_LISTED = 12  # names or line numbers in one note
_SELDOM_BLANK = ("heads", "kv_heads", "head_dim", "causal", "dtype")
_COMMENT = re.compile(r"(^|\s)#(\s|$)")
_MICROSECONDS = {"total_us": 1, "time_us": 1, "time_ms": 1000}


def read_table(path: Path) -> Mix:
    # Names and numbers are ASCII, so a title in some 8-bit encoding does no harm.
    return parse_table(read_text(path, "file of shapes", MAX_BYTES, "replace"), path)


def parse_table(text: str, where: object) -> Mix:
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise BadInput(f"{where} is over the limit for a file of shapes, {MAX_LINES:,} lines")
    lines, mix, line = text.splitlines(), Mix(), 1
    try:
        if found := _find_header(lines):
            start, separator = found
            records = _records(lines[start:], separator)
            line, cells, _ = start + 1, *next(records)[1:]
            table = _Table([cell.lower() for cell in cells], separator)
            for offset, cells, closed in records:
                line = start + offset + 1
                table.add(line, cells, closed)
        else:
            budget = RequestBudget(MAX_REQUESTS)
            for line, content in enumerate(lines, 1):  # noqa: B007 (an error names the line)
                for word in re.split(r"[,;\t|]", content.partition("#")[0]):
                    if word := word.strip().strip("\"'"):
                        workload, name = read_word(word)
                        budget.spend(workload)
                        mix.add(workload, name=name)
    except BadInput as error:
        garbled = not found and re.search("[\0\ufffd]", lines[line - 1])
        cause = "it is not UTF-8 or UTF-16 text; save a spreadsheet as CSV" if garbled else error
        if not (found or garbled or mix.calls):
            cause = f"{cause} A table needs a column named batch, requests or shape."
        raise BadInput(f"{where}, line {line}: {cause}") from None
    if found:
        mix = table.mix(where)
    if not mix.calls:
        raise BadInput(" ".join([f"{where} holds no shapes.", *mix.notes]))
    return mix


def read_word(text: str) -> tuple[Workload, str | None]:
    """A workload, and the text as its name if it is that of a suite's row."""
    workload, word = parse_workload(text), text.strip().lower()
    return workload, word if isinstance(workload, Batch) and word[:1].isalpha() else None


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str], bool]]:
    """Each record's first line from 0, its cells, and whether its quotes were all closed."""
    kept = [_without_comment(line) for line in lines]
    kept = [(line.strip() if separator == " " else line) + "\n" for line in kept]
    # An open quote swallows the extra line at the end, and so gives itself away.
    reader = csv.reader([*kept, "\n"], delimiter=separator, skipinitialspace=True)
    while (first := reader.line_num) < len(kept):
        try:
            cells = next(reader)
        except csv.Error:  # a cell has run past the reader's limit of 128 KiB
            yield first, [], False
            return
        closed = reader.line_num <= len(kept)
        yield first, [cell.strip() for cell in cells], closed


def _without_comment(line: str) -> str:
    """A spreadsheet's #VALUE! is an error, and no comment."""
    comment = _COMMENT.search(line, line.rfind('"') + 1) if "#" in line else None
    return line[: comment.start()] if comment else line


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The first line that names a batch and another column, or whole shapes; and its separator."""
    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        best: dict[str, int] = {}
        for separator in ",;\t| ":
            cells = [cell.lower() for cell in next(_records([line], separator))[1] if cell]
            known = [meaning for meaning in meanings_of(cells[:MAX_COLUMNS]) if meaning]
            wordy = separator == " " and len(known) < len(cells)  # a sentence, not a header
            sized = "batch" in known and len(known) > 1
            if not wordy and (sized or "shape" in known or "requests" in known):
                best[separator] = len(known)
        if best:
            return index, max(best, key=best.__getitem__)
    return None


class _Table:
    """Gathers the rows' calls, and what the user should be told about how they were read."""

    def __init__(self, header: list[str], separator: str) -> None:
        while header and not header[-1]:
            header = header[:-1]
        if len(header) > MAX_COLUMNS:
            raise BadInput(f"a table has at most {MAX_COLUMNS} columns, not {len(header)}")
        self._header, self._separator = header, separator
        self._columns = read_header(header)
        self._deciding = {
            index: column
            for index, column in enumerate(self._columns)
            if column.meaning and column.meaning not in LABELS
        }
        self._mix, self._budget = Mix(), RequestBudget(MAX_REQUESTS)
        self._times: list[tuple[int, Call, int, str]] = []  # line, call, microseconds a unit, cell
        self._blank: defaultdict[str, list[int]] = defaultdict(list)  # lines, by meaning
        self._filled: dict[str, str] = {}  # the column's name, by meaning
        self._ignored: dict[str, None] = {}
        self._other_work: Counter[str] = Counter()

    def add(self, line: int, cells: list[str], closed: bool) -> None:
        if not closed or any(map(self._holds_a_row, cells)):
            raise BadInput('a quote (") opens here, and is not closed before the next row')
        cells = [" ".join(cell.split()) for cell in cells]
        if not self._is_data(cells):
            return
        if any(cells[len(self._header) :]) or len(cells) <= max(self._deciding, default=0):
            raise BadInput(f"it has {len(cells)} values, and the header has {len(self._header)}")
        row = Row(self._columns, cells)
        if is_other_work(row) and "seqlen_k" in [column.meaning for column in self._columns]:
            self._other_work[row.verbatim("operator")] += 1
            return
        reading = Reading(row)
        calls = reading.calls()
        self._budget.spend(reading.workload)
        self._mix.notes += [note for note in reading.notes if note not in self._mix.notes]
        self._mix.estimated.update(calls if reading.estimated else ())
        if times := row.whole("calls") if "calls" in row else 1:
            for call in calls:
                self._mix.add(call, times, name=row.verbatim("name")[:100])
            self._note_time(line, row, calls, times)
            self._note_cells(line, row, supported=not isinstance(calls[0], Foreign))

    def mix(self, where: object) -> Mix:
        mix = self._mix
        try:
            times = numbers([cell for *_, cell in self._times], self._separator)
        except BadInput as error:
            raise BadInput(f"{where}: the time {error}") from None
        timed = [*zip(self._times, (max(0, time or 0) for time in times), strict=True)]
        if not (untimed := [line for (line, *_), time in timed if not time]):
            for (_, call, unit, _), time in timed:
                mix.gpu_us[call] += time * unit
        elif len(untimed) < len(timed):
            mix.notes.append(f"The times are not used: there is none on {_lines(untimed)}.")
        if blank := {name: self._blank[m] for m, name in self._filled.items() if self._blank[m]}:
            lines = sorted({line for each in blank.values() for line in each})
            mix.notes.append(
                f"Blank cells take their defaults: {_listed([*blank])}, on {_lines(lines)}. "
                "If they were merged with the cells above, fill them in."
            )
        if self._other_work:
            mix.notes.append(
                f"Rows that are not attention were left out ({self._other_work.total():,}): "
                f"{_listed([*self._other_work])}."
            )
        if self._ignored:
            mix.notes.append(f"These columns were ignored: {', '.join(self._ignored)}.")
        return mix

    def _holds_a_row(self, cell: str) -> bool:
        """Two stray quotes make one cell of all the rows between them."""
        inside = (line.split(self._separator) for line in cell.split("\n") if "\n" in cell)
        return self._separator != " " and any(
            len(values) >= len(self._header) > 1 and any(whole(each.strip()) for each in values)
            for values in inside
        )

    def _is_data(self, cells: list[str]) -> bool:
        """Not blank, a rule, a Markdown fence, the header again or a sum."""
        first = next((cell.lower() for cell in cells if cell.strip("-:=` ")), "")
        again = [cell.lower() for cell in cells[: len(self._header)]] == self._header
        return bool(first) and not again and first.rstrip(":") not in ("total", "totals", "sum")

    def _note_time(self, line: int, row: Row, calls: list[Call], times: int) -> None:
        unit = next((each for each in _MICROSECONDS if each in row), "total_us")
        cell = row.verbatim(unit).lower() if len(calls) == 1 else ""
        count = 1 if unit == "total_us" else times
        self._times.append((line, calls[0], _MICROSECONDS[unit] * count, cell))

    def _note_cells(self, line: int, row: Row, supported: bool) -> None:
        self._ignored |= {each.name: None for each in row.unknown if each.name}
        if not supported or "Input type" in row:  # TraceLens merges no cells
            return
        for meaning in dict.fromkeys(str(column.meaning) for column in self._deciding.values()):
            if meaning in row:
                self._filled.setdefault(meaning, row.heading(meaning))
            elif meaning in self._filled or meaning in _SELDOM_BLANK:
                self._blank[meaning].append(line)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def _lines(numbers: list[int]) -> str:
    return f"line{'s' if len(numbers) > 1 else ''} {_listed([*map(str, numbers)])}"
