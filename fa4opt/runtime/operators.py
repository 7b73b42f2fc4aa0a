"""An operator for each pass, which autograd and `torch.compile` leave whole.

Going through one costs about 20 µs, so eager calls do that only where something watches for them.
An operator takes a call as the names of its tensors, its scale, its options and those tensors.
Any that a variant reads come after them, with no names.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.backward import backward_for
from fa4opt.runtime.call import (
    DIFFERENTIABLE,
    Call,
    Options,
    given_tensors,
    output_dtype,
    result_sizes,
)
from fa4opt.runtime.forward import forward

Tensor = torch.Tensor
dispatch_modes = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active
_KINDS = {str: "str", bool: "bool", int: "SymInt", float: "float", int | None: "SymInt?"}
_OPTIONS = ", ".join(f"{_KINDS[kind]} {name}" for name, kind in Options.__annotations__.items())
_CALL = f"Tensor[] tensors, str fields, float? scale, bool trains, {_OPTIONS}"


def _call_of(tensors: Sequence[Tensor], fields: str, scale: Any, _: bool, *options: Any) -> Call:
    given = dict(zip(fields.split(), tensors, strict=False))
    return Call(Options(*options), scale, **given, captured=tuple(tensors[len(given) :]))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output, and LSE or an empty tensor."""
    call, trains = _call_of(*arguments), arguments[3]
    out, lse = forward(call)
    if trains:
        backward_for(call)  # what has no backward pass is refused here already
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _forward_into(written: Sequence[Tensor], read: Sequence[Tensor], *others: Any) -> Tensor:
    """The same for a call that writes into its `out`, and perhaps into its cache."""
    return _forward([*written, *read], *others)[1]


def _backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, *arguments: Any) -> Any:
    return backward_for(call := _call_of(*arguments))(call, out, lse, d_out, d_lse)


def _operator(name: str, function: Any, schema: str, *mutates: str) -> Any:
    return torch.library.custom_op(f"fa4opt::{name}", function, mutates_args=mutates, schema=schema)


forward_operator = _operator("forward", _forward, f"({_CALL}) -> (Tensor, Tensor)")
_writing_form = _operator(
    "forward_into", _forward_into, f"(Tensor(a!)[] written, {_CALL}) -> Tensor", "written"
)
_RESULTS = "Tensor result, Tensor log_sums, Tensor d_out, Tensor? d_lse"
backward_operator = _operator("backward", _backward, f"({_RESULTS}, {_CALL}) -> Tensor[]")


@forward_operator.register_fake
def _results(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _call_of(*arguments)
    out_size, lse_size = result_sizes(call.q, call.v)
    lse = call.q.new_empty(lse_size if call.options.lse else (0,), dtype=torch.float32)
    return call.q.new_empty(out_size, dtype=output_dtype(call.q)), lse


@_writing_form.register_fake
def _written_results(written: Sequence[Tensor], read: Sequence[Tensor], *others: Any) -> Tensor:
    return _results([*written, *read], *others)[1]


@backward_operator.register_fake
def _gradient_sizes(out: Any, lse: Any, d_out: Any, d_lse: Any, *arguments: Any) -> list[Tensor]:
    given = given_tensors(_call_of(*arguments))
    return [given[name].new_empty(given[name].shape) for name in DIFFERENTIABLE if name in given]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    tensors, *ctx.others = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    gradients = apply_backward(_call_of(tensors, *ctx.others), out, lse, d_out, d_lse)
    return [*gradients, *[None] * (len(tensors) - len(gradients))], *[None] * len(ctx.others)


def _refuse_second_derivatives(*_: Any) -> None:
    raise BadInput("fa4opt does not support second derivatives of attention (a double backward)")


forward_operator.register_autograd(_differentiate, setup_context=_save)
backward_operator.register_autograd(_refuse_second_derivatives)


def apply(call: Call, trains: bool) -> tuple[Tensor, Tensor]:
    """Run a call that is being compiled or watched."""
    given = given_tensors(call)
    settings = call.scale, trains, *call.options
    if call.out is None and call.new_k is None:
        return forward_operator([*given.values(), *call.captured], " ".join(list(given)), *settings)
    if call.out is None:
        given["out"] = call.q.new_zeros(result_sizes(call.q, call.v)[0], dtype=output_dtype(call.q))
    # The compiler treats the cache as written only by a call that writes it.
    names = ["out"] if call.new_k is None else ["out", "k", "v"]
    written = [given.pop(name) for name in names]
    read, fields = [*given.values(), *call.captured], " ".join([*names, *given])
    return written[0], _writing_form(written, read, fields, *settings)


def apply_backward(
    call: Call, out: Tensor, lse: Tensor, d_out: Tensor | None, d_lse: Tensor | None = None
) -> list[Tensor]:
    """Run the backward pass of a checked call. Only the operator can refuse a second derivative."""
    d_out = torch.zeros_like(out) if d_out is None else d_out
    is_plain = is_unwatched(call.q, call.k, call.v) and type(d_out) is type(out) is Tensor
    if is_plain and not torch.is_grad_enabled():
        return backward_for(call)(call, out, lse, d_out, d_lse)
    given = given_tensors(call)
    tensors, fields = [*given.values(), *call.captured], " ".join(list(given))
    settings = call.scale, True, *call.options
    return backward_operator(out, lse, d_out, d_lse, tensors, fields, *settings)


def is_unwatched(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Compilers, dispatch modes, transforms and tensor subclasses all need operators."""
    if torch.compiler.is_compiling() or dispatch_modes() or is_transformed():
        return False
    return type(q) is type(k) is type(v) is Tensor
