"""FlashAttention 2 and 3 take any head size. The kernels take those that TMA can read."""

from typing import Any

import torch
from torch.nn.functional import pad

from fa4opt.runtime.call import Call, given_tensors
from fa4opt.runtime.checks import FLOATING, Checker
from fa4opt.runtime.dispatch import attend

Tensor = torch.Tensor
SMALLEST_HEAD, ROW_ALIGNMENT = 32, 16  # in channels, and in bytes


def attend_at_any_head_size(call: Call, max_keys: Any = None) -> tuple[Tensor, Tensor | None]:
    """Other sizes are filled up with zeros. That copies each tensor, and a cache too."""
    if not (_missing(call.k, call.k) or _missing(call.v, call.k)):
        return attend(call, max_keys)
    Checker(call).check()  # before the zeros hide a mismatch
    given = given_tensors(call)
    filled: dict[str, Any] = {
        field: pad(tensor, (0, _missing(tensor, call.k)))
        for field, tensor in given.items()
        if field in FLOATING
    }
    scale = call.q.shape[-1] ** -0.5 if call.scale is None else call.scale
    out, lse = attend(Call(call.options, scale, **given | filled), max_keys)
    if call.new_k is not None:
        call.k.copy_(filled["k"][..., : call.k.shape[-1]])
        call.v.copy_(filled["v"][..., : call.v.shape[-1]])
    out = out[..., : call.v.shape[-1]]
    return out if call.out is None else call.out.copy_(out), lse


def _missing(tensor: Any, keys: Any) -> int:
    if not (isinstance(tensor, Tensor) and isinstance(keys, Tensor) and tensor.ndim):
        return 0  # the checks name what is wrong
    size, step = tensor.shape[-1], ROW_ALIGNMENT // min(keys.element_size(), 2)
    return max(SMALLEST_HEAD - size, -size % step)
