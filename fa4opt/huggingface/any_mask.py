"""Runs a call whose mask is no set of requests, with that mask as a function in the kernel."""

from typing import Any

import torch

from fa4opt.huggingface.pattern import Parts, Pattern
from fa4opt.variants.tracing import Function, TracedMask, trace_ahead

Tensor = torch.Tensor


def _looked_up(seen: Tensor) -> Function:
    return lambda b, h, q_idx, kv_idx: seen[b, q_idx, kv_idx]  # an axis of 1 serves every index


LOOKUP = trace_ahead(_looked_up, torch.bool, 3)


def function_of(mask: Any, q: Tensor, keys: int) -> Function | None:
    """None unless the mask is boolean, and the same for every head."""
    if isinstance(mask, Parts):
        return mask.function()
    if isinstance(mask, Pattern):
        mask = mask.written
    if mask is None or (mask.ndim, mask.dtype, mask.device) != (4, torch.bool, q.device):
        return None
    batch, heads, queries, columns = mask.shape
    fits = batch in (1, len(q)) and heads == 1 and queries in (1, q.shape[1]) and columns == keys
    return TracedMask(_looked_up, *LOOKUP, mask[:, 0]) if fits else None
