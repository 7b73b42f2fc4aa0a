"""Cycles by line of source and by instruction.

Probes measure each wait, and each stretch of work as a whole. Inside a stretch nothing is measured,
so its cycles are shared out among its instructions by the stall counts that the compiler gave them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from fa4opt.binary.listing import Line, Listing
from fa4opt.binary.program import Role, Stretch
from fa4opt.core.records import Record
from fa4opt.trace.lanes import Lane, whole_iterations
from fa4opt.trace.model import Trace
from fa4opt.trace.spans import KEYS, Kind, in_code_order, kinds_of

Part = Literal["loop", "outside"]
Stack = tuple[int, ...]

MOST = 0.75  # a call with this share of the instructions is opened, as it would hide all the rest
_SHARED = re.compile(r"SYNCS|BAR|WARPGROUP|ARRIVES|\w+MMA")
NO_LINE = Line(file="", number=0)
NO_LISTING = (
    "This trace holds no instructions or source text, so only the measured steps are shown, each "
    "with the range of innermost lines that it came from. Older traces and those of a "
    "search lack them. Record it again with `fa4opt trace`."
)


class Use(NamedTuple):
    """Of a span, in one iteration; or outside the loop, in one tile."""

    cycles: float
    visits: float


class InstructionCost(Record):
    offset: int
    sass: str
    stall: int
    cycles: float
    measured: bool  # a wait with a probe around it; else the cycles are a share of a stretch's
    origin: str  # the innermost line that is not a helper's


class SourceLine(Record):
    """Cycles are means over a role's warps: for one iteration in the loop, else for one tile."""

    role: str
    part: Part
    file: str  # empty where the binary names none
    line: int
    text: str
    cycles: float
    measured: float  # the rest of `cycles` is shared out
    instructions: tuple[InstructionCost, ...] = ()
    last_line: int | None = None  # only in a trace with no listing, whose rows are whole steps


class RoleCode:
    """Finds the instructions of one role's spans, and the line of its own code for each."""

    def __init__(self, listing: Listing, role: Role, depth: int = 0) -> None:
        self._listing, self._role, self._depth = listing, role, depth
        self._routes = {(each.start, each.end, each.length): each for each in listing.routes}
        self._own_stack = cache(self._without_helpers)
        self._waits = {listing.waits[site.id] for site in role.waits if site.id in listing.waits}

    def passes(self, kind: Kind, counted: bool = True) -> dict[int, float]:
        """How often one visit runs each instruction. Empty if the listing lacks a part of it."""
        blockers = self._listing.waits
        if kind.site:
            return {blockers[kind.site.id]: 1} if kind.site.id in blockers else {}
        passes: dict[int, float] = {}
        for number, hop in enumerate(kind.hops):
            route = self._routes.get((hop.start, hop.end, hop.work.instructions))
            if not route or (number and hop.start not in blockers):
                return {}
            passes |= {blockers[hop.start]: 1} if number else {}
            passes |= route.passes if counted else dict.fromkeys(route.offsets, 1)
        return passes

    def anywhere(self, stretch: Stretch) -> set[int]:
        """The instructions on any way between a stretch's ends."""
        route = self._routes.get((stretch.start, stretch.end, stretch.work.instructions))
        return {*route.offsets}.union(*(b.offsets for b in route.blocks)) if route else set()

    def own_line(self, offset: int) -> Line:
        """The line of the role's own code that an instruction comes from."""
        stack = self._own_stack(offset)
        return self._line(stack[: self._depth_of(stack, self._opened)])

    def line_to_change(self, offset: int) -> Line:
        """Waits, signals and products come from code that many callers share, so theirs is the
        role's own line. For any other instruction it is the innermost that is not a helper's."""
        opcode, stack = self._listing.instructions[offset].opcode, self._own_stack(offset)
        if not _SHARED.match(opcode):
            return self._line(stack)
        depth = self._depth_of(stack, self._opened)
        if opcode.startswith("SYNCS"):  # its own code goes on until it calls that of barriers
            files = [self._listing.lines[n].file for n in stack]
            if self._barriers_file in files:
                depth = files.index(self._barriers_file) or depth
            elif not any(each.computes for each in self._role.stretches):
                depth = len(stack)  # it is filed under the copy before it, and under no product
        return self._line(stack[:depth])

    def callers(self, offset: int) -> list[Line]:
        """The lines that an instruction was reached through, from the innermost outward."""
        return [self._listing.lines[n] for n in reversed(self._own_stack(offset))]

    @cached_property
    def _barriers_file(self) -> str:
        """The one that most waits at mbarriers come from."""
        listed = self._listing.instructions
        waits = (at for at in self._listing.waits.values() if listed[at].name == "SYNCS")
        files = Counter(self._line(self._own_stack(at)).file for at in waits)
        return max(files, key=files.__getitem__, default="")

    @cached_property
    def _opened(self) -> set[Stack]:
        stretches = (self.passes(Kind(hops=(each,))) for each in self._role.stretches)
        return self._calls_to_open(self._waits.union(*stretches))

    @staticmethod
    def _depth_of(stack: Stack, opened: Collection[Stack]) -> int:
        return next((n for n in range(1, len(stack)) if stack[:n] not in opened), len(stack))

    def lines(
        self,
        part: Part,
        cycles: Mapping[int, float],
        probed: Collection[int],
        context: Collection[int] = (),
    ) -> list[SourceLine]:
        """`cycles` is by the key of a span. The calls to open are chosen over those spans and the
        keys in `context`. Lines come in the order in which their code is first reached."""
        kinds, lost = kinds_of(self._role, probed), 0.0
        costs: defaultdict[int, float] = defaultdict(float)
        measured = {}
        for key, spent in cycles.items():
            stalls = {
                at: passes * max(1, self._listing.instructions[at].stall)
                for at, passes in self.passes(kinds[key]).items()
            }
            each = spent / max(1e-3, sum(stalls.values()))
            lost += 0 if stalls else spent
            for at, stall in stalls.items():
                costs[at] += each * stall
                measured[at] = bool(kinds[key].site)
        around = {at for key in context for at in self.passes(kinds[key])}
        opened = self._calls_to_open(around | costs.keys())
        grouped: defaultdict[Line, list[InstructionCost]] = defaultdict(list)
        for at, cost in costs.items():
            listed = self._listing.instructions[at]
            stack = self._own_stack(at)
            shown = self._depth_of(stack, opened)
            origin = self._line(stack)
            grouped[self._line(stack[: shown + self._depth])].append(
                InstructionCost(
                    offset=at,
                    sass=listed.text,
                    stall=listed.stall,
                    cycles=round(cost, 3),
                    measured=measured[at],
                    origin=f"{origin.file}:{origin.number}" if origin.file else "",
                )
            )
        lines = [
            SourceLine(
                role=self._role.name,
                part=part,
                file=line.file,
                line=line.number,
                text=line.text,
                cycles=round(sum(costs[each.offset] for each in own), 1),
                measured=round(sum(each.cycles for each in own if each.measured), 1),
                instructions=tuple(own),
            )
            for line, own in grouped.items()
        ]
        if lost:
            lines.append(_whole_span(self._role.name, part, "code that is not known", lost))
        return lines

    def _calls_to_open(self, offsets: Collection[int]) -> set[Stack]:
        """The role's own code is that which lays out its waits, or which holds nearly all of it."""
        sizes: Counter[Stack] = Counter()
        waits: defaultdict[Stack, set[Stack]] = defaultdict(set)
        for at in offsets:
            stack = self._own_stack(at)
            for length in range(1, len(stack)):
                sizes[stack[:length]] += 1
                if at in self._waits:
                    waits[stack[:length]].add(stack)
        return {c for c, size in sizes.items() if size >= MOST * len(offsets) or len(waits[c]) > 1}

    def _without_helpers(self, offset: int) -> Stack:
        listing, stack = self._listing, self._listing.instructions[offset].stack
        return tuple(n for n in stack if listing.lines[n].file not in listing.helpers) or stack

    def _line(self, stack: Stack) -> Line:
        return self._listing.lines[stack[-1]] if stack else NO_LINE


def source_lines(trace: Trace, lanes: Sequence[Lane], depth: int = 0) -> list[SourceLine]:
    """`lanes` are the trace's merged lanes. `depth` opens that many more levels of calls."""
    found: list[SourceLine] = []
    for role in trace.header.program.roles:
        own = [lane for lane in lanes if lane.role == role.name]
        for part, (uses, probed) in spans_by_part(trace, role, own).items():
            cycles = {key: use.cycles for key, use in uses.items()}
            if trace.listing:
                found += RoleCode(trace.listing, role, depth).lines(part, cycles, probed)
            else:
                found += _whole_spans(role, part, cycles, probed)
    return found


def source_notes(trace: Trace) -> Iterator[str]:
    """What this trace cannot say about its source."""
    if not (listing := trace.listing):
        yield NO_LISTING
    elif not listing.lines:
        yield "The binary has no line table. Compile it with -lineinfo to see its source."
    elif not any(line.text for line in listing.lines):
        yield "The source files were not found when this was recorded, so lines have no text."
    if trace.header.program.sites.keys() - trace.probed:
        yield "Some waits had no probe. Their time is counted with the work around them."


def spans_by_part(
    trace: Trace, role: Role, lanes: Sequence[Lane]
) -> dict[Part, tuple[dict[int, Use], Collection[int]]]:
    """The role's spans by key, and the probes that bound them. `lanes` are the role's."""
    return {
        "loop": (_in_loop(lanes), trace.probed),
        "outside": (_outside(trace, role, lanes), trace.header.probed),
    }


def sampled_tiles(trace: Trace) -> int:
    sampled = trace.sampled_ctas()
    return int(np.isin(trace.tiles["cta"], sampled).sum()) or len(sampled)


def _in_loop(lanes: Sequence[Lane]) -> dict[int, Use]:
    looping = [lane for lane in lanes if lane.steps]
    totals: dict[int, np.ndarray] = {}
    for step in (step for lane in looping for step in lane.steps):
        totals[step.key] = totals.get(step.key, 0) + np.array([step.cycles, step.visits])
    return {key: Use(*(each / len(looping)).tolist()) for key, each in totals.items()}


def _outside(trace: Trace, role: Role, lanes: Sequence[Lane]) -> dict[int, Use]:
    """Of the first launch, which probes every wait outside the main loop."""
    totals, loops = np.zeros((2, KEYS)), {lane.name: lane.loop for lane in lanes}
    for warp in trace.warps(role.name):
        rows = np.flatnonzero(~whole_iterations(warp.spans["key"], loops[warp.name]))
        key, cycles = warp.spans["key"][rows], warp.spans["cycles"][rows]
        totals += [np.bincount(key, each, KEYS) for each in (cycles, None)]
    totals /= sampled_tiles(trace) * max(1, len(lanes))
    keys = in_code_order(np.flatnonzero(totals[0]).tolist())
    return {key: Use(*totals[:, key].tolist()) for key in keys}


def _whole_spans(
    role: Role, part: Part, cycles: Mapping[int, float], probed: Collection[int]
) -> Iterator[SourceLine]:
    kinds = kinds_of(role, probed)
    for key, spent in cycles.items():
        kind = kinds[key]
        row = _whole_span(role.name, part, kind.name, spent)
        file, _, numbers = (kind.stretch.lines if kind.stretch else "").rpartition(":")
        first, _, last = numbers.partition("-")
        if first.isdecimal() and (last or first).isdecimal():
            row = row.but(file=file, line=int(first), last_line=int(last or first))
        yield row


def _whole_span(role: str, part: Part, name: str, cycles: float) -> SourceLine:
    cycles = round(cycles, 1)
    return SourceLine(
        role=role, part=part, file="", line=0, text=name, cycles=cycles, measured=cycles
    )
