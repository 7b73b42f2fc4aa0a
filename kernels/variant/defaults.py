"""How a variant's defaults differ from those of the serving kernel."""

from collections.abc import Iterator

from fa4opt.knobs import Config
from fa4opt.variants.program import TRUE, Program
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention

from ..serving import defaults as serving


def candidates(workload: Attention, program: Program) -> Iterator[Config]:
    """A tile of 192 rows straddles the blocks of a block mask, and would look each score up."""
    for each in serving.candidates(workload):
        if each["tile_m"] != 192 or program.block is None:
            yield each | _under_a_mask(workload, each) if program.visible is not TRUE else each


def _under_a_mask(workload: Attention, usual: Config) -> Config:
    """Chains are worth 1% on an H200 at causal, prefix and documents."""
    if workload.max_queries <= MAX_DECODE_QUERIES:
        return {}
    has_room = usual["tile_m"] == 128 and workload.head_dim_v <= 128
    chains = has_room and usual["overlap"] and usual["lazy_max"]
    return {"chain_tiles": chains, "short_boxes": workload.ragged or workload.runs_as_batch}
