"""The function that Transformers calls for each layer's attention."""

import warnings
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

import fa4opt
from fa4opt import flash
from fa4opt.core.environment import arch_of
from fa4opt.core.errors import BadInput
from fa4opt.huggingface import any_mask, documents, ragged
from fa4opt.huggingface.pattern import Form, Parts, Pattern, parts_of
from fa4opt.huggingface.step import can_read
from fa4opt.kernel import kernel_for
from fa4opt.runtime.bundle import active_bundle
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.features import Features
from fa4opt.workloads.model_calls import HARMLESS, HONOURED, NEEDS
from fa4opt.workloads.wide_heads import launches_of

Tensor = torch.Tensor
_warned: list[str] = []


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Tensors come as (batch, heads, length, head size), and go back with length before heads."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled() and torch.float32 in (q.dtype, k.dtype, v.dtype):
        dtype = torch.get_autocast_dtype("cuda")
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    queries, keys = q.shape[1], k.shape[1]
    implied = causal and attention_mask is None and queries > 1
    if implied and keys > queries:  # the rest is the unused end of a static cache
        k, v, keys = k[:, :queries], v[:, :queries], queries
    _require_understood(options, attention_mask, keys)
    mask, requests = _with_documents(options, attention_mask, q, keys, causal, implied)

    wanted = q.requires_grad or k.requires_grad or v.requires_grad
    gradients = torch.is_grad_enabled() and (wanted or (s_aux is not None and s_aux.requires_grad))
    reason = _unsupported(q, k, v, dropout, position_bias, implied)
    masked = mask is not None
    if not (reason := reason or _refusal(q.device, q.dtype, int(q.shape[3]), gradients, masked)):
        settings = {"softmax_scale": scaling, "softcap": softcap or None}
        settings["deterministic"] = bool(options.get("deterministic"))
        if (
            out := _on_kernel(q, k, v, s_aux, mask, requests, implied, gradients, settings)
        ) is not None:
            return out, None
        reason = "an attention mask that the kernel cannot take"

    if not (torch.compiler.is_compiling() or _warned):
        _warned.append(reason)
        message = f"fa4opt leaves some calls to PyTorch's attention; the first, for {reason}"
        warnings.warn(message, stacklevel=2)
    if isinstance(mask, Parts):
        mask = mask.mask()
        key, value = key[:, :, : k.shape[1]], value[:, :, : k.shape[1]]
    if not softcap and s_aux is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, mask, position_bias=position_bias, **options
        )
    if position_bias is not None:
        raise _refused("a position bias together with a soft cap or sinks")
    if mask is None and implied:
        mask = q.new_ones((q.shape[1], k.shape[1]), dtype=torch.bool).tril()
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return written_out(q, k, v, mask, scale, softcap or 0.0, s_aux, dropout), None


def _unsupported(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, position_bias: Tensor | None, implied: bool
) -> str | None:
    if dropout > 0:
        return "dropout"
    if not q.ndim == k.ndim == v.ndim == 4:
        return "operands that are not four-dimensional"
    (batch, queries, heads, size), (*of_k, _), (*of_v, size_v) = q.shape, k.shape, v.shape
    if not q.dtype == k.dtype == v.dtype or size != size_v:
        return "operands of mixed types or head sizes"
    if batch != of_k[0] or of_k != of_v or heads < of_k[2]:
        return "operands that are broadcast"
    if position_bias is not None:
        return "a position bias"
    return "more queries than keys" if implied and queries > of_k[1] else None


def _with_documents(
    options: dict[str, Any], mask: Any, q: Tensor, keys: int, causal: bool, implied: bool
) -> tuple[Any, ragged.Requests | None]:
    """The mask as a pattern's parts with their requests, or else written out, or None."""
    parts, queries = None, q.shape[1]
    if isinstance(mask, Pattern):
        is_untouched = torch.compiler.is_compiling() or mask.written is None
        if is_untouched and mask.shape == (len(q), 1, queries, keys):
            parts = parts_of(mask)
    found = documents.find(options, q, keys, causal, parts)
    if parts is None and found is None:
        return mask, None
    if parts is None and mask is not None:
        return documents.confined(mask, found, queries, keys), None

    def planned() -> tuple[Parts, ragged.Requests | None]:
        whole = parts or _whole(q, keys, implied)
        whole = whole if found is None else documents.divided(whole, found)
        return whole, ragged.requests_of(whole)

    if torch.compiler.is_compiling():
        return planned()
    plans = found.plans if parts is None else mask.plans
    key = parts and found, keys, implied, can_read(q), torch.is_inference_mode_enabled()
    if key not in plans:
        plans[key] = planned()
    return plans[key]


def _whole(q: Tensor, keys: int, causal: bool) -> Parts:
    """The pattern of a call that has no mask."""
    real = torch.ones(len(q), keys, dtype=torch.bool, device=q.device)
    firsts = real & (torch.arange(keys, device=q.device) == 0)
    places = torch.arange(keys - q.shape[1], keys, device=q.device).clamp(min=0)
    return Parts(real, firsts, ~real, places, Form(causal))


def _on_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: Any,
    requests: ragged.Requests | None,
    causal: bool,
    gradients: bool,
    settings: dict[str, Any],
) -> Tensor | None:
    if mask is None:
        return fa4opt.attention(q, k, v, causal=bool(causal), sinks=sinks, **settings)
    if requests is not None and requests.queries is None:
        form = {"causal": mask.form.causal, "window": mask.form.window or None}
        return fa4opt.attention(q, k, v, sinks=sinks, **form, **settings)
    varlen = partial(flash.flash_attn_varlen_func, learnable_sink=sinks, **settings)
    if requests is not None:
        return ragged.attend_requests(varlen, q, k, v, mask, requests)
    if not (isinstance(mask, Parts) or gradients or q.shape[1] > 1):
        fits = len(mask) in (1, len(q)) and mask.shape[1:] == (1, 1, k.shape[1])
        if fits and mask.dtype == torch.bool and mask.device == q.device:
            return ragged.decode(varlen, q, k, v, mask)
    function = any_mask.function_of(mask, q, k.shape[1])
    if function is None or _refusal(q.device, q.dtype, int(q.shape[3]), gradients, False, True):
        return None
    return fa4opt.attention(q, k, v, causal=False, sinks=sinks, mask_mod=function, **settings)


def written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """Attention in PyTorch's plain operations, since its own has no soft cap and no sinks."""
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : k.shape[1]].to(v.dtype)
    weights = torch.nn.functional.dropout(weights, dropout, training=dropout > 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).contiguous()


def _require_understood(options: dict[str, Any], mask: Tensor | None, keys: int) -> None:
    for name, given in options.items():
        if given is None or name in HONOURED or name in HARMLESS:
            continue
        if name not in NEEDS:
            raise BadInput(
                f"fa4opt does not know the argument `{name}`, which may change attention's "
                'result; use attn_implementation="eager"'
            )
        # Our masks are boolean, so the model made any other from the keys that it chose.
        in_mask = name == "indices" and mask is not None and mask.is_floating_point()
        if given is not False and not in_mask:
            raise _refused(f"{NEEDS[name]} (`{name}`)")
    if not (window := options.get("sliding_window")):
        return
    if isinstance(mask, Pattern):
        lacks_window = not parts_of(mask).form.windowed
    else:
        lacks_window = mask is None or not getattr(mask, "fa4opt_windowed", True)
    if lacks_window and not (isinstance(window, int) and keys <= window):
        raise _refused("a `sliding_window` that is not in its mask")


def _refused(need: str) -> BadInput:
    return BadInput(
        f"this model needs {need}, which fa4opt does not do in Transformers; "
        'use attn_implementation="eager"'
    )


@torch.compiler.assume_constant_result
def _refusal(*call: Any) -> str | None:
    return refusal(*call)  # the compiler would look through the cache


@cache
def refusal(
    device: torch.device,
    dtype: torch.dtype,
    size: int,
    gradients: bool,
    ragged: bool,
    function: bool = False,
) -> str | None:
    """Why no kernel takes such tensors, if none does."""
    if device.type != "cuda" or dtype not in DTYPES:
        return f"{dtype} tensors on {device}"
    arch = arch_of(*torch.cuda.get_device_capability(device))
    if function and active_bundle():
        return "a mask function, on a host that cannot compile it"
    layer = Features(
        head_dim=size, dtype=DTYPES[dtype], variant=any_mask.LOOKUP[0] if function else ""
    )
    for backward in (False, True) if gradients else (False,):
        call, *_ = launches_of(replace(layer, backward=backward))
        shape = Shape.of(call, 1, 1, 1)
        workload = shape.as_batch() if ragged else shape
        kernel = kernel_for([workload], arch)
        if arch not in kernel.info.archs or not kernel.takes(workload):
            return f"{'gradients for ' if backward else ''}heads of size {size} on {arch}"
    return None
