"""Runs a call over a latent cache."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime import launchers, tensors
from fa4opt.runtime.append import append
from fa4opt.runtime.call import (
    UNBOUNDED,
    Call,
    capacity,
    max_queries,
    output_dtype,
    request_count,
    result_sizes,
)
from fa4opt.runtime.choices import AsRagged
from fa4opt.runtime.lasting import progression
from fa4opt.runtime.latent_checks import latent_features
from fa4opt.runtime.tensors import addressable
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.features import Features

Tensor = torch.Tensor
Tables = Callable[[Call], tuple[Any, ...]]


def prepare_latent(first: Call) -> Callable[[Call], tuple[Tensor, Tensor | None]]:
    """A function for all calls of this layout. It keeps none of this one's tensors."""
    features, options, device = latent_features(first), first.options, first.q.device
    chosen = AsRagged(features, _sizes(first))
    bound = launchers.ragged_launcher(chosen, device, options.knobs, options.idle_sms)
    tables = _chosen_tables(first) if features.top_k else _page_tables(first)
    out_size, lse_size = result_sizes(first.q, first.v)
    new_out = tensors.allocator(out_size, output_dtype(first.q), device)
    new_lse = tensors.allocator(lse_size, torch.float32, device) if options.lse else None
    has_queries, is_dense = first.q.numel() and request_count(first), first.q.ndim == 4
    as_cache = _whole_pages if features.page_scales else _with_a_page

    def run(call: Call) -> tuple[Tensor, Tensor | None]:
        out, lse = new_out() if call.out is None else call.out, new_lse() if new_lse else None
        if not is_dense:  # some rows may be in no request
            if call.out is None:
                out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
        starts, lengths, table, keys, counts, *extra = tables(call)
        if not has_queries:
            return out, lse
        (scale, (q, qv)), descales = _queries(call, features), (call.q_descale, call.k_descale)
        target = addressable(out.flatten(0, -3))
        if target.data_ptr() == qv.data_ptr():  # one CTA may store a row that another is to load
            q, qv = tensors.contiguous_copy(q), tensors.contiguous_copy(qv)
        bound(
            *(q, as_cache(call.k), None if options.caller == "mla" else as_cache(call.v)),
            *(target, lse, scale, starts, lengths, table, keys, counts),
            *(each if each is None else each.detach().view(1) for each in descales),
            qv,
            None if call.sinks is None else tensors.as_floats(call.sinks),
            as_cache(call.extra_k) if features.extra_keys else None,
            *extra,
        )
        if target.data_ptr() != out.data_ptr():
            out.copy_(target.view(out.shape))
        return out, lse

    return tensors.on_device(run, device)


def _sizes(call: Call) -> SizeClass:
    """With chosen keys only the caller knows which queries are of one request."""
    rows, most = call.q.shape[:-2].numel(), call.options.max_queries
    if call.chosen_keys is not None and most < UNBOUNDED:
        return SizeClass.of(-(-rows // max(1, most)), rows, most)
    return SizeClass.of(request_count(call), rows, max_queries(call))


def _queries(call: Call, features: Features) -> tuple[float, list[Tensor]]:
    """A positive scale, and the rows of `q` and `qv`."""
    scale = features.head_dim**-0.5 if call.scale is None else call.scale
    parts: list[Any] = [call.q] if call.qv is call.q else [call.q, call.qv]
    if scale <= 0:
        turned = [tensors.with_positive_scale(each, scale) for each in parts]
        parts, scale = [each for each, _ in turned], turned[0][1]
    parts = [addressable(each.flatten(0, -3)) for each in parts]
    return scale, [parts[0], parts[-1]]


def _with_a_page(cache: Any) -> Tensor:
    """TMA cannot describe a tensor that is empty."""
    return addressable(cache) if cache.numel() else cache.new_zeros(1, 64, *cache.shape[2:])


def _whole_pages(cache: Any) -> Tensor:
    """A page's keys and their scales are found from its start, so only pages may lie apart."""
    page, key, _, byte = cache.stride()
    if cache.shape[1] % 2:
        raise BadInput("pages that end in their keys' scales need an even size")
    in_place = (key, byte) == (cache.shape[-1], 1) and not (page | cache.data_ptr()) % 16
    if not cache.numel():
        return cache.new_zeros(1, 2, *cache.shape[2:])
    return cache if in_place else tensors.contiguous_copy(cache)


def _by_rows(table: Tensor) -> Tensor:
    """A table with no columns gets one, which names nothing."""
    if not table.shape[-1]:
        return table.new_full((table.shape[:-1].numel(), 1), -1)
    rows = table.flatten(0, -2)
    return rows if rows.stride(1) == 1 else tensors.contiguous_copy(rows)


def _chosen_tables(first: Call) -> Tables:
    each, has_extra = first.q.shape[1], first.extra_keys is not None and first.extra_keys.numel()

    def of(cache: Any, keys: Any, counts: Any) -> tuple[Any, Any]:
        if counts is not None:  # a request's count is that of each of its queries
            counts = counts.contiguous() if each == 1 else counts.repeat_interleave(each)
        return _by_rows(keys if cache.numel() else keys[..., :0]), counts

    def tables(call: Call) -> tuple[Any, ...]:
        extra = of(call.extra_k, call.extra_keys, call.extra_counts) if has_extra else ()
        return None, None, None, *of(call.k, call.chosen_keys, call.chosen_counts), *extra

    return tables


def _page_tables(first: Call) -> Tables:
    """A cache with a row for each request has one page for each."""
    device, requests, same = first.q.device, request_count(first), first.options.same_key_length
    room = capacity(first) if first.k.numel() else 0
    length, each = room if same is None else same, first.q.shape[1]

    def tables(call: Call) -> tuple[Any, ...]:
        starts, table = call.query_starts, call.page_table
        lengths = call.key_lengths if call.new_k is None else append(call)
        if lengths is None or not room:
            lengths = progression(device, min(length, room), 0, requests)
        if starts is None:
            starts = progression(device, 0, each, requests + 1)
        if table is None:
            rows = call.cache_rows
            table = (progression(device, 0, 1, requests) if rows is None else rows)[:, None]
        return starts.contiguous(), lengths.contiguous(), _by_rows(table), None, None

    return tables
