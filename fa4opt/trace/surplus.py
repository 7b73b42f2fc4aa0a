"""Instructions beyond what attention's arithmetic needs, by the line that they come from."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fa4opt.binary.listing import Line
from fa4opt.binary.work import issue_cycles
from fa4opt.trace.executed import Executed, Op
from fa4opt.trace.source import Part

FEWEST = 16  # instructions; fewer are bookkeeping, and no work on a fragment
NEARLY_ALL = 0.8
CONTENTION = 1.7  # beside other warps, code takes about this many times its own cycles
NARROW = "narrow "
_MEMORY = ("LDS", "STS", "LDG", "STG")
_NOT_ARITHMETIC = ("HGMMA", "QGMMA", "HMMA", "WARPGROUP", "SYNCS", "BAR", "LDSM", "STSM", *_MEMORY)


class Task(NamedTuple):
    """What a launch is known to compute beyond plain attention's forward pass."""

    backward: bool
    capped: bool


class Surplus(NamedTuple):
    line: Line
    opcodes: dict[str, float]  # in an iteration, or outside the loop in a tile
    cycles: float  # that they take
    keys: set[int]  # of the spans that run them


def surplus(ran: Executed, part: Part, task: Task) -> Iterator[Surplus]:
    ops = [(op, span) for span in ran.parts[part] for op in span.ops]
    if not (allowed := _needs(ran, [op for op, _ in ops], part, task)):
        return
    lines: defaultdict[Line, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    spent: Counter[tuple[Line, str]] = Counter()
    keys = defaultdict(set)
    for op, span in ops:
        if name := _counted_as(op):
            lines[line := ran.code.line_to_change(op.offset)][name] += op.passes
            if not span.kind.tensor:
                spent.update({(line, name): span.cycles * op.issue / span.issue})
            keys[line].add(span.key)

    def oddness(line: Line) -> float:
        return sum(max(0, n - allowed[name]) for name, n in lines[line].items())

    # What is needed goes first to the lines that do nothing else.
    beyond = {}
    for line in sorted(lines, key=lambda each: (oddness(each), -sum(lines[each].values()))):
        more = {name: n - allowed[name] for name, n in lines[line].items()}
        allowed.update({name: -min(n, allowed[name]) for name, n in lines[line].items()})
        beyond[line] = {name: n for name, n in more.items() if n >= FEWEST / 2}
    found = []
    for line, opcodes in beyond.items():
        if line.file and sum(opcodes.values()) >= FEWEST:
            # A multiply and an add stand in for an FFMA that is missing.
            fused = min(allowed["FFMA"], opcodes.get("FMUL", 0), opcodes.get("FADD", 0))
            cycles = sum(n * _cost(name) for name, n in opcodes.items()) - fused
            measured = sum(spent[line, name] * n / lines[line][name] for name, n in opcodes.items())
            # Only the loop's arithmetic has other work to hide its latency, and no bank conflicts.
            hides = part == "loop" and not any(name.startswith(NARROW) for name in opcodes)
            cycles = CONTENTION * cycles if hides else max(cycles, measured)
            found.append(Surplus(line, dict(Counter(opcodes).most_common()), cycles, keys[line]))
    yield from _by_call(_with_neighbours(found), ran, part)


def _with_neighbours(found: Sequence[Surplus]) -> list[Surplus]:
    """The compiler files some of a line's instructions under its neighbours. So a line takes in
    those that have fewer of the same opcodes, in the same stretches."""
    rest, joined = sorted(found, key=lambda each: -each.cycles), []
    while rest:
        top = rest[0]
        alike = [e for e in rest if e.opcodes.keys() <= top.opcodes.keys() and e.keys & top.keys]
        rest = [each for each in rest if each not in alike]
        joined.append(_sum(top.line, alike))
    return joined


def _by_call(found: list[Surplus], ran: Executed, part: Part) -> Iterator[Surplus]:
    """Where several lines make up nearly all of a call, it is the call that is not needed."""
    if len(found) < 2:
        yield from found
        return
    sizes: defaultdict[Line, float] = defaultdict(float)
    beneath: defaultdict[tuple[Line, Line], float] = defaultdict(float)  # by call and inner line
    for op in ran.ops(part):
        for call in (callers := ran.code.callers(op.offset)):
            sizes[call] += op.passes
            beneath[call, callers[0]] += op.passes
    for call in sorted(sizes, key=sizes.__getitem__):
        own = [e for e in found if 2 * beneath[call, e.line] > sum(e.opcodes.values())]
        counts = [sum(each.opcodes.values()) for each in own]
        if own and NEARLY_ALL * sizes[call] <= sum(counts) > max(counts) / NEARLY_ALL:
            found = [each for each in found if each not in own]
            yield _sum(call, own)
    yield from found


def _sum(line: Line, parts: Sequence[Surplus]) -> Surplus:
    opcodes = sum((Counter(each.opcodes) for each in parts), Counter[str]())
    keys = {key for each in parts for key in each.keys}
    return Surplus(line, dict(opcodes.most_common()), sum(each.cycles for each in parts), keys)


def _needs(ran: Executed, ops: Sequence[Op], part: Part, task: Task) -> Counter[str]:
    """By opcode. Every score ends in a conversion, and so does every element of the output."""
    backward, counts = task.backward, Counter[str]()
    for op in ops:
        counts.update({op.name: op.passes})
    # A polynomial may stand in for the exponentials, but not for the multiply-adds before them.
    most = max(counts["MUFU.EX2"], counts["FFMA"] if part == "loop" else 0)
    # A backward loop converts both P and dS, but a second one that makes dQ converts only dS.
    scores = min(most, counts["F2FP"] * (1 if backward and part == "loop" else 2))
    if part == "loop" and not scores:
        return Counter()
    needs = Counter({"FFMA": scores, "FADD": scores, "MUFU.EX2": scores, "FMNMX": scores})
    capped = counts["MUFU.TANH"]
    needs.update({"F2FP": counts["F2FP"], "MUFU.TANH": capped, "FMUL": capped})
    if task.capped and not capped:  # another special function stands in for the tanh
        needs.update({"MUFU.EX2": counts["MUFU.EX2"] / 2, "FMUL": counts["MUFU.EX2"] / 2})
    if backward:
        needs.update({"FMUL": scores + capped, "FFMA": capped, "clamp": capped})
    if part == "outside":  # a mask, and an output that is cleared, scaled and stored
        output = max(0, 2 * counts["F2FP"] - scores * (2 if backward else 1))
        needs.update({"FSEL": scores, "ISETP": scores, "FMUL": output})
        needs.update(dict.fromkeys(("MOV", "CS2R", "IMAD"), output))
    return needs


def _counted_as(op: Op) -> str | None:
    if op.name in _MEMORY and not op.opcode.endswith((".64", ".128")) and ".128." not in op.opcode:
        return NARROW + op.name
    if op.name == "FMNMX" and not op.text.split(", ")[2].lstrip("-|").startswith("R"):
        return "clamp"  # against a constant, so it is no part of the search for a maximum
    uniform = op.name.startswith("U") or op.name == "R2UR"  # for the products' descriptors
    return None if uniform or op.name in _NOT_ARITHMETIC else op.name


def _cost(name: str) -> float:
    return issue_cycles("FMNMX" if name == "clamp" else name.removeprefix(NARROW))
