"""The lines of source that gained or lost instructions."""

from collections.abc import Sequence

from rich.text import Text

from fa4opt.render.text import Lines, heading, indented, text
from fa4opt.trace.line_diff import LineChange, by_place

SHOWN, TEXT_WIDTH = 3, 48


def draw_line_changes(changes: Sequence[LineChange], counted: str) -> Lines:
    places = by_place(changes)
    lines: Lines = [heading("Instructions by line", counted)] if places else []
    for first, *others in places[:SHOWN]:
        source = text(f"  {'edited: ' if first.edited else ''}{first.text}", "dim")
        source.truncate(TEXT_WIDTH, overflow="ellipsis")
        lines.append(Text.assemble(text(f"{first.file}:{first.line}", "cyan"), source))
        lines.append(indented(text("; ".join(each.describe() for each in (first, *others[:1])))))
    return lines
