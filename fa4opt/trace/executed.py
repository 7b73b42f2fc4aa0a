"""What each role ran: its measured spans, each with its instructions and their lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from fa4opt.binary.listing import Line, Listing
from fa4opt.binary.program import Role
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Trace
from fa4opt.trace.sensitivity import SourcePlace
from fa4opt.trace.source import Part, RoleCode, Use, sampled_tiles, spans_by_part
from fa4opt.trace.spans import Kind, kinds_of


class Op(NamedTuple):
    """Its figures are for one iteration; or outside the loop, for one tile."""

    offset: int
    text: str
    opcode: str
    name: str
    passes: float
    issue: float  # the compiler's count of cycles for all those passes


class Span(NamedTuple):
    """Its figures are for one iteration; or outside the loop, for one tile."""

    key: int
    kind: Kind
    cycles: float
    visits: float
    ops: list[Op]
    issue: float  # of all its ops


class Executed:
    def __init__(self, trace: Trace, listing: Listing, role: Role, lanes: Sequence[Lane]) -> None:
        """`lanes` are the role's."""
        self.listing, self.role, self.lanes = listing, role, lanes
        self.code, self.computes = RoleCode(listing, role), any(e.computes for e in lanes)
        self.parts: dict[Part, list[Span]] = {}
        for part, (uses, probed) in spans_by_part(trace, role, lanes).items():
            kinds = kinds_of(role, probed)
            self.parts[part] = [self._span(key, kinds[key], use) for key, use in uses.items()]
        self.iteration = sum(span.cycles for span in self.parts["loop"])
        lives = max(1, int(trace.ctas["cycles"][trace.sampled_ctas()].sum()))
        # How often each part comes round, for each cycle of a CTA.
        self.rates: dict[Part, float] = {
            "loop": fmean(lane.iterations for lane in lanes) / lives,
            "outside": sampled_tiles(trace) / lives,
        }

    def ops(self, part: Part) -> Iterator[Op]:
        return (op for span in self.parts[part] for op in span.ops)

    def place(self, offset: int) -> SourcePlace | None:
        return place_of(self.code.line_to_change(offset))

    def heaviest(self, spans: Sequence[Span]) -> SourcePlace | None:
        """The line of the role's own code that takes the most of these spans' cycles."""
        cycles: Counter[Line] = Counter()
        for span in spans:
            each = span.cycles / max(1e-9, span.issue)
            for op in span.ops:
                line = self.code.line_to_change if span.kind.site else self.code.own_line
                cycles.update({line(op.offset): each * op.issue})
        return next((place_of(line) for line, _ in cycles.most_common() if line.file), None)

    def _span(self, key: int, kind: Kind, use: Use) -> Span:
        ops = list(self._ops(kind, use.visits))
        return Span(key, kind, *use, ops, sum(op.issue for op in ops))

    def _ops(self, kind: Kind, visits: float) -> Iterator[Op]:
        for at, passes in self.code.passes(kind).items():
            each, times = self.listing.instructions[at], passes * visits
            yield Op(at, each.text, each.opcode, each.name, times, times * max(1, each.stall))


def place_of(line: Line) -> SourcePlace | None:
    return SourcePlace(file=line.file, line=line.number, text=line.text) if line.file else None


def executed_by_role(trace: Trace, lanes: Sequence[Lane]) -> dict[str, Executed]:
    """Of the roles that left records, if the trace has its listing."""
    found = {}
    for role in trace.header.program.roles:
        if trace.listing and (own := [lane for lane in lanes if lane.role == role.name]):
            found[role.name] = Executed(trace, trace.listing, role, own)
    return found
