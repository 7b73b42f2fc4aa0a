"""`flex_attention`, with PyTorch's arguments in its order."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Value
from fa4opt.runtime.arguments import options_of, scale_of
from fa4opt.runtime.call import Call
from fa4opt.runtime.dispatch import attend
from fa4opt.runtime.variants import with_functions
from fa4opt.variants.blocks import blocks_of
from fa4opt.variants.tracing import Function


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
    config: Mapping[str, Value] | None = None,
) -> Any:
    """Attention on (batch, heads, length, head size) tensors, as PyTorch's function has it.

    It needs no `torch.compile`. `kernel_options` only tune PyTorch's kernels, so they are not
    read; `config` takes our knobs. `return_aux` may ask for LSE, and not for `max_scores`.
    """
    _check(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise BadInput("return_lse and return_aux cannot both be given")
    if return_aux is not None and return_aux.max_scores:
        raise BadInput("fa4opt.flex does not support `max_scores`")
    blocks = None if block_mask is None else blocks_of(block_mask, query, key)
    mask_mod = None if block_mask is None else block_mask.mask_mod
    if len(key) == len(value) == 1 < len(query):
        key, value = (each.expand(len(query), -1, -1, -1) for each in (key, value))
    wants_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    options = options_of("attention", False, None, None, wants_lse, config=config)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    call = with_functions(Call(options, scale_of(scale), q, k, v), score_mod, mask_mod, blocks)
    out, lse = attend(call)
    if return_aux is not None:
        return out.transpose(1, 2), AuxOutput(lse=lse)
    return (out.transpose(1, 2), lse) if return_lse else out.transpose(1, 2)


def _check(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, given in (("query", query), ("key", key), ("value", value)):
        if not isinstance(given, torch.Tensor) or given.is_nested or given.ndim != 4:
            raise BadInput(f"{name} must be a dense tensor of (batch, heads, length, head size)")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise BadInput(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}. Pass enable_gqa=True."
        )
