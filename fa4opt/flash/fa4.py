"""The two functions of flash-attn-4, with its arguments in its order."""

from typing import Any

import torch

from fa4opt.flash.dispatch import attend
from fa4opt.flash.fp8 import with_scales
from fa4opt.flash.operands import (
    Operands,
    Options,
    knob_overrides,
    query_bound,
    refuse,
    window_sides,
)
from fa4opt.runtime.scalars import real_number

Tensor = torch.Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: None = None,
    gather_kv_indices: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    aux_tensors: None = None,
    aux_scalars: None = None,
    block_sparse_tensors: None = None,
    block_sparse_tensors_bwd: None = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: None = None,
    config: Any = None,
    scales: Any = None,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention on (batch, length, heads, head size) tensors.

    With K and V in e4m3, Q is e4m3 or bf16, the output is bf16, and `scales` holds their descales.

    Returns the output, and the log-sum-exp as (batch, heads, length) or None. The arguments that
    are typed `None` are refused. `num_splits` and `pack_gqa` are hints that the kernel does not
    need. Gradients flow from both results, with the same bits on every run if `deterministic`.
    """
    refuse(
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        aux_tensors=aux_tensors or None,
        aux_scalars=aux_scalars or None,
        block_sparse_tensors=block_sparse_tensors,
        block_sparse_tensors_bwd=block_sparse_tensors_bwd,
        gather_bwd_recompute_p=gather_bwd_recompute_p or None,
        gather_bwd_token_chunk=gather_bwd_token_chunk,
    )
    options = Options(
        "fa4",
        bool(causal),
        *window_sides(window_size),
        softcap=real_number("softcap", softcap),
        lse=bool(return_lse),
        batch_invariant=bool(batch_invariant),
        overrides=knob_overrides(config),
    )
    return attend(
        with_scales(Operands(q, k, v, out, sinks=learnable_sink), scales),
        options,
        softmax_scale,
        deterministic=deterministic,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: None = None,
    score_mod_bwd: None = None,
    mask_mod: None = None,
    block_sparse_tensors: None = None,
    aux_tensors: None = None,
    aux_scalars: None = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: None = None,
    config: Any = None,
    scales: Any = None,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention on a ragged batch, whose keys are packed, dense or paged.

    Returns the output, and the log-sum-exp or None. That is (heads, total length) for a packed `q`,
    and (batch, heads, length) for a dense one. Give `max_seqlen_q`, which picks the kernel's
    config; it must bound every request, in every replay of a graph. The bounds on the keys and
    `scheduler_metadata` are not needed, since the kernel schedules itself from the lengths.
    `seqlen_k_per_split` asks for repeatable bits, so it turns on `batch_invariant`. The other
    arguments are as in `flash_attn_func`.
    """
    # Naming the arguments takes a microsecond, so that is done only if one of them is given.
    plain = qv is seqused_q is gather_kv_indices is score_mod is score_mod_bwd is mask_mod is None
    plain &= block_sparse_tensors is aux_tensors is aux_scalars is gather_bwd_token_chunk is None
    if gather_bwd_recompute_p or not plain:
        refuse(
            qv=qv,
            seqused_q=seqused_q,
            gather_kv_indices=gather_kv_indices,
            score_mod=score_mod,
            score_mod_bwd=score_mod_bwd,
            mask_mod=mask_mod,
            block_sparse_tensors=block_sparse_tensors,
            aux_tensors=aux_tensors or None,
            aux_scalars=aux_scalars or None,
            gather_bwd_recompute_p=gather_bwd_recompute_p or None,
            gather_bwd_token_chunk=gather_bwd_token_chunk,
        )
    left, right = window_sides(window_size)
    options = Options(
        "fa4",
        bool(causal),
        left,
        right,
        real_number("softcap", softcap),
        bool(return_lse),
        bool(batch_invariant) or seqlen_k_per_split is not None,
        query_bound(max_seqlen_q),
        overrides=knob_overrides(config),
    )
    call = Operands(q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, page_table, learnable_sink)
    call = with_scales(call, scales)
    return attend(call, options, softmax_scale, max_seqlen_k, deterministic=deterministic)
