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

from fa4opt.core.cards import SM90
from fa4opt.engines.startup import prepare, refuse
from fa4opt.flash.vllm import flash_attn_varlen_func
from fa4opt.runtime.call import DTYPES
from fa4opt.runtime.choices import ragged_kernel
from fa4opt.workloads.features import Features
from fa4opt.workloads.ragged import Batch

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
        kernel = ragged_kernel(SM90.name)
        return bool(kernel and kernel.takes(Batch(((1, 1),), head_dim=head_size)))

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


class StepBuilder(AttentionMetadataBuilder):
    """The kernel schedules itself on the device, so there is nothing to plan or to copy."""

    # A graph holds the bound on a request's queries, which only these batches are sure to keep.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        named = vllm_config.compilation_config.static_forward_context
        in_fp8 = named[layer_names[0]].impl.kv_cache_dtype in FP8_CACHES  # it is kept as bytes
        stored, model = kv_cache_spec.dtype, vllm_config.model_config.dtype
        dtype = "fp8" if in_fp8 else DTYPES.get(stored)
        refuse(
            {
                f"a KV cache of {stored} with a model of another type": not in_fp8
                and (not dtype or stored != model),
                f"an FP8 cache with a model of {model}": in_fp8 and model != torch.bfloat16,
                "a head size for V that differs from K's": kv_cache_spec.head_size_v
                != kv_cache_spec.head_size,
            }
        )
        cache = {"page_size": kv_cache_spec.block_size, "dtype": dtype}
        layers = [replace(named[name].impl.features, **cache) for name in layer_names]
        self._steps = prepare(layers, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if self._steps and common.seq_lens_cpu_upper_bound is not None:
            keys = common.seq_lens_cpu_upper_bound.numpy()[: common.num_reqs]
            starts = common.query_start_loc_cpu.numpy()[: len(keys) + 1]
            self._steps.note(starts[1:] - starts[:-1], keys)
        return self.build_for_cudagraph_capture(common)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        common = common_attn_metadata
        if common.causal is not True:
            refuse({"attention that is not causal": True})
        return Step(
            common.num_actual_tokens,
            common.max_query_len,
            common.max_seq_len,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
        )


class Attention(AttentionImpl):
    """One layer."""

    supports_dcp = False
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
        refuse(
            {
                "ALiBi": alibi_slopes is not None,
                f"a KV cache of {kv_cache_dtype}": kv_cache_dtype
                not in Backend.supported_kv_cache_dtypes,
                "encoders or cross-attention": attn_type != AttentionType.DECODER,
                "context parallelism": self.total_cp_world_size > 1 or self.pcp_world_size > 1,
                "R-SWA": getattr(model, "rswa_window", None) is not None,
            }
            | {f"`{name}`": given is not None for name, given in others.items()}
        )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype, self.alibi_slopes = kv_cache_dtype, None
        self.sliding_window = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        self.logits_soft_cap = float(logits_soft_cap or 0)
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.features = Features(
            heads=num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=head_size,
            causal=True,
            window=sliding_window or 0,
            softcap=self.logits_soft_cap,
            sinks=sinks is not None,
            batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )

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
        if (step := attn_metadata) is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        rows = step.num_actual_tokens
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        flash_attn_varlen_func(
            query[:rows],
            *self._keys_and_values(kv_cache),
            max_seqlen_q=step.max_query_len,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_k=step.max_seq_len,
            seqused_k=step.seq_lens,
            block_table=step.block_table,
            softmax_scale=self.scale,
            causal=True,
            window_size=list(self.sliding_window),
            softcap=self.logits_soft_cap,
            s_aux=self.sinks,
            q_descale=layer._q_scale,
            k_descale=layer._k_scale,
            v_descale=layer._v_scale,
            batch_invariant=self.features.batch_invariant,
            out=output[:rows],
        )
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        keys, values = self._keys_and_values(kv_cache)
        scales = layer._k_scale, layer._v_scale
        _custom_ops.reshape_and_cache_flash(
            key, value, keys, values, slot_mapping, self.kv_cache_dtype, *scales
        )

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (pages, page size, heads, size). A row of the cache is a key, then its value."""
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return keys, values
