"""Reads a boolean attention mask as ragged requests, if that gives exactly the same mask.

Padding, packed documents, windows and the unused end of a static cache all give such masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fa4opt.huggingface.step import can_read, once, origin_of

Tensor = torch.Tensor


class Requests(NamedTuple):
    """One call of the ragged kernel. Its requests' keys are in order, and do not overlap."""

    causal: bool
    window: int
    max_queries: int
    rows: Tensor  # of its queries, among those of the whole batch
    query_starts: Tensor
    owners: Tensor  # each request's place in the batch, and then the last one's again
    first_keys: Tensor  # within that place, and then the end of the last one's keys
    key_lengths: Tensor


def masked_attention(
    varlen: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, mask: Tensor
) -> Tensor | None:
    """The result, as (batch, length, heads, head size), or None if the mask is not such a one."""
    batch, queries = q.shape[:2]
    fits = len(mask) in (1, batch) and mask.shape[1:] == (1, queries, k.shape[1])
    if not (can_read(mask) and origin_of(mask) and fits and mask.device == q.device):
        return None
    if not (calls := once(mask, batch, lambda: read_mask(mask[:, 0].expand(batch, -1, -1)))):
        return None
    k, v, rows_apart = _as_rows(k, v)
    rows = q.flatten(0, 1)
    out = torch.zeros_like(rows)
    for call in calls:
        result, _ = varlen(
            *(rows.index_select(0, call.rows), k, v),
            cu_seqlens_q=call.query_starts,
            cu_seqlens_k=call.owners * rows_apart + call.first_keys,
            seqused_k=call.key_lengths,
            max_seqlen_q=call.max_queries,
            max_seqlen_k=mask.shape[3],
            causal=call.causal,
            window_size=(call.window - 1, 0) if call.window else (None, None),
        )
        out.index_copy_(0, call.rows, result)
    return out.unflatten(0, (batch, queries))


def _as_rows(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """Packed keys and values, and the rows from one request to the next.

    A cache has heads before lengths in memory. It is not copied: its heads' rows overlap in a view.
    """
    batch, length, heads, size = k.shape
    if any(each.requires_grad or not each.transpose(1, 2).is_contiguous() for each in (k, v)):
        return k.flatten(0, 1), v.flatten(0, 1), length
    view = ((batch - 1) * heads * length + length, heads, size), (size, length * size, 1)
    return k.as_strided(*view), v.as_strided(*view), heads * length


def read_mask(mask: Tensor) -> list[Requests] | None:
    """`mask` is (batch, queries, keys). A query that sees no key is in no request.

    This waits for the device.
    """
    if not (spans := mask.numel() and _spans(mask)):
        return None
    first, end = spans
    rows = np.flatnonzero(end > first)
    owner, first, end = rows // mask.shape[1], first[rows], end[rows]
    # Neighbours that see the same keys are an encoder's queries, or padding after a prompt.
    repeats = (np.diff(owner) == 0) & (np.diff(first) == 0) & (np.diff(end) == 0)
    flat = np.zeros(len(rows), bool)
    flat[1:] |= repeats
    flat[:-1] |= repeats
    calls = []
    for causal, chosen in ((True, ~flat), (False, flat)):
        if chosen.any():
            parts = (each[chosen] for each in (rows, owner, first, end))
            if not (call := _requests(causal, mask.device, *parts)):
                return None
            calls.append(call)
    return calls


def _spans(mask: Tensor) -> tuple[Any, Any] | None:
    """The first key that each query sees and the end of its keys, unless some query's have gaps."""
    seen, keys = mask.view(torch.uint8), mask.shape[-1]
    first = seen.argmax(-1, keepdim=True)
    end = (keys - seen.flip(-1).argmax(-1, keepdim=True)) * mask.any(-1, keepdim=True)
    places = torch.arange(keys, device=mask.device)
    if not torch.equal(mask, (places >= first) & (places < end)):
        return None
    return first.flatten().cpu().numpy(), end.flatten().cpu().numpy()


def _requests(
    causal: bool, device: torch.device, rows: Any, owner: Any, first: Any, end: Any
) -> Requests | None:
    """Under a causal mask, each query of a request sees one key more than the one before it, or
    as many if its window is full. Otherwise they all see the same keys."""
    counts = end - first
    follows = (np.diff(owner) == 0) & (np.diff(end) == int(causal))
    slides = follows & causal & (np.diff(first) == 1) & (counts[1:] == counts.max())
    heads = np.flatnonzero(np.append(True, ~(slides | (follows & (np.diff(first) == 0)))))
    starts = np.append(heads, len(rows))
    owners, firsts, ends = owner[heads], first[heads], end[starts[1:] - 1]
    if ((np.diff(owners) == 0) & (firsts[1:] < ends[:-1])).any():
        return None

    def sent(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=device)

    return Requests(
        causal=causal,
        window=int(counts.max()) if slides.any() else 0,
        max_queries=int(np.diff(starts).max()),
        rows=sent(rows, torch.int64),
        query_starts=sent(starts),
        owners=sent(np.append(owners, owners[-1])),
        first_keys=sent(np.append(firsts, ends[-1])),
        key_lengths=sent(ends - firsts),
    )
