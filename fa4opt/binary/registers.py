"""Finds registers and a scoreboard that probes can use without disturbing the kernel."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from heapq import heappop, heappush
from itertools import takewhile
from operator import or_
from typing import NamedTuple

import networkx as nx

from fa4opt.binary.encode import ALL_SCOREBOARDS, signalled, wait_mask
from fa4opt.binary.flow import Code, Region, Wait, own_code, reach, subroutine
from fa4opt.binary.sass import Usage
from fa4opt.binary.work import is_product

RESERVED = 2  # ptxas never allocates the top two registers of a cap
UNIFORM = range(4, 63)  # nor UR0 to UR3; and nvdisasm charts none past UR62
SCOREBOARDS = 6
MOST_TRIED = 32  # dead registers at a wait, each of which takes a walk through the code
HMMA_CYCLES = 64  # about twice what a warp's own product takes to give its result
ENTRY_REGISTERS, EXIT_REGISTERS = 16, 8  # the entry and exit probes write to some below these
# Instructions that wait in a queue before they read their operands.
_QUEUED = {"ATOM", "ATOMG", "ATOMS", "BREV", "F2F", "F2I", "FLO", "FRND", "I2F", "LD", "LDC", "LDG"}
_QUEUED |= {"LDGSTS", "LDL", "LDS", "LDSM", "MUFU", "POPC", "RED", "REDG", "REDUX", "SHFL", "ST"}
_QUEUED |= {"STAS", "STG", "STL", "STS", "STSM", "STTM", "SYNCS"}


class Temporaries(NamedTuple):
    stamps: int  # the first of an aligned pair
    offset: int
    borrowed: bool  # the kernel uses them too, but not across this wait


class Cursor(NamedTuple):
    """Registers that hold a warp's place in the buffer. They are uniform ones, unless there is an
    `address`: an ordinary pair in which to work out where each record goes."""

    base: int  # the first of an aligned pair
    room: int
    address: int | None = None


class Crowded(NamedTuple):
    """The code of a role that needs the cursor's uniform registers for itself."""

    offsets: set[int]
    cursor: Cursor
    crossings: list[tuple[int, int]]  # the edges that lead in or out


class Spare:
    def __init__(
        self,
        code: Code,
        graph: nx.DiGraph,
        regions: list[Region],
        usage: dict[int, Usage],
        mind_queues: bool,
    ) -> None:
        """With `mind_queues`, no register is borrowed that a queued instruction may yet read."""
        self._code, self._graph, self._regions = code, graph, regions
        self._usage, self._mind_queues = _across_calls(code, graph, usage), mind_queues
        self._used: dict[tuple[int, tuple[int, ...]], set[int]] = {}
        self._guards: dict[tuple[int, int], int] = {}
        self._scoreboards: dict[tuple[int, tuple[int, ...]], int] = {}
        self._cursor, self.crowded = self._place_cursors()

    def cursor(self, at: int = 0) -> Cursor | None:
        """The one in force at an instruction."""
        return next((zone.cursor for zone in self.crowded if at in zone.offsets), self._cursor)

    def _place_cursors(self) -> tuple[Cursor | None, list[Crowded]]:
        """Three uniform registers serve all roles but those, if any, that use the most of them."""
        crowded: list[Crowded] = []
        regions = sorted(self._regions, key=lambda region: len(self._uniform(region.offsets)))
        while True:
            rest = set(self._usage).difference(*(zone.offsets for zone in crowded))
            if not rest:
                return None, crowded
            if found := _triples(set(UNIFORM) - self._uniform(rest)):
                return Cursor(*found[0]), crowded
            if not regions:
                return None, []
            if zone := self._crowd(regions.pop()):
                crowded.append(zone)

    def _crowd(self, region: Region) -> Crowded | None:
        code, own = self._code, own_code(self._graph, self._regions, region)
        lowest = EXIT_REGISTERS if region.start else ENTRY_REGISTERS
        free = set(range(lowest, region.registers - RESERVED)) - self._used_in(region)
        if (not region.start and len(self._regions) > 1) or len(found := _triples(free)) < 2:
            return None
        if not region.start:  # the kernel's only role keeps its place in them from the start
            return Crowded(set(code), Cursor(*found[0], address=found[1][0]), [])
        crossings = [(a, b) for a, b in self._graph.edges if (a in own) != (b in own)]
        calls = [subroutine(code, self._graph, code[at]) for at in own if code[at].name == "CALL"]
        if any(code[at].name == "EXIT" for body in calls for at in body) or any(
            code[a].table or (a in own and not self._gathered(b)) for a, b in crossings
        ):
            return None
        return Crowded(own, Cursor(*found[0], address=found[1][0]), crossings)

    def _gathered(self, start: int) -> bool:
        """Whether all of a warp arrives here at once, so that no thread is left in the role that
        needs its uniform registers. The compiler shows it by going on to a uniform instruction."""
        ahead = reach(self._graph, [start], lambda at: self._code[at].name in ("BSYNC", "WARPSYNC"))
        return any(self._code[at].name.startswith("U") for at in ahead)

    def fits(self, region: Region) -> bool:
        return max(self._used_in(region), default=0) < region.registers - RESERVED

    def unused(self, region: Region) -> bool:
        """Whether the role never touches enough registers for a probe."""
        return bool(_triples(set(range(2, region.registers - RESERVED)) - self._used_in(region)))

    def temporaries(
        self, wait: Wait, regions: Sequence[Region], borrow: bool = False, run: Sequence[int] = ()
    ) -> list[Temporaries]:
        """Sets of registers that the roles never use; failing that, or with `borrow`, dead ones:
        those that stay dead the longest in `run`, the straight code after the wait."""
        allowed = set(range(2, min(region.registers for region in regions) - RESERVED))
        cursor = self.cursor(wait.head)
        if cursor and cursor.address is not None:
            allowed -= {cursor.room, cursor.base, cursor.base + 1}
            allowed -= {cursor.address, cursor.address + 1}
        unused = allowed.difference(*map(self._used_in, regions))
        if not borrow and (found := _triples(unused)):
            return [Temporaries(*triple, borrowed=False) for triple in found]
        in_flight = self._in_products(wait, regions)
        if self._mind_queues or wait.kind == "probe":
            in_flight |= set().union(*(self._unread[at] for at in wait.body))
        dead = allowed - in_flight - self._occupied(wait.body) - (unused if borrow else set())
        if self._mind_queues and wait.kind != "probe":  # the best need no wait for a scoreboard
            quiet = {each for each in sorted(dead)[:MOST_TRIED] if not self._guarding(wait, each)}
            dead = quiet if _triples(quiet) else dead
        for at in run:
            if not _triples(still := dead - self._usage[at].occupied):
                break
            dead = still
        return [Temporaries(*triple, borrowed=True) for triple in _triples(dead)[:1]]

    def _in_products(self, wait: Wait, regions: Sequence[Region]) -> set[int]:
        """nvdisasm calls a product's operands dead once it is issued, while it still reads them. A
        warpgroup's product may do so for any time, and a warp's own only for a few cycles."""
        code, before = self._code, self._graph.pred
        own = (at for at in self._products if any(at in each.offsets for each in regions))
        running = {at for at in own if code[at].name != "HMMA"}
        todo, seen = [(at, 0) for at in wait.body], set()
        while todo:
            at, cycles = state = todo.pop()
            running |= {at} if code[at].name == "HMMA" else set()
            if state not in seen and cycles < HMMA_CYCLES:
                seen.add(state)
                todo += ((each, cycles + max(1, code[each].stall)) for each in before[at])
        return set().union(*(self._usage[at].touched for at in running))

    @cached_property
    def _products(self) -> list[int]:
        return [at for at in self._usage if is_product(self._code[at])]

    def guarding(self, wait: Wait, temporaries: Temporaries) -> int:
        """A mask of the scoreboards that may still stand for these dead registers at a wait."""
        if not self._mind_queues:
            return ALL_SCOREBOARDS
        held = (temporaries.stamps, temporaries.stamps + 1, temporaries.offset)
        return reduce(or_, (self._guarding(wait, register) for register in held))

    def _guarding(self, wait: Wait, register: int) -> int:
        if (key := (wait.head, register)) not in self._guards:
            self._guards[key] = self._walk_back(wait, register)
        return self._guards[key]

    def _walk_back(self, wait: Wait, register: int) -> int:
        """To where the register was written, noting what has been awaited since."""
        mask, seen = 0, set()
        todo = [(at, ALL_SCOREBOARDS, False) for at in wait.body]
        while todo:
            at, unawaited, was_read = state = todo.pop()
            if state in seen or at not in self._usage:
                continue
            seen.add(state)
            each, usage = self._code[at], self._usage[at]
            writes = register in usage.written
            if register in usage.touched and not (writes and was_read):
                boards = sum(1 << board for board in signalled(each.word))
                if not boards and (each.name in _QUEUED or each.name == "CALL"):
                    return ALL_SCOREBOARDS  # it relies on that of a later one in its queue
                mask |= boards & unawaited
            if not writes or each.guard:
                was_read |= register in usage.touched and not writes and not each.guard
                unawaited &= ~wait_mask(each.word)
                todo += [(earlier, unawaited, was_read) for earlier in self._before[at]]
        return mask

    @cached_property
    def _before(self) -> dict[int, list[int]]:
        """The graph's own views are slow to make."""
        return {at: list(earlier) for at, earlier in self._graph.pred.items()}

    def dead_until(self, temporaries: Temporaries, run: Sequence[int]) -> int | None:
        """The last instruction of `run` up to which the kernel leaves these registers alone."""
        held = {temporaries.stamps, temporaries.stamps + 1, temporaries.offset}
        return max(takewhile(lambda at: not held & self._usage[at].occupied, run), default=None)

    def at_exit(self, at: int, cap: int) -> list[int]:
        """The aligned pairs that may be overwritten at an exit. The stores just ahead of one get
        no scoreboard, since nothing was meant to follow them."""
        busy = set(self._unread[at])
        if (cursor := self.cursor(at)) and cursor.address is not None:
            busy |= {cursor.room, cursor.base, cursor.base + 1}
        return [n for n in (*range(2, cap - RESERVED - 1, 2), 0) if busy.isdisjoint((n, n + 1))]

    def dead_pairs(self, at: int, cap: int) -> list[int]:
        """The aligned pairs that hold nothing at an instruction that comes before any product."""
        busy = self._occupied((at, self._code[at].next))
        return [n for n in self.at_exit(at, cap) if busy.isdisjoint((n, n + 1))]

    def scoreboard(self, region: Region) -> int:
        """The one that this code waits on least, and never one whose count DEPBAR relies on."""
        if (key := (region.start, region.warps)) not in self._scoreboards:
            self._scoreboards[key] = self._least_awaited(region.offsets)
        return self._scoreboards[key]

    def _least_awaited(self, offsets: Iterable[int]) -> int:
        uses = Counter(dict.fromkeys(range(SCOREBOARDS), 0))
        for at in offsets:
            word = self._code[at].word
            uses.update(board for board in range(SCOREBOARDS) if word >> (116 + board) & 1)
        for each in self._code.values():
            if each.name == "DEPBAR" and (counted := re.match(r"SB(\d)", each.operands)):
                del uses[int(counted[1])]
        return min(uses, key=lambda board: (uses[board], -board))

    @cached_property
    def _unread(self) -> dict[int, set[int]]:
        """Operands that may be unread on arrival at each instruction, and that no scoreboard shows.

        A queue keeps its order, so ptxas gives a scoreboard only to the last of a run.
        """
        code = self._code
        unread: dict[int, set[int]] = defaultdict(set)
        for queue in _QUEUED:
            members = {at for at in self._usage if code[at].name == queue}
            covering = {at for at in members if signalled(code[at].word)}
            seen: dict[int, set[int]] = defaultdict(set)
            todo = [(at, self._usage[at].touched) for at in members - covering]
            while todo:
                earlier, registers = todo.pop()
                for at in self._graph[earlier]:
                    if at in self._usage and (new := registers - seen[at]):
                        seen[at] |= new
                        unread[at] |= new
                        if code[at].guard:
                            todo.append((at, new))
                        elif at not in covering:
                            todo.append((at, new - self._usage[at].written))
        return unread

    def _uniform(self, offsets: Iterable[int]) -> set[int]:
        return set().union(*(self._usage[at].uniform for at in offsets))

    def _used_in(self, region: Region) -> set[int]:
        if (key := (region.start, region.warps)) not in self._used:
            self._used[key] = self._occupied(region.offsets)
        return self._used[key]

    def _occupied(self, offsets: Iterable[int]) -> set[int]:
        return set().union(*(self._usage[at].occupied for at in offsets))


def _across_calls(code: Code, graph: nx.DiGraph, charted: dict[int, Usage]) -> dict[int, Usage]:
    """nvdisasm takes each call to follow the standard ABI. The compiler's own subroutines take
    arguments in any register, and keep all that they do not touch."""
    usage = dict(charted)
    wanted: defaultdict[int, frozenset[int]] = defaultdict(frozenset)  # on leaving an instruction
    for call in code.values():
        if call.name != "CALL" or call.target not in charted or call.next not in charted:
            continue
        body, after = [charted[at] for at in subroutine(code, graph, call)], charted[call.next]
        touched = frozenset().union(*(each.touched for each in body))
        usage[call.offset] = replace(
            usage[call.offset],
            occupied=touched | after.occupied,
            uniform=after.uniform.union(*(each.uniform for each in body)),
        )
        for at in graph.predecessors(call.offset):
            wanted[at] |= after.occupied | (touched & charted[call.target].occupied)
    todo = sorted(-at for at in wanted)  # a heap; from the end, few instructions are met twice
    while todo:
        at = -heappop(todo)
        if at not in usage:
            continue
        sets = not code[at].guard and code[at].name != "CALL"
        passed = wanted[at] - usage[at].written if sets else wanted[at]
        for earlier in graph.predecessors(at):
            if not passed <= wanted[earlier]:
                wanted[earlier] |= passed
                heappush(todo, -earlier)
    for at, registers in wanted.items():
        if at in usage and not registers <= usage[at].occupied:
            usage[at] = replace(usage[at], occupied=usage[at].occupied | registers)
    return usage


def _triples(free: set[int]) -> list[tuple[int, int]]:
    """Disjoint sets of an aligned pair and a third register."""
    free, found = set(free), []
    while pairs := [first for first in free if first % 2 == 0 and first + 1 in free]:
        pair = max(pairs)
        free -= {pair, pair + 1}
        if not free:
            break
        single = min(free, key=lambda register: (register ^ 1 in free, -register))
        free.remove(single)
        found.append((pair, single))
    return found
