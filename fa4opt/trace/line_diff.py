"""Which lines of source gained or lost instructions between two binaries of one kernel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from fa4opt.binary.inspection import RoleReport
from fa4opt.binary.listing import Line, Listing
from fa4opt.core.records import Record
from fa4opt.trace.executed import executed_by_role
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Trace
from fa4opt.trace.source import Part, RoleCode

LEAST = 0.5  # instructions; counts of branches differ a little from launch to launch
NAMED_OPCODES = 3
STATIC_RATES: dict[Part, float] = {"loop": 1, "outside": 0.1}


class LineChange(Record):
    """Counts are of the instructions that a traced iteration or tile ran, or that a build holds."""

    role: str
    part: Part
    file: str
    line: int  # in B's source, unless only A has it
    text: str
    edited: bool  # the two sources differ at this line
    instructions: tuple[float, float]
    opcodes: dict[str, float]  # how many more of each B has

    def describe(self) -> str:
        where = "in the loop" if self.part == "loop" else "outside the loop"
        before, after = (f"{count:,.0f}" for count in self.instructions)
        most = ", ".join(f"{n:+,.0f} {name}" for name, n in [*self.opcodes.items()][:NAMED_OPCODES])
        return f"{self.role}, {where}: {before} → {after}" + (f" ({most})" if most else "")


def by_place(changes: Sequence[LineChange]) -> list[list[LineChange]]:
    """Those of each line together, in the order of each line's first."""
    places = defaultdict(list)
    for each in changes:
        places[each.file, each.line].append(each)
    return list(places.values())


class _Part(NamedTuple):
    code: RoleCode
    counts: Mapping[int, float]  # by offset
    rate: float  # how often it runs, beside the other parts


class Side(NamedTuple):
    listing: Listing
    parts: dict[tuple[str, Part], _Part]


def built_side(listing: Listing, roles: Sequence[RoleReport]) -> Side:
    parts = {}
    for role in roles:
        code = RoleCode(listing, role)
        loop, whole = (
            {listing.waits[each.start] for each in stretches if each.start in listing.waits}.union(
                *map(code.anywhere, stretches)
            )
            for stretches in (role.main_loop, role.stretches)
        )
        for (part, rate), offsets in zip(STATIC_RATES.items(), (loop, whole - loop), strict=True):
            parts[role.name, part] = _Part(code, dict.fromkeys(offsets, 1), rate)
    return Side(listing, parts)


def traced_lines(a: Trace, b: Trace, *lanes: Sequence[Lane]) -> tuple[LineChange, ...]:
    """Given each trace's merged lanes. Empty unless both hold the code of one kernel."""
    if not a.listing or not b.listing or a.header.kernel != b.header.kernel:
        return ()
    sides, counted = [], a.listing.counted and b.listing.counted
    for trace, listing, own in zip((a, b), (a.listing, b.listing), lanes, strict=True):
        parts = {}
        for name, ran in executed_by_role(trace, own).items():
            for part, spans in ran.parts.items():
                counts: defaultdict[int, float] = defaultdict(float)
                for span in spans:
                    for at, passes in ran.code.passes(span.kind, counted).items():
                        counts[at] += passes * span.visits
                parts[name, part] = _Part(ran.code, counts, ran.rates[part])
        sides.append(Side(listing, parts))
    return changed_lines(*sides)


def changed_lines(a: Side, b: Side) -> tuple[LineChange, ...]:
    """Edited lines first, and then by the instructions that a launch gains or loses."""
    renamed, edited_a, edited_b = _aligned(a.listing, b.listing)
    ranked = []
    for role, part in (key for key in b.parts if key in a.parts):
        before = _by_line(a.listing, a.parts[role, part], edited_a, renamed)
        after = _by_line(b.listing, b.parts[role, part], edited_b, {})
        for key in (key for key in after | before if key[0].file):
            (line, only_a), old, new = key, before[key], after[key]
            more = {name: round(new[name] - old[name], 1) for name in new | old}
            more = {name: n for name, n in more.items() if abs(n) >= LEAST}
            counts = round(sum(old.values()), 1), round(sum(new.values()), 1)
            edited, size = line in (edited_a if only_a else edited_b), abs(counts[1] - counts[0])
            if size >= LEAST or (edited and max(counts) >= LEAST):
                change = LineChange(
                    role=role,
                    part=part,
                    file=line.file,
                    line=line.number,
                    text=line.text,
                    edited=edited,
                    instructions=counts,
                    opcodes=dict(sorted(more.items(), key=lambda item: -abs(item[1]))),
                )
                weight = max(size, LEAST) * b.parts[role, part].rate
                ranked.append(((not edited, -weight), change))
    return tuple(change for _, change in sorted(ranked, key=lambda each: each[0]))


def _by_line(
    listing: Listing, part: _Part, edited: set[Line], renamed: Mapping[Line, Line]
) -> defaultdict[tuple[Line, bool], defaultdict[str, float]]:
    """Opcodes by line, and by whether only A has that line. An edited call takes all beneath it."""
    found: defaultdict[tuple[Line, bool], defaultdict[str, float]] = defaultdict(
        lambda: defaultdict(float)
    )
    for at, count in part.counts.items():
        each = listing.instructions[at]
        stack = (listing.lines[index] for index in reversed(each.stack))
        line = next(filter(edited.__contains__, stack), None) or part.code.line_to_change(at)
        found[renamed.get(line, line), bool(renamed) and line not in renamed][each.name] += count
    return found


def _aligned(a: Listing, b: Listing) -> tuple[dict[Line, Line], set[Line], set[Line]]:
    """B's line for each of A's that it still has, and the lines of each that were edited.

    A listing holds only lines with code, so one that the other side lacks may merely have been
    compiled out. It counts as edited if the lines around it moved apart or together.
    """
    renamed: dict[Line, Line] = {}
    edited: tuple[set[Line], set[Line]] = set(), set()
    for files in _same_files(a, b):
        old, new = (
            {each.number: each for each in side.lines if each.file == file}
            for side, file in zip((a, b), files, strict=True)
        )
        pairs = [(0, 0), *_unchanged(old, new)]
        renamed |= {old[x]: new[y] for x, y in pairs[1:]}
        last = pairs[-1][0] + (beyond := max(*old, *new) + 1), pairs[-1][1] + beyond
        for (x, y), (next_x, next_y) in pairwise([*pairs, last]):
            gone = [line for number, line in sorted(old.items()) if x < number < next_x]
            come = [line for number, line in sorted(new.items()) if y < number < next_y]
            if next_x - x == next_y - y:
                gone = [line for line in gone if line.number - x + y in new]
                come = [new[line.number - x + y] for line in gone]
            renamed |= dict(zip(gone, come, strict=False))
            edited[0].update(gone)
            edited[1].update(come)
    return renamed, *edited


def _same_files(a: Listing, b: Listing) -> Iterator[tuple[str, str]]:
    """A file's name may hold its folder's on one side only, and a copy's folder has another."""
    mine, theirs = ({line.file for line in side.lines} for side in (a, b))
    yield from ((file, file) for file in mine & theirs)
    for file in mine - theirs:
        namesakes = [each for each in theirs - mine if PurePath(each).name == PurePath(file).name]
        if len(namesakes) == 1:
            yield file, namesakes[0]


def _unchanged(old: Mapping[int, Line], new: Mapping[int, Line]) -> Iterator[tuple[int, int]]:
    numbers = sorted(old), sorted(new)
    a, b = ([side[n].text or str(n) for n in sorted(side)] for side in (old, new))
    for x, y, size in SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
        yield from zip(numbers[0][x : x + size], numbers[1][y : y + size], strict=True)
