"""Charges the instructions of a variant's functions to the lines that its author wrote."""

from pathlib import PurePath
from typing import Any

from fa4opt.binary.listing import Line, Listing
from fa4opt.variants.program import NODES_FILE
from fa4opt.variants.store import file_of, has_file


def with_variant_lines(listing: Listing, workload: Any) -> Listing:
    """Such a line stands for the whole stack of calls, so that every view gives it a row."""
    if not has_file(name := getattr(workload, "variant", "")):
        return listing
    origins, lines, own = file_of(name).origins, list(listing.lines), dict[int, int]()
    for index, line in enumerate(listing.lines):
        if line.file == NODES_FILE and (origin := origins[line.number - 1]):
            lines[index] = Line(file=PurePath(origin[0]).name, number=origin[1], text=origin[2])
            own[index] = lines.index(lines[index])
    instructions = {
        at: each.but(stack=tuple(own[n] for n in each.stack if n in own)[-1:] or each.stack)
        for at, each in listing.instructions.items()
    }
    return listing.but(lines=tuple(lines), instructions=instructions)
