"""Checks that a binary's waits and arrivals pair up, on every path through each role.

A ring is a pair of mbarriers that the labels call `wait X` and `wait X slot`. A role takes a slot
by waiting at one of them, and passes it on by arriving at the other. Turns at a named barrier pair
up in the same way. The check knows no values, so it gives a conditional arrival the benefit of the
doubt, and it takes any path of the flow graph to be possible.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import networkx as nx

from fa4opt.binary import flow
from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import Code, Region, descendants, literal_offset
from fa4opt.binary.program import other_side
from fa4opt.binary.sass import ARRIVALS, Instruction, disassemble, target_of
from fa4opt.binary.work import is_product
from fa4opt.core.records import Record
from fa4opt.spec import Labels

MOST_HELD = 16  # no ring has as many slots, so a count that gets here grows without end
_NAME = re.compile(r"\b(?:U?[RP]\d+|SR_[\w.]+)\b|c\[")

Fault = Literal["missing arrival", "missing wait"]


class Unpaired(Record):
    wait: str  # as a trace names it
    fault: Fault
    detail: str


@dataclass
class _End:
    """One side of a ring, in one role."""

    waits: set[int] = field(default_factory=set)
    arrivals: set[int] = field(default_factory=set)


def check_barriers(cubin: Cubin, labels: Labels) -> tuple[Unpaired, ...] | None:
    """None if it cannot be checked: its labels name no ring, or it is not for Hopper."""
    names = set(labels.mbarriers.values())
    if not any(other_side(name) in names for name in names) or target_of(cubin).blackwell:
        return None
    return tuple(Protocol(disassemble(cubin), labels, cubin.registers).problems())


class Protocol:
    def __init__(self, code: Code, labels: Labels, registers: int) -> None:
        self._code, self._labels, self._graph = code, labels, flow.flow_graph(code)
        self._regions = flow.find_regions(code, self._graph, registers)
        self._waits = [wait for wait in flow.find_waits(code, self._graph) if not wait.problem]
        tries = (wait for wait in self._waits if wait.kind == "mbarrier")
        self._awaited = {wait.head: self._barrier(wait.blocker) for wait in tries}
        arrivals = (each for each in code.values() if each.opcode.startswith(ARRIVALS))
        self._signalled = {each.offset: self._barrier(each) for each in arrivals}

    def problems(self) -> list[Unpaired]:
        found = [each for region in self._regions for each in self._in_role(region)]
        first = {(each.wait, each.fault): each for each in reversed([*found, *self._unanswered()])}
        return sorted(first.values(), key=lambda each: each.wait)

    def _in_role(self, region: Region) -> Iterator[Unpaired]:
        for name, end in self._ends(region).items():
            if (at := self._never_passed_on(region, end)) is not None:
                detail = f"a path from `{name}` at {at:#x} never passes on what it waited for"
                yield Unpaired(wait=name, fault="missing arrival", detail=detail)
            is_turn = name == self._labels.named_barrier
            if (at := self._never_taken(region, end, credit=int(is_turn))) is not None:
                detail = f"a path reaches the arrival at {at:#x} without a `{name}` to match it"
                yield Unpaired(wait=name, fault="missing wait", detail=detail)
            if is_turn and not end.arrivals & descendants(self._flow, region.start, end.waits):
                detail = f"nothing arrives ahead of the first `{name}`, so all wait for ever"
                yield Unpaired(wait=name, fault="missing arrival", detail=detail)

    def _ends(self, region: Region) -> dict[str, _End]:
        """By the name of their wait."""
        ends: dict[str, _End] = defaultdict(_End)
        # A barrier whose other side is never used is a signal, and no ring.
        names = {*self._awaited.values(), *self._signalled.values()}
        for at, name in self._awaited.items():
            if at in region.offsets and other_side(name) in names:
                ends[name].waits.add(at)
        for at, name in self._signalled.items():
            if at in region.offsets and other_side(name) in names:
                ends[other_side(name)].arrivals.add(at)
        barriers = [each for at in region.offsets if (each := self._code[at]).name == "BAR"]
        threads = {each.offset: each.operands.partition(",")[2] for each in barriers}
        if gives := {each.offset for each in barriers if each.opcode.startswith("BAR.ARV")}:
            takes = {at for at in threads.keys() - gives if threads[at] in map(threads.get, gives)}
            ends[self._labels.named_barrier] = _End(takes, gives)
        return ends

    def _never_passed_on(self, region: Region, end: _End) -> int | None:
        """A wait that stays unanswered even if every conditional arrival happens. A role may exit
        with a slot that it has not computed with, which is how it is told that the work is over."""
        todo, seen = [(region.start, 0, 0, False)], set()
        takes = {at for at in end.waits if not self._only_looks(at)}
        while todo:
            at, held, last, used = state = todo.pop()
            if state in seen or at not in region.offsets:
                continue
            seen.add(state)
            if at in takes:
                held, last, used = held + 1, at, False
            elif at in end.arrivals:
                held = max(0, held - 1)
            used = held > 0 and (used or is_product(self._code[at]))
            if held >= MOST_HELD or (used and self._code[at].name == "EXIT"):
                return last
            todo += ((onward, held, last if held else 0, used) for onward in self._flow[at])
        return None

    def _only_looks(self, wait: int) -> bool:
        """Whether it lies on a side path that does nothing more with any ring. Such a wait gets an
        early look at a slot, for which the main path then waits again."""
        at = wait
        while self._code[at].name != "BRA" and len(earlier := [*self._flow.predecessors(at)]) == 1:
            at = earlier[0]
        if self._code[at].name != "BRA" or not self._code[at].guard:
            return False
        busy = {other for other, each in self._code.items() if is_product(each)}
        busy |= {*self._awaited, *self._signalled} - {wait}
        return self._code[at].target in descendants(self._flow, wait, busy)

    def _never_taken(self, region: Region, end: _End, credit: int) -> int | None:
        """An arrival with nothing to pass on, even if no conditional one came before it."""
        least, todo = {region.start: credit}, [region.start]
        while todo:
            held = least[at := todo.pop()] + (at in end.waits)
            if at in end.arrivals:
                if not held:
                    return at
                held -= self._always_runs(self._code[at])
            for onward in self._flow[at]:
                if onward in region.offsets and held < least.get(onward, MOST_HELD):
                    least[onward] = held
                    todo.append(onward)
        return None

    def _unanswered(self) -> Iterator[Unpaired]:
        """What one role does again and again, another must answer again and again."""
        cycles = (part for part in nx.strongly_connected_components(self._flow) if len(part) > 1)
        looping = set().union(*cycles)
        awaited = {name for at, name in self._awaited.items() if at in looping}
        signalled = {name: at for at, name in self._signalled.items() if at in looping}
        for name in awaited - signalled.keys():
            detail = f"`{name}` is in a loop, and no loop arrives at its barrier"
            yield Unpaired(wait=name, fault="missing arrival", detail=detail)
        for name, at in signalled.items():
            if name not in awaited and self._always_runs(self._code[at]):
                detail = f"the arrival at {at:#x} is in a loop, and no `{name}` is"
                yield Unpaired(wait=name, fault="missing wait", detail=detail)

    def _barrier(self, each: Instruction) -> str:
        """The compiler may fold a slot's index into the address."""
        rows = [start for start in self._labels.mbarriers if start <= literal_offset(each)]
        return self._labels.mbarriers[max(rows)] if rows else "wait mbarrier"

    @cached_property
    def _flow(self) -> nx.DiGraph:
        """As the lane that arrives sees it: it takes no branch that lets the other lanes skip. A
        wait's retries do not lead back to its start."""
        retries = [(at, wait.head) for wait in self._waits for at in wait.body]
        skips = [
            (at, each.target)
            for at, each in self._code.items()
            if each.name == "BRA" and each.guard and (each.target or 0) > each.next
            if self._always_runs(each)
        ]
        return nx.DiGraph(nx.restricted_view(self._graph, [], skips + retries))

    def _always_runs(self, each: Instruction) -> bool:
        """Whether some lane of the warp is sure to run it."""
        return not each.guard or self._picks_lanes(each.guard.lstrip("!"), each.offset, set())

    def _picks_lanes(self, name: str, at: int, seen: set[int]) -> bool:
        """Whether this register's value at `at` depends on nothing but the lane."""
        if name.startswith(("SR_", "c[")):
            return name == "SR_LANEID"
        writers = [self._code[each] for each in flow.writers(self._code, self._graph, at, name)]
        for writer in writers:
            if writer.name != "ELECT" and writer.offset not in seen:
                seen.add(writer.offset)
                sources = _NAME.findall(f"{writer.guard} {writer.operands.partition(',')[2]}")
                if not sources or "[" in writer.operands:
                    return False
                if not all(self._picks_lanes(each, writer.offset, seen) for each in sources):
                    return False
        return bool(writers)
