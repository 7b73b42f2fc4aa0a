"""Probes that a user asks for by line of source or by address, where the kernel does not wait."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.flow import CONTROL, Code, Wait
from fa4opt.binary.sass import Instruction, call_stacks
from fa4opt.core.errors import BadInput

NEAREST = 3  # lines that a refusal offers
_ADDRESS, _LINE = re.compile(r"0x[0-9a-f]+", re.IGNORECASE), re.compile(r"(.+):(\d{1,9})")


def read_place(text: str) -> tuple[str, int]:
    """A file and a line, or no file and an address."""
    if _ADDRESS.fullmatch(text.strip()):
        return "", int(text, 16)
    if not (match := _LINE.fullmatch(text.strip())):
        raise BadInput(f"cannot read --probe {text!r}; write FILE:LINE, or an address like 0x1a40")
    return match[1].removeprefix("./"), int(match[2])


def marks_at(text: str, cubin: Cubin, code: Code, usable: Collection[int]) -> Iterator[Wait]:
    """A line gets one at its first instruction for each way by which it is called. `usable` is the
    code that roles run, outside their waits."""
    file, number = read_place(text)
    if not file and number not in code:
        raise BadInput(f"--probe {text}: no instruction starts there; the last is {max(code):#x}")
    copies = _copies(text, cubin, code, file, number) if file else [[number]]
    allowed = ([at for at in c if at in usable and code[at].name not in CONTROL] for c in copies)
    # The compiler moves the arithmetic of addresses far ahead of its line.
    firsts = [min(c, key=lambda at: (_is_setup(code[at].name), at)) for c in allowed if c]
    if not firsts:
        raise BadInput(
            f"--probe {text}: that code is a wait, which has its probe already, or a branch, or is "
            "not run by any role. Try a line beside it"
        )
    name = f"probe {file.rpartition('/')[2]}:{number}" if file else f"probe {number:#x}"
    return (mark(code[at], name) for at in firsts)


def mark(around: Instruction, name: str = "") -> Wait:
    at = around.offset
    return Wait("probe", around, at, {at}, {at: False}, name=name)


def _is_setup(name: str) -> bool:
    return name in ("MOV", "R2UR", "S2R", "S2UR") or (name[0] == "U" and not name.startswith("UT"))


def _copies(text: str, cubin: Cubin, code: Code, file: str, number: int) -> list[list[int]]:
    stacks = call_stacks(cubin, code)
    files = {name for stack in stacks.values() for name, _ in stack}
    if not files:
        raise BadInput(f"--probe {text}: the binary has no line table. Compile it with -lineinfo")
    # It may have been built in another folder, so the longest common ending counts.
    shared = {name: _common_ending(name, file) for name in files}
    if not (most := max(shared.values())):
        names = ", ".join(sorted({name.rpartition("/")[2] for name in files}))
        raise BadInput(f"--probe {text}: no code comes from that file. It comes from {names}")
    meant = {name for name in files if shared[name] == most}
    copies, lines = defaultdict(list), set()
    for at, stack in stacks.items():
        for depth, (name, line) in enumerate(stack, 1):
            lines |= {line} if name in meant else set()
            if name in meant and line == number:
                copies[stack[:depth]].append(at)
    if len(found := {stack[-1][0] for stack in copies}) > 1:
        names = " or ".join(sorted("/".join(name.split("/")[-most - 1 :]) for name in found))
        raise BadInput(f"--probe {text} could mean {names}")
    if not copies:
        near = ", ".join(map(str, sorted(sorted(lines, key=lambda n: abs(n - number))[:NEAREST])))
        raise BadInput(f"--probe {text}: that line has no code here. The nearest that do: {near}")
    return list(copies.values())


def _common_ending(one: str, other: str) -> int:
    pairs = list(zip(one.split("/")[::-1], other.split("/")[::-1], strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
