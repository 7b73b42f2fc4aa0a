"""Runs the forward pass of a call."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.runtime import launchers, packing, tensors
from fa4opt.runtime.append import append
from fa4opt.runtime.call import (
    Call,
    capacity,
    is_empty,
    max_queries,
    output_dtype,
    request_count,
    result_sizes,
)
from fa4opt.runtime.captured import captured_reader
from fa4opt.runtime.choices import AsRagged
from fa4opt.runtime.lasting import progression
from fa4opt.runtime.latent import prepare_latent
from fa4opt.runtime.layouts import checked_features, once_for_layout
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.profiling import is_profiling, recorded_forward
from fa4opt.runtime.tensors import addressable
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.features import Features
from fa4opt.workloads.wide_heads import HALF, launches_of

Tensor = torch.Tensor
Results = tuple[Tensor, Tensor | None]  # the output, and LSE if it is asked for


def forward(call: Call, max_keys: Any = None) -> Results:
    """`max_keys` is the caller's bound on a request's keys, which only a profile needs."""
    run = once_for_layout(prepare_forward, call)
    if not is_profiling():
        return run(call)
    with recorded_forward(call, max_keys):
        return run(call)


def prepare_forward(first: Call) -> Callable[[Call], Results]:
    """A function for all calls of this layout. It keeps none of this one's tensors."""
    if first.qv is not None:
        return prepare_latent(first)
    features, *second = launches_of(checked_features(first))
    launch = _by_halves(_choose(first, features)) if second else _choose(first, features)
    device, usual_scale = first.q.device, first.q.shape[-1] ** -0.5
    operands = [each for each in (first.q, first.k, first.v, first.out) if each is not None]
    in_place = all(map(tensors.has_tma_strides, operands))
    out_size, lse_size = result_sizes(first.q, first.v)
    new_out = tensors.allocator(out_size, output_dtype(first.q), device)
    new_lse = tensors.allocator(lse_size, torch.float32, device) if first.options.lse else None

    def run(call: Call) -> Results:
        _, scale, q, k, v, _, given = call[:7]
        out, lse, as_given = new_out() if given is None else given, None, in_place
        if new_lse:
            lse = new_lse()
            if given is not None and call.query_starts is not None:
                lse.fill_(-torch.inf)  # the kernel then leaves the padding rows of both alone
        if scale is None:
            scale = usual_scale
        elif scale <= 0:
            (q, scale), as_given = tensors.with_positive_scale(q, scale), False
        lengths = call.key_lengths if call.new_k is None else append(call)

        target, queries_at, out_at = out, q.data_ptr(), 0 if given is None else out.data_ptr()
        if not as_given or (queries_at | k.data_ptr() | v.data_ptr() | out_at) % 16:
            q, k, v, target = addressable(q), addressable(k), addressable(v), addressable(out)
        if queries_at == out_at:  # one CTA may store a row that another has yet to load
            q = tensors.contiguous_copy(q)
        launch(q, k, v, target, lse, scale, lengths, call)
        if target is not out and target.data_ptr() != out.data_ptr():
            out.copy_(target)
        return out, lse

    return tensors.on_device(run, device)


def _choose(call: Call, features: Features) -> Launch:
    """A function of q, k, v, out, lse, the scale, the keys' lengths and the call."""
    q, k, options = call.q, call.k, call.options
    requests = request_count(call)
    if is_empty(call):
        return _fill_without_keys
    same = q.ndim == k.ndim == 4 and k.shape[0] == requests and not features.page_size
    same = same and call.key_lengths is call.left_padding is options.same_key_length is None
    if not same or options.idle_sms:
        sizes = SizeClass.of(requests, q.shape[:-2].numel(), max_queries(call))
        found: AsRagged | Launch = AsRagged(features, sizes)
    else:
        lengths = requests, q.shape[1], k.shape[1]
        found = launchers.dense_launcher(features, lengths, q.device, options.knobs)
    if not isinstance(found, AsRagged):
        return _dense_variant(found, captured_reader(call)) if features.variant else _dense(found)
    bound = launchers.ragged_launcher(found, q.device, options.knobs, options.idle_sms)
    keys = capacity(call) if options.same_key_length is None else options.same_key_length
    bound = bound if q.ndim == 3 else packing.with_dense_queries(bound)
    return _ragged(bound, requests, keys, captured_reader(call) if features.variant else None)


def _by_halves(launch: Launch) -> Launch:
    def run(q: Any, k: Any, v: Any, out: Any, *rest: Any) -> None:
        for columns in zip(v.split(HALF, -1), out.split(HALF, -1), strict=True):
            launch(q, k, *columns, *rest)

    return run


def _fill_without_keys(
    q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: Any, call: Call
) -> None:
    used = torch.ones(out.shape[-3], dtype=torch.bool, device=out.device)
    if (starts := call.query_starts) is not None:
        rows = torch.arange(len(out), device=out.device)[:, None]
        used = ((starts[:-1] >= 0) & (starts[:-1] <= rows) & (rows < starts[1:])).any(1)
    out.masked_fill_(used[:, None, None] | (call.out is None), 0)
    if lse is not None:
        logits = -torch.inf if call.sinks is None else tensors.as_floats(call.sinks)[:, None]
        lse.copy_(torch.where(used, logits, -torch.inf))


def _dense(bound: Launch) -> Launch:
    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: Any, call: Call) -> None:
        if call.sinks is None:
            bound(q, k, v, out, lse, scale)
        else:
            bound(q, k, v, out, lse, scale, tensors.as_floats(call.sinks))

    return run


def _dense_variant(bound: Launch, captured: Any) -> Launch:
    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: Any, call: Call) -> None:
        sinks = None if call.sinks is None else tensors.as_floats(call.sinks)
        bound(q, k, v, out, lse, scale, sinks, *captured(call))

    return run


def _ragged(bound: Launch, requests: int, same_length: int, captured: Any) -> Launch:
    """Brings each layout of keys to one of the two that the kernel takes: packed, or paged."""

    def run(
        q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, lengths: Any, call: Call
    ) -> None:
        query_starts, starts, table = call.query_starts, call.key_starts, call.page_table
        if lengths is None and starts is not None:
            lengths = starts.diff()
        elif lengths is None:
            lengths = progression(q.device, same_length, 0, requests)
        rows, skipped = call.cache_rows, call.left_padding
        if rows is not None and skipped is None:
            table = rows.contiguous().view(requests, 1)  # one page a request
        elif table is None and starts is None:
            k, v, starts = packing.packed_keys(k, v, requests if rows is None else len(k))
            if skipped is not None:
                firsts = starts[:-1] if rows is None else starts[rows.clamp(min=0)]
                starts = torch.cat([firsts + skipped, starts[-1:]])
                lengths = (lengths - skipped).clamp_(min=0)
        elif table is not None and table.stride(1) != 1:
            table = tensors.contiguous_copy(table)
        bound(
            *(q, k, v, out, lse, scale),
            None if query_starts is None else query_starts.contiguous(),
            None if starts is None else starts.contiguous(),
            lengths.contiguous(),
            table,
            None if call.sinks is None else tensors.as_floats(call.sinks),
            *_descales(call, requests),
            call.out is None and query_starts is not None,  # whether to clear the padding rows
            *(captured(call) if captured else ()),
        )

    return run


def _descales(call: Call, requests: int) -> tuple[Tensor | None, ...]:
    given = call.q_descale, call.k_descale, call.v_descale
    if call.q_descale is call.k_descale is call.v_descale is None:
        return given
    size = requests, call.k.shape[-2]
    return tuple(each if each is None else tensors.detached(each).expand(size) for each in given)
