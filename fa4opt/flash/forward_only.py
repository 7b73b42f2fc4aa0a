"""FlashAttention-3's calls that have no backward pass: those in FP8, and those with a V of 512."""

from typing import Any, NoReturn

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.heads import attend_at_any_head_size
from fa4opt.runtime.append import append, place_rows
from fa4opt.runtime.call import UNBOUNDED, Call, given_tensors, variant_of
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.arguments import DESCALES
from fa4opt.workloads.quantizing import E4M3
from fa4opt.workloads.wide_heads import WIDE_HEAD

Tensor = torch.Tensor
Results = tuple[Tensor, Tensor | None]


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *operands: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise BadInput(f"attention in FP8, or with a V of size {WIDE_HEAD}, is forward-only")


def attend_as_fa3(call: Call, max_keys: Any = None) -> Results:
    """As in FA3, such a call's tensors may require gradients, until one is asked for."""
    in_fp8 = getattr(call.k, "dtype", None) == E4M3
    if not (in_fp8 or getattr(call.v, "shape", ())[-1:] == (WIDE_HEAD,)):
        return attend_at_any_head_size(call, max_keys)
    options = call.options
    may_vary = options.chunk or (
        not options.causal and min(options.left, options.right) < UNBOUNDED
    )
    with torch.no_grad():
        if in_fp8 and may_vary and Checker(call).check() and variant_of(call).name:
            out, lse = _in_bf16(call, max_keys)
        else:
            out, lse = attend_at_any_head_size(call, max_keys)
    operands = call.q, call.k, call.v
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        out = _NoGradient.apply(out, *operands)
        lse = None if lse is None else _NoGradient.apply(lse, *operands)
    return out, lse


def _in_bf16(call: Call, max_keys: Any) -> Results:
    """The FP8 kernel has no chunks, and no window with two sides. This copies the keys and values,
    a cache too, to bf16, which holds every e4m3 value. Their descales go to Q and the output."""
    given, q = given_tensors(call), call.q
    given.pop("out", None)
    requests, kv_heads, starts = Checker(call).check(), call.k.shape[-2], call.query_starts
    owners: Any = (slice(None), None) if starts is None else place_rows(starts, len(q))[0]

    def by_row(descale: Tensor | None) -> Any:
        if descale is None:
            return 1.0
        heads = descale.expand(requests, kv_heads).repeat_interleave(q.shape[-2] // kv_heads, 1)
        return heads[owners][..., None]

    of_q, of_k, of_v = (by_row(given.pop(name, None)) for name in DESCALES)
    given |= {name: each.bfloat16() for name, each in given.items() if each.dtype == E4M3}
    given["q"] = (q.float() * of_q * of_k).bfloat16()
    out, lse = attend_at_any_head_size(Call(call.options, call.scale, **given), max_keys)
    if call.new_k is not None:
        append(call)
    out = (out * of_v).bfloat16()
    return out if call.out is None else call.out.copy_(out), lse
