"""What is fixed when a variant's launches are compiled, beyond the kernel that it builds on."""

from dataclasses import dataclass

from fa4opt.variants.program import (
    EMPTY,
    FULL,
    SCORE,
    TRUE,
    Node,
    Program,
    both,
    negated,
    node,
    read_program,
)

from ..serving import plan as serving
from .parameters import Parameters, parameters_of
from .rewrites import in_log2, simplified

# An entry of a list is twice a block's number, plus 1 if the mask must be evaluated in it.
ABSENT = 2**22
SURVEY_WARPS, WARP_BLOCKS = 4, 4  # of a CTA, and the blocks that each surveys


def mask_in_tile(program: Program, queries: int, keys: int, grouped: bool) -> Node:
    """For tiles of this size. One that lies inside a block of a block mask need not look it up."""
    if program.block is None or (grouped and "h" in program.block.inputs):
        return simplified(program.visible)
    inside = not (program.block_size[0] % queries or program.block_size[1] % keys)
    return simplified(program.mask if inside else program.visible)


def score_of(program: Program) -> Node | None:
    """In log2 units."""
    return None if program.score is SCORE else in_log2(program.score)


@dataclass(frozen=True)
class Plan(serving.Plan):
    program: str
    listed: bool  # whether a survey lists each tile's blocks. If not, it visits all in its range

    @property
    def splits(self) -> bool:
        return super().splits and not self.listed

    @property
    def score(self) -> Node | None:
        return score_of(read_program(self.program))

    @property
    def mask(self) -> Node:
        program = read_program(self.program)
        if not self.listed:
            return simplified(program.visible)
        return mask_in_tile(program, self.tile_queries, self.tile_n, self.group > 1)

    @property
    def parameters(self) -> Parameters:
        return parameters_of(self.score or TRUE, self.mask)


@dataclass(frozen=True)
class SurveyPlan:
    """A slot is one tile's queries, or in a backward pass its keys. Its list runs the other way."""

    program: str
    causal: bool
    windowed: bool
    paged: bool
    queries: int  # in a block
    keys: int
    of_keys: bool  # whether the slots are

    @property
    def tests(self) -> tuple[Node, Node]:
        """A block is listed if the first holds anywhere in it, and is full if the second holds
        everywhere. A block mask is surveyed once, so the tensors of its function are left out."""
        program = read_program(self.program)
        wanted = full = program.visible
        if program.block is not None and "read" in program.mask.inputs:
            wanted, full = negated(program.block_is(EMPTY)), program.block_is(FULL)
        q, k, queries, keys, window = (
            node(n, "int") for n in ["q", "k", "queries", "keys", "window"]
        )
        behind = node("sub", "int", node("add", "int", q, keys), node("add", "int", k, queries))
        if self.causal:
            wanted = both(wanted, node("le", "bool", node("constant", "int", detail=0), behind))
        if self.windowed:
            wanted = both(wanted, node("lt", "bool", behind, window))
        return simplified(wanted), simplified(full)

    @property
    def by_head(self) -> bool:
        return any("h" in each.inputs for each in self.tests)

    @property
    def parameters(self) -> Parameters:
        return parameters_of(*self.tests)

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a slot, and of a block of its list."""
        return (self.keys, self.queries) if self.of_keys else (self.queries, self.keys)
