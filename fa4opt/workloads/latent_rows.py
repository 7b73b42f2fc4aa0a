"""Writes and reads the keys of a latent cache that have scales of their own.

DeepSeek-V3.2's key has 656 bytes: 512 channels in e4m3, four float32 scales, and 64 channels in
bf16. DeepSeek-V4's has 584: 448 channels in e4m3, 64 in bf16, and seven exponents in eight bytes.
A page of those holds the channels of all its keys, and then their exponents.
"""

from typing import Any

import torch
from torch import Tensor

from fa4opt.core.errors import BadInput
from fa4opt.workloads.features import (
    LATENT_CHANNELS,
    LATENT_SIZES,
    PAGE_SCALE_BYTES,
    ROTARY_CHANNELS,
    SCALED_CHANNELS,
    Features,
)
from fa4opt.workloads.quantizing import E4M3, LARGEST

_ROTARY_BYTES, _BIAS = 2 * ROTARY_CHANNELS, 127
_ROW_BYTES = LATENT_CHANNELS + ROTARY_CHANNELS  # of DeepSeek-V4's, without the exponents


def rows_of_pages(cache: Tensor) -> Tensor:
    """The channels in DeepSeek-V4's pages."""
    strides = cache.stride(0), _ROW_BYTES, _ROW_BYTES, 1
    return cache.as_strided((*cache.shape[:3], _ROW_BYTES), strides)


def parts_of(cache: Tensor) -> list[Tensor]:
    """Views of a cache's bytes that, side by side, give each key's own."""
    raw = cache.view(torch.uint8)
    if raw.shape[-1] != _ROW_BYTES + PAGE_SCALE_BYTES or cache.itemsize > 1:
        return [raw]
    exponents = raw.flatten(1)[:, raw.shape[1] * _ROW_BYTES :]
    return [rows_of_pages(raw), exponents.unflatten(1, (-1, 1, PAGE_SCALE_BYTES))]


def quantize_cache(cache: Tensor) -> Tensor:
    """From (pages, page size, 1, 576 or 512) to the bytes of the format with scales."""
    if cache.ndim != 4 or cache.shape[2] != 1 or not cache.is_floating_point():
        raise BadInput("a latent cache holds floats, as (pages, page size, 1, head size)")
    sizes = LATENT_SIZES | {"head_dim": cache.shape[3], "page_size": cache.shape[1]}
    kind: dict[str, Any] = {"dtype": "fp8", "wide_queries": True, "row_scales": True, **sizes}
    width = Features(**kind, latent=True).key_width
    store_scaled(stored := cache.new_empty((*cache.shape[:3], width), dtype=torch.uint8), cache)
    return stored


def store_scaled(cache: Tensor, keys: Tensor) -> None:
    """Each run of channels gets the least scale that brings it within e4m3's range."""
    parts, rotary = parts_of(cache), keys[..., -ROTARY_CHANNELS:].bfloat16()
    run = SCALED_CHANNELS if len(parts) == 1 else ROTARY_CHANNELS
    runs = keys[..., :-ROTARY_CHANNELS].float().unflatten(-1, (-1, run))
    scales = (runs.abs().amax(-1) / LARGEST).clamp_(min=2.0**-60)
    if len(parts) > 1:
        exponents = scales.log2_().ceil_()
        parts[1].zero_()[..., :-1] = (exponents + _BIAS).byte()
        scales = exponents.exp2()
    latent = (runs / scales[..., None]).clamp_(-LARGEST, LARGEST).flatten(-2).to(E4M3)
    row = (latent, scales, rotary) if len(parts) == 1 else (latent, rotary)
    parts[0].copy_(torch.cat([each.contiguous().view(torch.uint8) for each in row], -1))


def read_scaled(cache: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """The exact values of some keys, in float64."""
    rows, *exponents = (part[index] for part in parts_of(cache))
    rotary = rows[..., -_ROTARY_BYTES:].contiguous().view(torch.bfloat16).double()
    if exponents:
        latent, scales = (
            rows[..., :-_ROTARY_BYTES],
            (exponents[0][..., :-1].double() - _BIAS).exp2(),
        )
    else:
        latent, scales = rows[..., :LATENT_CHANNELS], rows[..., LATENT_CHANNELS:-_ROTARY_BYTES]
        scales = scales.contiguous().view(torch.float32).double()
    runs = latent.view(E4M3).double().unflatten(-1, (scales.shape[-1], -1))
    return torch.cat([(runs * scales[..., None]).flatten(-2), rotary], -1)
