"""SGLang's attention backend: its FlashAttention backend, with our kernel in FA3's place.

SGLang's own code keeps the page tables, the cache and the state of CUDA graphs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.attention.flashattention_backend import (
    FlashAttentionBackend,
    FlashAttentionMultiStepBackend,
)
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from fa4opt.engines.later_keys import Images, add_images, images_in
from fa4opt.engines.sglang_parts import InPlaceOfFA3, Recording
from fa4opt.engines.startup import load, prepare, refuse, takes_head_size
from fa4opt.engines.variants import window_around
from fa4opt.flash import flash_attn_with_kvcache
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.features import Features
from fa4opt.workloads.later_keys import calls_for_images
from fa4opt.workloads.quantizing import E4M3


def backend_for(runner: Any, **draft: Any) -> Any:
    if runner.model_config.attention_arch != AttentionArch.MLA:
        return Backend(runner, **draft)
    from fa4opt.engines import sglang_latent

    return sglang_latent.backend_for(runner, **draft)


class Backend(Recording, InPlaceOfFA3, FlashAttentionBackend):
    def __init__(self, runner: Any, **draft: Any) -> None:
        model, text = runner.model_config, runner.model_config.hf_text_config
        refuse(
            {
                "cross-attention": model.is_encoder_decoder,
                f"a model of {runner.dtype}": runner.dtype not in DTYPES,
                f"a KV cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype
                not in (runner.dtype, E4M3),
                f"heads of size {model.head_dim}": not takes_head_size(model.head_dim),
            }
        )
        super().__init__(runner, **draft)
        is_gemma3 = str(getattr(text, "model_type", "")).startswith("gemma3")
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
        layers, device = list(self._layers(runner)), self.req_to_token.device
        self._record_in(prepare(layers, device))
        self._dtype = runner.dtype
        self._images: Images | None = None
        # SGLang writes masks for images only for Triton and FA4, so we find the images ourselves.
        is_gemma4 = getattr(text, "use_bidirectional_attention", None) == "vision"
        self._sees_images = is_gemma4 or getattr(model.hf_config, "model_type", "") == "gemma3"
        self._only_in_windows = is_gemma4  # in its other layers, an image is causal
        if self._sees_images:
            self.fa3_upgrades_to_fa4 = True  # this keeps a prefill with images out of whole graphs
            load([call for layer in layers for call in calls_for_images(layer)], device)
        if self.topk > 1:
            load([call for layer in layers for call in _calls_for_trees(layer)], device)

    def _layers(self, runner: Any) -> Iterator[Features]:
        for parent in runner.model.modules():
            for layer in parent.children():
                if isinstance(layer, RadixAttention):
                    _require_supported(layer)
                    splits = self.num_splits if layer.num_splits is None else layer.num_splits
                    causal = layer.attn_type == AttentionType.DECODER
                    reach = layer.sliding_window_size  # it leaves the query's own key out
                    yield Features(
                        heads=layer.tp_q_head_num,
                        kv_heads=layer.tp_k_head_num,
                        head_dim=layer.head_dim,
                        head_dim_v=layer.v_head_dim,
                        causal=causal,
                        window=reach + 1 if causal else 0,
                        softcap=float(layer.logit_cap or 0),
                        sinks=getattr(parent, "sinks", None) is not None,
                        page_size=self.page_size,
                        dtype=DTYPES.get(self.kv_cache_dtype, "fp8"),
                        batch_invariant=splits == 1,
                        variant="" if causal or reach < 0 else window_around(reach),
                    )

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._images = self._find_images(forward_batch) if self._sees_images else None

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self._images = None

    def forward_extend(self, *given: Any, **named: Any) -> Any:
        metadata = self.forward_metadata
        if self._sees_images and metadata.image_token_ranges is not None:
            metadata.image_token_ranges = None  # SGLang would make a mask for FA4 of them
            self._only_in_windows = metadata.image_mask_sliding_layers_only
        return super().forward_extend(*given, **named)

    def _forward_suffix_attention(
        self, q: Any, keys: Any, values: Any, layer: Any, window: Any, named: Any, version: int
    ) -> Any:
        """A tree's branches. The call for its prefix has counted the sinks already."""
        named = {name: each for name, each in named.items() if name != "sinks"}
        return super()._forward_suffix_attention(q, keys, values, layer, window, named, version)

    def _find_images(self, batch: Any) -> Images | None:
        if not (batch.forward_mode.is_extend() and batch.extend_seq_lens_cpu and batch.mm_inputs):
            return None
        spans = [
            (request, first, last)
            for request, inputs in enumerate(batch.mm_inputs)
            for item in (inputs.mm_items if inputs else ())
            if item.is_image()
            for first, last in item.offsets
        ]
        queries = np.array(batch.extend_seq_lens_cpu)
        keys = queries + batch.extend_prefix_lens_cpu
        return images_in(spans, queries, keys, self.req_to_token.device)

    def _with_cache(self, **arguments: Any) -> Any:
        narrows = arguments["k_cache"].dtype == E4M3 and self._dtype != torch.bfloat16
        is_global = arguments["window_size"][0] < 0
        images = None if is_global and self._only_in_windows else self._images
        if images is None and not narrows:
            return flash_attn_with_kvcache(**arguments)
        given, wants_lse = arguments.pop("out", None), arguments.get("return_softmax_lse")
        arguments["return_softmax_lse"] = with_lse = wants_lse or images is not None
        result = flash_attn_with_kvcache(**arguments)
        out, lse = result if with_lse else (result, None)
        if images is not None and lse is not None:
            names = "softmax_scale", "softcap", "num_splits"
            options = {name: arguments[name] for name in names}
            options |= {n: arguments[n][0] for n in ("k_descale", "v_descale") if n in arguments}
            cache = arguments["k_cache"], arguments["v_cache"]
            add_images(out, lse, arguments["q"], cache, arguments["page_table"], images, **options)
        out = out.to(self._dtype) if given is None else given.copy_(out)
        return (out, lse) if wants_lse else out


class DraftBackend(FlashAttentionMultiStepBackend):
    """A backend for each of a draft's steps of decoding."""

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        super().__init__(runner, topk, 1)  # with one step it makes none of its own
        self.speculative_num_steps = steps
        self.attn_backends += [
            backend_for(runner, speculative_step_id=step, topk=topk, speculative_num_steps=steps)
            for step in range(steps - 1)
        ]
        self.needs_cpu_seq_lens = any(each.needs_cpu_seq_lens for each in self.attn_backends)


def _calls_for_trees(layer: Features) -> list[Features]:
    if layer.window:
        return [replace(layer, lse=True)]
    prefix = replace(layer, causal=False, lse=True)
    return [prefix, prefix.further_call(page_size=1)]


def _require_supported(layer: Any) -> None:
    refuse(
        {
            "cross-attention": layer.is_cross_attention,
            "block-anchored windows": layer.window_anchor_at_start,
            "a type of its own for the output": layer.out_dtype is not None,
            "a temperature that depends on the length": layer.xai_temperature_len > 0,
            f"capping by {layer.logit_capping_method}": layer.logit_cap
            and layer.logit_capping_method != "tanh",
        }
    )
