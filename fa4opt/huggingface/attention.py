"""The two functions that Transformers calls: one makes a step's mask, and one attends."""

import warnings
from functools import cache, partial
from typing import Any

import torch

import fa4opt
from fa4opt import flash
from fa4opt.core.environment import arch_of
from fa4opt.core.errors import BadInput
from fa4opt.huggingface.documents import Documents, separate
from fa4opt.huggingface.masks import masked_attention
from fa4opt.huggingface.step import Origin, origin_of
from fa4opt.kernel import kernel_for
from fa4opt.runtime.call import DTYPES
from fa4opt.workloads.dense import Shape

Tensor = torch.Tensor

# Models pass their own arguments on to attention. Any that is set and is not listed is refused.
HONOURED = frozenset({
    "cu_seq_lens_k", "cu_seq_lens_q", "deterministic", "position_ids", "seq_idx", "sliding_window",
})  # fmt: skip
# No attention in Transformers reads these, but for two bounds that follow from `cu_seq_lens_q`.
HARMLESS = frozenset({
    "cache_position", "encoder_attention_mask", "encoder_hidden_states", "input_ids", "labels",
    "logits_to_keep", "max_length_k", "max_length_q", "mm_token_type_ids", "num_items_in_batch",
    "output_hidden_states", "output_router_logits", "return_dict", "shift_labels",
    "token_type_ids", "use_cache",
})  # fmt: skip
_NEEDS = {
    "block_indices": "sparse attention",
    "indices": "sparse attention",
    "output_attentions": "returning the attention weights",
    "sinks": "attention sinks",
}
_warned: list[str] = []


def make_mask(*given: Any, **named: Any) -> Tensor | None:
    """SDPA's mask, which is None where it is only causal, or hides nothing."""
    from transformers.masking_utils import causal_mask_function, sdpa_mask

    config, padding = named.get("config"), named.get("attention_mask")
    if config is not None and _needs_explicit_mask(config, named["q_length"]):
        named["allow_is_causal_skip"] = False
    if (
        named.get("mask_function") is causal_mask_function
        and named.get("allow_is_causal_skip")
        and padding is None
        and isinstance(named.get("q_offset"), int)
        and named["q_offset"] == named.get("kv_offset")
        and named["q_length"] == named["kv_length"]
    ):
        return None  # some versions write out even this mask when it is compiled or captured
    mask = sdpa_mask(*given, **named)
    if mask is not None and not torch.compiler.is_compiling():
        windowed = bool(named.get("local_size") or named.get("use_vmap"))  # or a model's overlay
        mask.fa4opt_origin = Origin(padded=padding is not None, windowed=windowed)
    return mask


def _needs_explicit_mask(config: Any, queries: int) -> bool:
    """Whether this model goes wrong if a causal mask is left implied, as it is for SDPA."""
    if config.model_type == "doge":  # it adds a bias to the mask, and passes on only the sum
        return True
    # Layers that share their keys keep only the last queries, and the same rows of the mask.
    shares_keys = getattr(config.get_text_config(), "num_kv_shared_layers", 0)
    return bool(shares_keys) and config.model_type.startswith("gemma4") and queries > 1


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
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if torch.is_autocast_enabled() and torch.float32 in (q.dtype, k.dtype, v.dtype):
        q, k, v = (each.to(torch.get_autocast_dtype("cuda")) for each in (q, k, v))
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    implied = causal and attention_mask is None and q.shape[1] > 1
    if implied:  # keys past the queries are then the unused end of a static cache
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    _require_understood(options, attention_mask, k.shape[1])
    mask, documents = separate(options, attention_mask, q, k.shape[1], causal)

    operands = [each for each in (q, k, v, s_aux) if each is not None]
    gradients = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    unsupported = {
        "dropout": dropout > 0,
        "operands that are not four-dimensional": not q.ndim == k.ndim == v.ndim == 4,
        "operands of mixed types or head sizes": not q.dtype == k.dtype == v.dtype
        or q.shape[-1] != v.shape[-1],
        "operands that are broadcast": q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[2] < k.shape[2],
        "a position bias": position_bias is not None,
        "more queries than keys": implied and q.shape[1] > k.shape[1],
    }
    reason = next((what for what, applies in unsupported.items() if applies), None)
    ragged = mask is not None or documents is not None
    if not (reason := reason or _refusal(q.device, q.dtype, int(q.shape[3]), gradients, ragged)):
        settings = {"softmax_scale": scaling, "softcap": softcap or 0.0}
        settings["deterministic"] = bool(options.get("deterministic"))
        if (out := _on_kernel(q, k, v, s_aux, mask, documents, implied, settings)) is not None:
            return out, None
        reason = "an attention mask that the kernel cannot take"

    if not (torch.compiler.is_compiling() or _warned):
        _warned.append(reason)
        message = f"fa4opt leaves some calls to PyTorch's attention; the first, for {reason}"
        warnings.warn(message, stacklevel=2)
    if documents is not None:
        mask = documents.mask().tril() if implied else documents.mask()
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


def _on_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: Tensor | None,
    documents: Documents | None,
    causal: bool,
    settings: dict[str, Any],
) -> Tensor | None:
    varlen = partial(flash.flash_attn_varlen_func, learnable_sink=sinks, **settings)
    if mask is not None:
        return masked_attention(varlen, q, k, v, mask)
    if documents is None:
        return fa4opt.attention(q, k, v, causal=bool(causal), sinks=sinks, **settings)
    out, _ = varlen(
        *(each.flatten(0, 1) for each in (q, k, v)),
        cu_seqlens_q=documents.starts,
        cu_seqlens_k=documents.starts,
        max_seqlen_q=documents.longest,
        max_seqlen_k=documents.longest,
        causal=bool(causal),
    )
    return out.unflatten(0, q.shape[:2])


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
        if name not in _NEEDS:
            raise BadInput(
                f"fa4opt does not know the argument `{name}`, which may change attention's "
                'result; use attn_implementation="eager"'
            )
        # Our masks are boolean, so the model made any other from the keys that it chose.
        in_mask = name == "indices" and mask is not None and mask.is_floating_point()
        if given is not False and not in_mask:
            raise _refused(f"{_NEEDS[name]} (`{name}`)")
    window, origin = options.get("sliding_window"), origin_of(mask)
    lacks_window = mask is None or (origin and not origin.windowed)
    if window and lacks_window and not (isinstance(window, int) and keys <= window):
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
    device: torch.device, dtype: torch.dtype, size: int, gradients: bool, ragged: bool
) -> str | None:
    """Why no kernel takes such tensors, if none does."""
    if device.type != "cuda" or dtype not in DTYPES:
        return f"{dtype} tensors on {device}"
    arch = arch_of(*torch.cuda.get_device_capability(device))
    for backward in (False, True) if gradients else (False,):
        shape = Shape(1, 1, 1, head_dim=size, dtype=DTYPES[dtype], backward=backward)
        workload = shape.as_batch() if ragged else shape
        kernel = kernel_for([workload], arch)
        if arch not in kernel.info.archs or not kernel.takes(workload):
            return f"{'gradients for ' if backward else ''}heads of size {size} on {arch}"
    return None
