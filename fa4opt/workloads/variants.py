"""What a variant's file adds to a workload. Importing this module imports PyTorch."""

from dataclasses import replace
from pathlib import Path

from fa4opt.core.errors import BadInput
from fa4opt.variants.files import CPU, load, register
from fa4opt.variants.tracing import Blocks, trace
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.interfaces import Workload

USUAL_BLOCKS = (128, 128)  # those of PyTorch's `create_block_mask`


def with_variant(workloads: list[Workload], file: Path) -> list[Attention]:
    name, changed = register(file), []
    for each in workloads:
        if not isinstance(each, Attention) or each.variant not in ("", name):
            why = "has another variant" if isinstance(each, Attention) else "is not attention"
            raise BadInput(f"--variant cannot be applied to {each.key}, which {why}")
        changed.append(replace(each, variant=name))
    return changed


def under_block_masks(workload: Attention) -> list[Attention]:
    """The same call with a `BlockMask` of its mask: one for all heads, and one for each."""
    score_mod, mask_mod, *_ = load(workload.variant)
    forms = [Blocks.stand_in(heads, USUAL_BLOCKS) for heads in (1, 2) if mask_mod]
    return [replace(workload, variant=trace(score_mod, mask_mod, CPU, each)[0]) for each in forms]
