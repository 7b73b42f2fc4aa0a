"""The public functions of FlashAttention-3, with its arguments in its order.

The arguments that are typed `None` are refused. A descale applies only to a tensor in e4m3, and
the output is then bf16. `pack_gqa`, `scheduler_metadata` and `num_splits` are hints that the kernel
does not need, but see `flash_attn_with_kvcache`.
"""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.forward_only import attend_as_fa3
from fa4opt.flash.pages import with_plain_table
from fa4opt.flash.passes import merge_attention
from fa4opt.flash.rotary import rotated
from fa4opt.flash.unused import with_used_queries
from fa4opt.runtime.arguments import cache_lengths, descales, options_of, refuse, scale_of, unpacked
from fa4opt.runtime.call import Call
from fa4opt.runtime.dispatch import attend

Tensor = torch.Tensor


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **named: Any) -> Any:
    """Attention on (batch, length, heads, head size) tensors. The other arguments are those of
    `flash_attn_varlen_func` from `softmax_scale` onwards."""
    return flash_attn_varlen_func(q, k, v, None, None, None, None, None, None, *arguments, **named)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns the output, or with `return_attn_probs` the output and the log-sum-exp."""
    refuse(qv=qv)
    modes = return_attn_probs, max_seqlen_q, deterministic
    options = options_of(
        "fa3", causal, window_size, softcap, *modes, sm_margin=sm_margin, chunk=attention_chunk
    )
    layout = cu_seqlens_q, cu_seqlens_k, seqused_k, None
    scales = descales(q, k, q_descale, k_descale, v_descale)
    call = Call(options, scale_of(softmax_scale), q, k, v, None, None, *layout, *scales)
    out, lse = attend_as_fa3(with_used_queries(call, seqused_q), max_seqlen_k)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, length, 3, heads, head size). Or it is (batch, length, heads, head size),
    with `num_heads_q` heads of Q and then as many of K as of V."""
    if getattr(qkv, "ndim", None) == 4:
        others = qkv.shape[2] - (num_heads_q or 0)
        if not num_heads_q or others <= 0 or others % 2:
            raise BadInput(f"num_heads_q={num_heads_q} does not split qkv's {qkv.shape[2]} heads")
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], dim=2)
    else:
        q, k, v = unpacked("qkv", qkv)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale),
        *(window_size, attention_chunk, softcap),
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`merge_attention` for log-sum-exps that are (parts, batch, length, heads)."""
    merged, lse = merge_attention(out_partial, lse_partial.transpose(-1, -2))
    merged = merged.to(out_dtype or merged.dtype)
    if out is not None and (out.shape, out.dtype) != (merged.shape, merged.dtype):
        raise BadInput(f"out must be {merged.dtype} of shape {tuple(merged.shape)}")
    return merged if out is None else out.copy_(merged), lse.transpose(-1, -2)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """An empty tensor, since the kernel schedules itself from the lengths at each launch."""
    return cache_seqlens.new_empty(0)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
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

    With `rotary_cos` and `rotary_sin`, the queries and `k` are first turned to their positions.
    `num_splits=1` is how this function is asked for repeatable bits, so it turns on
    `batch_invariant`. With `qv`, `v_cache` is a latent cache, and adds to the scores too.
    """
    if qv is not None and getattr(k_cache, "itemsize", 2) == 1:
        raise BadInput("fa4opt.flash takes `qv` in 16 bits. For FP8, call `fa4opt.flash.mla`.")
    lengths, same_length = cache_lengths(cache_seqlens)
    options = options_of(
        *("fa3_cache", causal, window_size, softcap, return_softmax_lse, max_seqlen_q),
        batch_invariant=batch_invariant or num_splits == 1,
        config=config,
        sm_margin=sm_margin,
        same_key_length=same_length,
        chunk=attention_chunk,
    )
    call = Call(
        *(options, scale_of(softmax_scale), q, k_cache, v_cache, sinks, out),
        *(cu_seqlens_q, None, lengths, page_table),
        *descales(q, k_cache, q_descale, k_descale, v_descale),
        *(cache_batch_idx, cache_leftpad, k, v, cu_seqlens_k_new),
        qv=qv,
    )
    call = with_plain_table(call)
    if rotary_cos is not None or rotary_sin is not None:
        offsets = lengths if rotary_seqlens is None else rotary_seqlens
        call = rotated(call, rotary_cos, rotary_sin, rotary_interleaved, offsets)
    out, lse = attend_as_fa3(call) if qv is None else attend(call)
    return (out, lse) if return_softmax_lse else out
