"""Runs a masked call as ragged requests, whose lengths are found on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from fa4opt.huggingface.pattern import Parts
from fa4opt.huggingface.step import can_read, counts_up_to, once, require

Tensor = torch.Tensor
Varlen = Callable[..., Any]  # `flash_attn_varlen_func`, with the layer's own arguments


class Rows(NamedTuple):
    """The tokens of a batch, sorted into requests. Those in no request come last."""

    order: Tensor | None  # None if they are in order already
    starts: Tensor
    longest: int

    def of(self, tensor: Tensor) -> Tensor:
        rows = tensor.flatten(0, 1)
        return rows if self.order is None else rows.index_select(0, self.order)

    def put_back(self, rows: Tensor) -> Tensor:
        if self.order is None:
            return rows
        return torch.empty_like(rows).index_copy_(0, self.order, rows)


class Requests(NamedTuple):
    queries: Rows | None  # None if each row of the batch is one whole request
    keys: Rows | None = None
    trailing: Rows | None = None  # padding after a prompt, which sees all of its last run
    spans: Rows | None = None  # backwards, so that a causal mask shows each query its later keys


def requests_of(parts: Parts) -> Requests | None:
    """None if the mask has a window over gaps, which are places that no request can skip."""
    real, cuts, joins, places, form = parts
    batch, keys = real.shape
    if form.padded and (form.window or form.reach > 0):
        has_gaps = ((real & ~pad(real, (1, -1))).sum(1) > 1).any()
        if can_read(real) and has_gaps:
            return None
        require(~has_gaps, "fa4opt: in a graph, a window cannot span gaps in `attention_mask`")
    numbers = cuts.flatten().cumsum(0).view(batch, keys) - 1
    count = int(numbers[-1, -1]) + 1 if can_read(real) else batch + form.runs
    require(
        numbers[-1, -1] < count,
        "fa4opt: in a compiled or captured graph, packed documents need `cu_seq_lens_q`, or "
        "use_cache=False if there are no more than 1024",
    )
    in_order = not form.padded and (form.flush or not form.causal)
    if in_order and count == batch and not form.reach:
        return Requests(None)

    asked = real[:, places] if form.causal else None
    if form.causal:
        real = real & (torch.arange(keys, device=real.device) <= places[-1])
    key_rows = _sorted(numbers, None if in_order else real, count)
    if len(places) == keys and (form.causal or in_order):
        query_rows = key_rows
    else:
        query_rows = _sorted(numbers[:, places], None if in_order else asked, count)
    trailing = spans = None
    if form.causal and form.padded and not (form.window or form.reach):
        after = real.flip(1).cumsum(1).flip(1)[:, places] == 0
        if not can_read(after) or after.any():
            trailing = _sorted(numbers[:, places], after, count)
    if form.reach:
        spans = _spans(joins[:, places], real[:, places], count)
    return Requests(query_rows, key_rows, trailing, spans)


def _sorted(numbers: Tensor, chosen: Tensor | None, count: int) -> Rows:
    order, length = None, numbers.shape[1]
    if chosen is not None:
        numbers, order = torch.where(chosen, numbers, count).flatten().sort(stable=True)
    starts = counts_up_to(numbers.flatten() + 1, count + 1).int()
    return Rows(order, starts, max(1, int(starts.diff().max())) if can_read(starts) else length)


def _spans(joins: Tensor, real: Tensor, count: int) -> Rows:
    """Only a two-sided window comes here from a graph, and its spans are its runs."""
    joined = pad(joins[:, 1:], (0, 1))  # to the next token
    chosen = (joins | joined).flip(0, 1)
    numbers = (chosen & ~joined.flip(0, 1)).flatten().cumsum(0).view_as(joins) - 1
    count = max(1, int(numbers[-1, -1]) + 1) if can_read(joins) else count
    order, starts, longest = _sorted(numbers, chosen & real.flip(0, 1), count)
    assert order is not None
    return Rows(joins.numel() - 1 - order, starts, longest)


def attend_requests(
    varlen: Varlen, q: Tensor, k: Tensor, v: Tensor, parts: Parts, requests: Requests
) -> Tensor:
    """Tensors are (batch, length, heads, head size)."""
    form, (queries, keys, trailing, spans) = parts.form, requests
    assert queries is not None and keys is not None
    packed = keys.of(k), keys.of(v)

    def attend(rows: Rows, causal: bool, window: int) -> tuple[Tensor, Any]:
        with_lse = spans is not None
        return _call(varlen, rows.of(q), *packed, rows, keys, causal, window, return_lse=with_lse)

    out, lse = attend(queries, form.causal, form.window)
    if trailing is not None:
        out = out + attend(trailing, False, 0)[0]
    if spans is not None:
        own = k, v
        if q.shape[1] != k.shape[1]:
            own = k[:, parts.places], v[:, parts.places]
        operands = spans.of(q), spans.of(own[0]), spans.of(own[1])
        others = (spans.starts.diff() - 1).clamp(min=0)  # this leaves out each query's own key
        options: dict[str, Any] = {"seqused_k": others, "return_lse": True}
        options["learnable_sink"] = None  # `lse` has counted it
        later, later_lse = _call(
            varlen, *operands, spans, spans, True, max(form.reach, 0), **options
        )
        # A row that sees no key has an LSE of minus infinity, and an output of 0.
        share = (later_lse.clamp(min=-1e30) - lse.clamp(min=-1e30)).sigmoid()[..., None]
        out = (out * (1 - share) + later * share).to(out.dtype)
    return out.unflatten(0, q.shape[:2])


def _call(
    varlen: Varlen,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Rows,
    keys: Rows,
    causal: bool,
    window: int,
    **options: Any,
) -> tuple[Tensor, Any]:
    out, lse = varlen(
        *(q, k, v),
        cu_seqlens_q=queries.starts,
        cu_seqlens_k=keys.starts,
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        causal=causal,
        window_size=(window - 1, 0) if window else (None, None),
        **options,
    )
    return queries.put_back(out), queries.put_back(lse.T) if options["return_lse"] else None


def decode(varlen: Varlen, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """One query a row, under any boolean mask: the keys that it sees are pages of one."""
    batch, length, heads, size = k.shape
    if k.transpose(1, 2).is_contiguous() and v.transpose(1, 2).is_contiguous():
        # A cache has heads before lengths in memory. It is not copied: its heads' rows overlap.
        apart = heads * length
        view = ((batch - 1) * apart + length, 1, heads, size), (size, size, length * size, 1)
        k, v = k.as_strided(*view), v.as_strided(*view)
    else:
        k, v, apart = k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], length
    table, lengths = once(mask, (batch, apart), lambda: _pages(mask[:, 0, 0], batch, apart))
    return varlen(q, k, v, max_seqlen_k=length, causal=True, page_table=table, seqused_k=lengths)[0]


def _pages(seen: Tensor, batch: int, apart: int) -> tuple[Tensor, Tensor]:
    seen = seen.expand(batch, -1)
    places = (~seen).int().argsort(dim=1, stable=True)
    firsts = torch.arange(batch, device=seen.device)[:, None] * apart
    return (places + firsts).int(), seen.sum(1).int()
