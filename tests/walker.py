"""Runs the probes of a spliced cubin on the CPU, along random paths through the kernel.

Probes are carried out as nvdisasm reads them, so their records land in a real buffer. The kernel's
own instructions only read and write registers. The clock counts stalls, and is no measurement.
"""

import re
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import networkx as nx
import numpy as np

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.encode import wait_mask
from fa4opt.binary.flow import flow_graph
from fa4opt.binary.sass import disassemble, register_usage

WORD = 2**32
# The fewest cycles that ptxas leaves before a result is used, on Hopper and Blackwell alike.
LATENCY, UNIFORM_LATENCY, SLOW_LATENCY, SCOREBOARD_DELAY = 5, 6, 13, 2
LONG_WALK = 30_000  # cycles, after which a warp takes the shortest way out
REGISTER = re.compile(r"\bU?R\d+")
_moves = {}


@contextmanager
def noting_moves():
    """Keeps where the splicer claims to have put each instruction. `Spliced` checks the claim."""
    with_code = Cubin.with_code

    def noted(self, code, moved, landing=None):
        _moves[code] = dict(moved)
        return with_code(self, code, moved, landing)

    with patch.object(Cubin, "with_code", noted):
        yield


@cache
def operands_of(binary):
    """The registers that each instruction reads and writes, by its text and by nvdisasm's chart."""
    found = {}
    for at, usage in register_usage(binary.cubin).items():
        each = binary.code[at]
        named = REGISTER.findall(each.operands)
        writes = {f"R{n}" for n in usage.written} | {f"UR{n}" for n in usage.uniform_written}
        reads = {f"R{n}" for n in usage.touched - usage.written}
        reads |= set(named[bool(named) and named[0] in writes :])
        found[at] = (set(), set()) if each.name == "CALL" else (reads, writes)
    return found


class Spliced:
    def __init__(self, binary, cubin):
        self.binary, self.cubin, self.code = binary, cubin, disassemble(cubin)
        self.moved, self.graph = _moves[cubin.code], flow_graph(self.code)
        self.origin = {new: old for old, new in self.moved.items()}

    def originals_from(self, at):
        """The kernel's instructions that are reached from `at` through probes alone."""
        if at in self.origin:
            return {self.origin[at]}
        return set().union(*map(self.originals_from, self.graph[at]))

    def check_kept(self):
        """Every instruction is there in its order, and leads where it led."""
        old_code, moved = self.binary.code, self.moved
        assert list(moved) == list(old_code)
        assert list(moved.values()) == sorted(self.origin)
        calls = {each.next: moved[at] for at, each in old_code.items() if each.name == "CALL"}
        for at, old in old_code.items():
            new, operands = self.code[moved[at]], old.operands
            if old.opcode == "MOV" and operands != new.operands:
                register, back = operands.split(", ")
                operands = f"{register}, {calls.pop(int(back, 16)) + 16:#x}"
            assert (new.guard, new.opcode, new.operands) == (old.guard, old.opcode, operands)
            assert new.word >> 110 & 0xFFF == old.word >> 110 & 0xFFF  # its scoreboards
            if old.name in ("RET", "BRX", "BRXU"):
                assert new.target == 0
            elif old.target is not None:
                assert self.originals_from(new.target) == {old.target}
            assert [self.originals_from(t) for t in new.table] == [{t} for t in old.table]
            if self.binary.graph.has_edge(at, old.next) and old.target != old.next:
                assert self.originals_from(new.next) == {old.next}
                assert sum(self.code[a].stall for a in range(moved[at], moved[old.next], 16)) >= (
                    old.stall
                )
        assert not calls, "a return address was not moved"
        assert self.cubin.listed_offsets() == [moved[a] for a in self.binary.cubin.listed_offsets()]
        count = sum(len(each.table) for each in self.code.values())
        old, new = (
            np.frombuffer(c.constants, "<u4").tolist() for c in (self.binary.cubin, self.cubin)
        )
        assert [self.originals_from(at) for at in new[:count]] == [{at} for at in old[:count]]
        assert new[count:] == old[count:]

    def tags(self):
        """The sites that probes label their records with."""
        probes = (each for at, each in self.code.items() if at not in self.origin)
        return {int(each.operands.split(", ")[2], 16) for each in probes if each.name == "LEA"}

    def launch(self, grid, block, address, size, chance, ctas=None):
        """The buffer after each warp has taken one path. `ctas` are those that start."""
        buffer, roles = np.zeros(size, np.uint8), self.binary.program.roles
        for cta in ctas or range(int(np.prod(grid))):
            for warp in range(block[0] // 32):
                places = np.unravel_index(cta, grid[::-1])[::-1]
                special = {f"SR_CTAID.{a}": int(n) for a, n in zip("XYZ", places, strict=True)}
                special |= {"SR_TID.X": 32 * warp, "SR_VIRTUALSMID": cta, "SR_CgaCtaId": 1}
                role = next((i for i, each in enumerate(roles) if warp in each.warps), None)
                if role is None:
                    role = chance.choice([i for i, r in enumerate(roles) if not r.warps] or [0])
                _Warp(self, special, buffer, address).run(*_paths(self.binary, role), chance)
        return buffer


@cache
def _paths(binary, role):
    """The instructions on the way to a role, those on the way out of it, and where it starts."""
    own = binary.roles.each[role]
    if len(binary.regions) == 1:
        return own.offsets, own.offsets, None
    graph = binary.graph.copy()
    graph.remove_nodes_from(
        other.start for other in binary.regions if other.start not in own.offsets
    )
    exits = [at for at in own.offsets if binary.code[at].name == "EXIT"]
    ending = set(exits).union(*(nx.ancestors(graph, at) for at in exits))
    return nx.ancestors(graph, own.start), own.offsets & ending, own.start


@cache
def _successors(binary):
    return nx.to_dict_of_lists(binary.graph)


@cache
def _to_exit(binary):
    exits = {at for at, each in binary.code.items() if each.name == "EXIT"}
    far = dict.fromkeys(binary.code, len(binary.code))
    return far | nx.multi_source_dijkstra_path_length(binary.graph.reverse(), exits) | {None: -1}


class _Warp:
    def __init__(self, spliced, special, buffer, address):
        self.spliced, self.special, self.buffer, self.address = spliced, special, buffer, address
        self.now, self.cap = 0, spliced.cubin.registers
        self.values, self.ready = {}, {}  # of what probes wrote
        self.kernels, self.destroyed = set(), set()  # registers with, and robbed of, its values
        self.pending = {}  # register -> the scoreboards, and since when, that guard it
        self.probe_pending = {}

    def run(self, allowed, later, start, chance):
        spliced, old_code = self.spliced, self.spliced.binary.code
        allowed, after = allowed | {start}, _successors(spliced.binary)
        at, returns, decision, visits = 0, [], None, Counter()

        def decide(old):
            """Where the kernel goes from there; None for an exit."""
            nonlocal decision
            if decision is None or decision[0] != old:
                ways = [w for w in after[old] if w in allowed or returns]
                if old_code[old].name == "EXIT" and (start is None or allowed is later):
                    ways.append(None)
                # Most forward branches skip work, which the walk is there to see once or twice.
                visits[old] += 1
                if len(ways) > 1 and self.now > LONG_WALK and not returns:
                    ways = [min(ways, key=lambda w: _to_exit(spliced.binary).get(w, 0))]
                keen, weights = 8 if visits[old] <= 2 else 0.5, None
                if len(ways) > 1:
                    weights = [keen if w == old + 16 or (w and w <= old) else 1 for w in ways]
                decision = old, chance.choices(ways, weights)[0]
            return decision[1]

        while True:
            self.each = each = spliced.code[at]
            self._await()
            if (old := spliced.origin.get(at)) is not None:
                self._kernel(old)
                if old == start:
                    allowed = later
                if each.name == "USETMAXREG":
                    self.cap = int(each.operands.split()[-1], 16)
                    assert not self.probe_pending, f"{old:#x} takes registers that a probe reads"
                if each.name == "CALL":
                    returns.append(each.next)
                    at = each.target
                elif each.name == "RET":
                    at = returns.pop()
                elif (way := decide(old)) is None:
                    return
                elif each.table:
                    at = each.table[old_code[old].table.index(way)]
                else:
                    at = (
                        each.target
                        if each.name == "BRA" and way == old_code[old].target
                        else each.next
                    )
                decision = None
            elif each.name == "BRA":
                at = each.target if self._follows(at, decide) else each.next
            else:
                if not each.guard or (each.guard != "!PT" and self._read(each.guard)):
                    self._probe()
                at = each.next
            self.now += max(1, each.stall)

    def _follows(self, at, decide):
        """A probe's branch asks what the kernel's next branch or exit is about to ask."""
        each, spliced = self.each, self.spliced
        if not each.guard and each.operands == "`":
            return True
        if at - 16 not in spliced.origin and spliced.code[at - 16].name == "ISETP":  # its own test
            return bool(self._read(each.guard))
        (old,) = spliced.originals_from(at)
        asked = spliced.binary.code[old]
        taken = decide(old) == asked.target
        if each.operands != "`":
            assert (each.guard, each.opcode, each.operands) == (
                asked.guard,
                asked.opcode,
                asked.operands,
            )
            return taken
        assert {each.guard, asked.guard} == {asked.guard.lstrip("!"), "!" + asked.guard.lstrip("!")}
        return not taken

    def _await(self):
        if mask := wait_mask(self.each.word):
            for table, delay in ((self.pending, 0), (self.probe_pending, SCOREBOARD_DELAY)):
                for register, (boards, since) in list(table.items()):
                    if mask & boards and self.now - since >= delay:
                        del table[register]

    def _boards(self):
        word = self.each.word
        return 1 << (word >> 110 & 7) & 63, 1 << (word >> 113 & 7) & 63

    def _kernel(self, old):
        reads, writes = operands_of(self.spliced.binary)[old]
        assert not reads & self.destroyed, f"a probe overwrote an operand of {old:#x}"
        assert not writes & self.probe_pending.keys(), f"{old:#x} writes what a probe is reading"
        self.kernels |= writes
        self.destroyed -= writes
        for register in writes:
            self.values.pop(register, None)
            self.pending.pop(register, None)
        result, operands = self._boards()
        for registers, boards in ((writes, result), (reads, result | operands)):
            if boards:
                self.pending |= dict.fromkeys(registers, (boards, self.now))

    def _read(self, name, late=False):
        if name in ("RZ", "URZ") or name.lstrip("-").startswith("0x"):
            return 0 if name.endswith("Z") else int(name, 16)
        if name == "PT":
            return 1
        where = f"{self.each.opcode} {self.each.operands} at {self.each.offset:#x}"
        assert name in self.values, f"{where} reads what no probe left"
        assert self.now >= self.ready[name], f"{where} reads {name} too soon"
        assert self.ready[name] >= 0 or name not in self.probe_pending, f"{where} did not wait"
        if late:
            assert self._boards()[1], where
            self.ready[name] = 0
            self.probe_pending[name] = (self._boards()[1], self.now)
        return self.values[name]

    def _write(self, name, value, latency=LATENCY):
        where = f"{self.each.opcode} {self.each.operands} at {self.each.offset:#x}"
        assert name not in self.pending, f"{where} writes what the kernel has in flight"
        assert name not in self.probe_pending, f"{where} writes what a probe has in flight"
        assert name[0] != "R" or int(name[1:]) < self.cap - 2, f"{where} is past the role's cap"
        self.values[name], self.ready[name] = value % WORD, self.now + latency
        if name in self.kernels:
            self.destroyed.add(name)
        if board := self._boards()[0]:
            self.ready[name], self.probe_pending[name] = -1, (board, self.now)

    def _pair(self, name, late=False):
        if name.endswith("Z"):
            return 0
        return self._read(name, late) | self._read(_next(name), late) << 32

    def _write_pair(self, name, value):
        self._write(name, value)
        self._write(_next(name), value >> 32)

    def _probe(self):
        opcode = self.each.opcode
        # Blackwell's listing shows the predicates that an instruction could also write.
        text = re.sub(r"^(\w+), U?PT, U?PT,", r"\1,", self.each.operands)
        to, *given = text.split(", ")
        if opcode == "NOP":
            return None
        if opcode == "STG.E.64":
            return self._store(to, given[0])
        if opcode == "CS2R" and given == ["SR_GLOBALTIMERLO"]:
            return self._write_pair(to, WORD + self.now)
        if opcode == "CS2R.32" and given == ["SR_CLOCKLO"]:
            return self._write(to, WORD - 1000 + self.now)
        if opcode == "S2R":
            return self._write(to, self.special[given[0]])
        if opcode == "LDS":
            if self.spliced.binary.in_cluster:
                window = self._read(REGISTER.search(given[0])[0])
                assert window >> 24 == self.special["SR_CgaCtaId"], "it reads another CTA's memory"
            return self._write(to, 0)
        if opcode == "IMAD.WIDE.U32":
            a, b = map(self._read, given[:2])
            return self._write_pair(to, a * b + self._pair(given[2]))
        if opcode == "ISETP.LT.U32.AND":
            a, b = map(self._read, given[1:3])
            also = 1 if given[3] == "PT" else self.values[given[3]]
            return self._write(to, int(a < b and also), SLOW_LATENCY)
        if opcode in ("VIMNMX", "LOP3.LUT"):
            assert given.pop() == "!PT"
        rule, latency = _RULES[opcode]
        return self._write(to, rule(*map(self._read, given)), latency)

    def _store(self, place, pair):
        first, size, uniform, offset = re.fullmatch(
            r"\[(\w+)\.(U32|64)(?:\+(UR\w+))?(?:\+(0x\w+))?\]", place
        ).groups("0x0")
        at = self._pair(first, True) if size == "64" else self._read(first, True)
        at += int(offset, 16) + (self._pair(uniform) if uniform != "0x0" else 0) - self.address
        assert 0 <= at <= len(self.buffer) - 8, "a probe writes outside the buffer"
        assert at % 8 == 0
        self.buffer[at : at + 8].view("<u8")[0] = self._pair(pair, True)


def _next(register):
    kind = register.rstrip("0123456789")
    assert int(register[len(kind) :]) % 2 == 0
    return f"{kind}{int(register[len(kind) :]) + 1}"


_RULES = {
    "MOV": (lambda a: a, LATENCY),
    "R2UR": (lambda a: a, SLOW_LATENCY),
    "IADD3": (lambda a, b, c: a + b + c, LATENCY),
    "UIADD3": (lambda a, b, c: a + b + c, UNIFORM_LATENCY),
    **dict.fromkeys(("IMAD", "IMAD.IADD", "IMAD.SHL"), (lambda a, b, c: a * b + c, LATENCY)),
    "LEA": (lambda a, b, shift: (a << shift) + b, LATENCY),
    "SHF.R.U32.HI": (lambda _, shift, a: a >> shift, LATENCY),
    "LOP3.LUT": (lambda a, b, _, table: {0xC0: a & b}[table], LATENCY),
    "VIMNMX": (lambda a, b: max(each - WORD * (each >= WORD // 2) for each in (a, b)), LATENCY),
}
