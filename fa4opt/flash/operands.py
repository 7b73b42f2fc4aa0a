"""One description of a call, to which each of the public functions translates its arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.choices import Overrides
from fa4opt.runtime.scalars import whole_number

Tensor = torch.Tensor
UNBOUNDED = 2**30


class Operands(NamedTuple):
    q: Tensor  # (batch, length, heads, size), or (rows, heads, size) with `query_starts`
    k: Tensor  # like q, with `key_starts`; or (pages, page size, heads, size) with `page_table`
    v: Tensor
    out: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None  # not counting the new keys
    page_table: Tensor | None = None
    sinks: Tensor | None = None
    cache_rows: Tensor | None = None  # each request's index into the batch of k and v
    left_padding: Tensor | None = None  # unused keys at each request's start
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    new_starts: Tensor | None = None
    q_descale: Tensor | None = None  # these three are given only for tensors in e4m3
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


class Options(NamedTuple):
    caller: str  # a key of `NAMES`
    causal: bool
    left: int  # a query sees this many keys before its own, and `right` after it
    right: int
    softcap: float
    lse: bool
    batch_invariant: bool
    max_queries: int = UNBOUNDED
    same_key_length: int | None = None  # in place of `key_lengths`
    idle_sms: int = 0
    overrides: Overrides = ()


_SHARED_NAMES = {"query_starts": "cu_seqlens_q", "key_starts": "cu_seqlens_k"}
# What each interface calls the operands, so that errors speak the caller's language.
NAMES = {
    "fa4": _SHARED_NAMES
    | {"key_lengths": "seqused_k", "sinks": "learnable_sink"}
    | {f"{name}_descale": f"scales.{name}" for name in "qkv"},
    "vllm": _SHARED_NAMES
    | {"key_lengths": "seqused_k", "page_table": "block_table", "sinks": "s_aux"},
    "fa3": _SHARED_NAMES
    | {"k": "k_cache", "v": "v_cache", "key_lengths": "cache_seqlens"}
    | {"cache_rows": "cache_batch_idx", "left_padding": "cache_leftpad"}
    | {"new_k": "k", "new_v": "v", "new_starts": "cu_seqlens_k_new"},
}


def refuse(**arguments: Any) -> None:
    """Raise for the first of these arguments that is not None."""
    for name, given in arguments.items():
        if given is not None:
            raise BadInput(f"fa4opt.flash does not support `{name}`")


def window_sides(window_size: Any) -> tuple[int, int]:
    """None, or a negative number, means no limit on that side."""
    if window_size is None:
        return UNBOUNDED, UNBOUNDED
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise BadInput(f"window_size must be a pair (left, right), not {window_size!r}")
    left = whole_number("each side of window_size", window_size[0], -1)
    right = whole_number("each side of window_size", window_size[1], -1)
    return UNBOUNDED if left < 0 else left, UNBOUNDED if right < 0 else right


def query_bound(max_seqlen_q: Any) -> int:
    """A bound that is held in a tensor is not read, since that would wait for the device."""
    if type(max_seqlen_q) is int:
        return max_seqlen_q
    if isinstance(max_seqlen_q, Tensor):
        return UNBOUNDED
    return whole_number("max_seqlen_q", max_seqlen_q, UNBOUNDED)


def knob_overrides(config: Any) -> Overrides:
    if config is None:
        return ()
    if not isinstance(config, Mapping):
        raise BadInput(
            f"fa4opt.flash does not support a {type(config).__name__} as `config`; "
            "it takes a mapping of its own kernel's knobs to values"
        )
    return tuple(config.items())
