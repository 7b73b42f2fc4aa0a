"""Runs the backward pass of a call that is dense or packed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad

from fa4opt.runtime import launchers, tensors
from fa4opt.runtime.call import Call, features_of, is_empty, max_queries, request_count
from fa4opt.runtime.captured import captured_reader
from fa4opt.runtime.layouts import once_for_layout
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.profiling import is_profiling, recorded_backward
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.dense import Shape

Tensor = torch.Tensor
# From the call, its two results and their gradients, to those of Q, K, V and any sinks.
Backward = Callable[[Call, Tensor, Tensor, Tensor, Tensor | None], list[Tensor]]
is_all_deterministic = torch._C._get_deterministic_algorithms


def backward_for(call: Call) -> Backward:
    """Raises `BadInput` if no backward kernel takes such a call."""
    return once_for_layout(_prepare, call, call.options.deterministic or is_all_deterministic())


def _launcher(call: Call, deterministic: bool) -> Launch:
    q, features = call.q, replace(features_of(call), lse=False, batch_invariant=False)
    features = replace(features, backward=True, deterministic=deterministic)
    if call.query_starts is None:
        shape = Shape.of(features, len(q), q.shape[1], call.k.shape[1])
        return launchers.backward_launcher(shape, q.device)
    batch = SizeClass.of(request_count(call), len(q), max_queries(call)).for_training(features)
    return launchers.backward_launcher(batch, q.device)


def _prepare(first: Call, deterministic: bool) -> Backward:
    """A function for all calls of this layout. It keeps none of this one's tensors."""
    if is_empty(first):
        return _without_keys
    launch, device = _launcher(first, deterministic), first.q.device
    usual_scale, operands = first.q.shape[-1] ** -0.5, (first.q, first.k, first.v)
    new_dq, new_dk, new_dv = (tensors.allocator(t.shape, t.dtype, device) for t in operands)
    itemsize, is_packed = first.q.itemsize, first.query_starts is not None
    # `_covering_starts` puts two requests ahead, and with lengths one after each.
    spare = 2 if is_packed else 0
    captured = captured_reader(first, skipped=spare, halvings=int(first.key_lengths is not None))

    def run(call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any) -> list[Tensor]:
        _, scale, q, k, v, sinks = call[:6]
        gradients, sign, d_sinks = [new_dq(), new_dk(), new_dv()], 1, None
        if sinks is not None:
            d_sinks = torch.zeros_like(sinks := tensors.as_floats(sinks))
        if scale is None:
            scale = usual_scale
        elif (sign := (scale > 0) - (scale < 0)) <= 0:
            q, scale = tensors.with_positive_scale(q, scale)
        # A hook on saved tensors may give back other strides than the forward pass had.
        strides = q.stride(), k.stride(), v.stride(), out.stride(), d_out.stride()
        places = q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr() | d_out.data_ptr()
        if places % 16 or not tensors.are_tma_strides(itemsize, *strides):
            q, k, v, out, d_out = map(tensors.addressable, (q, k, v, out, d_out))
        lse, d_lse = lse.contiguous(), d_lse if d_lse is None else tensors.as_floats(d_lse)
        last: tuple[Any, ...] = captured(call)
        if is_packed:
            starts, overlap = _covering_starts(call)
            lse, last = lse.masked_fill(overlap, torch.nan), (*starts, *last)
        arguments = q, k, v, out, lse, d_out, d_lse, *gradients, scale, sinks, d_sinks, *last
        if is_profiling():
            with recorded_backward(call, deterministic, d_lse):
                launch(*arguments)
        else:
            launch(*arguments)
        if sign <= 0:
            gradients[0].mul_(sign)
        return gradients if d_sinks is None else [*gradients, d_sinks.to(call.sinks)]

    return tensors.on_device(run, device)


def _without_keys(call: Call, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any) -> list[Tensor]:
    given = call.q, call.k, call.v, call.sinks
    gradients = [each.new_zeros(each.shape) for each in given if each is not None]
    if call.sinks is not None and d_lse is not None:  # LSE is the sink itself, except in padding
        gradients[-1] += d_lse.where(lse.isfinite(), 0).movedim(-2, 0).flatten(1).sum(1)
    return gradients


def _covering_starts(call: Call) -> tuple[tuple[Tensor, ...], Tensor]:
    """Starts that rise and cover every row, so that the kernel gives unused rows zero gradients.

    Each run of unused keys becomes a request with no queries, and each run of unused queries one
    with no keys. This is done on the device, so a graph can be replayed with other lengths.

    The second result says whether requests overlap or are out of order. No such starts describe
    those, and the host cannot know that, so their gradients must be NaN.
    """
    queries, keys, rows, key_rows = call.query_starts, call.key_starts, len(call.q), len(call.k)
    assert queries is not None and keys is not None
    queries, keys = queries.clamp(-1, rows), keys.clamp(-1, key_rows)
    if call.key_lengths is not None:
        ends = (keys[:-1] + call.key_lengths.clamp(0, key_rows)).clamp_(max=key_rows)
        keys = torch.cat([torch.stack([keys[:-1], ends], 1).flatten(), keys[-1:]])
        queries = torch.stack([queries, queries], 1).flatten()[1:]
    given = torch.stack([queries, keys])
    lengths = given.diff().clamp_(min=0) * (given[:, :-1] >= 0)  # as the forward pass reads them

    padded = pad(given, (2, 2))
    # Unused queries that follow a start of -1 go to the request before those unused keys.
    padded[0, 2:-2] = queries.where(queries >= 0, queries.roll(-1))
    padded[0, 1] = padded[0, 2]
    padded[0, -1].fill_(rows)
    padded[1, -2:].fill_(key_rows)
    starts = padded.cummax(1).values
    return starts.unbind(), ((starts[:, 2:-2].diff() != lengths) & (lengths[0] > 0)).any()
