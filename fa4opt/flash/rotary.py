"""Rotary embeddings for a call that appends to its cache. Nothing here waits for the device."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.append import place_rows
from fa4opt.runtime.call import UNBOUNDED, Call, given_tensors
from fa4opt.runtime.checks import Checker

Tensor = torch.Tensor


def rotated(call: Call, cos: Any, sin: Any, interleaved: bool, offsets: Any = None) -> Call:
    """The call with its queries and new keys turned, from each request's offset onwards. That is
    its length in the cache by default. With no mask, all its queries stand at the offset."""
    requests, options = Checker(call).check(), call.options
    if call.new_k is None:
        raise BadInput("`rotary_cos` and `rotary_sin` need new keys and values, `k` and `v`")
    if offsets is None:
        offsets = call.key_lengths
    if offsets is None:
        offsets = call.q.new_full((requests,), options.same_key_length or 0, dtype=torch.int32)
    _check(call.q, cos, sin, offsets, requests)

    def turned(rows: Tensor, starts: Tensor | None, step: bool) -> Tensor:
        if starts is None:
            positions = offsets[:, None] + step * torch.arange(rows.shape[1], device=rows.device)
        else:
            owners, within, used = place_rows(starts, len(rows))
            positions = (offsets[owners] + step * within) * used
        positions = positions.clamp(min=0)  # a spare request's length is negative
        cosines, sines = (table[positions].float().unsqueeze(-2) for table in (cos, sin))
        return _turn(rows, cosines, sines, interleaved)

    if not requests:
        return call
    masked = options.causal or options.chunk > 0 or min(options.left, options.right) < UNBOUNDED
    new: dict[str, Any] = {
        "q": turned(call.q, call.query_starts, masked),
        "new_k": turned(call.new_k, call.new_starts, True),
    }
    return Call(options, call.scale, **given_tensors(call) | new)


def _check(q: Tensor, cos: Any, sin: Any, offsets: Any, requests: int) -> None:
    for name, given in ("rotary_cos", cos), ("rotary_sin", sin), ("rotary_seqlens", offsets):
        if not isinstance(given, Tensor) or given.device != q.device:
            raise BadInput(f"`{name}` must be a tensor on {q.device}")
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[-1]:
        raise BadInput(
            f"`rotary_cos` and `rotary_sin` must both be (positions, at most {q.shape[-1] // 2}); "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if offsets.shape != (requests,) or offsets.dtype != torch.int32:
        raise BadInput(f"`rotary_seqlens` must hold one int32 for each of the {requests} requests")


def _turn(rows: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A pair of channels is two neighbours, or else one from each half of those that turn."""
    pairs, result = cos.shape[-1], rows.to(torch.float32, copy=True)
    turning = result[..., : 2 * pairs]
    x, y = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.tensor_split(2, -1)
    x[...], y[...] = x * cos - y * sin, x * sin + y * cos
    return result.to(rows.dtype)
