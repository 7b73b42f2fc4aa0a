"""Brings a call that needs gradients to one of the two forms that have them: dense, or packed."""

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.checks import Checker, mask_of
from fa4opt.flash.operands import NAMES, Operands, Options
from fa4opt.runtime.autograd import attend
from fa4opt.runtime.custom_op import settings_text
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor
_WITH_GRADIENTS = ("q", "k", "v", "sinks", "query_starts", "key_starts", "key_lengths")


def attend_with_gradients(
    call: Operands, options: Options, scale: float | None, deterministic: bool
) -> tuple[Tensor, Tensor | None]:
    checker = Checker(call, options)
    checker.check_types()
    _require_trainable(call, options)
    requests = checker.check()
    q, k, v = call.q, call.k, call.v
    max_queries = q.shape[1] if q.ndim == 4 else min(options.max_queries, q.shape[0])
    causal, window = mask_of(options, max_queries)
    layout = [call.query_starts, call.key_starts, call.key_lengths]
    if options.batch_invariant or q.ndim == 3 or k.ndim == 3 or call.key_lengths is not None:
        steps = torch.arange(requests + 1, dtype=torch.int32, device=q.device)
        if q.ndim == 4:
            q, layout[0] = q.flatten(0, 1), steps * q.shape[1]
        if k.ndim == 4:
            k, v, layout[1] = k.flatten(0, 1), v.flatten(0, 1), steps * k.shape[1]
    out, lse = attend(
        *(q, k, v, call.sinks, *layout),
        *(scale, causal, window, options.softcap, max_queries, bool(deterministic)),
        *(options.batch_invariant, settings_text(dict(options.overrides))),
    )
    if q.ndim < call.q.ndim:
        out = out.unflatten(0, call.q.shape[:2])
        lse = lse.unflatten(1, call.q.shape[:2]).transpose(0, 1).contiguous()
    return out, lse if options.lse else None


def _require_trainable(call: Operands, options: Options) -> None:
    way_out = "Call it under torch.no_grad(), or detach the inputs."
    if options.caller != "fa4":
        raise BadInput(f"this function is forward-only, but an input requires gradients. {way_out}")
    if call.k.dtype == E4M3:
        raise BadInput(f"FP8 attention is forward-only, but an input requires gradients. {way_out}")
    for field, given in zip(call._fields, call, strict=True):
        if given is not None and field not in _WITH_GRADIENTS:
            raise BadInput(
                f"fa4opt.flash is forward-only with `{NAMES['fa4'].get(field, field)}`, but an "
                f"input requires gradients. {way_out}"
            )
