"""What the engines' backends for a latent cache share."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fa4opt.engines.recorder import Steps
from fa4opt.engines.startup import prepare, refuse
from fa4opt.flash.mla import flash_mla_with_kvcache
from fa4opt.flash.vllm import flash_attn_varlen_func
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.features import LATENT_CHANNELS, LATENT_SIZES, ROTARY_CHANNELS, Features
from fa4opt.workloads.latent_layers import LatentLayer

Tensor = torch.Tensor
SCALED = "fp8_ds_mla"
FP8_CACHES = ("fp8", "fp8_e4m3", SCALED)


def cached_features(
    heads: int, channels: tuple[int, int], model: torch.dtype, cache: str, **more: Any
) -> Features:
    """`channels` are the latent and the rotary ones, and `cache` is its type as vLLM names it."""
    in_fp8, (latent, rotary) = cache in FP8_CACHES, channels
    refuse(
        {
            f"a latent cache of {latent} and {rotary} channels": latent != LATENT_CHANNELS
            or rotary not in (ROTARY_CHANNELS, *([] if cache == SCALED else [0])),
            f"a model of {model}": model not in DTYPES,
            f"a latent cache of {cache} with a model of {model}": model != torch.bfloat16
            if in_fp8
            else cache not in ("auto", str(model).removeprefix("torch.")),
        }
    )
    scaled = dict.fromkeys(("wide_queries", "row_scales"), cache == SCALED)
    given: dict[str, Any] = LATENT_SIZES | scaled | more | {"head_dim": latent + rotary}
    dtype = "fp8" if in_fp8 else DTYPES[model]
    return Features(heads=heads, dtype=dtype, causal=True, latent=True, **given)


class LatentSteps(NamedTuple):
    layer: LatentLayer
    by_call: list[Steps]

    def note(self, queries: Any, keys: Any) -> None:
        """As `Steps.note`."""
        parts = self.layer.requests_of(list(zip(queries.tolist(), keys.tolist(), strict=False)))
        for steps, requests in zip(self.by_call, parts, strict=True):
            if requests:
                steps.note(*np.array(requests).T)


def prepare_latent(layer: LatentLayer, count: int, device: torch.device) -> LatentSteps | None:
    """As `prepare`, for that many such layers."""
    by_call = [steps for call in layer if (steps := prepare([call] * count, device))]
    return LatentSteps(layer, by_call) if by_call else None


def attend_to_chosen(
    q: Tensor, cache: Tensor, keys: Tensor, scale: float, longest: int, **more: Any
) -> Tensor:
    """For packed queries, of which a request has at most `longest`."""
    out, _ = flash_mla_with_kvcache(
        *(q[:, None], cache, None, None),
        softmax_scale=scale,
        is_fp8_kvcache=cache.itemsize == 1,
        indices=keys[:, None],
        max_seqlen_q=longest,
        return_softmax_lse=False,
        **more,
    )
    return out[:, 0]


def attend_expanded(*, return_softmax_lse: bool = False, **arguments: Any) -> Any:
    """A prompt's call, in ordinary heads. It always makes LSE, so that one binary serves."""
    out, lse = flash_attn_varlen_func(**arguments, return_softmax_lse=True)
    return (out, lse) if return_softmax_lse else out
