"""vLLM's attention backend, on our ragged kernels. The cache has FlashAttention's layout."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm import _custom_ops, envs
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from fa4opt.engines.later_keys import Images, add_images, attend_around, images_in
from fa4opt.engines.startup import load, prepare, refuse, takes_head_size
from fa4opt.engines.variants import causal_alibi
from fa4opt.engines.vllm_shards import Shards
from fa4opt.flash.vllm import flash_attn_varlen_func
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.features import Features
from fa4opt.workloads.later_keys import calls_around, calls_for_images

Tensor = torch.Tensor
FP8_CACHES = ("fp8", "fp8_e4m3")


class Backend(AttentionBackend):
    """vLLM refuses at start-up, by name, all that a backend does not declare here."""

    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar = [*AttentionBackend.supported_kv_cache_dtypes, *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["Attention"]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return takes_head_size(head_size)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return (capability.major, capability.minor) == (9, 0)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    # vLLM 0.26 asks a backend for the cache's layout. Later releases decide it themselves.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: Any, **__: Any
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

        return FlashAttentionBackend.get_kv_cache_stride_order(include_num_layers_dimension)


@dataclass
class Step:
    """A step's requests, under the names that vLLM's own backends give them."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    mm_prefix_range: Images | None = None  # vLLM 0.26's Gemma 4 clears it for its global layers
    cached_here: Tensor | None = None  # of each request's earlier keys, if GPUs share them out


class StepBuilder(AttentionMetadataBuilder):
    """The kernel schedules itself on the device, so there is nothing to plan or to copy."""

    # A graph holds the bound on a request's queries, which only these batches are sure to keep.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        named = vllm_config.compilation_config.static_forward_context
        self._first = first = named[layer_names[0]].impl
        in_fp8 = first.kv_cache_dtype in FP8_CACHES  # it is kept as bytes
        stored, model = kv_cache_spec.dtype, vllm_config.model_config
        size_of_v = getattr(kv_cache_spec, "head_size_v", kv_cache_spec.head_size)
        refuse(
            {
                f"a KV cache of {stored} with a model of another type": not in_fp8
                and (stored not in DTYPES or stored != model.dtype),
                "a head size for V that differs from K's": size_of_v != kv_cache_spec.head_size,
                "`doc_range_segments`": any(
                    getattr(named[name], "doc_range_segments", False) for name in layer_names
                ),
            }
        )
        dtype = "fp8" if in_fp8 else DTYPES[stored]
        cache = {"page_size": 0 if first.is_encoder else kv_cache_spec.block_size, "dtype": dtype}
        layers = [call for name in layer_names for call in named[name].impl.calls(**cache)]
        if first.shards:
            self._steps, most = None, vllm_config.scheduler_config.max_num_seqs
            # A graph reads this buffer, and may have more requests than the scheduler allows.
            most = max(most, vllm_config.compilation_config.max_cudagraph_capture_size or 0)
            self._cached_here = torch.zeros(most, dtype=torch.int32, device=device)
            load([call for layer in layers for call in first.shards.calls(layer)], device)
        else:
            self._steps = prepare(layers, device)
        if model.is_mm_prefix_lm and not first.is_encoder:
            load([call for layer in layers for call in calls_for_images(layer)], device)
        self.supports_draft_decode_metadata_update = not first.shards

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        step = self._step_of(common)
        ranges = {} if self._first.is_encoder else common.mm_req_doc_ranges or {}
        spans = [(request, *span) for request in ranges for span in ranges[request]]
        # When vLLM 0.26 makes a request of each chunk, only this field has their lengths.
        on_host = getattr(common, "_seq_lens_cpu", None)
        on_host = common.seq_lens_cpu_upper_bound if on_host is None else on_host
        if spans or (self._steps and on_host is not None):
            keys = on_host.numpy()[: common.num_reqs]
            starts = common.query_start_loc_cpu.numpy()[: len(keys) + 1]
            queries = starts[1:] - starts[:-1]
            if self._steps:
                self._steps.note(queries, keys)
            step.mm_prefix_range = images_in(spans, queries, keys, self.device) if spans else None
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        """vLLM's wrappers change a step in `build`, so this goes through it, but unrecorded."""
        steps, self._steps = self._steps, None
        step = self.build(0, common_attn_metadata)
        self._steps = steps
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Between a draft's steps vLLM advances the lengths in place, which is all that we read."""

    def _step_of(self, common: Any) -> Step:
        if common.causal is not True and not self._first.is_encoder:
            refuse({"a decoder's attention that is not causal": True})
        step = Step(
            common.num_actual_tokens,
            common.max_query_len,
            common.max_seq_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
        )
        if shards := self._first.shards:
            cached = shards.share_of(common.seq_lens - common.query_start_loc.diff())
            self._cached_here[len(cached) :] = 0
            step.cached_here = self._cached_here[: len(cached)].copy_(cached)
        return step


class Attention(AttentionImpl):
    """One layer."""

    supports_dcp = can_return_lse_for_decode = True
    supports_quant_query_input = True  # with an FP8 cache, vLLM then rounds Q to e4m3 too

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        config = get_current_vllm_config_or_none()
        model = config.model_config if config else None
        self.is_encoder = attn_type == AttentionType.ENCODER_ONLY
        in_fp8, shared = kv_cache_dtype in FP8_CACHES, self.dcp_world_size > 1
        images = getattr(model, "is_mm_prefix_lm", False)
        refuse(
            {
                "ALiBi with context parallelism, images or an encoder": alibi_slopes is not None
                and (shared or images or self.is_encoder),
                f"a KV cache of {kv_cache_dtype}": kv_cache_dtype
                not in Backend.supported_kv_cache_dtypes,
                "an encoder-decoder model": not Backend.supports_attn_type(attn_type),
                "an encoder with an FP8 cache": self.is_encoder and in_fp8,
                "context parallelism for prefill": self.pcp_world_size > 1,
                "context parallelism with a window, an FP8 cache, images or an encoder": shared
                and (sliding_window or in_fp8 or images or self.is_encoder),
                "R-SWA": getattr(model, "rswa_window", None) is not None,
            }
            | {f"`{name}`": given is not None for name, given in others.items()}
        )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype = kv_cache_dtype
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32, device="cpu")
        self.sliding_window = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        self.logits_soft_cap = float(logits_soft_cap or 0)
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._parallel = config and config.parallel_config
        self.reach = sliding_window - 1 if sliding_window and self.is_encoder else None
        self.features = Features(
            heads=num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=head_size,
            causal=not self.is_encoder,
            window=0 if self.is_encoder else sliding_window or 0,
            softcap=self.logits_soft_cap,
            sinks=sinks is not None,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            variant="" if alibi_slopes is None else causal_alibi(alibi_slopes),
        )

    def calls(self, **cache: Any) -> list[Features]:
        layer = replace(self.features, **cache)
        return [layer] if self.reach is None else calls_around(layer, self.reach)

    @property
    def shards(self) -> Shards | None:
        """vLLM may give a draft's layers whole caches after it has made them."""
        if self.dcp_world_size == 1:
            return None
        return Shards(self.dcp_world_size, self.dcp_rank, self._parallel)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse({"fused quantization of the output": True})
        if self.alibi_slopes is not None:  # vLLM's sleep may discard what start-up allocated
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        if (step := attn_metadata) is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        rows = step.num_actual_tokens
        q, out = query[:rows], output[:rows]
        options = {
            "softmax_scale": self.scale,
            "softcap": self.logits_soft_cap,
            "s_aux": self.sinks,
            "batch_invariant": self.features.batch_invariant,
        }
        if self.is_encoder:
            self._encode(q, key[:rows], value[:rows], step, out, options)
        elif step.cached_here is not None and (shards := self.shards):
            own, cache = (key[:rows], value[:rows]), self._keys_and_values(kv_cache)
            out.copy_(shards.attend(q, own, cache, step, options))
        else:
            self._attend_to_cache(layer, q, kv_cache, step, out, options)
        return output

    def _attend_to_cache(
        self, layer: Any, q: Tensor, kv_cache: Tensor, step: Step, out: Tensor, options: Any
    ) -> None:
        written = out
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            options |= {"q_descale": layer._q_scale, "k_descale": layer._k_scale}
            options["v_descale"] = layer._v_scale
            if out.dtype != torch.bfloat16:  # the only type that the FP8 kernel writes
                written = torch.zeros_like(out, dtype=torch.bfloat16)
        cache = self._keys_and_values(kv_cache)
        images = step.mm_prefix_range if layer.use_mm_prefix else None
        result = flash_attn_varlen_func(
            q,
            *cache,
            max_seqlen_q=step.max_query_len,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_k=step.max_seq_len,
            seqused_k=step.seq_lens,
            block_table=step.block_table,
            causal=True,
            window_size=list(self.sliding_window),
            alibi_slopes=self.alibi_slopes,
            return_softmax_lse=images is not None,
            out=written,
            **options,
        )
        if images is not None:
            is_wider = 0 < self.features.window < images.longest
            if is_wider and not layer.mm_prefix_clamp_sliding_window:
                refuse({"an image that is longer than the window, and is not cut to it": True})
            add_images(result[0], result[1], q, cache, step.block_table, images, **options)
        if written is not out:
            out.copy_(written)

    def _encode(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, out: Tensor, options: Any
    ) -> None:
        starts, longest = step.query_start_loc, step.max_query_len
        if self.reach is not None:
            out.copy_(attend_around(q, k, v, starts, longest, self.reach, **options))
        else:
            flash_attn_varlen_func(q, k, v, longest, starts, longest, starts, out=out, **options)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.is_encoder:
            return
        keys, values = self._keys_and_values(kv_cache)
        scales = layer._k_scale, layer._v_scale
        _custom_ops.reshape_and_cache_flash(
            key, value, keys, values, slot_mapping, self.kv_cache_dtype, *scales
        )

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (pages, page size, heads, size). A row of the cache is a key, then its value."""
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return keys, values
