"""The two functions of flash-attn-4, with its arguments in its order, and a plan for the second."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.functions import Functions
from fa4opt.runtime.arguments import descales_in, options_of, refuse, scale_of
from fa4opt.runtime.call import Call
from fa4opt.runtime.dispatch import attend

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
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: Any = None,
    block_sparse_tensors_bwd: Any = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: None = None,
    config: Any = None,
    scales: Any = None,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    attention_chunk: int = 0,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention on (batch, length, heads, head size) tensors.

    With K and V in e4m3, Q is e4m3 or bf16, the output is bf16, and `scales` holds their descales.

    Returns the output, and the log-sum-exp as (batch, heads, length) or None. The arguments that
    are typed `None` are refused. `num_splits` and `pack_gqa` are hints that the kernel does not
    need. Gradients flow from both results, with the same bits on every run if `deterministic`.

    `score_mod` and `mask_mod` are in flash-attn-4's form or in FlexAttention's. Both passes take
    their blocks from `block_sparse_tensors`, of which `block_sparse_tensors_bwd` is the transpose.
    """
    refuse(
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        gather_bwd_recompute_p=gather_bwd_recompute_p or None,
        gather_bwd_token_chunk=gather_bwd_token_chunk,
    )
    if block_sparse_tensors is None and block_sparse_tensors_bwd is not None:
        raise BadInput("`block_sparse_tensors_bwd` needs `block_sparse_tensors`")
    modes = return_lse, None, deterministic, batch_invariant, config
    options = options_of("fa4", causal, window_size, softcap, *modes, chunk=attention_chunk)
    tensors = q, k, v, learnable_sink, out, None, None, None, None, *descales_in(q, k, scales)
    call = Call(options, scale_of(softmax_scale), *tensors, alibi_slopes=alibi_slopes)
    functions = score_mod, score_mod_bwd, mask_mod, aux_tensors, aux_scalars, block_sparse_tensors
    return attend(Functions(*functions).added_to(call))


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
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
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
    attention_chunk: int = 0,
    alibi_slopes: Tensor | None = None,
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
    plain = qv is seqused_q is gather_kv_indices is gather_bwd_token_chunk is None
    if gather_bwd_recompute_p or not plain:
        refuse(
            qv=qv,
            seqused_q=seqused_q,
            gather_kv_indices=gather_kv_indices,
            gather_bwd_recompute_p=gather_bwd_recompute_p or None,
            gather_bwd_token_chunk=gather_bwd_token_chunk,
        )
    invariant = batch_invariant or seqlen_k_per_split is not None
    modes = return_lse, max_seqlen_q, deterministic, invariant, config
    options = options_of("fa4", causal, window_size, softcap, *modes, chunk=attention_chunk)
    layout = cu_seqlens_q, cu_seqlens_k, seqused_k, page_table
    tensors = q, k, v, learnable_sink, out, *layout, *descales_in(q, k, scales)
    call = Call(options, scale_of(softmax_scale), *tensors, alibi_slopes=alibi_slopes)
    if not score_mod is score_mod_bwd is mask_mod is block_sparse_tensors is None:
        functions = score_mod, score_mod_bwd, mask_mod, aux_tensors, aux_scalars
        call = Functions(*functions, block_sparse_tensors).added_to(call)
    return attend(call, max_seqlen_k)


class Plan:
    """`flash_attn_varlen_func` with its lengths and mask fixed. Call it for each layer.

    It saves only host time, since the kernel schedules itself on the device. It holds the tensors
    and not their values, so new lengths may be written into them between launches.
    """

    def __init__(
        self,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        seqused_k: Tensor | None = None,
        page_table: Tensor | None = None,
        max_seqlen_q: int | None = None,
        causal: bool = False,
        window_size: tuple[int | None, int | None] = (None, None),
        softcap: float = 0.0,
        return_lse: bool = False,
        batch_invariant: bool = False,
        config: Any = None,
        attention_chunk: int = 0,
    ) -> None:
        self._layout = cu_seqlens_q, cu_seqlens_k, seqused_k, page_table
        modes = return_lse, max_seqlen_q, False, batch_invariant, config
        self._options = options_of(
            "fa4", causal, window_size, softcap, *modes, chunk=attention_chunk
        )

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        softmax_scale: float | None = None,
        learnable_sink: Tensor | None = None,
        scales: Any = None,
        alibi_slopes: Tensor | None = None,
        score_mod: Any = None,
        mask_mod: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        tensors = q, k, v, learnable_sink, out, *self._layout, *descales_in(q, k, scales)
        call = Call(self._options, scale_of(softmax_scale), *tensors, alibi_slopes=alibi_slopes)
        if score_mod is not None or mask_mod is not None:
            call = Functions(score_mod, mask_mod=mask_mod).added_to(call)
        return attend(call)
