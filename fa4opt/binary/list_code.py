"""Makes a binary's `Listing`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from fa4opt.binary.blocks import straight_runs
from fa4opt.binary.encode import INSTRUCTION
from fa4opt.binary.listing import Block, Line, Listed, Listing, Route
from fa4opt.binary.reader import Binary
from fa4opt.binary.sass import Instruction, Stack, call_stacks
from fa4opt.core.errors import BadInput
from fa4opt.core.records import read_bytes

MAX_SOURCE_BYTES = 4 * 2**20
MAX_LINE_CHARACTERS = 160
LINES_ABOVE = 3
_WAITS = re.compile(r"(wait|acquire)(?!_group)\w*\(")
_PINNED = re.compile(r"SYNCS|BAR|MEMBAR|FENCE|WARPGROUP|UTMA|STS")

# By the ends of a stretch and the first offset of a straight run: its passes for each visit.
Counts = Mapping[tuple[int, int], Mapping[int, float]]


def list_code(
    binary: Binary, sources: Mapping[str, bytes], counts: Counts | None = None
) -> Listing:
    """`sources` are the kernel's files by name. Other files are read where the binary says."""
    ends = {(s.start, s.end) for role in binary.program.roles for s in role.stretches}
    paths = {key: path for key, path in binary.paths.items() if key[:2] in ends}
    waits = {site: wait.blocker.offset for site, wait in binary.waits.items()}
    blocks = {key: _blocks(binary, key, (counts or {}).get(key[:2], {})) for key in paths}
    detours = (block.offsets for each in blocks.values() for block in each)
    offsets = sorted({*waits.values()}.union(*paths.values(), *detours))
    stacks = call_stacks(binary.cubin, binary.code)
    names = _short_names(sorted({file for at in offsets for file, _ in stacks.get(at, ())}))
    tops = Counter(stack[0][0] for stack in stacks.values() if stack)
    known = known_sources(names, max(tops, key=tops.__getitem__, default=""), sources)
    texts = {file: _numbered(known.get(file) or _read(file)) for file in names}
    stacks |= _lost_waits(binary, stacks, texts)
    places = sorted({place for at in offsets for place in stacks.get(at, ())})
    index = {place: number for number, place in enumerate(places)}
    helpers = binary.labels.helpers
    lines = (Line(file=names[file], number=n, text=texts[file].get(n, "")) for file, n in places)
    routes = (
        Route(start=key[0], end=key[1], runs=_runs(path), blocks=blocks[key])
        for key, path in paths.items()
    )
    return Listing(
        lines=tuple(lines),
        instructions={
            at: _listed(binary.code[at], [index[place] for place in stacks.get(at, ())])
            for at in offsets
        },
        routes=tuple(routes),
        waits=waits,
        helpers=(*helpers, *(n for n in names.values() if n.partition("/")[2] in helpers)),
    )


def _lost_waits(
    binary: Binary, stacks: Mapping[int, Stack], texts: Mapping[str, Mapping[int, str]]
) -> dict[int, Stack]:
    """ptxas may file a wait at an mbarrier under the line before it. Its own line is then one that
    waits and has no code, just above the next instruction that cannot be moved past it."""

    def waits(file: str, line: int) -> bool:
        return bool(_WAITS.search(texts.get(file, {}).get(line, "")))

    found, with_code = {}, {place for stack in stacks.values() for place in stack}
    for at in (wait.blocker.offset for wait in binary.waits.values() if wait.kind == "mbarrier"):
        if any(waits(*place) for place in stacks.get(at, ())):
            continue
        later = (e.offset for e in binary.code.values() if e.offset > at and _PINNED.match(e.name))
        after = stacks.get(next(later, at), ())
        above = (
            (*after[:depth], (file, line - up))
            for depth, (file, line) in reversed([*enumerate(after)])
            if after[: depth + 1] != stacks.get(at, ())[: depth + 1]
            for up in range(1, LINES_ABOVE + 1)
            if waits(file, line - up) and (file, line - up) not in with_code
        )
        if stack := next(above, None):
            found[at] = stack
    return found


def _blocks(
    binary: Binary, key: tuple[int, int, int], passes: Mapping[int, float]
) -> tuple[Block, ...]:
    way = set(binary.paths[key])
    return tuple(
        Block(first=run[0], past=run[-1] + INSTRUCTION, passes=passes.get(run[0]))
        for run in straight_runs(binary, binary.surroundings[key])
        if (passes.get(run[0], 1) != 1 if way.issuperset(run) else True)
    )


def _runs(path: list[int]) -> tuple[tuple[int, int], ...]:
    runs: list[tuple[int, int]] = []
    for at in path:
        follows = runs and runs[-1][1] == at
        runs.append((runs.pop()[0] if follows else at, at + INSTRUCTION))
    return tuple(runs)


def _listed(instruction: Instruction, stack: list[int]) -> Listed:
    guard = f"@{instruction.guard} " if instruction.guard else ""
    target = "" if instruction.target is None else f"{instruction.target:#x}"
    text = f"{guard}{instruction.opcode} {instruction.operands.replace('`', target)}"
    return Listed(text=text.strip(), stall=instruction.stall, stack=tuple(stack))


def _short_names(files: Collection[str]) -> dict[str, str]:
    """A file goes by its name, and by its folder's too where two files share one."""
    paths = {file: PurePosixPath(file) for file in files}
    counts = Counter(path.name for path in paths.values())
    return {
        file: path.name if counts[path.name] == 1 else f"{path.parent.name}/{path.name}"
        for file, path in paths.items()
    }


def known_sources(
    files: Collection[str], top: str, sources: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Which of the files that a binary names are the kernel's. It may have been built in another
    folder, which is found from `top`, the file of its outermost function. A library's file of the
    same name lies elsewhere, and is not taken for the kernel's."""
    names = (name for name in sources if f"/{top}".endswith(f"/{name}"))
    home = top.removesuffix(max(names, key=len, default=""))
    return {
        file: text
        for file in files
        for name, text in sources.items()
        if file == home + name or (name.startswith("../") and file.endswith(name[2:]))
    }


def _read(file: str) -> bytes:
    with suppress(BadInput, OSError):
        if Path(file).is_file():
            return read_bytes(Path(file), "source file", MAX_SOURCE_BYTES)
    return b""


def _numbered(source: bytes) -> dict[int, str]:
    return {
        number: line.decode(errors="replace").strip()[:MAX_LINE_CHARACTERS]
        for number, line in enumerate(source.splitlines(), 1)
    }
