"""Building blocks. Nothing here parses markup, so users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fa4opt.core.stats import Comparison

MIN_WIDTH = 80
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Lines = list[RenderableType]


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    made.width = max(made.width, MIN_WIDTH)  # a narrower table would cut digits off its numbers
    return made


def printable(value: object) -> str:
    return _CONTROL.sub("\ufffd", str(value))


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style=style)


def verbatim(value: object) -> Group:
    """Never wrapped, so that it can be copied. A bare Text is wrapped whatever it says."""
    return Group(Text(printable(value).rstrip("\n"), no_wrap=True, overflow="ignore"))


def heading(title: str, note: str = "") -> Text:
    return Text.assemble(text(title, "bold"), text(f"  {note}" if note else "", "dim"))


def warning(message: str) -> Text:
    return text(f"! {message}", "bold yellow")


def indented(content: RenderableType, by: int = 3) -> Padding:
    return Padding(content, (0, 0, 0, by), expand=False)


def recorded_banner(device: str) -> Text:
    return text(f" RECORDED on an {device}, not measured on this machine ", "bold reverse")


def device_line(device: str, source: str) -> Text:
    return recorded_banner(device) if source == "recorded" else text(device, "dim")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Table:
    """`align` has a letter a column: `l`eft, `r`ight, a whole `n`umber, or left and `w`rapped."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for header, how in zip(headers, align, strict=True):
        justify = "right" if how in "rn" else "left"
        made.add_column(text(header), justify=justify, no_wrap=how != "w", overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        cells = (f"{c:,.0f}" if how == "n" else c for c, how in zip(row, align, strict=False))
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in cells))
    return made


def duration(ms: float) -> str:
    return f"{ms:.3f} ms" if ms >= 1 else f"{1000 * ms:.1f} µs"


def energy(joules: float) -> str:
    return f"{joules:.3g} J" if joules >= 1 else f"{1000 * joules:.3g} mJ"


def gain(timing: "Comparison") -> str:
    return f"{timing.gain_pct:+.2f}% ({timing.low_pct:+.2f} to {timing.high_pct:+.2f})"
