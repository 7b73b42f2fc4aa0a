"""What an idea does to the incumbent's binary, as far as that can be told with no GPU."""

import re
from collections import Counter
from collections.abc import Mapping
from difflib import unified_diff

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.inspection import RoleReport, inspect
from fa4opt.binary.list_code import list_code
from fa4opt.binary.protocol import Unpaired, check_barriers
from fa4opt.binary.reader import Binary
from fa4opt.binary.sass import Instruction
from fa4opt.build.artifact import Artifact
from fa4opt.core.records import Record
from fa4opt.spec import Labels
from fa4opt.trace.line_diff import LineChange, Side, built_side, changed_lines

# Which registers and addresses an instruction uses changes with almost any edit.
_NUMBERED = re.compile(r"\b(U?[RP])\d+\b")


class Figure(Record):
    name: str
    before: float
    after: float


class Change(Record):
    """Of the main stage. The main loop is one lap, by its shortest path, of the role that has the
    most arithmetic."""

    same_code: bool
    figures: tuple[Figure, ...]
    opcodes: dict[str, int]  # how many more of each the main loop has
    loop_diff: str  # a unified diff of the main loop's instructions, without register numbers
    lines: tuple[LineChange, ...] = ()  # of source, that gained or lost instructions


def unpaired_in(built: Artifact) -> tuple[Unpaired, ...] | None:
    """The faults in the barrier protocol of all its stages, or None if none can be checked."""
    checks = [
        check_barriers(Cubin.read(stage.cubin), stage.manifest.labels or Labels())
        for stage in built.stages.values()
    ]
    if all(check is None for check in checks):
        return None
    return tuple(fault for check in checks for fault in check or ())


def newly_unpaired(before: Artifact, after: Artifact) -> tuple[Unpaired, ...] | None:
    """The incumbent runs, so what the check says of it too is no fault."""
    if not (faults := unpaired_in(after)):
        return faults
    known = {(each.wait, each.fault) for each in unpaired_in(before) or ()}
    return tuple(each for each in faults if (each.wait, each.fault) not in known)


def change_between(before: Artifact, after: Artifact, *sources: Mapping[str, bytes]) -> Change:
    """`sources` are the files of each, by name."""
    same = before.manifest.code_sha256 == after.manifest.code_sha256
    old_figures, old_loop, old_side = read = _read(before, sources[0])
    new_figures, new_loop, new_side = read if same else _read(after, sources[1])
    opcodes = Counter(each.name for each in new_loop)
    opcodes.subtract(each.name for each in old_loop)
    diff = unified_diff(_lines(old_loop), _lines(new_loop), "incumbent", "idea", n=1, lineterm="")
    return Change(
        same_code=same,
        figures=tuple(
            Figure(name=name, before=old_figures.get(name, 0), after=new_figures.get(name, 0))
            for name in old_figures | new_figures
        ),
        opcodes={name: more for name, more in opcodes.most_common() if more},
        loop_diff="\n".join(diff),
        lines=changed_lines(old_side, new_side),
    )


def _read(
    built: Artifact, sources: Mapping[str, bytes]
) -> tuple[dict[str, float], list[Instruction], Side]:
    binary = Binary(Cubin.read(built.cubin), built.manifest.labels or Labels())
    found = inspect(binary)
    side = built_side(list_code(binary, sources), found.roles)
    figures: dict[str, float] = {
        "instructions": found.instructions,
        "bytes of spills": found.spill_bytes,
    }
    for role, region in zip(found.roles, binary.roles.each, strict=True):
        used = (int(n) for at in region.offsets for n in _registers(binary.code[at]))
        figures[f"{role.name}: registers allowed"] = role.registers
        figures[f"{role.name}: highest register named"] = max(used, default=0)
    if not (main := max(found.roles, key=_arithmetic, default=None)):
        return figures, [], side
    loop: list[Instruction] = []
    for stretch in main.main_loop:
        path = binary.paths[stretch.start, stretch.end, stretch.work.instructions]
        loop += [binary.waits[stretch.start].blocker, *(binary.code[at] for at in path)]
    for pipe, cycles in main.pipes.items():
        figures[f"main loop: {'instructions' if pipe == 'issue' else f'{pipe} cycles'}"] = cycles
    figures["main loop: spill instructions"] = sum(each.name in ("LDL", "STL") for each in loop)
    return figures, loop, side


def _arithmetic(role: RoleReport) -> tuple[float, float]:
    return role.pipes.get("tensor", 0), role.pipes.get("issue", 0)


def _registers(each: Instruction) -> list[str]:
    return re.findall(r"\bR(\d+)\b", each.operands)


def _lines(loop: list[Instruction]) -> list[str]:
    texts = (f"{each.guard and '@' + each.guard} {each.opcode} {each.operands}" for each in loop)
    return [_NUMBERED.sub(r"\1", text).strip() for text in texts]
