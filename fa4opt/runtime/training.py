"""Calls that need gradients.

Autograd runs the backward pass on a thread of its own, where each step of Python costs several
times as much as in a loop. So an eager call has both passes prepared, once for its layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime import operators
from fa4opt.runtime.backward import Backward, backward_for, is_all_deterministic
from fa4opt.runtime.call import DIFFERENTIABLE, NAMES, Call, Options, given_tensors
from fa4opt.runtime.checks import Checker
from fa4opt.runtime.forward import Results, forward, prepare_forward
from fa4opt.runtime.layouts import once_for_layout
from fa4opt.runtime.operators import dispatch_modes, is_transformed, is_unwatched
from fa4opt.runtime.profiling import is_profiling
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor
TRAINING_CALLERS = ("attention", "fa2", "fa3", "fa4")
_WITH_GRADIENTS = (*DIFFERENTIABLE, "query_starts", "key_starts", "key_lengths", "alibi_slopes")
_LSE = Options._fields.index("lse")


def prepare_training(first: Call) -> Callable[[Call], Results]:
    """A function for all eager calls of this layout."""
    if _is_mixed(first) or not type(first.q) is type(first.k) is type(first.v) is Tensor:
        return attend_with_gradients
    passes, returns_lse = _passes(first, is_all_deterministic()), first.options.lse

    def run(call: Call) -> Results:
        if dispatch_modes() or is_transformed():
            return attend_with_gradients(call)
        results = _record(passes, call, *call[2:6])
        return results if returns_lse else (results, None)

    return run


def _is_mixed(call: Call) -> bool:
    """The backward pass takes tensors that are all dense or all packed."""
    is_dense = call.query_starts is call.key_starts is call.key_lengths is None
    return not is_dense and 4 in (call.q.ndim, call.k.ndim)


def attend_with_gradients(call: Call) -> Results:
    if not _is_mixed(call):
        return _apply(call)
    q, k = call.q, call.k
    given = _trainable_tensors(call)
    steps = torch.arange(Checker(call).check() + 1, dtype=torch.int32, device=q.device)
    named: dict[str, Any] = dict(zip(Options._fields, call.options, strict=True))
    if q.ndim == 4:
        given |= {"q": q.flatten(0, 1), "query_starts": steps * q.shape[1]}
        named["max_queries"] = q.shape[1]
    if k.ndim == 4:
        given |= {"k": k.flatten(0, 1), "v": call.v.flatten(0, 1)}
        given["key_starts"] = steps * k.shape[1]
    out, lse = _apply(Call(Options(**named), call.scale, **given, captured=call.captured))
    if q.ndim == 4:
        out = out.unflatten(0, q.shape[:2])
    if q.ndim == 4 and lse is not None:
        lse = lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out, lse


def _apply(call: Call) -> Results:
    options, _, q, k, v, sinks = call[:6]
    if not is_unwatched(q, k, v):
        _trainable_tensors(call)
        out, lse = operators.apply(_with_lse(call), trains=True)
        return out, lse if options.lse else None
    passes = once_for_layout(_passes, call, is_all_deterministic())
    results = _record(passes, call, q, k, v, sinks)
    return results if options.lse else (results, None)


def _trainable_tensors(call: Call) -> dict[str, Any]:
    """Raises `BadInput` for a call that can have no gradients."""
    given, caller, limits = given_tensors(call), call.options.caller, []
    if caller not in TRAINING_CALLERS:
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
    return given


def _with_lse(call: Call) -> Call:
    """The backward pass needs it."""
    options = Options(*call.options[:_LSE], True, *call.options[_LSE + 1 :])  # type: ignore[call-arg, arg-type]
    return Call(options, *call[1:])


class _Passes(NamedTuple):
    forward: Callable[[Call], Results]
    backward: Backward
    options: Options
    end: int  # of the fields, after the last tensor that is given
    all_deterministic: bool


def _passes(first: Call, all_deterministic: bool) -> _Passes:
    """What has no backward pass is refused here already."""
    *_, last = _trainable_tensors(first)
    call, end = _with_lse(first), Call._fields.index(last) + 1
    return _Passes(prepare_forward(call), backward_for(call), call.options, end, all_deterministic)


class _Direct(torch.autograd.Function):
    """The two passes, with no dispatcher in between. LSE is a result only if it is asked for."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, call: Call, *differentiable: Tensor | None) -> Any:
        out, lse = forward(_with_lse(call)) if is_profiling() else passes.forward(call)
        ctx.settings = passes, call.scale
        ctx.save_for_backward(out, lse, *call[2 : passes.end], *call.captured)
        ctx.set_materialize_grads(False)
        return (out, lse) if call.options.lse else out

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Tensor | None = None) -> tuple[Any, ...]:
        (_, run, options, end, was_deterministic), scale = ctx.settings
        saved = ctx.saved_tensors
        out, lse, q, k, v = saved[:5]
        call = Call(options, scale, *saved[2:end], captured=saved[end:])  # type: ignore[misc]
        as_prepared = is_unwatched(q, k, v) and type(d_out) is type(out) is Tensor
        if (
            not as_prepared
            or torch.is_grad_enabled()
            or was_deterministic != is_all_deterministic()
        ):
            run = operators.apply_backward
        gradients = run(call, out, lse, d_out, d_lse)
        return (None, None, *gradients, None)[:6]  # the last is for the sinks


# `Function.apply` adds only what torch.func needs, and such calls go through the operator.
_record = super(torch.autograd.Function, _Direct).apply
# The node's own `apply` would look at each call for whether the method is named `vjp`.
_Direct._backward_cls.apply = _Direct.backward
