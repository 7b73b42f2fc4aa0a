"""Takes the place of a Transformers model's attention, and notes what each call asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch

Tensor = torch.Tensor
IMPLEMENTATION = "fa4opt-observer"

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
NEEDS = {
    "block_indices": "sparse attention",
    "indices": "sparse attention",
    "output_attentions": "returning the attention weights",
    "position_bias": "a position bias",
    "sinks": "attention sinks",
}
_FAR = 2**24  # a position past any window


class Mask(NamedTuple):
    kind: Literal["all", "causal", "window", "chunks", "around"]
    size: int = 0  # a window with the query's own key, a chunk, or the keys on either side


class Seen(NamedTuple):
    """One call."""

    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    mask: Mask
    scores: tuple[tuple[str, Any], ...]  # the fields of `Features` that change them, with values
    latent: tuple[int, int] | None  # its cache's latent and rotary channels
    chosen: int  # the keys that each query of a sparse layer picks
    borrows: bool  # it reads an earlier layer's cache
    objection: str | None  # why the rest does not describe it
    lengths: tuple[int, int, int]  # the batch, the queries and the keys
    layer: int | None
    module: int  # calls by one module have one number


class _Notes:
    def __init__(self) -> None:
        self.calls: list[Seen] = []
        self.masks: list[tuple[Tensor, Mask | None]] = []
        self.modules: dict[torch.nn.Module, int] = {}


_notes: ContextVar[_Notes] = ContextVar("notes")


@contextmanager
def observing() -> Iterator[list[Seen]]:
    """The calls that a model with `IMPLEMENTATION` makes meanwhile."""
    token = _notes.set(notes := _Notes())
    try:
        yield notes.calls
    finally:
        _notes.reset(token)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def _mask(*, mask_function: Any, local_size: int | None = None, **named: Any) -> Tensor:
    """The tensor is only a token, by which the attention knows the mask again."""
    size = named["batch_size"], 1, named["q_length"], named["kv_length"]
    token = torch.ones(size, dtype=torch.bool)
    kind = _kind_of(mask_function, local_size or 0, named["kv_length"])
    _notes.get().masks.append((token, kind))
    return token


class _AsLongAsAsked(torch.overrides.TorchFunctionMode):
    """A mask may look up what each token is. Those past the prompt's end are like its last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            pairs = zip(args[1], args[0].shape, strict=False)
            args = args[0], tuple(i.clamp(max=n - 1) if torch.is_tensor(i) else i for i, n in pairs)
        return func(*args, **kwargs or {})


def _kind_of(function: Callable[..., Tensor], size: int, length: int) -> Mask | None:
    """A mask is a function of positions, so it is tried on both sides of each edge it may have."""
    edges = 0, size // 2, size, 2 * size, 3 * size, _FAR
    near = {edge + step for edge in edges for step in range(-2, 3) if edge + step >= 0}
    places, zero = torch.tensor(sorted(near | set(range(min(length, 16))))), torch.tensor(0)
    q, k = places[:, None], places
    try:
        with _AsLongAsAsked():
            seen = function(zero, zero, q, k).expand(len(places), len(places))
    except (IndexError, RuntimeError):  # it takes only one pair at a time
        return None
    known = {Mask("all"): (q >= 0) & (k >= 0), Mask("causal"): k <= q}
    if size > 0:
        known[Mask("window", size)] = (k <= q) & (q - k < size)
        known[Mask("chunks", size)] = (k <= q) & (q // size == k // size)
        known |= {Mask("around", reach): (q - k).abs() <= reach for reach in (size, size - 1)}
    return next((mask for mask, wanted in known.items() if torch.equal(seen, wanted)), None)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    notes, (batch, heads, queries, size) = _notes.get(), query.shape
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    plain = Mask("causal" if causal else "all")
    mask = plain if attention_mask is None else _known(attention_mask, notes)
    rank, config = getattr(module, "kv_lora_rank", None), getattr(module, "config", None)
    picks = getattr(config, "index_topk", 0) if rank else 0
    is_sparse = picks and options.pop("indices", None) is not None
    mask = plain if is_sparse else mask  # the model has made its mask from the chosen keys
    notes.calls.append(
        Seen(
            *(heads, key.shape[1], size, value.shape[3], mask or plain),
            scores=(("softcap", float(softcap or 0)), ("sinks", s_aux is not None)),
            latent=(rank, getattr(module, "qk_rope_head_dim", 0)) if rank else None,
            chosen=picks if is_sparse else 0,
            borrows=bool(getattr(module, "is_kv_shared_layer", False)),
            objection=_objection(mask, causal, options),
            lengths=(batch, queries, key.shape[2]),
            layer=getattr(module, "layer_idx", None),
            module=notes.modules.setdefault(module, len(notes.modules)),
        )
    )
    return query.new_zeros(batch, queries, heads, value.shape[3]), None


def _known(given: Any, notes: _Notes) -> Mask | None:
    """None if the model has made the mask itself, or has changed ours."""
    for token, mask in notes.masks:
        if isinstance(given, Tensor) and given.is_set_to(token) and given.all():
            return mask
    return None


def _objection(mask: Mask | None, causal: bool, options: dict[str, Any]) -> str | None:
    for name, given in options.items():
        if given is not None and given is not False and name not in HONOURED | HARMLESS:
            return f"it needs {NEEDS.get(name, f'the argument `{name}`')}"
    if mask is None:
        return "it has a mask of its own"
    # FlashAttention goes by these arguments, and the other implementations by the mask.
    window = options.get("sliding_window")
    if window and mask.kind not in ("window", "around"):
        return "its mask and its `sliding_window` disagree"
    if not causal and mask.kind not in ("all", "around"):
        return "its mask and its `is_causal` disagree"
    return None
