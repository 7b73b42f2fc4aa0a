"""The one path from a public function to a launch."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime import operators
from fa4opt.runtime.call import DIFFERENTIABLE, NAMES, Call, Options, given_tensors, tensors_of
from fa4opt.runtime.checks import Checker
from fa4opt.runtime.forward import forward
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor
_TRAINING_CALLERS = ("attention", "fa2", "fa3", "fa4")
_WITH_GRADIENTS = (*DIFFERENTIABLE, "query_starts", "key_starts", "key_lengths", "alibi_slopes")
_LSE = Options._fields.index("lse")
_CAST = (torch.float32, torch.bfloat16, torch.float16)


def attend(call: Call, max_keys: Any = None) -> tuple[Tensor, Tensor | None]:
    """The output, and LSE if it is asked for."""
    try:
        if torch.is_autocast_enabled():
            call = _cast(call)
        if _needs_gradients(call):
            out, lse = _attend_with_gradients(call)
        elif torch.compiler.is_compiling():
            out, lse = operators.apply(call, trains=False)
        else:
            return forward(call, max_keys)
    except (AttributeError, TypeError):  # the types are checked only now, to save host time
        Checker(call).check_types()
        raise
    return out, lse if call.options.lse else None


def _cast(call: Call) -> Call:
    """To autocast's type. Operands that already share a 16-bit type keep it, as a cache does."""
    q, k, v = call.q, call.k, call.v
    if call.options.caller not in _TRAINING_CALLERS or call.page_table is not None:
        return call
    if q.dtype == k.dtype == v.dtype != torch.float32 or any(
        t.dtype not in _CAST for t in (q, k, v)
    ):
        return call
    dtype = torch.get_autocast_dtype("cuda")
    cast = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    return Call(call.options, call.scale, **given_tensors(call) | cast, captured=call.captured)


def _needs_gradients(call: Call) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors_of(call):  # `any` takes twice as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _attend_with_gradients(call: Call) -> tuple[Tensor, Tensor]:
    """The backward pass needs LSE, and takes tensors that are all dense or all packed."""
    given, q, k, options = given_tensors(call), call.q, call.k, call.options
    _require_trainable(call, given)
    options = Options(*options[:_LSE], True, *options[_LSE + 1 :])  # type: ignore[call-arg, arg-type]
    is_dense = call.query_starts is call.key_starts is call.key_lengths is None
    if is_dense or 4 not in (q.ndim, k.ndim):
        return operators.apply(Call(options, *call[1:]), trains=True)
    steps = torch.arange(Checker(call).check() + 1, dtype=torch.int32, device=q.device)
    named: dict[str, Any] = dict(zip(Options._fields, options, strict=True))
    if q.ndim == 4:
        given |= {"q": q.flatten(0, 1), "query_starts": steps * q.shape[1]}
        named["max_queries"] = q.shape[1]
    if k.ndim == 4:
        given |= {"k": k.flatten(0, 1), "v": call.v.flatten(0, 1)}
        given["key_starts"] = steps * k.shape[1]
    packed = Call(Options(**named), call.scale, **given, captured=call.captured)
    out, lse = operators.apply(packed, trains=True)
    if q.ndim == 4:
        out = out.unflatten(0, q.shape[:2])
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out, lse


def _require_trainable(call: Call, given: dict[str, Any]) -> None:
    caller, limits = call.options.caller, []
    if caller not in _TRAINING_CALLERS:
        limits.append("this function is forward-only")
    if call.k.dtype == E4M3:
        limits.append("FP8 attention is forward-only")
    if call.alibi_slopes is not None and call.alibi_slopes.requires_grad:
        limits.append("`alibi_slopes` gets no gradient")
    for field in given:
        if field not in _WITH_GRADIENTS:
            limits.append(f"fa4opt.flash is forward-only with `{NAMES[caller].get(field, field)}`")
    if limits:
        raise BadInput(
            f"{limits[0]}, but an input requires gradients. "
            "Call it under torch.no_grad(), or detach the inputs."
        )
