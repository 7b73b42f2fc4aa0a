"""A workload's features in each peer's own terms. None is given a feature that it does not list."""

from functools import partial
from typing import Any

import torch

from fa4opt.core.errors import RunFailed
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.features import SPELLINGS, Features

_ALWAYS = {"heads", "kv_heads", "head_dim", "head_dim_v", "rising"}
_USUAL = {"window", "page_size", "softcap", "lse", "batch_invariant", "deterministic"}
# FlashInfer's `fa2` kernels choose their tiles by the batch, so they are not invariant even with a
# fixed split (github.com/flashinfer-ai/flashinfer/issues/2424).
_VARIANT = _USUAL - {"batch_invariant"}
_LATENT = {"latent", "page_size", "lse"}
_TAKES = {
    "cuDNN": {"lse", "deterministic"},
    "cuDNN's backward": {"backward"},
    "flash_attn_3": _USUAL,
    "FA3's backward": {"backward", "window", "softcap", "deterministic"},
    "vLLM's FA3": _USUAL | {"sinks"},
    "flash-attn-4": _USUAL | {"sinks", "backward"},
    "with a variant": {"variant", "backward"},
    "FlashMLA over all keys": _LATENT,
    "FlashMLA over chosen keys": _LATENT | {"top_k", "extra_keys", "sinks"},
    "FA3 over a latent cache": _LATENT | {"top_k"},
    # FlashInfer's ways
    "prefill, fa2": _VARIANT | {"sinks"},
    "prefill, fa3": _USUAL | {"sinks"},
    "prefill, fa3, in FP8": _USUAL - {"softcap"},
    "decode on tensor cores": _VARIANT,
    "BatchAttention": _VARIANT - {"window"},
    "XQA": _VARIANT - {"softcap"} | {"sinks"},
}


def lacking(peer: str, features: Features) -> list[str]:
    listed = _ALWAYS | _TAKES[peer]
    return [
        name for name in (*SPELLINGS, "variant") if getattr(features, name) and name not in listed
    ]


def require(peer: str, features: Features, called: str = "") -> None:
    if names := lacking(peer, features):
        raise RunFailed(f"{called or peer} does not take {' or '.join(names)}")


def of_fa3(features: Features) -> dict[str, Any]:
    """The mask, as its operators and its scheduler take it."""
    sides = {"window_size_left": features.window - 1}
    return sides | {"window_size_right": 0 if features.window else -1, "is_causal": features.causal}


def of_vllm(given: Arguments) -> dict[str, Any]:
    sinks = None if given.sinks is None else given.sinks.to(torch.bfloat16)
    return {"s_aux": sinks, "cp_world_size": 1, "cp_rank": 0}


def of_flashmla(given: Arguments, heads: int) -> torch.Tensor | None:
    """Its `attn_sink`, for that many heads with the padding."""
    sinks = given.sinks
    return None if sinks is None else torch.nn.functional.pad(sinks, (0, heads - len(sinks)))


def of_fa4(features: Features, given: Arguments) -> dict[str, Any]:
    sides = (features.window - 1, 0) if features.window else (None, None)
    sinks = given.sinks
    if features.backward:
        own: dict[str, Any] = {"window_size_left": sides[0], "window_size_right": sides[1]}
    else:
        own = {"window_size": sides, "return_lse": features.lse}
        sinks = None if sinks is None else sinks.to(torch.bfloat16)
    scores = {"causal": features.causal, "softcap": float(features.softcap)}
    return own | scores | {"learnable_sink": sinks}


def of_flashinfer(features: Features, given: Arguments) -> dict[str, Any]:
    return {
        "window_left": features.window - 1,
        "logits_soft_cap": float(features.softcap),
        "sm_scale": given.scale,
        "q_data_type": given.q.dtype,
        "kv_data_type": given.k.dtype,
    }


def of_xqa(features: Features, given: Arguments) -> dict[str, Any]:
    return {"window_left": features.window - 1, "sinks": given.sinks}


def prefill_wrapper(
    package: Any, features: Features, given: Arguments
) -> tuple[Any, tuple[Any, ...]]:
    """FlashInfer's class for these features, and what follows the cache in its calls."""
    if not features.sinks:
        layout = "Paged" if features.page_size else "Ragged"
        return getattr(package, f"BatchPrefillWith{layout}KVCacheWrapper"), ()
    if features.softcap or not features.page_size:
        raise RunFailed("FlashInfer takes sinks only with pages, and without soft-capping")
    wrapper = partial(
        package.BatchAttentionWithAttentionSinkWrapper,
        q_data_type=given.q.dtype,
        kv_data_type=given.k.dtype,
        head_dim_qk=features.head_dim,
        head_dim_vo=features.head_dim_v,
        window_left=features.window - 1,
    )
    return wrapper, (given.sinks, given.scale)
