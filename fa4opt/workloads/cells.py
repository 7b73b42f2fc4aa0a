"""A row of a table, and the ways in which people and programs write its values."""

import re
from decimal import Decimal

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.core.errors import BadInput
from fa4opt.workloads.columns import Column

YES = ("true", "yes", "y", "t", "1", "1.0", "1,0", "on", "x", "wahr", "vrai")
NO = ("false", "no", "n", "f", "0", "0.0", "0,0", "off", "none", "null", "falsch", "faux")
_MISSING = ("", "nan", "n/a", "na", "-")
# In these columns, a value that is marked as missing is a mistake, and does not mean the default.
_NEVER_MISSING = {"batch", "seqlen", "seqlen_q", "seqlen_k", "heads", "kv_heads", "head_dim"}
_NEVER_MISSING |= {"hidden_size", "calls"}

_DTYPES = {word: each.name for each in SIXTEEN_BIT for word in (each.name, each.torch, *each.also)}
_FP8 = re.compile(r"(fp8|float8|f8)?_?(e4m3(fn)?)?")
_OTHER_DTYPE = re.compile(r"(mx|nv)?(fp|f|float|tf|u?int)(4|6|8|32|64)\w*|float|double|e5m2")
# Thousands may be set apart, but not by a point: 8.192 could as well be a fraction.
_WHOLE = re.compile(r"([0-9]{1,3}(?:[, '_’][0-9]{3})+|[0-9]+)(?:[.,]0{1,2})? ?(k?)")
# As NumPy saves a number. A spreadsheet's 8.19E+03, with two decimals, may have been rounded.
_EXPONENT = re.compile(r"[1-9](\.[0-9]|\.[0-9]{3,20})?e\+0[0-9]")
_NUMBERS = {  # by the decimal mark
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])([1-9][0-9]{{0,2}}([{other} '_’][0-9]{{3}}){{1,6}}|[0-9]{{0,20}})"
        rf"([{mark}][0-9]{{0,25}})?(e[-+]?[0-9]{{1,2}})?"
    )
    for mark, other in (".,", ",.")
}


class Row:
    """The cells that are not blank, by the meanings of their columns."""

    def __init__(self, columns: list[Column], cells: list[str]) -> None:
        self.unknown: dict[Column, str] = {}
        self._cells: dict[str, list[tuple[str, str]]] = {}
        for column, cell in zip(columns, cells, strict=False):
            if not cell or (cell.lower() in _MISSING and column.meaning not in _NEVER_MISSING):
                continue
            if column.meaning:
                self._cells.setdefault(column.meaning, []).append((column.name, cell))
            else:
                self.unknown[column] = cell.lower()

    def __contains__(self, meaning: str) -> bool:
        return meaning in self._cells

    def heading(self, meaning: str) -> str:
        """The column's name in the file."""
        return self._cells[meaning][0][0]

    def verbatim(self, meaning: str) -> str:
        return self._cells[meaning][0][1] if meaning in self else ""

    def text(self, meaning: str) -> str:
        cell = self.verbatim(meaning).lower()
        for name, other in self._cells.get(meaning, ()):
            if other.lower() != cell:
                raise BadInput(
                    f"the columns {self.heading(meaning)!r} and {name!r} mean the same, "
                    "and their values differ"
                )
        return cell

    def quoted(self, meaning: str) -> str:
        return f"{self.heading(meaning)} is {self.text(meaning)[:40]!r}"

    def is_on(self, meaning: str) -> bool:
        return not is_off(self.text(meaning))

    def flag(self, meaning: str) -> bool:
        if self.is_on(meaning) and self.text(meaning) not in YES:
            raise BadInput(f"{self.quoted(meaning)}, not true or false")
        return self.is_on(meaning)

    def whole(self, meaning: str) -> int:
        if (value := whole(self.text(meaning))) is None:
            raise BadInput(f"{self.quoted(meaning)}, not a whole number")
        return value

    def number(self, meaning: str) -> float:
        if (value := number(self.text(meaning))) is None:
            raise BadInput(f"{self.quoted(meaning)}, not a plain number such as 2.5")
        return value

    def dtype(self, meaning: str) -> str:
        """bf16, fp16 or fp8, or else the name of a type that no workload has."""
        first = re.split(r"[,)\]]", self.text(meaning))[0].strip("(['\" ")
        if dtype := dtype_named(first):
            return dtype
        raise BadInput(f"{self.quoted(meaning)}, not bf16 or fp16")


def dtype_named(name: str) -> str | None:
    name = name.lower().removeprefix("torch.").removeprefix("c10::")
    if name and _FP8.fullmatch(name):
        return "fp8"
    return _DTYPES.get(name) or (name if _OTHER_DTYPE.fullmatch(name) else None)


def is_off(cell: str) -> bool:
    return cell in (*_MISSING, *NO, "disabled") or number(cell) in (0, -1)


def whole(cell: str) -> int | None:
    if exact := _EXPONENT.fullmatch(cell):
        cell = f"{Decimal(exact[0]).normalize():f}"
    if len(cell) > 30 or not (match := _WHOLE.fullmatch(cell)):
        return None
    return int(re.sub("[^0-9]", "", match[1])) * (1024 if match[2] else 1)


def number(cell: str) -> float | None:
    """None also for what could be a fraction or thousands, as 2,500 could."""
    point, comma = _number(cell, "."), _number(cell, ",")
    if point is None:
        return comma
    return None if "," in cell and comma is not None else point


def numbers(cells: list[str], separator: str) -> list[float | None]:
    """A column, whose cells show each other which mark is the decimal one."""
    point, comma = ([_number(cell, mark) for cell in cells] for mark in ".,")
    if None in point:
        return [*map(number, cells)] if None in comma else comma
    doubtful = [cell for cell, a, b in zip(cells, point, comma, strict=True) if a != b]
    if None in comma or not doubtful or separator == ",":
        return point
    if len(doubtful) == len(cells):  # all have three digits after the mark
        return comma if "," in doubtful[0] else point
    if separator != ";" and not any("," in cell for cell in doubtful):
        return point
    raise BadInput(f"{doubtful[0]} could be a fraction or thousands; write it without the mark")


def _number(cell: str, mark: str) -> float | None:
    digits = cell.removesuffix("%").rstrip()
    if not _NUMBERS[mark].fullmatch(digits):
        return None
    value = float(re.sub(f"[^-+e0-9{mark}]", "", digits).replace(",", "."))
    return value / 100 if cell.endswith("%") else value
