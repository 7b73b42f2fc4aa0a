"""Attention in float64 under the user's own functions, which run on whole tensors of indices."""

import runpy
from pathlib import Path

import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention.flex_attention import noop_mask

EXAMPLES = Path(__file__).parents[1] / "examples" / "variants"


def example(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        found = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    return found.get("score_mod"), found.get("mask_mod")


def reference(q, k, v, score_mod=None, mask_mod=None, first=(0, 0), dtype=torch.float64):
    """O and LSE for (batch, heads, length, size). `first` numbers the first request and head. In
    any other `dtype`, the weights and the output are rounded to it, as a kernel's are."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    scores = _Rounding.apply(scores, torch.float64, dtype)
    axes = (torch.arange(size, device=q.device) for size in scores.shape)
    b, h, q_idx, kv_idx = (axis.view(-1, *[1] * (3 - at)) for at, axis in enumerate(axes))
    place = b + first[0], h + first[1], q_idx, kv_idx
    if score_mod:
        scores = score_mod(scores, *place).double().expand(scores.shape) + 0 * scores
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*place), -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = _Rounding.apply(scores.softmax(-1).masked_fill(empty, 0), dtype, torch.float64)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return (weights @ v.double()).to(dtype), lse


def in_pytorch(score_mod, mask_mod, q, k, v):
    """What FlexAttention runs when it is not compiled, without its seconds in TorchDynamo."""
    given = score_mod or (lambda score, *_: score), [mask_mod or noop_mask], q.shape[-1] ** -0.5
    return math_attention(q, k, v, *given, {})[0]


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, forwards, backwards):
        ctx.dtype = backwards
        return values.to(forwards).double()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).double(), None, None


def error_ratios(results, q, k, v, d_out, *functions, **how):
    """The errors of O, and of dQ, dK and dV if they follow it in `results`, as multiples of the
    errors that rounding alone makes. As in the gate, that includes a backward pass's reading of
    the 16-bit O, which moves each row's delta as a gradient of its LSE would."""

    def passes(dtype, exact_out=None):
        given = [each.detach().to(dtype).requires_grad_(len(results) > 1) for each in (q, k, v)]
        out, lse = reference(*given, *functions, **how, dtype=dtype)
        if not results[1:]:
            return [out]
        d_lse = (((out if exact_out is None else exact_out) - out) * d_out).sum(-1).detach()
        return [out, *torch.autograd.grad((out, lse), given, (d_out.to(dtype), d_lse))]

    exact = passes(torch.float64)
    rounded = passes(q.dtype, exact[0])
    floors = [1e-4 * max(1.0, float(each.detach().norm())) for each in exact]
    return [
        ((ours - true).norm() / ((near - true).norm() + floor)).item()
        for ours, true, near, floor in zip(results, exact, rounded, floors, strict=True)
    ]
