"""`flash_attn_varlen_func` as vLLM calls it, which differs in names, order and result."""

from typing import Any

import torch

from fa4opt.flash.dispatch import attend
from fa4opt.flash.fp8 import with_descales
from fa4opt.flash.operands import Operands, Options, query_bound, refuse, window_sides
from fa4opt.runtime.scalars import real_number

Tensor = torch.Tensor


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Any = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int | None = None,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    batch_invariant: bool = False,
    **others: Any,
) -> Any:
    """Returns the output, or with `return_softmax_lse` the output and the log-sum-exp.

    vLLM passes descales with 16-bit tensors too, to which they do not apply. It passes
    `num_splits=1` in its batch-invariant mode, so that turns on ours. Its releases keep adding
    arguments, so any other is accepted as None, and else refused.
    """
    refuse(
        dropout_p=dropout_p or None,
        return_attn_probs=return_attn_probs or None,
        cp_world_size=cp_world_size if cp_world_size > 1 else None,
        cp_rank=cp_rank or None,
        **others,
    )
    options = Options(
        "vllm",
        bool(causal),
        *window_sides(window_size),
        softcap=real_number("softcap", softcap),
        lse=bool(return_softmax_lse),
        batch_invariant=bool(batch_invariant) or num_splits == 1,
        max_queries=query_bound(max_seqlen_q),
    )
    call = Operands(q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, s_aux)
    call = with_descales(call, q_descale, k_descale, v_descale)
    out, lse = attend(call, options, softmax_scale, max_seqlen_k)
    return (out, lse) if return_softmax_lse else out
