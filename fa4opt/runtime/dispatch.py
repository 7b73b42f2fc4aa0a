"""The one path from a public function to a launch."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.runtime import operators
from fa4opt.runtime.backward import is_all_deterministic
from fa4opt.runtime.call import Call, given_tensors
from fa4opt.runtime.checks import Checker
from fa4opt.runtime.forward import Results, forward, prepare_forward
from fa4opt.runtime.layouts import once_for_layout
from fa4opt.runtime.profiling import is_profiling
from fa4opt.runtime.training import TRAINING_CALLERS, attend_with_gradients, prepare_training

Tensor = torch.Tensor
_CAST = (torch.float32, torch.bfloat16, torch.float16)


def attend(call: Call, max_keys: Any = None) -> Results:
    """The output, and LSE if it is asked for."""
    try:
        if torch.is_autocast_enabled():
            call = _cast(call)
        if torch.compiler.is_compiling() or type(call.q) is not Tensor or is_profiling():
            return _route(call, max_keys)
        modes = torch.is_grad_enabled(), is_all_deterministic()
        return once_for_layout(_prepare, call, modes)(call)
    except (AttributeError, TypeError):  # the types are checked only now, to save host time
        Checker(call).check_types()
        raise


def _route(call: Call, max_keys: Any) -> Results:
    if _needs_gradients(call):
        return attend_with_gradients(call)
    if not torch.compiler.is_compiling():
        return forward(call, max_keys)
    out, lse = operators.apply(call, trains=False)
    return out, lse if call.options.lse else None


def _prepare(first: Call, modes: tuple[bool, bool]) -> Callable[[Call], Results]:
    """Where `_route` leads an ordinary eager call of this layout, while these modes hold."""
    return prepare_training(first) if _needs_gradients(first) else prepare_forward(first)


def _needs_gradients(call: Call) -> bool:
    if torch.is_grad_enabled():
        for tensor in call[2:-1]:  # `any` takes twice as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _cast(call: Call) -> Call:
    """To autocast's type. Operands that already share a 16-bit type keep it, as a cache does."""
    q, k, v = call.q, call.k, call.v
    if call.options.caller not in TRAINING_CALLERS or call.page_table is not None:
        return call
    if q.dtype == k.dtype == v.dtype != torch.float32 or any(
        t.dtype not in _CAST for t in (q, k, v)
    ):
        return call
    dtype = torch.get_autocast_dtype("cuda")
    cast = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    return Call(call.options, call.scale, **given_tensors(call) | cast, captured=call.captured)
