"""Reads the public functions' arguments, in a way that `torch.compile` can trace."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import UNBOUNDED, Options
from fa4opt.workloads.quantizing import E4M3


def whole_number(name: str, given: Any, default: int = 0) -> int:
    if given is None:
        return default
    if isinstance(given, (int, torch.SymInt)):
        return given  # type: ignore[return-value]
    if isinstance(given, Integral):
        return int(given)
    raise BadInput(f"{name} must be an integer, not {type(given).__name__}")


def real_number(name: str, given: Any) -> float:
    """None gives 0."""
    if given is None:
        return 0.0
    if isinstance(given, (float, int, Real)):  # `Real` alone would do, but is slow
        return float(given)
    raise BadInput(f"{name} must be a number, not {type(given).__name__}")


def scale_of(softmax_scale: Any) -> float | None:
    if softmax_scale is None or type(softmax_scale) is float:
        return softmax_scale
    return real_number("softmax_scale", softmax_scale)


def refuse(**arguments: Any) -> None:
    """Raise for the first of these arguments that is not None."""
    for name, given in arguments.items():
        if given is not None:
            raise BadInput(f"fa4opt.flash does not support `{name}`")


def window_sides(window_size: Any) -> tuple[int, int]:
    """None, or a negative number, means no limit on that side."""
    if window_size is None:
        return UNBOUNDED, UNBOUNDED
    if isinstance(window_size, torch.Tensor):  # flash-attn's own tests pass one
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise BadInput(f"window_size must be a pair (left, right), not {window_size!r}")
    left = whole_number("each side of window_size", window_size[0], -1)
    right = whole_number("each side of window_size", window_size[1], -1)
    return UNBOUNDED if left < 0 else left, UNBOUNDED if right < 0 else right


def query_bound(max_seqlen_q: Any) -> int:
    """A bound that is held in a tensor is not read, since that would wait for the device."""
    if type(max_seqlen_q) is int:
        return max_seqlen_q
    if isinstance(max_seqlen_q, torch.Tensor):
        return UNBOUNDED
    return whole_number("max_seqlen_q", max_seqlen_q, UNBOUNDED)


def knob_words(config: Any) -> str:
    """An operator takes no mapping."""
    if config is None:
        return ""
    if not isinstance(config, Mapping):
        raise BadInput(
            f"fa4opt does not support a {type(config).__name__} as `config`; "
            "it takes a mapping of its own kernel's knobs to values"
        )
    return " ".join([f"{name}={value}" for name, value in config.items()])


def options_of(
    caller: str,
    causal: Any,
    window_size: Any,
    softcap: Any,
    lse: Any,
    max_seqlen_q: Any = None,
    deterministic: Any = False,
    batch_invariant: Any = False,
    config: Any = None,
    sm_margin: Any = 0,
    same_key_length: int | None = None,
    chunk: Any = 0,
) -> Options:
    """From the arguments that FlashAttention's functions have in common."""
    (left, right), cap = window_sides(window_size), real_number("softcap", softcap)
    modes = bool(lse), bool(batch_invariant), bool(deterministic)
    sizes = query_bound(max_seqlen_q), same_key_length, whole_number("sm_margin", sm_margin)
    last = knob_words(config), whole_number("a chunk's size", chunk)
    return Options(caller, bool(causal), left, right, cap, *modes, *sizes, *last)


def cache_lengths(cache_seqlens: Any) -> tuple[torch.Tensor | None, int | None]:
    """Each request's length, or else the one that they share."""
    if cache_seqlens is None or isinstance(cache_seqlens, torch.Tensor):
        return cache_seqlens, None
    return None, whole_number("cache_seqlens, unless it is a tensor,", cache_seqlens)


def unpacked(name: str, packed: Any) -> Any:
    """Views of the tensors in `qkv` or `kv`, one for each letter."""
    if not isinstance(packed, torch.Tensor) or packed.ndim < 4 or packed.shape[-3] != len(name):
        raise BadInput(f"{name} must be a tensor of (..., length, {len(name)}, heads, head size)")
    return packed.unbind(-3)


def descales(q: Any, k: Any, of_q: Any, of_k: Any, of_v: Any) -> tuple[Any, Any, Any]:
    """Only those of tensors in e4m3 apply. Engines pass them for 16-bit ones too."""
    if getattr(k, "dtype", None) != E4M3:
        return None, None, None
    return of_q if getattr(q, "dtype", None) == E4M3 else None, of_k, of_v


def descales_in(q: Any, k: Any, scales: Any) -> tuple[Any, Any, Any]:
    """flash-attn-4 takes them as its `TensorwiseScales`, which has the fields of our `Descales`."""
    if scales is None:
        return None, None, None
    if getattr(scales, "_fields", None) != ("q", "k", "v"):
        raise BadInput(
            f"fa4opt.flash does not support `scales` of type {type(scales).__name__}; it takes "
            "its own Descales, or flash-attn-4's TensorwiseScales"
        )
    return descales(q, k, *scales)
