"""Attention that has a gradient, as two operators that autograd and `torch.compile` leave whole.

An operator adds host time. So calls that need no gradient do not come here, and `attend` passes the
operators by where nothing is watching for them.
"""

from dataclasses import replace
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.knobs import split_settings
from fa4opt.runtime import backward, launchers, tensors
from fa4opt.runtime.backward import Inputs, Settings
from fa4opt.runtime.profiling import is_profiling

Tensor = torch.Tensor


def autocast(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Call this under autocast. Operands that already share a 16-bit type keep it."""
    if not all([isinstance(each, Tensor) and each.dtype in _CAST for each in (q, k, v)]):  # noqa: C419
        return q, k, v
    if q.dtype == k.dtype == v.dtype != torch.float32:
        return q, k, v
    dtype = torch.get_autocast_dtype("cuda")
    return q.to(dtype), k.to(dtype), v.to(dtype)


_CAST = (torch.float32, torch.bfloat16, torch.float16)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    key_lengths: Tensor | None,
    scale: float | None,
    causal: bool,
    window: int,
    softcap: float,
    max_queries: int,
    deterministic: bool,
    batch_invariant: bool,
    knobs: str,
) -> tuple[Tensor, Tensor]:
    """The output and LSE. The arguments are `Inputs`, `Settings`, and two for the forward kernel.

    Only packed tensors can be batch-invariant here, and their caller has checked them.
    """
    from fa4opt.runtime.attention import launch_attention

    given = Inputs(q, k, v, sinks, query_starts, key_starts, key_lengths)
    settings = Settings(scale, causal, window, softcap, max_queries, deterministic)
    config = split_settings(knobs.split())
    if query_starts is None:
        result = launch_attention(q, k, v, causal, scale, True, config, window, softcap, sinks)
    else:
        result = _packed_forward(given, settings, batch_invariant, tuple(config.items()))
    if not backward.is_empty(given):
        backward.launcher_for(given, settings)  # what has no backward is refused here already
    return result


trainable = torch.library.custom_op("fa4opt::trainable", _forward, mutates_args=())


def _packed_forward(
    given: Inputs, settings: Settings, batch_invariant: bool, overrides: launchers.Overrides
) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, query_starts, key_starts, key_lengths = given
    assert query_starts is not None and key_starts is not None
    out, lse = _results(q, k, v)
    sinks = None if sinks is None else tensors.kernel_sinks(sinks)
    # Rows past the last request see no key. Garbage there would reach the weights' gradients.
    tensors.fill_without_keys(out, lse, sinks)
    if backward.is_empty(given):
        return out, lse
    features = backward.features_of(given, settings)
    features = replace(features, lse=True, batch_invariant=batch_invariant)
    sizes = backward.size_class(given, settings)
    launch = launchers.ragged_launcher(features, sizes, q.device, overrides)
    scale = q.shape[-1] ** -0.5 if settings.scale is None else settings.scale
    if scale <= 0:
        q, scale = tensors.with_positive_scale(q, scale)
    lengths = key_starts.diff() if key_lengths is None else key_lengths
    layout = [each.contiguous() for each in (query_starts, key_starts, lengths)]
    operands = map(tensors.addressable, (q, k, v))
    tensors.on_device(launch, q.device)(*operands, out, lse, scale, *layout, None, sinks)
    return out, lse


@trainable.register_fake
def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    key_lengths: Tensor | None,
    scale: float | None,
    causal: bool,
    window: int,
    softcap: float,
    max_queries: int,
    deterministic: bool,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of Q, K, V and the sinks. The last is empty where there are no sinks."""
    given = Inputs(q, k, v, sinks, query_starts, key_starts, key_lengths)
    settings = Settings(scale, causal, window, softcap, max_queries, deterministic)
    dq, dk, dv, d_sinks = backward.gradients(given, settings, out, lse, d_out, d_lse)
    return dq, dk, dv, lse.new_empty(0) if d_sinks is None else d_sinks


trainable_backward = torch.library.custom_op(
    "fa4opt::trainable_backward", _backward, mutates_args=()
)


@trainable_backward.register_fake
def _gradient_sizes(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> Any:
    d_sinks = q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32)
    return *(each.new_empty(each.shape) for each in (q, k, v)), d_sinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    count = len(Inputs._fields)
    ctx.save_for_backward(*inputs[:count], *output)
    ctx.settings = inputs[count : count + len(Settings._fields)]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    *given, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    *settings, deterministic = ctx.settings
    settings.append(deterministic or torch.are_deterministic_algorithms_enabled())
    # Only the operator can refuse a second derivative.
    direct = _is_unwatched(d_out, out) and not torch.is_grad_enabled()
    run: Any = _backward if direct else trainable_backward
    dq, dk, dv, d_sinks = run(*given, *settings, out, lse, d_out, d_lse)
    sinks = Inputs(*given).sinks
    gradients = dq, dk, dv, None if sinks is None else d_sinks.to(sinks.dtype)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _refuse_second_derivatives(*_: Any) -> None:
    raise BadInput("fa4opt does not support second derivatives of attention (a double backward)")


trainable.register_autograd(_differentiate, setup_context=_save)
trainable_backward.register_autograd(_refuse_second_derivatives)


class _Direct(torch.autograd.Function):
    """`trainable` and its gradient, with no dispatcher in between."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


def attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `trainable`."""
    run: Any = _Direct.apply if _is_unwatched(*inputs[:3]) else trainable
    out, lse = run(*inputs)
    return out, lse


def _is_unwatched(*operands: Tensor) -> bool:
    """Compilers, profilers, dispatch modes, transforms and tensor subclasses all need operators."""
    return not (
        torch.compiler.is_compiling()
        or is_profiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(type(each) is not Tensor for each in operands)
    )
