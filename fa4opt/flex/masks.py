"""Masks that models and engines often need. They are written as any user's would be."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.variants.tracing import Function, TracedMask, position, trace_ahead

Tensor = torch.Tensor


def _spans(ids: Tensor) -> Function:
    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        own = position(q_idx)
        return (kv_idx <= own) | ((ids[b, own] >= 0) & (ids[b, own] == ids[b, kv_idx]))

    return mask_mod


def _tree(visible: Tensor) -> Function:
    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        draft = kv_idx - position(q_idx) + q_idx
        return (draft < 0) | (
            visible[b, q_idx, draft] if visible.ndim == 3 else visible[q_idx, draft]
        )

    return mask_mod


_SPANS = trace_ahead(_spans, torch.int32, 2)
_TREES = {axes: trace_ahead(_tree, torch.bool, axes) for axes in (2, 3)}


def spans(ids: Tensor) -> TracedMask:
    """A causal mask, under which the tokens of one span, such as an image, also see each other.

    `ids` is (requests, keys). It has each key's span, or a negative number if that is in none.
    """
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise BadInput("spans takes an int32 or int64 tensor of (requests, keys)")
    return TracedMask(_spans, *_SPANS, ids, torch.int32)


def tree(visible: Tensor) -> TracedMask:
    """A request's queries are drafts, which are also its last keys. Each sees all earlier keys.

    `visible` is (requests, drafts, drafts), or (drafts, drafts) for all requests. It says whether
    the draft of its row sees that of its column.
    """
    is_bool = isinstance(visible, Tensor) and visible.dtype == torch.bool
    if not is_bool or visible.ndim not in _TREES or visible.shape[-1] != visible.shape[-2]:
        raise BadInput("tree takes a bool tensor of (requests, drafts, drafts) or (drafts, drafts)")
    return TracedMask(_tree, *_TREES[visible.ndim], visible)
