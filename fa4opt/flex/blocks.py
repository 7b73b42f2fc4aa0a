"""Reads PyTorch's `BlockMask`."""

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
    *leading, queries, keys = mask.shape
    if (queries, keys) != (q.shape[2], k.shape[2]):
        raise BadInput(
            f"block_mask was made for {queries} queries and {keys} keys, and the call has "
            f"{q.shape[2]} and {k.shape[2]}"
        )
    if len(leading) != 2 or any(a not in (1, b) for a, b in zip(leading, q.shape, strict=False)):
        raise BadInput(
            f"block_mask's batch and heads must each be 1 or the query's, {tuple(q.shape[:2])}, "
            f"not {tuple(leading)}"
        )
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    return block_lists(lists, (queries, keys), tuple(size))


def block_lists(lists: Any, lengths: tuple[int, int], size: Any) -> Blocks:
    """From the counts and indices of the partial blocks, and then of the full ones or None."""
    count = tuple(-(-length // side) for length, side in zip(lengths, size, strict=True))
    if torch.compiler.is_compiling():
        return Blocks(_kinds(lists, *count), size)
    given = [each for each in lists if each is not None]
    # Neither inference mode nor a graph's replay counts the writes to a tensor.
    if any(map(Tensor.is_inference, given)) or _is_capturing(given[0]):
        return Blocks(_kinds(lists, *count), size)
    state = count, [(each.data_ptr(), each._version) for each in given]
    if (kept := _kept.get(lists[1])) is None or kept[0] != state:
        kept = _kept[lists[1]] = state, steady(_kinds(lists, *count)), lists[0], lists[2:]
    return Blocks(kept[1], size)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _kinds(lists: Any, rows: int, columns: int) -> Tensor:
    """Entries that are unused, or that lie past the keys, go to a spare column."""
    if lists[0].shape[2] < rows:
        raise BadInput(f"the block mask has {lists[0].shape[2]} blocks of queries, not {rows}")
    kinds = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.int8)
    for kind, counts, indices in ((PARTIAL, *lists[:2]), (FULL, *lists[2:])):
        if counts is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            used &= (indices >= 0) & (indices < columns)
            kinds.scatter_(-1, indices.where(used, columns).long(), kind)
    return kinds[:, :, :rows, :columns]
