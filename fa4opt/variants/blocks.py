"""Reads PyTorch's `BlockMask`, and flash-attn-4's lists of blocks, which have its form."""

from typing import Any

import torch
from torch import Tensor

from fa4opt.core.errors import BadInput
from fa4opt.variants.program import FULL, PARTIAL
from fa4opt.variants.steady import steady
from fa4opt.variants.tracing import Blocks

WHOLE = 2**30  # the block size of PyTorch's stand-in for no mask

_kept: Any = torch.utils.weak.WeakIdKeyDictionary()  # by a mask's `kv_indices`


def blocks_of(mask: Any, q: Tensor, k: Tensor) -> Blocks | None:
    """`q` and `k` are (batch, heads, length, size)."""
    if not hasattr(mask, "kv_num_blocks"):
        raise BadInput(f"block_mask must be a BlockMask, not {type(mask).__name__}")
    if tuple(size := mask.BLOCK_SIZE) == (WHOLE, WHOLE):
        return None
    queries, keys = mask.shape[-2:]
    if (queries, keys) != (q.shape[2], k.shape[2]):
        raise BadInput(
            f"block_mask was created for {queries} queries and {keys} keys, and the call has "
            f"{q.shape[2]} and {k.shape[2]}"
        )
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return block_lists(lists, (*q.shape[:2], queries, keys), tuple(size))


def block_lists(lists: Any, scores: tuple[int, ...], size: Any) -> Blocks:
    """From the counts and indices of the partial blocks, and then of the full ones or None.
    `scores` is the call's (batch, heads, queries, keys)."""
    count = tuple(-(-length // side) for length, side in zip(scores[2:], size, strict=True))
    for shape in (each.shape for each in lists if each is not None):
        if len(shape) < 3 or shape[0] not in (1, scores[0]) or shape[1] not in (1, scores[1]):
            raise BadInput(
                f"a block mask's batch and heads must each be 1 or the query's, {scores[:2]}, "
                f"not {tuple(shape[:2])}"
            )
        if shape[2] != count[0]:
            raise BadInput(f"the block mask has {shape[2]} blocks of queries, not {count[0]}")
    if torch.compiler.is_compiling():
        return Blocks(_kinds(lists, count[1]), size)
    given = [each for each in lists if each is not None]
    # Neither inference mode nor a graph's replay counts the writes to a tensor.
    if any(map(Tensor.is_inference, given)) or _is_capturing(given[0]):
        return Blocks(_kinds(lists, count[1]), size)
    state = count, [(each.data_ptr(), each._version) for each in given]
    if (kept := _kept.get(lists[1])) is None or kept[0] != state:
        kept = _kept[lists[1]] = state, steady(_kinds(lists, count[1])), lists[0], lists[2:]
    return Blocks(kept[1], size)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _kinds(lists: Any, columns: int) -> Tensor:
    """Entries that are unused, or that lie past the keys, go to a spare column."""
    leading = torch.broadcast_shapes(*(each.shape[:3] for each in lists if each is not None))
    kinds = lists[0].new_zeros((*leading, columns + 1), dtype=torch.int8)
    for kind, (counts, indices) in ((PARTIAL, lists[:2]), (FULL, lists[2:])):
        if counts is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            used = used & (indices >= 0) & (indices < columns)
            kinds.scatter_(-1, indices.where(used, columns).long().expand(*leading, -1), kind)
    return kinds[..., :columns]
