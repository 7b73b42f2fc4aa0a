"""Follows the first thread of each warp through the code, with the values that its id decides.

That tells which role a warp takes, and which barrier an address in a register stands for. Only
names depend on it, never a probe.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import networkx as nx

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import Code
from fa4opt.binary.registers import UNIFORM
from fa4opt.binary.sass import Instruction, Usage

Values = dict[str, int]  # by the register's name; what is absent is unknown

_WORD = 2**32
_MAX_THREADS = 1024
_FIXED = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, "SR_CgaCtaId": 0}
_PREDICATE = re.compile(r"\bU?P\d\b")
_FLOATING = ("F", "H", "Q", "MUFU")
_COMPARE = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMBINE = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Known(NamedTuple):
    warps: dict[int, tuple[int, ...]]  # by the offset at which their role starts
    addresses: dict[int, int]  # of the barrier at a try, for the first warp that gets there
    reached: dict[int, set[int]]  # the code that each warp may run


def follow_warps(
    cubin: Cubin, code: Code, graph: nx.DiGraph, usage: dict[int, Usage], block: Sequence[int]
) -> Known:
    threads, *others = block or (0,)
    if not 0 < threads <= _MAX_THREADS or any(size != 1 for size in others):
        return Known({}, {}, {})
    results = {at: _results(code[at], usage[at]) for at in usage}
    warps, follow = range(-(-threads // 32)), _Thread(cubin.constants, code, graph, results).run
    starts = [at for at, each in code.items() if each.name == "USETMAXREG"]
    if not starts:
        # Without mbarriers, warps have no cheap way to do different jobs.
        apart = any(each.name == "SYNCS" for each in code.values())
        runs = [follow(32 * warp) for warp in (warps if apart else [0])]
        return Known({0: tuple(warps)}, _addresses(code, runs[0]), dict(enumerate(map(set, runs))))
    addresses: dict[int, int] = {}
    roles, certain, offsets = defaultdict(list), True, {}
    for warp in reversed(warps):
        reached = follow(32 * warp)
        taken = [at for at in starts if at in reached]
        certain &= len(taken) <= 1
        for at in taken:
            roles[at].append(warp)
        addresses |= _addresses(code, reached)
        offsets[warp] = set(reached)
    by_role = {at: tuple(sorted(roles[at])) for at in roles} if certain else {}
    return Known(by_role, addresses, offsets)


def _addresses(code: Code, reached: dict[int, Values]) -> dict[int, int]:
    found = {}
    for at, values in reached.items():
        place = re.search(r"\[(.*)\]", code[at].operands) if code[at].name == "SYNCS" else None
        if place and (address := _address(place[1], values)) is not None:
            found[at] = address
    return found


class _Thread(NamedTuple):
    constants: bytes
    code: Code
    graph: nx.DiGraph
    results: dict[int, set[str]]  # the registers that each instruction writes

    def run(self, thread: int) -> dict[int, Values]:
        """What holds on arrival at each instruction that the thread may reach."""
        reached, todo = {0: {"SR_TID.X": thread}}, {0}
        while todo:
            todo.remove(at := min(todo))
            each = self.code[at]
            guard = _value(each.guard, reached[at]) if each.guard else 1
            after = reached[at] if guard == 0 else self._execute(each, reached[at])
            if guard is None:
                after = _agreed(after, reached[at])
            if each.name == "USETMAXREG":
                after = after | {"role": at}
            for onward in self._onward(each, guard, reached[at]):
                if self.code[onward].name == "USETMAXREG" and after.get("role", onward) != onward:
                    continue  # it has its role
                merged = _agreed(reached[onward], after) if onward in reached else after
                if merged != reached.get(onward):
                    reached[onward] = merged
                    todo.add(onward)
        return reached

    def _onward(self, each: Instruction, guard: int | None, values: Values) -> Iterable[int]:
        ways = self.graph[each.offset]
        if each.table and guard:
            target = _value(each.operands.split()[0], values)
            return [way for way in ways if way == target] or list(ways)
        if each.name not in ("BRA", "EXIT"):
            return list(ways)
        condition = each.operands.removesuffix("`").strip(", ")
        taken = _value(condition, values) if condition and guard else guard
        if taken is None:
            return list(ways)
        return [way for way in ways if way == (each.target if taken else each.next)]

    def _execute(self, each: Instruction, values: Values) -> Values:
        if each.name == "BRA":
            return values
        lost = self.results[each.offset]
        if each.name in ("R2P", "UR2UP", "CALL"):
            lost = lost.union(filter(_PREDICATE.fullmatch, values))
        if each.name.startswith(_FLOATING) and lost.isdisjoint(values):
            return values  # as most of a kernel's instructions do
        after = {name: value for name, value in values.items() if name not in lost}
        operands = each.operands.split(", ")
        if each.opcode == "LOP3.LUT" and _PREDICATE.fullmatch(operands[0]):
            # It has two results: the bits, and whether any of them is set.
            bits = self._compute(each, operands[2:], values) if operands[-1] == "!PT" else None
            if bits is not None:
                after[operands[0]] = int(bits != 0)
                after |= {operands[1]: bits} if operands[1] in lost else {}
            return after
        result = operands[each.name == "SHFL"] if len(operands) > 1 else None
        if result in lost and (value := self._compute(each, operands[1:], values)) is not None:
            after[str(result)] = value % _WORD
        return after

    def _compute(self, each: Instruction, sources: list[str], values: Values) -> int | None:
        opcode = each.opcode.removeprefix("U")
        if opcode == "LDC" and (entry := re.fullmatch(r"c\[0x2\]\[(.*)\]", sources[0])):
            at = _address(entry[1], values)
            return None if at is None else int.from_bytes(self.constants[at : at + 4], "little")
        if opcode == "SHFL.IDX":
            sources = sources[1:3]
        elif opcode.startswith(("IADD3", "ISETP", "PLOP3", "VIMNMX", "VIADDMNMX")):
            outputs = 1 if opcode.startswith(("ISETP", "PLOP3")) else 2
            while outputs and sources and re.fullmatch(r"U?P[\dT]", sources[0]):
                sources, outputs = sources[1:], outputs - 1
        if (rule := _comparison(opcode) or _RULES.get(opcode)) is None:
            return None
        numbers = [number for text in sources if (number := _value(text, values)) is not None]
        if len(numbers) != len(sources):
            return None
        try:
            return rule(*numbers)
        except TypeError:  # a form with other operands
            return None


def _results(each: Instruction, usage: Usage) -> set[str]:
    named = {f"R{n}" for n in usage.written} | {f"UR{n}" for n in usage.uniform_written}
    # Results come first among the operands, and no instruction has more than three.
    predicates = filter(_PREDICATE.fullmatch, each.operands.split(", ")[:3])
    return named.union(predicates, _uncharted(each))


def _uncharted(each: Instruction) -> list[str]:
    """The uniform registers that it writes past the end of nvdisasm's chart."""
    result = re.match(r"(U?P\w, )?UR(\d+)", each.operands)
    if not result or (result[1] and "SETP" in each.name):
        return []
    width = 4 if ".128" in each.opcode else 2 if re.search("64|WIDE", each.opcode) else 1
    return [f"UR{n}" for n in range(int(result[2]), int(result[2]) + width) if n >= UNIFORM.stop]


def _address(text: str, values: Values) -> int | None:
    terms = [_value(term, values) for term in text.split("+")]
    return None if None in terms else sum(filter(None, terms))


def _signed(value: int) -> int:
    return value - _WORD * (value >= _WORD // 2)


def _look_up(a: int, b: int, c: int, table: int, _: int) -> int:
    bits = ((a >> n & 1) << 2 | (b >> n & 1) << 1 | (c >> n & 1) for n in range(32))
    return sum((table >> index & 1) << n for n, index in enumerate(bits))


_PRODUCTS = ("IMAD", "IMAD.U32", "IMAD.MOV", "IMAD.MOV.U32", "IMAD.SHL.U32", "IMAD.IADD")
_RULES: dict[str, Callable[..., int | None]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR", "CS2R"), lambda a: a),
    **dict.fromkeys(_PRODUCTS, lambda a, b, c: a * b + c),
    "IADD3": lambda a, b, c: a + b + c,
    "VIADD": lambda a, b: a + b,
    "LEA": lambda a, b, shift: (a << shift % 32) + b,
    "SHF.L.U32": lambda a, shift, _: a << min(shift, 32),
    "SHF.R.U32.HI": lambda _, shift, a: a >> shift,
    "SHF.R.S32.HI": lambda _, shift, a: _signed(a) >> shift,
    "LOP3.LUT": _look_up,
    "PLOP3.LUT": lambda *operands: _look_up(*operands) & 1,
    "SEL": lambda a, b, first: a if first else b,
    "VIMNMX.U32": lambda a, b, least: (min if least else max)(a, b),
    "VIADDMNMX.U32": lambda a, b, c, least: (min if least else max)((a + b) % _WORD, c),
    "SHFL.IDX": lambda a, lane: a if lane == 0 else None,
}


@cache
def _comparison(opcode: str) -> Callable[..., int] | None:
    if not (match := re.fullmatch(r"ISETP\.(EQ|NE|LT|LE|GT|GE)(\.U32)?\.(AND|OR|XOR)", opcode)):
        return None
    compare, read, combine = _COMPARE[match[1]], int if match[2] else _signed, _COMBINE[match[3]]
    return lambda a, b, also: combine(int(compare(read(a), read(b))), also)


def _value(operand: str, values: Values) -> int | None:
    name = operand.lstrip("!~-")
    literal = name.startswith("0x") and re.fullmatch(r"0x[0-9a-f]+", name)
    value = int(name, 16) if literal else _FIXED.get(name, values.get(name))
    if value is None or name == operand:
        return value
    return {"!": 1 - value, "~": ~value, "-": -value}[operand[0]] % _WORD


def _agreed(one: Values, other: Values) -> Values:
    if one is other:
        return one
    return {name: value for name, value in one.items() if other.get(name) == value}
