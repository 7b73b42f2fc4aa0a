"""Instructions, their source lines and register liveness, as nvdisasm reports them."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.encode import INSTRUCTION
from fa4opt.core import children
from fa4opt.core.cards import ARCHS, Arch
from fa4opt.core.errors import BadInput, RunFailed

ARRIVALS = ("SYNCS.ARRIVE", "ARRIVES.LDGSTSBAR")
TIMEOUT = 120
Stack = tuple[tuple[str, int], ...]

_INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(?:@(\S+)\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_SOURCE = re.compile(r'\s*//## File "(?:.*/)?(.*)", line (\d+)')
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_LABEL = re.compile(r"(\S+):$")
_REMARK = re.compile(r'\s*\(\*".*"\*\)')
_REFERENCE = re.compile(r"`\((.*?)\)")


def nvdisasm() -> str:
    folders = [str(Path(entry, "nvidia/cu13/bin")) for entry in sys.path]
    if path := shutil.which("nvdisasm", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return path
    raise RunFailed("nvdisasm was not found. Run pip install nvidia-cuda-nvdisasm.")


@dataclass(frozen=True)
class Instruction:
    offset: int
    word: int
    guard: str  # "P0", "!P0", or "" for always
    opcode: str  # with its modifiers
    operands: str  # with "`" in place of a label
    target: int | None
    source: tuple[str, int] | None
    table: tuple[int, ...] = ()  # where an indirect branch can go

    @cached_property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def next(self) -> int:
        return self.offset + INSTRUCTION

    @property
    def stall(self) -> int:
        return self.word >> 105 & 15


@dataclass(frozen=True)
class Usage:
    """The registers that are live at an instruction or that it touches."""

    occupied: frozenset[int]
    touched: frozenset[int]
    uniform: frozenset[int]  # occupied; the chart ends at UR62 on every architecture
    written: frozenset[int]
    uniform_written: frozenset[int]


def disassemble(cubin: Cubin) -> dict[int, Instruction]:
    rows: list[tuple[Any, ...]] = []
    labels, source = {}, None
    for line in _listing(cubin):
        if match := _INSTRUCTION.match(line):
            rows.append((*match.groups(), source))
        elif match := _SOURCE.match(line):
            source = (match[1], int(match[2]))
        elif match := _LABEL.match(line):
            labels[match[1]] = len(rows) * INSTRUCTION
    if [int(row[0], 16) for row in rows] != list(range(0, len(cubin.code), INSTRUCTION)):
        raise BadInput(f"{cubin.name} is not a valid cubin: some of its code does not disassemble")
    code, tables = {}, cubin.jump_targets
    for address, guard, opcode, operands, source in rows:
        offset, label = int(address, 16), _REFERENCE.search(operands)
        word = int.from_bytes(cubin.code[offset : offset + INSTRUCTION], "little")
        operands = _REMARK.sub("", _REFERENCE.sub("`", operands)).replace(".reuse", "")
        target = labels.get(label[1]) if label else None
        if offset in tables and operands.endswith(distance := f" -{offset + INSTRUCTION:#x}"):
            operands, target = operands.replace(distance, " `"), 0  # as a return shows its base
        code[offset] = Instruction(
            offset, word, guard or "", opcode, operands, target, source, tables.get(offset, ())
        )
    return code


def architecture(cubin: Cubin) -> str:
    if cubin.old_arch:
        return cubin.old_arch
    targets = (line.split()[1] for line in _listing(cubin) if line.lstrip().startswith(".target"))
    return next(targets, "unknown")


def target_of(cubin: Cubin) -> Arch:
    name = architecture(cubin)
    if not (arch := ARCHS.get(name.rstrip("af") + "a")):
        raise BadInput(f"{cubin.name} is for {name}; fa4opt reads binaries for {', '.join(ARCHS)}")
    return replace(arch, name=name)


@lru_cache(maxsize=4)
def register_usage(cubin: Cubin) -> dict[int, Usage]:
    """Reads nvdisasm's chart, in which each register has a column headed by its number."""
    tables = [
        (_INSTRUCTION.match(line), line.partition("// |")[2].split("|"))
        for line in _run(cubin, "--print-life-ranges", "--life-range-mode", "narrow")
        if "// |" in line
    ]
    titles = [title.strip() for title in tables[0][1]]
    last_heading = next(index for index, (_, cells) in enumerate(tables) if "#" in cells[0])
    headings = [cells for _, cells in tables[1 : last_heading + 1]]

    def numbers(title: str) -> tuple[int, dict[int, int]]:
        if title not in titles:
            return 0, {}
        table = titles.index(title)
        columns = ("".join(c).strip() for c in zip(*(row[table] for row in headings), strict=True))
        return table, {place: int(text) for place, text in enumerate(columns) if text.isdigit()}

    def reader(title: str) -> Callable[[list[str], str], frozenset[int]]:
        table, columns = numbers(title)
        registers = [columns.get(place) for place in range(max(columns, default=-1) + 1)]

        @cache
        def marked(flags: bytes) -> frozenset[int]:
            return frozenset(each for each in compress(registers, flags) if each is not None)

        return lambda cells, blank: marked(cells[table].encode().translate(_flags(blank)))

    general, uniform = reader("GPR"), reader("UGPR")
    return {
        int(match[1], 16): Usage(
            occupied=general(cells, " "),
            touched=general(cells, " :"),
            uniform=uniform(cells, " "),
            written=general(cells, " :v"),
            uniform_written=uniform(cells, " :v"),
        )
        for match, cells in tables
        if match
    }


@cache
def _flags(blank: str) -> bytes:
    """A table that turns these characters into 0, and all others into 1."""
    return bytes(chr(code) not in blank for code in range(256))


def call_stacks(cubin: Cubin, code: Mapping[int, Instruction]) -> dict[int, Stack]:
    """The files and lines that each instruction was reached through, outermost call first."""
    # A kernel that was moved to another alignment starts with NOPs that its line table lacks.
    moved = next(at for at, each in code.items() if each.name != "NOP")
    return {at + moved: stack for at, stack in _call_stacks(cubin).items()}


@lru_cache(maxsize=4)
def _call_stacks(cubin: Cubin) -> dict[int, Stack]:
    stacks: dict[int, Stack] = {}
    stack: Stack = ()
    pending: list[tuple[str, int]] = []
    for line in _run(cubin, "--print-line-info-inline"):
        if match := _PLACE.match(line):
            pending.append((match[1], int(match[2])))
            if " inlined at " not in line:
                stack, pending = tuple(reversed(pending)), []
        elif match := _INSTRUCTION.match(line):
            stacks[int(match[1], 16)] = stack
    return stacks


def read_ahead(cubin: Cubin) -> None:
    """Run nvdisasm side by side for all that the functions above will be asked."""
    with ThreadPoolExecutor() as threads:
        for reading in [threads.submit(read, cubin) for read in (_listing, register_usage)]:
            reading.exception()  # whoever asks for it is told what went wrong


@lru_cache(maxsize=16)  # nvdisasm takes half a second to start
def _listing(cubin: Cubin) -> tuple[str, ...]:
    return _run(cubin, "--print-line-info")


def _run(cubin: Cubin, *options: str) -> tuple[str, ...]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin.for_nvdisasm)
        file.flush()
        only = ("--cuda-function-index", str(cubin.symbol_index))
        command = [nvdisasm(), "--print-code", *only, *options, file.name]
        try:
            done = children.run(command, timeout=TIMEOUT, encoding="utf-8", errors="replace")
        except subprocess.TimeoutExpired:
            raise BadInput(f"nvdisasm did not finish reading {cubin.name} in {TIMEOUT} s") from None
    if done.returncode == -signal.SIGKILL:
        raise RunFailed(f"nvdisasm was killed while it read {cubin.name}; is memory short?")
    if done.returncode:
        complaint = done.stderr.strip()[:200] or "it crashed"
        raise BadInput(f"{cubin.name} is not a valid cubin; nvdisasm says: {complaint}")
    return tuple(done.stdout.splitlines())
