"""A binary's instructions and their source, as a trace keeps them for `show --source`."""

from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from fa4opt.binary.encode import INSTRUCTION
from fa4opt.core.records import Record, Stored


class Line(Record):
    file: str
    number: int
    text: str = ""  # empty where the file could not be found


class Listed(Record):
    """One instruction."""

    text: str
    stall: NonNegativeInt  # cycles that the compiler makes the warp wait before the next one
    stack: tuple[NonNegativeInt, ...] = ()  # indices of lines, from the outermost call inward

    @property
    def opcode(self) -> str:
        return next((word for word in self.text.split() if not word.startswith("@")), "")

    @property
    def name(self) -> str:
        """The opcode without its modifiers, unless those say which function it is."""
        return self.opcode if self.opcode.startswith("MUFU") else self.opcode.partition(".")[0]


class Block(Record):
    """A straight run of code on some way between the two ends of a stretch."""

    first: int
    past: int
    passes: NonNegativeFloat | None = None  # for each visit of the stretch, if they were counted

    @property
    def offsets(self) -> range:
        return range(self.first, self.past, INSTRUCTION)


class Route(Record):
    """The instructions of one stretch."""

    start: int
    end: int
    runs: tuple[tuple[int, int], ...]  # the first offset of each straight run, and the one past it
    blocks: tuple[Block, ...] = ()  # those that `runs` leave out, or that are not passed just once

    @property
    def offsets(self) -> list[int]:
        return [at for first, past in self.runs for at in range(first, past, INSTRUCTION)]

    @property
    def passes(self) -> dict[int, float]:
        """How often a visit runs each instruction. Uncounted, it takes the shortest way."""
        passes = dict.fromkeys(self.offsets, 1.0)
        for block in self.blocks:
            passes |= {} if block.passes is None else dict.fromkeys(block.offsets, block.passes)
        in_order = sorted(passes) if len(passes) > self.length else passes
        return {at: passes[at] for at in in_order if passes[at]}

    @property
    def length(self) -> int:
        return sum(past - first for first, past in self.runs) // INSTRUCTION


class Listing(Stored):
    noun = "trace"

    lines: tuple[Line, ...]
    instructions: dict[int, Listed]  # by offset
    routes: tuple[Route, ...]
    waits: dict[int, int]  # site -> the offset of the instruction that blocks
    helpers: tuple[str, ...] = ()  # files whose lines say nothing about what the code is doing

    @property
    def counted(self) -> bool:
        """Whether it knows which branches were taken."""
        return any(block.passes is not None for route in self.routes for block in route.blocks)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        listed = self.instructions
        if any(index >= len(self.lines) for each in listed.values() for index in each.stack):
            raise ValueError("its instructions name lines that it does not list")
        runs = {run for route in self.routes for run in route.runs}
        runs |= {(block.first, block.past) for route in self.routes for block in route.blocks}
        if (
            not all(first < past for first, past in runs)
            or not all(at in listed for run in runs for at in range(*run, INSTRUCTION))
            or not all(at in listed for at in self.waits.values())
            or any(route.length > len(listed) for route in self.routes)
        ):
            raise ValueError("its stretches run through instructions that it does not list")
        return self
