"""The functions of FlashMLA, with its arguments in its order.

The kernel schedules itself at each launch, so the scheduler's metadata is accepted and not read.
Any number of heads up to 128 runs without padding.
"""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.arguments import descales, options_of, refuse, scale_of
from fa4opt.runtime.call import Call
from fa4opt.runtime.dispatch import attend
from fa4opt.workloads.features import LATENT_CHANNELS
from fa4opt.workloads.latent_rows import quantize_cache
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "quantize_cache",
]


class FlashMLASchedMeta:
    """It holds nothing, so one serves all calls."""


def get_mla_metadata(*hints: Any, **named_hints: Any) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


get_mla_metadata_dense_fp8 = get_mla_metadata


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int = LATENT_CHANNELS,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_softmax_lse: bool = True,
    config: Any = None,
    **others: Any,
) -> tuple[Tensor, Any]:
    """The output and the log-sum-exp, for queries of (batch, length, heads, 576 or 512).

    With `indices`, of (batch, length, topk), each query reads those keys, and the block table and
    the lengths are not read. A cache of bytes needs `is_fp8_kvcache`; its width tells its format.
    A sink lowers the output, and is no part of the log-sum-exp.
    """
    refuse(**others)
    if head_dim_v != LATENT_CHANNELS:
        raise BadInput(f"a latent cache has {LATENT_CHANNELS} channels for V, not {head_dim_v}")
    if indices is not None and causal:
        raise BadInput("`causal` must be False with `indices`, which say what each query sees")
    if indices is not None:
        refuse(cu_seqlens_q=cu_seqlens_q)
        block_table = cache_seqlens = None
    elif block_table is None or cache_seqlens is None:
        raise BadInput("without `indices`, `block_table` and `cache_seqlens` are needed")
    k = _cache("k_cache", k_cache, is_fp8_kvcache)
    of_q, of_k, _ = descales(q, k, descale_q, descale_k, None)
    call = Call(
        options_of("mla", causal, None, 0, return_softmax_lse, max_seqlen_q, config=config),
        *(scale_of(softmax_scale), q, k, k[..., :LATENT_CHANNELS], attn_sink, out),
        *(cu_seqlens_q, None, cache_seqlens, block_table, of_q, of_k),
        qv=q,
        chosen_keys=indices,
        chosen_counts=topk_length,
        extra_k=None
        if extra_k_cache is None
        else _cache("extra_k_cache", extra_k_cache, is_fp8_kvcache),
        extra_keys=extra_indices_in_kvcache,
        extra_counts=extra_topk_length,
    )
    return attend(call)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int = LATENT_CHANNELS,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's form for a cache in e4m3, with one descale for each tensor."""
    return flash_mla_with_kvcache(
        *(q, k_cache, block_table, cache_seqlens, head_dim_v, None, None, softmax_scale, causal),
        is_fp8_kvcache=True,
        descale_q=descale_q,
        descale_k=descale_k,
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = LATENT_CHANNELS,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, None, Tensor]:
    """For `q` of (queries, heads, size), `kv` of (keys, 1, size) and `indices` of (queries, 1,
    topk). Returns the output, None in place of the largest scores, and the log-sum-exp."""
    for name, given in (
        ("q", q),
        ("kv", kv),
        ("indices", indices),
        ("out", q if out is None else out),
    ):
        if not isinstance(given, Tensor) or given.ndim != 3:
            raise BadInput(f"`{name}` must be a tensor of three dimensions")
    found, lse = flash_mla_with_kvcache(
        *(q[:, None], kv[:, None], None, None, d_v, None, None, sm_scale),
        indices=indices,
        attn_sink=attn_sink,
        topk_length=topk_length,
        out=None if out is None else out[:, None],
        max_seqlen_q=q.shape[0],
    )
    return found[:, 0], None, lse[..., 0]


def _cache(name: str, cache: Any, in_fp8: bool) -> Tensor:
    if not isinstance(cache, Tensor) or cache.ndim != 4:
        raise BadInput(f"`{name}` must be a tensor of (pages, page size, 1, head size)")
    if cache.dtype in (torch.uint8, torch.int8) and in_fp8:
        return cache.view(E4M3)
    if cache.dtype != E4M3 and (in_fp8 or not cache.is_floating_point()):
        raise BadInput(f"`{name}` is {cache.dtype}, and `is_fp8_kvcache` is {bool(in_fp8)}")
    return cache
