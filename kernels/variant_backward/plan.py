"""What is fixed when a variant's backward pass is compiled, beyond the usual."""

from dataclasses import dataclass

from fa4opt.variants.program import TRUE, Node, read_program, walk
from fa4opt.variants.slopes import ONE, slope

from ..backward import plan as backward
from ..variant.parameters import Parameters, parameters_of
from ..variant.plan import mask_in_tile, score_of
from ..variant.rewrites import simplified

# These may give NaN or infinity for a query past the end, which a weight of zero does not cancel.
_UNSAFE = ("div", "log2", "exp2", "sqrt", "rsqrt")


def weighty_slope(program_text: str) -> Node | None:
    """The score function's slope, or None if it only adds something finite."""
    score = read_program(program_text).score
    running = (each for each in walk(simplified(score)) if "q" in each.inputs)
    if slope(score) is ONE and not any(each.op in _UNSAFE for each in running):
        return None
    return simplified(slope(score))


@dataclass(frozen=True)
class Plan(backward.Plan):
    program: str

    @property
    def listed(self) -> bool:
        return read_program(self.program).visible is not TRUE

    @property
    def score(self) -> Node | None:
        return score_of(read_program(self.program))

    @property
    def slope(self) -> Node | None:
        return weighty_slope(self.program)

    @property
    def mask(self) -> Node:
        program = read_program(self.program)
        return mask_in_tile(program, self.tile_m, backward.TILE_KEYS, self.grouped)

    @property
    def parameters(self) -> Parameters:
        return parameters_of(self.score or TRUE, self.slope or TRUE, self.mask)
