"""Runs a call. Host time matters, so all that depends only on shapes and strides is kept."""

from typing import Any, NamedTuple

import torch

from fa4opt.flash import fp8
from fa4opt.flash.append import append
from fa4opt.flash.checks import Checker, capacity, mask_of
from fa4opt.flash.operands import Operands, Options
from fa4opt.runtime import launchers, packing, tensors
from fa4opt.runtime.choices import SizeClass
from fa4opt.runtime.lasting import progression
from fa4opt.runtime.launchers import KEPT_CALLS
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.tensors import addressable
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch

Tensor = torch.Tensor


class Prepared(NamedTuple):
    launch: Launch  # of q, k, v, out, lse, the scale, the keys' lengths and the operands
    in_place: bool  # the kernel can follow every tensor's strides
    out_size: tuple[int, ...]
    lse_size: tuple[int, ...]
    scale: float


_prepared: dict[tuple[Any, ...], Prepared] = {}
_classes: dict[tuple[Any, ...], Prepared] = {}
_latest: list[tuple[Any, Any]] = [(None, None)]


def result_sizes(q: Tensor, v: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the output and of the log-sum-exp."""
    *batch, length, heads, _ = q.shape
    return (*batch, length, heads, v.shape[-1]), (*batch, heads, length)


def layout_of(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in operands])


def prepared_for(call: Operands, options: Options) -> Prepared:
    key = options, layout_of(call)
    last_key, last = _latest[0]  # a model's next layer repeats it, and comparing beats hashing
    if key == last_key:
        return last
    if (prepared := _prepared.get(key)) is None:
        if len(_prepared) >= KEPT_CALLS:
            _prepared.clear()
            _classes.clear()
        if (kind := _class_of(call, *key)) is None:
            prepared = _prepare(call, options)
        elif alike := _classes.get(kind):
            prepared = Prepared(*alike[:2], *result_sizes(call.q, call.v), alike.scale)
        else:
            prepared = _classes[kind] = _prepare(call, options)
        _prepared[key] = prepared
    _latest[0] = key, prepared
    return prepared


def _class_of(call: Operands, options: Options, layout: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """What packed calls share if they differ only in lengths that change no check and no choice.

    A server meets new lengths at every step. None means that the call must be checked in full.
    """
    q, k, v, out, starts, key_starts, lengths, table, *others = layout
    if not (starts and q and k and v) or len(q[0]) != 3 or call.new_k is not None:
        return None
    rows, longest = q[0][0], min(options.max_queries, q[0][0])
    if longest <= 0 or len(starts[0]) != 1 or (out and out[0][:1] != (rows,)):
        return None
    if key_starts:
        if len(k[0]) != 3 or not k[0][0] or v[0][:1] != k[0][:1]:
            return None
        k, v = _without_rows(k), _without_rows(v)
    if table and lengths and len(table[0]) == 2 and table[0][1]:
        table = table[0][0], table[2:]  # its width only bounds the lengths
    sizes = SizeClass.of(starts[0][0] - 1, rows, longest), longest > options.right + 1
    tensors = _without_rows(q), k, v, out and _without_rows(out), starts, key_starts, lengths, table
    return options._replace(max_queries=0), sizes, tensors, *others


def _without_rows(layout: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(layout[0])[1:], layout[1:]


def launch(
    prepared: Prepared,
    call: Operands,
    options: Options,
    softmax_scale: float | None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    run, in_place, out_size, lse_size, scale = prepared
    q, k, v, given_out = call[:4]
    out = q.new_empty(out_size, dtype=fp8.output_dtype(q)) if given_out is None else given_out
    if options.lse and lse is None:
        lse = q.new_empty(lse_size, dtype=torch.float32)
    if softmax_scale is not None and (scale := softmax_scale) <= 0:
        (q, scale), in_place = tensors.with_positive_scale(q, scale), False
    lengths = call.key_lengths
    if call.new_k is not None:
        lengths = append(call, _lengths_before(call, options))

    target, queries_at, out_at = out, q.data_ptr(), out.data_ptr()
    if (
        not in_place
        or (queries_at | k.data_ptr() | v.data_ptr() | out_at) % 16
        or (q.requires_grad or k.requires_grad or v.requires_grad or out.requires_grad)
    ):
        q, k, v, target = addressable(q), addressable(k), addressable(v), addressable(out)
    if queries_at == out_at:  # one part of the kernel may store a row that another has yet to load
        q = tensors.contiguous_copy(q)
    run(q, k, v, target, lse, scale, lengths, call)
    if target is not out and target.data_ptr() != out_at:
        out.copy_(target)
    return out, lse


def _lengths_before(call: Operands, options: Options) -> Tensor:
    if call.key_lengths is not None:
        return call.key_lengths
    requests = len(call.q) if call.query_starts is None else len(call.query_starts) - 1
    return progression(call.q.device, options.same_key_length or 0, 0, requests)


def _prepare(call: Operands, options: Options) -> Prepared:
    requests = Checker(call, options).check()
    q, k, v = call[:3]
    total_queries = q.shape[:-2].numel()
    max_queries = q.shape[1] if q.ndim == 4 else min(options.max_queries, total_queries)
    causal, window = mask_of(options, max_queries)
    features: dict[str, Any] = {
        "heads": q.shape[-2],
        "kv_heads": k.shape[-2],
        "head_dim": q.shape[-1],
        "head_dim_v": v.shape[-1],
        "causal": causal,
        "window": window,
        "softcap": options.softcap,
        "sinks": call.sinks is not None,
        "lse": options.lse,
        "batch_invariant": options.batch_invariant,
    }
    in_fp8 = k.dtype == fp8.E4M3
    features |= fp8.features_of(q) if in_fp8 else {"dtype": tensors.DTYPES[q.dtype]}
    descales = (requests, k.shape[-2]) if in_fp8 else None
    paged = call.page_table is not None or call.cache_rows is not None
    batch = Batch(((1, 1),), page_size=k.shape[1] if paged else 0, **features)
    if not (requests and q.numel() and k.numel() and capacity(k, call.page_table)):
        run: Launch = _fill_empty
    elif _is_dense(call, options):
        shape = Shape(requests, q.shape[1], k.shape[1], **features)
        run = _dense(launchers.dense_launcher(shape, q.device, options.overrides), descales)
    else:
        sizes = SizeClass.of(requests, total_queries, max_queries)
        tuning = options.overrides, options.idle_sms
        bound = launchers.ragged_launcher(batch, sizes, q.device, *tuning)
        same_length = options.same_key_length
        if same_length is None:
            same_length = capacity(k, call.page_table)
        run = _ragged(
            bound if q.ndim == 3 else packing.with_dense_queries(bound),
            requests,
            same_length,
            descales,
        )
    return Prepared(
        tensors.on_device(run, q.device),
        all(tensors.has_tma_strides(tensor) for tensor in call[:4] if tensor is not None),
        *result_sizes(q, v),
        scale=q.shape[-1] ** -0.5,
    )


def _is_dense(call: Operands, options: Options) -> bool:
    """Whether all requests have the same lengths, which the host knows."""
    layout = call._replace(sinks=None)[4 : -len(fp8.DESCALES)]
    return (
        all(tensor is None for tensor in layout)
        and options.same_key_length is None
        and not options.idle_sms
        and len(call.q) == len(call.k)
    )


def _fill_empty(
    q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: Any, call: Any
) -> None:
    tensors.fill_without_keys(out, lse, call.sinks)


def _dense(bound: Launch, descales: tuple[int, int] | None) -> Launch:
    """`descales` is their shape, in FP8."""

    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: Any, call: Any) -> None:
        sinks = () if call.sinks is None else (tensors.kernel_sinks(call.sinks),)
        last = fp8.kernel_descales(call, descales) if descales else ()
        bound(q, k, v, out, lse, scale, *sinks, *last)

    return run


def _ragged(
    bound: Launch, requests: int, same_length: int, descales: tuple[int, int] | None
) -> Launch:
    """Brings each layout of keys to one of the two that the kernel takes: packed, or paged."""

    def run(
        q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, lengths: Any, call: Any
    ) -> None:
        starts, table = call.key_starts, call.page_table
        if lengths is None and starts is not None:
            lengths = starts.diff()
        elif lengths is None:
            lengths = progression(q.device, same_length, 0, requests)
        if call.cache_rows is not None:
            table = call.cache_rows.contiguous().view(requests, 1)  # one page a request
        elif table is None and starts is None:
            k, v, starts = packing.packed_keys(k, v, requests)
            if call.left_padding is not None:
                starts = starts + torch.nn.functional.pad(call.left_padding, (0, 1))
                lengths = (lengths - call.left_padding).clamp_(min=0)
        elif table is not None and table.stride(1) != 1:
            table = tensors.contiguous_copy(table)
        sinks = None if call.sinks is None else tensors.kernel_sinks(call.sinks)
        query_starts = None if call.query_starts is None else call.query_starts.contiguous()
        starts = None if starts is None else starts.contiguous()
        lengths, last = (
            lengths.contiguous(),
            fp8.kernel_descales(call, descales) if descales else (),
        )
        bound(q, k, v, out, lse, scale, query_starts, starts, lengths, table, sinks, *last)

    return run
