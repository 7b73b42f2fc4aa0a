"""`fa4opt.attention`: the tuned kernel as a function of tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput, Fa4optError
from fa4opt.knobs import Value
from fa4opt.runtime import launchers, tensors
from fa4opt.runtime.autograd import attend, autocast
from fa4opt.runtime.choices import backward_kernel
from fa4opt.runtime.custom_op import attention_op, settings_text
from fa4opt.runtime.launchers import KEPT_CALLS
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.profiling import is_profiling, recorded
from fa4opt.runtime.scalars import real_number, whole_number
from fa4opt.runtime.tensors import addressable
from fa4opt.workloads.dense import Shape


class _Call(NamedTuple):
    launch: Launch
    in_place: bool  # TMA can follow the strides of all three inputs
    out_size: tuple[int, ...] | None  # None if the output is like q, in its very strides
    scale: float
    lse_size: tuple[int, int, int]


_calls: dict[tuple[Any, ...], _Call] = {}


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    config: Mapping[str, Value] | None = None,
    deterministic: bool = False,
    dropout_p: float = 0.0,
    bias: None = None,
) -> Any:
    """Attention on (batch, length, heads, head size) tensors.

    Returns the output, or with `return_lse` the output and the natural log-sum-exp of the scaled
    scores, as (batch, heads, length) in float32. The causal mask is aligned bottom-right, and a
    query that sees no key gives 0 and -inf. Knobs in `config` override the tuned ones.

    Under the causal mask, a query sees only `window` keys, its own included. `softcap` turns each
    scaled score s into softcap * tanh(s / softcap). `sinks` holds one logit for each head, which
    joins the softmax's denominator and the log-sum-exp.

    Gradients flow from both results to `q`, `k`, `v` and `sinks`. They have the same bits on every
    run with `deterministic`, or under `torch.use_deterministic_algorithms`. `dropout_p` and `bias`
    are refused. Under autocast, float32 or mixed operands are cast to its type.

    The first call with a new type, head size, mask or config compiles, unless the cache has it.
    So do the first prefill and the first decoding step. After those, no length does.
    """
    try:
        needed = needs_gradients(q, k, v) or (sinks is not None and needs_gradients(*[sinks] * 3))
    except AttributeError:
        tensors.require_tensors(_named(q, k, v, sinks))
        raise
    if dropout_p or bias is not None:
        refused = "dropout (`dropout_p`)" if dropout_p else "a `bias`"
        raise BadInput(f"fa4opt.attention does not support {refused}")
    if torch.is_autocast_enabled():
        q, k, v = autocast(q, k, v)
    if needed:
        tensors.require_tensors(_named(q, k, v, sinks))
        scale = None if softmax_scale is None else real_number("softmax_scale", softmax_scale)
        mask = bool(causal), whole_number("window", window), real_number("softcap", softcap)
        modes = bool(deterministic), False, settings_text(config)
        out, lse = attend(q, k, v, sinks, None, None, None, scale, *mask, 0, *modes)
        return (out, lse) if return_lse else out
    features: tuple[Any, ...] = ()
    if window is not None or softcap is not None or sinks is not None:
        features = whole_number("window", window), real_number("softcap", softcap), sinks
    if torch.compiler.is_compiling():
        settings = settings_text(config)
        out, lse = attention_op(q, k, v, causal, softmax_scale, return_lse, settings, *features)
        return (out, lse) if return_lse else out
    if not is_profiling():
        return launch_attention(q, k, v, causal, softmax_scale, return_lse, config, *features)
    with recorded("fa4opt::attention", q, k, v, bool(causal), 0, bool(return_lse), 0, *features):
        return launch_attention(q, k, v, causal, softmax_scale, return_lse, config, *features)


def needs_gradients(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    return (q.requires_grad | k.requires_grad | v.requires_grad) and torch.is_grad_enabled()


def refusal(
    device: torch.device, dtype: torch.dtype, head_dim: int, gradients: bool = False
) -> str | None:
    """Why no kernel can take such tensors, if none can."""
    return _refusal(device, dtype, head_dim, gradients)


# This is what `torch.compiler.assume_constant_result` does, less importing Dynamo and Triton.
refusal._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _refusal(
    device: torch.device, dtype: torch.dtype, head_dim: int, gradients: bool
) -> str | None:
    if device.type != "cuda" or dtype not in tensors.DTYPES:
        return f"{dtype} tensors on {device}"
    shape = Shape(1, 1, 1, head_dim=head_dim, dtype=tensors.DTYPES[dtype])
    try:
        arch = launchers.card_of(device).kernel.arch
        if gradients and not _has_backward(replace(shape, backward=True), arch):
            return f"gradients for heads of size {head_dim} on {arch}"
        return None if launchers.takes(shape, device) else f"heads of size {head_dim}"
    except Fa4optError as error:
        return str(error)


def _has_backward(shape: Shape, arch: str) -> bool:
    kernel = backward_kernel(arch)
    return arch in kernel.info.archs and kernel.takes(shape)


def launch_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    softmax_scale: float | None,
    return_lse: bool,
    config: Mapping[str, Value] | None,
    window: int = 0,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> Any:
    """Host time matters for short kernels, so all that depends only on the layout is kept."""
    key = (
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
        sinks is not None and (sinks.shape, sinks.dtype, sinks.device),
        window, softcap, causal, return_lse, tuple(config.items()) if config else (),
    )  # fmt: skip
    if (call := _calls.get(key)) is None:
        if len(_calls) >= KEPT_CALLS:
            _calls.clear()
        features = {"causal": bool(causal), "lse": return_lse, "window": window, "softcap": softcap}
        call = _calls[key] = _prepare(q, k, v, _shape_of(q, k, v, sinks, features), key[-1])
    launch, in_place, out_size, scale, lse_size = call
    out = torch.empty_like(q) if out_size is None else q.new_empty(out_size)
    lse = q.new_empty(lse_size, dtype=torch.float32) if return_lse else None
    if softmax_scale is not None and (scale := float(softmax_scale)) <= 0:
        (q, scale), in_place = tensors.with_positive_scale(q, scale), False
    if (
        not in_place
        or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16
        or (q.requires_grad or k.requires_grad or v.requires_grad)
    ):
        q, k, v = addressable(q), addressable(k), addressable(v)
    if sinks is None:
        launch(q, k, v, out, lse, scale)
    else:
        launch(q, k, v, out, lse, scale, tensors.kernel_sinks(sinks))
    return (out, lse) if return_lse else out


def _prepare(q: Any, k: Any, v: Any, shape: Shape, overrides: launchers.Overrides) -> _Call:
    empty = shape.seqlen_k == 0 or q.numel() == 0
    launch = _fill_empty if empty else launchers.dense_launcher(shape, q.device, overrides)
    out_size = (shape.batch, shape.seqlen_q, shape.heads, int(shape.head_dim_v))
    row = shape.heads * shape.head_dim
    like_q = q.shape == out_size and q.stride() == (shape.seqlen_q * row, row, shape.head_dim, 1)
    return _Call(
        launch=tensors.on_device(launch, q.device),
        in_place=all(map(tensors.has_tma_strides, (q, k, v))),
        out_size=None if like_q else out_size,
        scale=max(1, shape.head_dim) ** -0.5,
        lse_size=(shape.batch, shape.heads, shape.seqlen_q),
    )


def _fill_empty(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, *sinks: Any) -> None:
    tensors.fill_without_keys(out, lse, *sinks)


def _named(q: Any, k: Any, v: Any, sinks: Any = None) -> dict[str, Any]:
    return {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks})


def _shape_of(q: Any, k: Any, v: Any, sinks: Any, features: dict[str, Any]) -> Shape:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise BadInput(
            "q, k and v must be (batch, length, heads, head size), "
            f"but have {q.ndim}, {k.ndim} and {v.ndim} dimensions"
        )
    (batch, seqlen_q, heads, head_dim), (_, seqlen_k, kv_heads, _) = q.shape, k.shape
    if k.shape != (batch, seqlen_k, kv_heads, head_dim) or k.shape[:3] != v.shape[:3]:
        raise BadInput(
            "k must have the batch and head size of q, and v one shape with k but for its head "
            f"size; got q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
        )
    tensors.require_one_dtype(_named(q, k, v))
    if sinks is not None:
        tensors.require_sinks("sinks", sinks, heads)
    if head_dim and not v.shape[3]:
        raise BadInput("v has a head size of 0")
    features |= {"dtype": tensors.DTYPES[q.dtype], "sinks": sinks is not None}
    sizes = batch, seqlen_q, seqlen_k, heads, kv_heads, head_dim
    shape = Shape(*sizes, head_dim_v=v.shape[3], **features)
    tensors.require_one_gpu(_named(q, k, v, sinks))
    return shape
