"""Names a run of instructions by what it does, and counts what it asks of each pipe."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fa4opt.binary.program import MERGE, Work
from fa4opt.binary.sass import Instruction
from fa4opt.core.cards import Arch
from fa4opt.spec import Labels

# Cycles that one warp's instruction holds a pipe of its quarter of a Hopper SM: 32 / lanes.
_FMA = {"FFMA": 1, "FMUL": 1, "FADD": 1, "HFMA2": 1, "IMAD": 2}
# On an H100, F2FP takes two cycles to or from e4m3, as it does to bf16, and does not hold up exp2.
_ALU_OPCODES = "F2FP FMNMX FSEL FSETP IADD3 ISETP LEA LOP3 MOV PRMT SEL SHF VIADD VIADDMNMX VIMNMX"
_ALU = dict.fromkeys(_ALU_OPCODES.split(), 2)
_SPECIAL_CYCLES = 8
_WORD_CYCLES = 4  # for each thread of a warpgroup to move four bytes
_TENSOR_MACS = 2048  # 16-bit multiply-adds a cycle, for the whole SM
_DEPTH = 16  # of a product, in 16-bit elements; other types take as many bytes and cycles
_SHARED_BYTES = 128  # a cycle, for the whole SM
_MATRIX_BYTES = 4 * 512  # a warpgroup's four 16x16 blocks, in ldmatrix or stmatrix
_BULK = 12  # this many of an instruction is work on a fragment, and not bookkeeping
CANCEL = "UGETNEXTWORKID"  # takes over the work of a CTA that then never starts
STORES = ("STSM", "STG", "UTMASTG", "UTMAREDG", "UBLKRED")
_SLOW = {"MEMBAR": "a fence", "NANOSLEEP": "a sleep", "CALL": "a call", "LDL": "a spill"}
_SLOW |= {"LD": "a global load", "LDG": "a global load", "ATOM": "an atomic", "ATOMG": "an atomic"}

_ACTIVITIES = (
    # What it does, the phase that it belongs to, its opcodes, and how many make it count.
    ("store", "store", STORES, 1),
    ("mask", "softmax", ("FSEL",), _BULK),
    ("max", "softmax", ("FMNMX",), _BULK),
    ("exp", "softmax", ("MUFU.EX2",), _BULK),
    ("rescale", "rescale", ("FMUL",), 2 * _BULK),
    ("convert", "softmax", ("F2FP",), _BULK),
    ("load", "load", ("UTMALDG", "LDGSTS", "UBLKCP"), 1),
)


def issue_cycles(name: str) -> float:
    """For which an instruction holds its pipe."""
    if name.startswith("MUFU") or name in ("F2F", "F2I", "I2F"):
        return _SPECIAL_CYCLES
    return _WORD_CYCLES if name in ("LDS", "STS", "LDG", "STG") else (_FMA | _ALU).get(name, 1)


def slowness(opcode: str) -> str | None:
    """What an instruction is, if it can hold its warp up for hundreds of cycles."""
    return _SLOW.get(opcode.partition(".")[0])


def is_product(instruction: Instruction) -> bool:
    return instruction.name.endswith("MMA")


def product_name(instruction: Instruction, labels: Labels) -> str:
    names = (name for name, text in labels.products.items() if text in instruction.operands)
    return next(names, "MMA")


def count_work(path: Sequence[Instruction], target: Arch) -> Work:
    exp2 = sum(
        target.exp2_cycles if each.opcode.startswith("MUFU.EX2") else _SPECIAL_CYCLES
        for each in path
        if each.name == "MUFU"
    )
    work = Work(instructions=len(path), exp2=exp2, unhindered=sum(each.stall for each in path))
    if target.blackwell:
        return work
    tensor = shared = 0.0
    for each in path:
        if each.name.endswith("GMMA") and (shape := re.search(r"(\d+)x(\d+)x(\d+)", each.opcode)):
            m, n, _ = map(int, shape.groups())
            a_in_shared = each.operands.split(", ")[1].startswith("gdesc")
            tensor += m * n * _DEPTH / _TENSOR_MACS
            shared += 2 * _DEPTH * (n + m * a_in_shared) / _SHARED_BYTES
        elif each.opcode.startswith(("HMMA.16816", "HMMA.1688")):  # one in each of four warps
            half = each.opcode.startswith("HMMA.1688") and "TF32" not in each.opcode
            tensor += 4 * 16 * 8 * (_DEPTH // 2 if half else _DEPTH) / _TENSOR_MACS
        elif each.name in ("LDSM", "STSM"):
            shared += _MATRIX_BYTES / _SHARED_BYTES
    return work.but(
        tensor=tensor,
        fma=float(sum(_FMA.get(each.name, 0) for each in path)),
        alu=float(sum(_ALU.get(each.name, 0) for each in path)),
        shared=shared,
    )


def guess_role(code: Sequence[Instruction], target: Arch) -> str:
    """A name for the role whose own code this is."""
    does, names = _activities(code, Labels()), {each.name for each in code}
    if not target.blackwell:
        return "consumer" if "MMA" in does else "producer"
    signs = {
        "MMA": "MMA" in does,
        "softmax": "exp" in does or "max" in does,
        "correction": {"LDTM", "STTM"} <= names,  # O makes a round trip from tensor memory
        "load": "load" in does,
        "epilogue": "store" in does or "LDTM" in names,
        "scheduler": CANCEL in names,
    }
    return next((name for name, seen in signs.items() if seen), "idle")


def guess_branch(code: Sequence[Instruction], target: Arch) -> str:
    """A name for warps that have a job of their own within a role."""
    if (name := guess_role(code, target)) != "producer":
        return name
    does = _activities(code, Labels())
    return next((name for name in ("load", "store") if name in does), "helper")


def _merges(code: Sequence[Instruction]) -> bool:
    """Whether it weighs values that other SMs wrote, which it must read past its own cache."""
    fresh = sum(each.name == "LDG" and "STRONG" in each.opcode for each in code)
    weighs = any(each.opcode.startswith("MUFU.EX2") for each in code)
    return fresh > 1 and weighs and not any(map(is_product, code))


def describe(
    path: Sequence[Instruction], detours: Sequence[Instruction], labels: Labels
) -> tuple[str, tuple[str, ...]]:
    """The phase that a path belongs to, and all that it and its detours do."""
    always, sometimes = _activities(path, labels), _activities(detours, labels)
    # A tile that is not split is stored on a way from which a merge could also be reached.
    if _merges(path) or (_merges([*path, *detours]) and not always):
        return MERGE, (MERGE,)
    does = (*always, *(f"{name}?" for name in sometimes if name not in always))
    phase = next(iter(always.values()), "other")
    # Stores that are guarded by a bounds check lie on a detour.
    return "store" if "store" in sometimes and phase in ("other", "rescale") else phase, does


def _activities(path: Sequence[Instruction], labels: Labels) -> dict[str, str]:
    found = {name: name for name in (product_name(i, labels) for i in path if is_product(i))}
    for name, phase, opcodes, enough in _ACTIVITIES:
        if sum(each.opcode.startswith(opcodes) for each in path) >= enough:
            found[name] = phase
    return found


def source_lines(path: Sequence[Instruction], labels: Labels) -> str:
    """The range of lines in the file that most of the path comes from."""
    lines = defaultdict(list)
    for each in path:
        if each.source and each.source[0] not in labels.helpers:
            lines[each.source[0]].append(each.source[1])
    if not lines:
        return ""
    file = max(lines, key=lambda each: len(lines[each]))
    first, last = min(lines[file]), max(lines[file])
    return f"{file}:{first}" + (f"-{last}" if last > first else "")
