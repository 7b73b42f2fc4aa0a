"""FlashAttention-3's function for a KV cache, with its arguments in its order."""

from typing import Any

import torch

from fa4opt.runtime.arguments import (
    descales,
    knob_words,
    query_bound,
    real_number,
    refuse,
    scale_of,
    whole_number,
    window_sides,
)
from fa4opt.runtime.call import Call, Options
from fa4opt.runtime.dispatch import attend

Tensor = torch.Tensor


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: None = None,
    rotary_sin: None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    config: Any = None,
) -> Any:
    """Attention over a cache, which is (batch, length, heads, head size) or paged.

    `k` and `v` are first written into the cache, after each request's `cache_seqlens` keys. That
    tensor is not advanced. Returns the output, or with `return_softmax_lse` the output and the
    log-sum-exp.

    The arguments that are typed `None`, and `attention_chunk`, are refused. A descale applies only
    to a tensor in e4m3, and the output is then bf16. `num_splits=1` is how FlashAttention-3 is
    asked for repeatable bits, so it turns on `batch_invariant`; other values, `pack_gqa` and
    `scheduler_metadata` are hints that the kernel does not need.
    """
    refuse(
        qv=qv,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
        attention_chunk=attention_chunk or None,
    )
    lengths, same_length = None, None
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    elif cache_seqlens is not None:
        same_length = whole_number("cache_seqlens, unless it is a tensor,", cache_seqlens)
    options = Options(
        "fa3",
        bool(causal),
        *window_sides(window_size),
        softcap=real_number("softcap", softcap),
        lse=bool(return_softmax_lse),
        batch_invariant=bool(batch_invariant) or num_splits == 1,
        max_queries=query_bound(max_seqlen_q),
        same_key_length=same_length,
        idle_sms=whole_number("sm_margin", sm_margin),
        knobs=knob_words(config),
    )
    call = Call(
        *(options, scale_of(softmax_scale), q, k_cache, v_cache, sinks, out),
        *(cu_seqlens_q, None, lengths, page_table),
        *descales(q, k_cache, q_descale, k_descale, v_descale),
        *(cache_batch_idx, cache_leftpad, k, v, cu_seqlens_k_new),
    )
    out, lse = attend(call)
    return (out, lse) if return_softmax_lse else out
