"""vLLM's backends for a latent cache, dense and with chosen keys.

vLLM's own code writes the cache, chooses the keys, and expands long prompts for our serving kernel.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf
from vllm.v1.attention.backends.mla import sparse_utils
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from fa4opt.engines.latent import (
    FP8_CACHES,
    SCALED,
    attend_expanded,
    attend_to_chosen,
    cached_features,
    prepare_latent,
)
from fa4opt.engines.startup import refuse
from fa4opt.flash import flash_attn_with_kvcache
from fa4opt.flash.mla import flash_mla_with_kvcache
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.features import LATENT_CHANNELS, LATENT_SIZES
from fa4opt.workloads.latent_layers import LATENT_PAGE_SIZE, LATENT_QUERIES, LatentLayer

Tensor = torch.Tensor
_OF_PREFILL = ("num_heads", "scale", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")


class Backend(common.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> Any:
        return Attention

    @staticmethod
    def get_builder_cls() -> Any:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return LATENT_PAGE_SIZE

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_CHANNELS, LATENT_SIZES["head_dim"]]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) == (9, 0)


class SparseBackend(Backend):
    supported_kv_cache_dtypes: ClassVar = [*Backend.supported_kv_cache_dtypes, SCALED]

    @staticmethod
    def get_impl_cls() -> Any:
        return SparseAttention

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseStepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [LATENT_PAGE_SIZE]  # the indexer's

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return sparse_utils.align_blocks_to_rows(spec)

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """vLLM 0.26 asks a backend for this."""
        if cache_dtype_str == SCALED:
            channels = LATENT_CHANNELS, head_size - LATENT_CHANNELS
            head_size = cached_features(1, channels, torch.bfloat16, SCALED, page_size=2).key_width
        return num_blocks, block_size, head_size


def backend_path(call: Any, capability: Any) -> str:
    """Of the backend for vLLM's description of a layer."""
    backend = SparseBackend if call.use_sparse else Backend
    reasons = backend.validate_configuration(device_capability=capability, **call._asdict())
    refuse({f"this latent layer ({'; '.join(reasons)})": reasons})
    return f"{__name__}.{backend.__name__}"


class Prefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, **more: Any
    ) -> Any:
        queries = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        more |= {"causal": True, "return_softmax_lse": return_softmax_lse}
        return self._attend(q, k, v, queries, queries, **more)

    def run_prefill_context_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, chunk: Any = None, chunk_idx: int = 0, **more: Any
    ) -> Any:
        """vLLM 0.26 gives the chunk's number, and later releases the chunk."""
        step = chunk or self._prefill_metadata
        if chunk:
            keys = chunk.cu_seq_lens, chunk.max_seq_len
        else:
            chunks = step.chunked_context
            keys = chunks.cu_seq_lens[chunk_idx], chunks.max_seq_lens[chunk_idx]
        queries = step.query_start_loc, step.max_query_len
        return self._attend(q, k, v, queries, keys, return_softmax_lse=True, **more)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, queries: Any, keys: Any, **more: Any) -> Any:
        more |= {"cu_seqlens_q": queries[0], "max_seqlen_q": queries[1]}
        more |= {"cu_seqlens_k": keys[0], "max_seqlen_k": keys[1]}
        return attend_expanded(q=q, k=k, v=v, softmax_scale=self.scale, **more)


class _Builder:
    """What both builders add to vLLM's. The kernel schedules itself, so there is no plan."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, spec: Any, layer_names: list[str], config: Any, device: Any, **more: Any
    ) -> None:
        super().__init__(spec, layer_names, config, device, **more)  # type: ignore[call-arg]
        layer = config.compilation_config.static_forward_context[layer_names[0]]
        parallel, dtype = config.parallel_config, config.model_config.dtype
        ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        refuse({"context parallelism over a latent cache": ranks > 1})
        if config.attention_config.mla_prefill_backend is None and layer.prefill_backend:
            sizes = {name: getattr(layer, name) for name in (*_OF_PREFILL, "v_head_dim")}
            self._prefill_backend = Prefill(**sizes, vllm_config=config)
        cached = cached_features(
            *(layer.num_heads, (layer.kv_lora_rank, layer.qk_rope_head_dim)),
            *(dtype, layer.kv_cache_dtype),
            page_size=spec.block_size,
            top_k=getattr(self, "topk_tokens", 0),
        )
        size = layer.qk_nope_head_dim + layer.qk_rope_head_dim
        calls = LatentLayer.of(cached, size, layer.v_head_dim, DTYPES[dtype])
        self._steps = prepare_latent(calls, len(layer_names), device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        step, keys = common_attn_metadata, common_attn_metadata.seq_lens_cpu_upper_bound
        if step.causal is not True:
            refuse({"a latent cache under a mask that is not causal": True})
        if self._steps and keys is not None:
            self._steps.note(step.query_start_loc_cpu.diff(), keys)
        return super().build(common_prefix_len, step, fast_build)  # type: ignore[misc]

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        steps, self._steps = self._steps, None
        try:
            return super().build_for_cudagraph_capture(common_attn_metadata)  # type: ignore[misc]
        finally:
            self._steps = steps


@dataclass
class Decodes(common.MLACommonDecodeMetadata):
    query_starts: Tensor
    max_queries: int


class StepBuilder(_Builder, common.MLACommonMetadataBuilder):
    query_len_support = common.QueryLenSupport.VARLEN
    reorder_batch_threshold = LATENT_QUERIES

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, **more: Any
    ) -> Any:
        longest = int(more["query_start_loc_cpu"].diff().max())
        starts = more["query_start_loc_device"]
        return Decodes(block_table_tensor, seq_lens_device, None, starts, longest)


class SparseStepBuilder(_Builder, sparse.SparseMLACommonMetadataBuilder):
    metadata_cls = getattr(sparse, "SparseMLACommonMetadata", SimpleNamespace)  # 0.26 has none

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self._init_reorder_batch_threshold(LATENT_QUERIES, supports_spec_as_decode=True)


def _require_plain(given: dict[str, Any]) -> None:
    named = {"alibi_slopes": "ALiBi", "sliding_window": "a window", "logits_soft_cap": "a soft cap"}
    needs = {f"{what} over a latent cache": given.get(name) for name, what in named.items()}
    refuse(needs | {"a latent cache in an encoder": given["attn_type"] != AttentionType.DECODER})


def _descales(layer: Any) -> dict[str, Tensor]:
    scaled = layer.kv_cache_dtype == SCALED
    return {} if scaled else {"descale_q": layer._q_scale, "descale_k": layer._k_scale}


class Attention(common.MLACommonImpl):
    def __init__(self, **given: Any) -> None:
        _require_plain(given)
        super().__init__(**given)

    def forward_mqa(self, q: Any, cache: Tensor, step: Any, layer: Any) -> tuple[Tensor, None]:
        """Q comes in two parts, unless vLLM has rounded it to e4m3."""
        decodes, cache = step.decode, cache.unsqueeze(2)
        parts = [each for each in (q if isinstance(q, tuple) else [q]) if each.numel()]
        requests = len(decodes.seq_lens)
        given: dict[str, Any] = {"softmax_scale": self.scale, "causal": True}
        if len(parts[0]) == requests * decodes.max_queries:  # so it is in every graph
            parts = [each.unflatten(0, (requests, -1)) for each in parts]
        else:
            given |= {"cu_seqlens_q": decodes.query_starts, "max_seqlen_q": decodes.max_queries}
        if len(parts) == 2:
            out = flash_attn_with_kvcache(
                *(parts[1], cache[..., LATENT_CHANNELS:], cache[..., :LATENT_CHANNELS]),
                qv=parts[0],
                cache_seqlens=decodes.seq_lens,
                page_table=decodes.block_table,
                **given,
            )
        else:
            given |= _descales(layer) | {"return_softmax_lse": False}
            tables = decodes.block_table, decodes.seq_lens
            out, _ = flash_mla_with_kvcache(parts[0], cache, *tables, **given)
        return out.flatten(0, -3), None


class SparseAttention(sparse.SparseMLACommonImpl):
    def __init__(self, **given: Any) -> None:
        _require_plain(given)
        super().__init__(**given)
        self.supports_quant_query_input = self.kv_cache_dtype in set(FP8_CACHES) - {SCALED}

    def forward_mqa(self, q: Any, cache: Tensor, step: Any, layer: Any) -> tuple[Tensor, None]:
        self._longest = step.max_query_len
        if hasattr(sparse.SparseMLACommonImpl, "_forward_mqa_kernel"):
            return super().forward_mqa(q, cache, step, layer)
        rows = len(q[0] if isinstance(q, tuple) else q)  # vLLM 0.26 leaves the rest to a backend
        chosen = self.topk_indices_buffer[:rows]
        slots = sparse_utils.triton_convert_req_index_to_global_index(
            *(step.req_id_per_token[:rows], step.block_table, chosen),
            BLOCK_SIZE=step.block_size,
            NUM_TOPK_TOKENS=chosen.shape[1],
        )
        return self._attend(q, cache, slots, None, layer)

    def _forward_mqa_kernel(
        self, q: Any, cache: Tensor, slots: Tensor, counts: Tensor, *, layer: Any, **hints: Any
    ) -> tuple[Tensor, None]:
        """These slots count the rows of other layers' pages that lie between this layer's."""
        if not cache.is_contiguous():
            cache = sparse_utils.flat_kv_row_view(cache, cache.shape[1])[0][:, None]
        return self._attend(q, cache, slots, counts, layer)

    def _attend(self, q: Any, cache: Tensor, slots: Tensor, counts: Any, layer: Any) -> Any:
        whole = torch.cat(q, -1) if isinstance(q, tuple) else q
        more: dict[str, Any] = _descales(layer) | {"topk_length": counts}
        cache = cache.unsqueeze(2)
        return attend_to_chosen(whole, cache, slots, self.scale, self._longest, **more), None
