"""Hides a probe's bookkeeping in cycles that the kernel would spend stalled anyway.

The compiler tells each instruction how many cycles to stall before the next one issues. Splitting
such a stall among inserted instructions keeps every original distance, and costs no time.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import networkx as nx

from fa4opt.binary import encode as op
from fa4opt.binary.flow import CONTROL, Code, Wait
from fa4opt.binary.rewrite import Edit
from fa4opt.binary.sass import Instruction

# Arithmetic that ptxas itself issues with a stall of one.
_SPLITTABLE = {"F2FP", "FADD", "FFMA", "FMNMX", "FMUL", "FSEL", "FSETP", "IADD3", "IMAD", "ISETP"}
_SPLITTABLE |= {"LEA", "LOP3", "MOV", "MUFU", "SHF", "VIADD"}
_SPLITTABLE |= {"UIADD3", "ULEA", "ULOP3", "UMOV", "USHF"}


class Deferred(NamedTuple):
    """An instruction that may issue at any later point, in its turn."""

    word: int
    latency: int = 1  # cycles before the next deferred one, or the next probe, may issue


def at_once(steps: Sequence[Deferred]) -> list[int]:
    return [op.with_stall(step.word, step.latency) for step in steps]


def join_of(code: Code, graph: nx.DiGraph, wait: Wait) -> int | None:
    """The instruction that all of a wait's exits lead to, if nothing else does."""
    joins, ways_in = set(), set(wait.exits)
    for at in wait.resumes(code):
        alone = at in code and graph.in_degree(at) == graph.out_degree(at) == 1
        if at is not None and alone and code[at].name == "BRA":
            ways_in.add(at)
            at = code[at].target
        joins.add(at)
    join = joins.pop()
    return join if not joins and join in code and set(graph.predecessors(join)) <= ways_in else None


def straight_run(code: Code, graph: nx.DiGraph, wait: Wait, stops: Collection[int]) -> list[int]:
    """The code that every warp runs after a wait, up to a branch, a join or one of `stops`."""
    run: list[int] = []
    at = join_of(code, graph, wait)
    while at is not None and at not in stops and code[at].name not in CONTROL:
        run.append(at)
        at = code[at].next if graph.in_degree(code[at].next) == 1 else None
    return run


@dataclass(frozen=True)
class Slots:
    """Deferred work must be done before any of `waits`, except for those in `passable`."""

    edit: Edit
    code: Code
    graph: nx.DiGraph
    waits: Collection[int]
    passable: Collection[int]

    def fill(self, work: dict[int, Sequence[Deferred]]) -> None:
        """`work` maps the first instruction after each wait to what may follow from there."""
        work = dict(work)
        while work:
            self._follow(min(work), work)

    def _follow(self, at: int, work: dict[int, Sequence[Deferred]]) -> None:
        queue: deque[Deferred] = deque()
        ready = 0  # cycles from the issue of the instruction at `at` until the queue's head may
        while True:
            queue.extend(work.pop(at, ()))
            each = self.code[at]
            onward = self._onward(each) if queue or ready > 0 else None
            if onward is None:
                pause = [op.timed(op.nop(), ready)] if ready > 0 else []
                self.edit.at[at].before[:0] = pause + at_once(queue)
                return
            if each.name in _SPLITTABLE and at not in self.waits:
                ready = self._split(each, queue, ready)
            at, ready = onward, ready - each.stall

    def _onward(self, each: Instruction) -> int | None:
        """Where every warp that runs this goes next, if no other warp arrives there."""
        ways_in = self.graph.in_degree
        if each.offset in self.waits and each.offset not in self.passable:
            return None
        if each.name not in CONTROL:
            return each.next if each.next in self.code and ways_in(each.next) == 1 else None
        if each.opcode != "BRA" or each.target is None or each.target <= each.next:
            return None
        if self.code[each.target].name in ("BSYNC", "WARPSYNC"):
            return None  # the warp may arrive there in two parts, and each would write the record
        # A forward branch over plain code, such as a rescale that is seldom needed.
        skipped = range(each.next, each.target, each.next - each.offset)
        plain = (at not in self.waits and self.code[at].name not in CONTROL for at in skipped)
        alone = ways_in(each.target) == 2 and all(ways_in(at) == 1 for at in skipped)
        return each.target if alone and all(plain) else None

    def _split(self, each: Instruction, queue: deque[Deferred], ready: int) -> int:
        words, times = [], [0]
        while queue and max(1, ready) < each.stall:
            step = queue.popleft()
            words.append(step.word)
            times.append(max(1, ready))
            ready = times[-1] + step.latency
        if words:
            own, *stalls = (later - earlier for earlier, later in pairwise([*times, each.stall]))
            self.edit.at[each.offset].stall = own
            self.edit.at[each.offset].after += map(op.with_stall, words, stalls)
        return ready
