"""The public functions of flash-attn 2, with its arguments in its order.

With `return_attn_probs`, a function gives the output, the log-sum-exp and an empty tensor, which
is what flash-attn 2 gives for the probabilities when there is no dropout.
"""

from typing import Any

import torch

from fa4opt.flash.heads import attend_at_any_head_size
from fa4opt.flash.rotary import rotated
from fa4opt.runtime.arguments import cache_lengths, options_of, refuse, scale_of, unpacked
from fa4opt.runtime.call import Call
from fa4opt.runtime.checks import Checker

Tensor = torch.Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on (batch, length, heads, head size) tensors."""
    options = options_of(
        "fa2", causal, window_size, softcap, return_attn_probs, None, deterministic
    )
    call = Call(options, scale_of(softmax_scale), q, k, v, alibi_slopes=alibi_slopes)
    return _attend(call, dropout_p)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed requests. With `block_table`, `cu_seqlens_k` gives only their lengths."""
    options = options_of(
        "fa2", causal, window_size, softcap, return_attn_probs, max_seqlen_q, deterministic
    )
    start = options, scale_of(softmax_scale), q, k, v, None, None, cu_seqlens_q
    call = Call(*start, cu_seqlens_k, alibi_slopes=alibi_slopes)
    if block_table is not None and cu_seqlens_k is not None:
        Checker(call).check_types()
        call = Call(*start, None, cu_seqlens_k.diff(), block_table, alibi_slopes=alibi_slopes)
    return _attend(call, dropout_p, max_seqlen_k)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **named: Any) -> Any:
    """`flash_attn_func` on one (batch, length, 3, heads, head size) tensor."""
    return flash_attn_func(*unpacked("qkv", qkv), *arguments, **named)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **named: Any) -> Any:
    """`flash_attn_func` with K and V in one (batch, length, 2, heads, head size) tensor."""
    return flash_attn_func(q, *unpacked("kv", kv), *arguments, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func` on one (total length, 3, heads, head size) tensor."""
    lengths: tuple[Any, ...] = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(*unpacked("qkv", qkv), *lengths, *arguments, **named)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **named: Any) -> Any:
    """`flash_attn_varlen_func` with K and V in one (total length, 2, heads, head size) tensor."""
    return flash_attn_varlen_func(q, *unpacked("kv", kv), *arguments, **named)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As FlashAttention-3's function of this name, which `fa4opt.flash.fa3` describes."""
    lengths, same_length = cache_lengths(cache_seqlens)
    modes = {"batch_invariant": num_splits == 1, "same_key_length": same_length}
    options = options_of("fa2_cache", causal, window_size, softcap, return_softmax_lse, **modes)
    call = Call(
        *(options, scale_of(softmax_scale), q, k_cache, v_cache),
        key_lengths=lengths,
        page_table=block_table,
        cache_rows=cache_batch_idx,
        left_padding=cache_leftpad,
        new_k=k,
        new_v=v,
        alibi_slopes=alibi_slopes,
    )
    if rotary_cos is not None or rotary_sin is not None:
        call = rotated(call, rotary_cos, rotary_sin, rotary_interleaved)
    out, lse = attend_at_any_head_size(call)
    return (out, lse) if return_softmax_lse else out


def _attend(call: Call, dropout_p: float, max_keys: Any = None) -> Any:
    refuse(dropout_p=dropout_p or None)
    out, lse = attend_at_any_head_size(call, max_keys)
    return (out, lse, out.new_empty(0)) if call.options.lse else out
