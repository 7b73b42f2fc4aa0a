"""Which instruction ends each wait of a main loop, and how long its role puts that off."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fa4opt.binary.sass import ARRIVALS
from fa4opt.trace.executed import Executed, Op, Span

RING_BYTES = 32  # the compiler may fold a slot's index into a barrier's address


class Signal(NamedTuple):
    ran: Executed
    span: Span
    op: Op

    def since(self, opcode: str) -> float:
        """The cycles back to the last such instruction of the loop, or 0 if it has none."""
        lap = [(op, s.cycles * op.issue / s.issue) for s in self.ran.parts["loop"] for op in s.ops]
        index, cycles = next(n for n, (op, _) in enumerate(lap) if op is self.op), 0.0
        for op, spent in reversed(lap[index + 1 :] + lap[:index]):
            if op.opcode.startswith(opcode):
                return cycles
            cycles += spent
        return 0


def signals_of(wait: Span, waiter: Executed, roles: Mapping[str, Executed]) -> Iterator[Signal]:
    """The arrivals, in any role's main loop, at the barrier of that wait."""
    names = {
        _address(ran.listing.instructions[ran.listing.waits[site.id]].text): site.name
        for ran in roles.values()
        for site in ran.role.waits
        if site.kind == "mbarrier" and site.id in ran.listing.waits
    }

    def ends_it(op: Op, ran: Executed) -> bool:
        if wait.kind.wait == "barrier":
            return ran is waiter and op.opcode.startswith("BAR.ARV")
        if wait.kind.wait != "mbarrier" or not op.opcode.startswith(ARRIVALS):
            return False
        rows = [at for at in names if at and 0 <= _address(op.text) - at < RING_BYTES]
        return bool(rows) and names[max(rows)] == wait.kind.name

    for ran in roles.values():
        for span in ran.parts["loop"]:
            yield from (Signal(ran, span, op) for op in span.ops if ends_it(op, ran))


def _address(text: str) -> int:
    match = re.search(r"[\[+](0x[0-9a-f]+)\]", text)
    return int(match[1], 16) if match else 0
