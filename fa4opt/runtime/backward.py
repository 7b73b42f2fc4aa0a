"""Runs the backward kernel on a forward call's tensors, dense or packed."""

from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from fa4opt.runtime import launchers, tensors
from fa4opt.runtime.choices import SizeClass, choose_backward
from fa4opt.runtime.launchers import KEPT_CALLS
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.tensors import addressable
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch

Tensor = torch.Tensor
_SHARED_FIELDS = [each.name for each in fields(Batch) if each.name != "requests"]


class Inputs(NamedTuple):
    q: Tensor  # (batch, length, heads, size), or (rows, heads, size) with the starts
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    query_starts: Tensor | None
    key_starts: Tensor | None
    key_lengths: Tensor | None  # where requests do not use all the rows up to the next start


class Settings(NamedTuple):
    scale: float | None
    causal: bool
    window: int
    softcap: float
    max_queries: int  # a bound on a packed request's
    deterministic: bool


def features_of(given: Inputs, settings: Settings) -> Batch:
    """What the kernels' binaries depend on. Its one request means nothing."""
    return _features(
        heads=given.q.shape[-2],
        kv_heads=given.k.shape[-2],
        head_dim=given.q.shape[-1],
        head_dim_v=given.v.shape[-1],
        causal=settings.causal,
        window=settings.window,
        softcap=settings.softcap,
        sinks=given.sinks is not None,
        dtype=tensors.DTYPES[given.q.dtype],
    )


@lru_cache(maxsize=KEPT_CALLS)
def _features(**given: Any) -> Batch:
    return Batch(((1, 1),), **given)


def size_class(given: Inputs, settings: Settings) -> SizeClass:
    assert given.query_starts is not None
    return SizeClass.of(len(given.query_starts) - 1, len(given.q), settings.max_queries)


def is_empty(given: Inputs) -> bool:
    no_requests = given.query_starts is not None and len(given.query_starts) < 2
    return no_requests or not (given.q.numel() and given.k.numel())


def launcher_for(given: Inputs, settings: Settings) -> Launch:
    """Raises `BadInput` if no backward kernel takes such a call."""
    dense = given.query_starts is None
    sizes = (*given.q.shape[:2], given.k.shape[1]) if dense else size_class(given, settings)
    deterministic = settings.deterministic or torch.are_deterministic_algorithms_enabled()
    return _launcher(features_of(given, settings), dense, sizes, deterministic, given.q.device)


@lru_cache(maxsize=KEPT_CALLS)
def _launcher(
    features: Batch, dense: bool, sizes: Any, deterministic: bool, device: torch.device
) -> Launch:
    features = replace(features, backward=True, deterministic=deterministic)
    workload: Shape | Batch
    if dense:
        shared = {name: getattr(features, name) for name in _SHARED_FIELDS}
        workload = Shape(*sizes, **shared)
    else:
        workload = sizes.for_training(features)
    card = launchers.card_of(device)
    launch = launchers._bound(choose_backward(workload, card), card.sms, exactly=False)
    return tensors.on_device(launch, device)


def gradients(
    given: Inputs, settings: Settings, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Of Q, K, V and the sinks. That of the sinks is float32."""
    dq, dk, dv = (each.new_empty(each.shape) for each in given[:3] if each is not None)
    sinks = None if given.sinks is None else tensors.kernel_sinks(given.sinks)
    d_sinks = None if sinks is None else torch.zeros_like(sinks)
    d_lse = None if d_lse is None else d_lse.detach().contiguous()
    if is_empty(given):
        if d_sinks is not None and d_lse is not None:  # LSE is then the sink itself
            d_sinks += d_lse.movedim(-2, 0).flatten(1).sum(1)
        return dq.zero_(), dk.zero_(), dv.zero_(), d_sinks

    q, scale = given.q, given.q.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    sign = (scale > 0) - (scale < 0)
    if sign <= 0:
        q, scale = tensors.with_positive_scale(q, scale)
    q, k, v, out, d_out = map(addressable, (q, given.k, given.v, out, d_out))
    starts = () if given.query_starts is None else _covering_starts(given)
    launch, lse = launcher_for(given, settings), lse.detach().contiguous()
    launch(q, k, v, out, lse, d_out, d_lse, dq, dk, dv, scale, sinks, d_sinks, *starts)
    return dq if sign > 0 else dq.mul_(sign), dk, dv, d_sinks


def _covering_starts(given: Inputs) -> tuple[Tensor, Tensor]:
    """Starts whose requests cover every row, so that the kernel gives unused rows zero gradients.

    Each run of unused keys becomes a request with no queries, and the unused queries become one
    with no keys. This is done on the device, so a graph can be replayed with other lengths.
    """
    queries, keys = given.query_starts, given.key_starts
    assert queries is not None and keys is not None
    if given.key_lengths is None:
        queries = torch.cat([queries, queries[-1:]])
    else:
        queries = torch.stack([queries, queries], 1).flatten()
        firsts, rooms = keys[:-1], keys.diff()
        ends = firsts + given.key_lengths.clamp(min=0).minimum(rooms)
        keys = pad(torch.stack([firsts, ends], 1).flatten(), (1, 0))
    return pad(queries, (0, 1), value=len(given.q)), pad(keys, (0, 2), value=len(given.k))
