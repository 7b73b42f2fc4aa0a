"""`flash_attn_varlen_func` as vLLM calls it, which differs in names, order and result."""

from typing import Any

import torch

from fa4opt.runtime.arguments import descales, options_of, refuse, scale_of
from fa4opt.runtime.call import Call
from fa4opt.runtime.dispatch import attend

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
    alibi_slopes: Tensor | None = None,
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
    modes = return_softmax_lse, max_seqlen_q, False, batch_invariant or num_splits == 1
    options = options_of("vllm", causal, window_size, softcap, *modes)
    layout = cu_seqlens_q, cu_seqlens_k, seqused_k, block_table
    scales = descales(q, k, q_descale, k_descale, v_descale)
    tensors = q, k, v, s_aux, out, *layout, *scales
    call = Call(options, scale_of(softmax_scale), *tensors, alibi_slopes=alibi_slopes)
    out, lse = attend(call, max_seqlen_k)
    return (out, lse) if return_softmax_lse else out
