"""SGLang's attention backend: its FlashAttention backend, with our kernel in FA3's place.

SGLang's own code keeps the page tables, the cache and the state of CUDA graphs.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from fa4opt.engines.startup import prepare, refuse
from fa4opt.flash import flash_attn_with_kvcache
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.features import Features

FA3 = 3  # the version under which SGLang looks its kernels up
FP8_CACHE = torch.float8_e4m3fn, torch.bfloat16  # of the cache and of the model; Q is then e4m3 too


class Backend(FlashAttentionBackend):
    def __init__(self, runner: Any) -> None:
        model = runner.model_config
        refuse(
            {
                "latent attention (MLA)": model.attention_arch == AttentionArch.MLA,
                "cross-attention": model.is_encoder_decoder,
                "chunked local attention": runner.attention_chunk_size is not None,
                "speculative decoding": not runner.spec_algorithm.is_none(),
                f"a model of {runner.dtype}": runner.dtype not in DTYPES,
                f"a KV cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype != runner.dtype
                and (runner.kv_cache_dtype, runner.dtype) != FP8_CACHE,
                f"heads of size {model.head_dim}": model.head_dim > 256,
            }
        )
        super().__init__(runner)
        is_gemma3 = str(getattr(model.hf_text_config, "model_type", "")).startswith("gemma3")
        refuse(
            {
                f"a GPU of capability {self.device_capability}": self.device_capability != (9, 0),
                "an MXFP8 cache": self.kv_cache_is_mxfp8,
                "context parallelism": self.attn_cp_size > 1,
                "--prefill-only-disable-kv-cache": self.fa_skip_kv_cache,
                # SGLang turns this off for its FA3 backend, but knows that backend only by name.
                "Gemma 3 without --disable-hybrid-swa-memory": is_gemma3
                and self.use_sliding_window_kv_pool,
            }
        )
        self._steps = prepare(self._layers(runner), self.req_to_token.device)
        self.needs_cpu_seq_lens |= self._steps is not None

    def _layers(self, runner: Any) -> Iterator[Features]:
        for parent in runner.model.modules():
            for layer in parent.children():
                if isinstance(layer, RadixAttention):
                    _require_supported(layer)
                    splits = self.num_splits if layer.num_splits is None else layer.num_splits
                    yield Features(
                        heads=layer.tp_q_head_num,
                        kv_heads=layer.tp_k_head_num,
                        head_dim=layer.head_dim,
                        head_dim_v=layer.v_head_dim,
                        causal=True,
                        window=layer.sliding_window_size + 1,  # SGLang leaves the query's own out
                        softcap=float(layer.logit_cap or 0),
                        sinks=getattr(parent, "sinks", None) is not None,
                        page_size=self.page_size,
                        dtype=DTYPES.get(self.kv_cache_dtype, "fp8"),
                        batch_invariant=splits == 1,
                    )

    def _init_flash_attention_functions(self, device_capability: Any) -> None:
        self._get_scheduler_metadata = self._get_fa_runtime_policy = None
        self._fa_kernels = {FA3: (None, _attend)}

    def _ver_for(self, layer: Any, *, needs_fa4: bool = False) -> int:
        if needs_fa4:
            refuse({"masks for images": True})
        return FA3

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._record(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        if not in_capture:
            self._record(forward_batch)

    def _record(self, batch: Any) -> None:
        if not self._steps or batch.seq_lens_cpu is None:
            return
        keys = batch.seq_lens_cpu.numpy()[: batch.batch_size]
        if batch.forward_mode.is_decode():
            self._steps.note(np.ones_like(keys), keys)
        elif queries := getattr(batch, "extend_seq_lens_cpu", None):
            self._steps.note(np.array(queries[: len(keys)]), keys[: len(queries)])


def _require_supported(layer: Any) -> None:
    refuse(
        {
            "attention that is not causal": layer.attn_type != AttentionType.DECODER,
            "cross-attention": layer.is_cross_attention,
            "block-anchored windows": layer.window_anchor_at_start,
            "a type of its own for the output": layer.out_dtype is not None,
            "a temperature that depends on the length": layer.xai_temperature_len > 0,
            f"capping by {layer.logit_capping_method}": layer.logit_cap
            and layer.logit_capping_method != "tanh",
        }
    )


def _attend(*, cu_seqlens_k_new: Any = None, max_seqlen_k: Any = None, **arguments: Any) -> Any:
    """SGLang has written the new keys itself, so their starts mean nothing here."""
    return flash_attn_with_kvcache(**arguments)
