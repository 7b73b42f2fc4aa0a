"""Attention under a boolean mask, on (batch, length, heads, head size) tensors."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from fa4opt.runtime import launchers, packing, tensors
from fa4opt.runtime.autograd import attend
from fa4opt.runtime.choices import SizeClass, ragged_kernel
from fa4opt.runtime.masks import Requests, read_mask
from fa4opt.runtime.profiling import recorded
from fa4opt.workloads.ragged import Batch

Tensor = torch.Tensor
_READINGS = "_fa4opt_readings"


def share_reading(mask: Tensor) -> None:
    """Mark a mask that was made for one step of a model, so that its layers read it only once."""
    setattr(mask, _READINGS, {})


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    deterministic: bool = False,
) -> Tensor | None:
    """The result, or None if the kernel cannot take this mask or these tensors."""
    batch, queries, heads, head_dim = q.shape
    readings = getattr(mask, _READINGS, None)
    if readings is None or mask.shape[1:] != (1, queries, k.shape[1]) or scale <= 0:
        return None
    if mask.dtype != torch.bool or mask.device != q.device or not (q.numel() and k.numel()):
        return None
    sizes: dict[str, Any] = {"heads": heads, "kv_heads": k.shape[2], "head_dim": head_dim}
    scores: dict[str, Any] = {"softcap": softcap, "sinks": sinks is not None}
    features = Batch(((1, 1),), **sizes, **scores, dtype=tensors.DTYPES[q.dtype])
    if len(mask) not in (1, batch) or not can_launch(features, q.device):
        return None
    state = batch, None if mask.is_inference() else mask._version
    if state not in readings:
        readings[state] = read_mask(mask[:, 0].expand(batch, -1, -1))
    if (calls := readings[state]) is None:
        return None
    operands = (each for each in (q, k, v, sinks) if each is not None)
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return _with_gradients(q, k, v, sinks, calls, scale, softcap, deterministic)

    k, v, starts = packing.packed_keys(tensors.addressable(k), tensors.addressable(v), batch)
    sinks = None if sinks is None else tensors.kernel_sinks(sinks)
    rows, out = q.flatten(0, 1), q.new_zeros(q.shape)
    for call in calls:
        given = tensors.contiguous_copy(rows[call.rows])
        result, key_starts = torch.empty_like(given), starts[call.owners] + call.first_keys
        layout = call.query_starts, key_starts, call.key_lengths, None
        launch = _launcher(features, call, q.device)
        sizes_seen = call.max_queries, mask.shape[3], 0
        mask_seen = call.causal, call.window - 1, -1, float(softcap)
        with recorded("fa4opt::ragged", given, k, v, *layout, sinks, *sizes_seen, *mask_seen):
            launch(given, k, v, result, None, scale, *layout, sinks)
        out.flatten(0, 1)[call.rows] = result
    return out


def _with_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    calls: list[Requests],
    scale: float,
    softcap: float,
    deterministic: bool,
) -> Tensor | None:
    """The same calls, from operations that autograd follows."""
    if not calls:
        return None  # a result of zeros would have no gradient
    length = k.shape[1]
    rows, k, v = (each.flatten(0, 1) for each in (q, k, v))
    out = torch.zeros_like(rows)
    for call in calls:
        key_starts = call.owners.int() * length + call.first_keys
        result, _ = attend(
            *(rows.index_select(0, call.rows), k, v, sinks),
            *(call.query_starts, key_starts, call.key_lengths),
            *(scale, call.causal, call.window, float(softcap), call.max_queries),
            *(deterministic, False, ""),
        )
        out = out.index_copy(0, call.rows, result)
    return out.unflatten(0, q.shape[:2])


def can_launch(features: Batch, device: torch.device) -> bool:
    """Reading a mask waits for the device, which cannot be done while a graph is captured."""
    return _takes(features, device) and not torch.cuda.is_current_stream_capturing()


@cache
def _takes(features: Batch, device: torch.device) -> bool:
    kernel = ragged_kernel(launchers.card_of(device).kernel.arch)
    return bool(kernel and kernel.takes(features))


def _launcher(features: Batch, call: Requests, device: torch.device) -> packing.Launch:
    features = replace(features, causal=call.causal, window=call.window)
    sizes = SizeClass.of(len(call.key_lengths), len(call.rows), call.max_queries)
    return tensors.on_device(launchers.ragged_launcher(features, sizes, device, ()), device)


def written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """Attention in PyTorch's plain operations, since its own has no soft cap and no sinks."""
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : k.shape[1]].to(v.dtype)
    weights = torch.nn.functional.dropout(weights, dropout, training=dropout > 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).contiguous()
