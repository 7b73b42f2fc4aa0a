"""The kernel as an attention implementation for Hugging Face Transformers."""

import warnings
from functools import cache, wraps
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime import attention as functional
from fa4opt.runtime import masked
from fa4opt.runtime.autograd import autocast
from fa4opt.runtime.model_check import fallback_for, needs_explicit_mask

# Models pass their own arguments on to attention. These do not bear on it, or are already in the
# mask, as they are for eager attention. Any other argument that is set is refused.
_HARMLESS = frozenset({
    "cache_position", "cu_seq_lens_k", "cu_seq_lens_q", "deterministic", "encoder_attention_mask",
    "encoder_hidden_states", "input_ids", "labels", "logits_to_keep", "max_length_k",
    "max_length_q", "mm_token_type_ids", "num_items_in_batch", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "seq_idx", "shift_labels",
    "sliding_window", "token_type_ids", "use_cache",
})  # fmt: skip
_NEEDS = {
    "block_indices": "sparse attention",
    "indices": "sparse attention",
    "output_attentions": "returning the attention weights",
    "sinks": "attention sinks",
}
_names: set[str] = set()
_warned: list[str] = []


def register_transformers(name: str = "fa4opt") -> str:
    """Make `attn_implementation=name` work, and return the name.

    A model that is not known to be right with it keeps an attention of Transformers' own, with a
    warning. Calls that the kernel cannot serve go to PyTorch's attention, with one warning a
    process, and those that neither can serve raise `BadInput`.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    _names.add(name)
    AttentionInterface.register(name, _forward)
    AttentionMaskInterface.register(name, _mask)  # without this, models drop their masks
    _check_models_as_they_are_built()
    return name


@cache
def _check_models_as_they_are_built() -> None:
    """Transformers checks models against its own implementations only, and has no hook for others.
    By the first call it is too late, since a model that needs the check may never call us."""
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def checked(model: Any, *given: Any, **named: Any) -> Any:
        chosen = choose(model, *given, **named)
        if chosen not in _names or not (fallback := fallback_for(model)):
            return chosen
        warnings.warn(
            f"fa4opt leaves {type(model).__name__} to {fallback.implementation} attention, "
            f"because {fallback.cause}",
            stacklevel=2,
        )
        _replace_implementation(model.config, fallback.implementation)
        return fallback.implementation

    PreTrainedModel.get_correct_attn_implementation = checked


def _replace_implementation(config: Any, implementation: str) -> None:
    """A model's parts may read configs of their own, which must agree with its masks."""
    if config._attn_implementation in _names:
        config._attn_implementation_internal = implementation
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _replace_implementation(part, implementation)


def _mask(*given: Any, **named: Any) -> torch.Tensor | None:
    """SDPA's mask, which is None where it is only causal, or hides nothing."""
    from transformers.masking_utils import sdpa_mask

    config = named.get("config")
    if config is not None and needs_explicit_mask(config, named["q_length"]):
        named["allow_is_causal_skip"] = False
    if _is_only_causal(named):
        return None
    mask = sdpa_mask(*given, **named)
    if mask is not None and not torch.compiler.is_compiling():
        masked.share_reading(mask)
    return mask


def _is_only_causal(named: dict[str, Any]) -> bool:
    """Some versions of Transformers write out even this mask when it is compiled or captured."""
    from transformers.masking_utils import causal_mask_function

    return bool(
        named.get("mask_function") is causal_mask_function
        and named.get("allow_is_causal_skip")
        and named.get("attention_mask") is None
        and isinstance(named.get("q_offset"), int)
        and named["q_offset"] == named.get("kv_offset")
        and named["q_length"] == named["kv_length"]
    )


def _forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Tensors come as (batch, heads, length, head size), and go back with length before heads."""
    _require_understood(options, attention_mask)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if torch.is_autocast_enabled():
        q, k, v = autocast(q, k, v)
    gradients = functional.needs_gradients(q, k, v)
    gradients = gradients or (s_aux is not None and functional.needs_gradients(*[s_aux] * 3))
    deterministic = bool(options.get("deterministic"))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = causal and q.shape[1] > 1
    unsupported = {
        "an attention mask under torch.compile": attention_mask is not None
        and torch.compiler.is_compiling(),
        "dropout": dropout > 0,
        "operands that are not four-dimensional": not q.ndim == k.ndim == v.ndim == 4,
        "operands of mixed types or head sizes": not q.dtype == k.dtype == v.dtype
        or q.shape[-1] != v.shape[-1],
        "operands that are broadcast": q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[2] < k.shape[2],
        "a position bias": position_bias is not None,
        "more queries than keys": causal and attention_mask is None and q.shape[1] > k.shape[1],
    }
    reason = next((what for what, applies in unsupported.items() if applies), None)
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    if not (reason := reason or functional.refusal(q.device, q.dtype, int(q.shape[3]), gradients)):
        if attention_mask is None:
            if causal:  # keys past the queries are then the unused end of a static cache
                k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
            scores: dict[str, Any] = {"softcap": softcap or None, "sinks": s_aux}
            out = functional.attention(
                q,
                k,
                v,
                causal=bool(causal),
                softmax_scale=scaling,
                deterministic=deterministic,
                **scores,
            )
        else:
            changes = scale, softcap or 0.0, s_aux
            out = masked.masked_attention(q, k, v, attention_mask, *changes, deterministic)
        if out is not None:
            return out, None
        reason = "an attention mask that the kernel cannot take"

    if not torch.compiler.is_compiling():
        _warn_once(reason)
    if softcap or s_aux is not None:
        if position_bias is not None:
            raise BadInput(
                "this model needs a position bias together with a soft cap or sinks, which fa4opt "
                'does not do in Transformers; use attn_implementation="eager"'
            )
        if attention_mask is None and causal:
            attention_mask = q.new_ones((q.shape[1], k.shape[1]), dtype=torch.bool).tril()
        changes = scale, softcap or 0.0, s_aux
        return masked.written_out(q, k, v, attention_mask, *changes, dropout), None

    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
    return sdpa_attention_forward(
        module, query, key, value, attention_mask, position_bias=position_bias, **options
    )


def _require_understood(options: dict[str, Any], mask: torch.Tensor | None) -> None:
    for name, given in options.items():
        if given is None or name in _HARMLESS or (given is False and name in _NEEDS):
            continue
        if name == "indices" and mask is not None and mask.is_floating_point():
            continue  # Our masks are boolean, so the model made this one from its chosen keys.
        cause = (
            f"this model needs {_NEEDS[name]} (`{name}`), which fa4opt does not do in Transformers"
            if name in _NEEDS
            else f"fa4opt does not know the argument `{name}`, which may change attention's result"
        )
        raise BadInput(f'{cause}; use attn_implementation="eager"')


def _warn_once(reason: str) -> None:
    if not _warned:
        _warned.append(reason)
        message = f"fa4opt leaves some calls to PyTorch's attention; the first, for {reason}"
        warnings.warn(message, stacklevel=3)
