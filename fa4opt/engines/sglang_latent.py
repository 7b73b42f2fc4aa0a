"""SGLang's backends for a latent cache: its own two, with our kernels inside."""

from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend, DSAFlashMLAMetadata
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

from fa4opt.engines import SGLANG_NAME
from fa4opt.engines.latent import (
    SCALED,
    attend_expanded,
    attend_to_chosen,
    cached_features,
    prepare_latent,
)
from fa4opt.engines.sglang_parts import InPlaceOfFA3, Recording
from fa4opt.engines.startup import refuse
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.latent_layers import LatentLayer

Tensor = torch.Tensor
_SPARSE_WAYS = ("flashmla_auto", "flashmla_sparse", "flashmla_kv", "fa3")


def backend_for(runner: Any, **draft: Any) -> Any:
    """SGLang's models choose their way through a layer by the backend's name, and learn ours."""
    is_sparse = is_deepseek_dsa(runner.model_config.hf_config)
    handler = handlers.handle_attention_dsa if is_sparse else handlers.handle_attention_fa3
    handlers.AttentionBackendRegistry.register(SGLANG_NAME, handler)
    if SGLANG_NAME not in FORWARD_ABSORB_CORE_ATTENTION_BACKENDS:
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(SGLANG_NAME)
    refuse({"speculation with chosen keys": is_sparse and not runner.spec_algorithm.is_none()})
    return SparseBackend(runner) if is_sparse else Backend(runner, **draft)


class _Latent(Recording):
    num_splits: int

    def _prepare(self, runner: Any, heads: int, cache: str, top_k: int = 0) -> None:
        model = runner.model_config
        refuse({"deterministic inference over a latent cache": self.num_splits == 1})
        channels, pages = (model.kv_lora_rank, model.qk_rope_head_dim), runner.page_size
        cached = cached_features(heads, channels, runner.dtype, cache, page_size=pages, top_k=top_k)
        size = model.qk_nope_head_dim + model.qk_rope_head_dim
        layer = LatentLayer.of(cached, size, model.v_head_dim, DTYPES[runner.dtype])
        device = runner.req_to_token_pool.req_to_token.device
        self._record_in(prepare_latent(layer, model.num_hidden_layers, device))


class Backend(_Latent, InPlaceOfFA3, FlashAttentionBackend):
    _without_cache = staticmethod(attend_expanded)

    def __init__(self, runner: Any, **draft: Any) -> None:
        super().__init__(runner, **draft)
        refuse(
            {
                f"a GPU of capability {self.device_capability}": self.device_capability != (9, 0),
                "context parallelism": self.attn_cp_size > 1 or self._use_mla_dcp(),
                # SGLang would widen all of it for each layer of each step.
                f"a latent cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype != runner.dtype,
                "a latent cache with no rotary channels": not runner.model_config.qk_rope_head_dim,
            }
        )
        self._prepare(runner, self.num_attention_heads, "auto")


class SparseBackend(_Latent, DeepseekSparseAttnBackend):
    """All three of SGLang's ways on Hopper come to one call here, with no padding of heads."""

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        scaled, ways = self.dsa_kv_cache_store_fp8, (self.dsa_prefill_impl, self.dsa_decode_impl)
        refuse(
            {
                f"a GPU of capability {self.device_capability}": self.device_capability != (9, 0),
                "context parallelism": self.attn_dcp_size > 1,
                "an indexer that pools its keys": self.dsa_index_kpool > 1,
                "an FP8 latent cache without scales": runner.kv_cache_dtype != runner.dtype
                and not scaled,
            }
            | {f"the sparse kernel {way}": way not in _SPARSE_WAYS for way in ways}
        )
        self._prepare(runner, self.num_q_heads, SCALED if scaled else "auto", self.dsa_index_topk)

    def _compute_flashmla_metadata(self, cache_seqlens: Tensor, *hints: Any, **more: Any) -> Any:
        """SGLang slices and copies FlashMLA's plan, so this has its shape."""
        return DSAFlashMLAMetadata(
            cache_seqlens.new_empty(0), cache_seqlens.new_empty(len(cache_seqlens) + 1)
        )

    def _flashmla_kv_q(self, q_nope: Tensor, q_rope: Tensor) -> Tensor:
        return torch.cat([q_nope, q_rope], -1)

    def _forward_flashmla_kv(
        self, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, sm_scale: float, **more: Any
    ) -> Tensor:
        return self._attend(q_all, kv_cache, page_table_1, sm_scale)

    def _forward_flashmla_sparse(
        self, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, sm_scale: float, **more: Any
    ) -> Tensor:
        refuse({"sinks in SGLang's sparse attention": more.get("attn_sink") is not None})
        return self._attend(q_all, kv_cache, page_table_1, sm_scale, more.get("topk_length"))

    def _forward_fa3(self, q_nope: Tensor, q_rope: Tensor, kv_cache: Tensor, **more: Any) -> Tensor:
        refuse({"a soft cap over a latent cache": more["logit_cap"]})
        others = more["page_table"], more["sm_scale"], more["cache_seqlens"]
        return self._attend(self._flashmla_kv_q(q_nope, q_rope), kv_cache, *others)

    def _attend(
        self, q: Tensor, cache: Tensor, slots: Tensor, scale: float, counts: Any = None
    ) -> Tensor:
        """A prompt may read a copy of its keys, which is not in whole pages."""
        size = 1 if len(cache) % self.physical_page_size else self.physical_page_size
        counts = counts if counts is not None and len(counts) == len(q) else None
        pages, longest = (
            cache.view(-1, size, 1, cache.shape[-1]),
            self.forward_metadata.max_seq_len_q,
        )
        return attend_to_chosen(q, pages, slots[: len(q)], scale, longest, topk_length=counts)

    def _forward_standard_mha(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, metadata: Any
    ) -> Tensor:
        return attend_expanded(
            q=q.view(-1, layer.tp_q_head_num, layer.head_dim),
            k=k.view(-1, layer.tp_k_head_num, layer.head_dim),
            v=v.view(-1, layer.tp_v_head_num, layer.v_head_dim),
            cu_seqlens_q=metadata.cu_seqlens_q,
            cu_seqlens_k=metadata.cu_seqlens_k,
            max_seqlen_q=metadata.max_seq_len_q,
            max_seqlen_k=metadata.max_seq_len_k,
            softmax_scale=layer.scaling,
            causal=True,
        )
