"""The one record of a call, to which every public function translates its arguments."""

import json
from typing import Any, NamedTuple

import torch

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.variants.builtin import Variant
from fa4opt.workloads.features import Features
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor
UNBOUNDED = 2**30
DTYPES = {getattr(torch, dtype.torch): dtype.name for dtype in SIXTEEN_BIT}


class Options(NamedTuple):
    """Plain values, which an operator can take and a cache can be keyed by."""

    caller: str  # a key of `NAMES`
    causal: bool
    left: int  # a query sees this many keys before its own, and `right` after it
    right: int
    softcap: float
    lse: bool
    batch_invariant: bool = False
    deterministic: bool = False
    max_queries: int = UNBOUNDED
    same_key_length: int | None = None  # in place of `key_lengths`
    idle_sms: int = 0
    knobs: str = ""  # `knob=value` words, which override the tuned config
    chunk: int = 0  # keys; a query sees only the chunk of its own key
    variant: str = ""  # the name of the program of a mask or score function
    numbers: str = "[]"  # those that it reads, in JSON


class Call(NamedTuple):
    options: Options
    scale: float | None

    q: Tensor  # (batch, length, heads, size), or (rows, heads, size) with `query_starts`
    k: Tensor  # like q, with `key_starts`; or (pages, page size, heads, size) with `page_table`
    v: Tensor
    sinks: Tensor | None = None
    out: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None  # not counting the new keys
    page_table: Tensor | None = None
    q_descale: Tensor | None = None  # these three are given only for tensors in e4m3
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    cache_rows: Tensor | None = None  # each request's index into the batch of k and v
    left_padding: Tensor | None = None  # unused keys at each request's start
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    new_starts: Tensor | None = None
    alibi_slopes: Tensor | None = None  # (heads), or (requests, heads)
    qv: Tensor | None = None  # this makes the cache a latent one; see `latent_checks`
    chosen_keys: Tensor | None = None
    chosen_counts: Tensor | None = None  # by request
    extra_k: Tensor | None = None
    extra_keys: Tensor | None = None
    extra_counts: Tensor | None = None

    captured: tuple[Tensor, ...] = ()  # what the variant reads; it stays the last field


TENSOR_FIELDS = Call._fields[2:-1]
DIFFERENTIABLE = ("q", "k", "v", "sinks")  # they come first among the tensors

_STARTS = {"query_starts": "cu_seqlens_q", "key_starts": "cu_seqlens_k"}
_CACHE = {"k": "k_cache", "v": "v_cache", "key_lengths": "cache_seqlens", "new_k": "k"}
_CACHE |= {"new_v": "v", "cache_rows": "cache_batch_idx", "left_padding": "cache_leftpad"}
# What each interface calls the tensors, so that errors speak the caller's language.
NAMES: dict[str, dict[str, str]] = {
    "attention": {},
    "fa4": _STARTS
    | {"key_lengths": "seqused_k", "sinks": "learnable_sink"}
    | {f"{name}_descale": f"scales.{name}" for name in "qkv"},
    "vllm": _STARTS | {"key_lengths": "seqused_k", "page_table": "block_table", "sinks": "s_aux"},
    "fa2": _STARTS
    | {"key_lengths": "the differences of cu_seqlens_k", "page_table": "block_table"},
    "fa3": _STARTS | {"key_lengths": "seqused_k"},
    "fa2_cache": _CACHE | {"page_table": "block_table"},
    "fa3_cache": _STARTS | _CACHE | {"new_starts": "cu_seqlens_k_new"},
    "mla": _STARTS
    | _CACHE
    | {"page_table": "block_table", "sinks": "attn_sink", "v": "k_cache", "qv": "q"}
    | {"q_descale": "descale_q", "k_descale": "descale_k", "extra_k": "extra_k_cache"}
    | {"chosen_keys": "indices", "extra_keys": "extra_indices_in_kvcache"}
    | {"chosen_counts": "topk_length", "extra_counts": "extra_topk_length"},
}
CACHE_CALLERS = ("fa2_cache", "fa3_cache")


def given_tensors(call: Call) -> dict[str, Any]:
    pairs = zip(TENSOR_FIELDS, call[2:-1], strict=True)
    given = {field: each for field, each in pairs if each is not None}
    return {"q": call.q, "k": call.k, "v": call.v} | given


def request_count(call: Call) -> int:
    return call.q.shape[0] if call.query_starts is None else call.query_starts.shape[0] - 1


def max_queries(call: Call) -> int:
    """A bound on one request's."""
    shape = call.q.shape
    return shape[1] if call.query_starts is None else min(call.options.max_queries, shape[0])


def capacity(call: Call) -> int:
    """The most keys that a request can have."""
    return call.k.shape[-3] * (1 if call.page_table is None else call.page_table.shape[1])


def is_paged(call: Call) -> bool:
    """A row of a cache is one page, unless its first keys are to be skipped."""
    by_rows = call.cache_rows is not None and call.left_padding is None
    return by_rows or call.page_table is not None


def is_empty(call: Call) -> bool:
    return not (request_count(call) and call.q.numel() and call.k.numel() and capacity(call))


def result_sizes(q: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the output and of the log-sum-exp."""
    *batch, length, heads, _ = q.shape
    return (*batch, length, heads, v.shape[-1]), (*batch, heads, length)


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == E4M3 else q.dtype


def mask_of(call: Call) -> tuple[bool, int]:
    """Whether the mask is causal, and its window with the query's own key counted, or 0. A window
    that reaches past that key is left to the variant."""
    return _plain_mask(call) or (False, 0)


def _plain_mask(call: Call) -> tuple[bool, int] | None:
    options = call.options
    left = min(options.left, options.chunk - 1) if options.chunk else options.left
    window = 0 if left >= UNBOUNDED else left + 1
    if options.causal or options.right == 0:
        return True, window
    if options.right >= max_queries(call) - 1 and not window:  # the first query sees the last key
        return False, 0
    return (True, window) if max_queries(call) <= 1 else None  # no key is after a lone query's


def variant_of(call: Call) -> Variant:
    """The call's functions, with those of its arguments that no kernel has built in."""
    options, plain = call.options, _plain_mask(call)
    variant = Variant(
        options.variant, tuple(json.loads(options.numbers)) if options.variant else ()
    )
    if not plain and min(options.left, options.right) < UNBOUNDED:
        variant = variant.within_window(options.left, options.right)
    if options.chunk:
        variant = variant.within_chunks(options.chunk)
    if _caps_in_variant(call):
        variant = variant.with_cap(options.softcap)
    if (slopes := call.alibi_slopes) is not None:
        variant = variant.with_alibi(len(call.captured), slopes.ndim == 2, mask_of(call)[0])
    return variant


def _caps_in_variant(call: Call) -> bool:
    """flash-attn 2 caps the scores before it adds ALiBi."""
    return call.options.softcap > 0 and call.alibi_slopes is not None and not call.options.variant


def features_of(call: Call) -> Features:
    """Of the forward pass of a call that has been checked."""
    q, k, options = call.q, call.k, call.options
    *_, heads, head_dim = q.shape
    causal, window = mask_of(call)
    return Features(
        heads=heads,
        kv_heads=k.shape[-2],
        head_dim=head_dim,
        head_dim_v=call.v.shape[-1],
        dtype=DTYPES.get(k.dtype, "fp8"),
        wide_queries=q.dtype != k.dtype,
        causal=causal,
        window=window,
        page_size=k.shape[1] if is_paged(call) else 0,
        sinks=call.sinks is not None,
        softcap=0.0 if _caps_in_variant(call) else options.softcap,
        lse=options.lse,
        batch_invariant=options.batch_invariant,
        variant=variant_of(call).name,
    )
