"""Makes a step's mask from its padding, positions and window, with nothing quadratic in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from fa4opt.huggingface.documents import FOLLOWS_CACHE, restarts, unpadded_restarts
from fa4opt.huggingface.pattern import Form, Parts
from fa4opt.huggingface.step import as_ours, can_read, require

Tensor = torch.Tensor
MOST_DOCUMENTS = 1024  # in a graph, if only positions mark them
_SLICE = 2**24  # entries of a model's own mask that are looked at together


class Marked(NamedTuple):
    """Stands for `q_offset` on its way to `make_mask`, which is not told of the positions."""

    q_offset: Any
    cuts: Tensor | None  # (batch, queries), true where a document starts
    cached: bool


def is_unpacked(padding: Any, positions: Any) -> bool:
    """Whether that is known. Transformers' own search takes twice as many launches."""
    if padding is not None or positions is None or positions.ndim != 2:
        return False
    return can_read(positions) and positions.shape[1] > 1 and unpadded_restarts(positions) is None


def with_documents(prepared: tuple[Any, ...], cache: Any, positions: Any) -> tuple[Any, ...]:
    """Takes packing out of what Transformers has prepared for a mask, and finds what it misses."""
    done, padding, numbers, queries, keys, q_offset, kv_offset = prepared
    cuts = None
    if numbers is not None:
        cuts = pad(numbers.diff() != 0, (1, 0))
    elif positions is not None and positions.ndim == 2 and positions.shape[1] == queries > 1:
        real = None
        if padding is not None and padding.ndim == 2:
            places = torch.arange(queries, device=padding.device) + q_offset
            real = padding[:, places.clamp(max=padding.shape[1] - 1)]
        cuts = unpadded_restarts(positions) if real is None else restarts(positions, real)
    return done, padding, None, queries, keys, Marked(q_offset, cuts, cache is not None), kv_offset


def make_mask(*, q_offset: Any = 0, **named: Any) -> Tensor | None:
    """None where the mask is only causal, or hides nothing."""
    from transformers.masking_utils import sdpa_mask

    if not isinstance(q_offset, Marked):  # it did not come through Transformers' own functions
        return sdpa_mask(q_offset=q_offset, **named)
    named["q_offset"], cuts, cached = q_offset
    if _needs_explicit_mask(named["config"], named["q_length"]):
        named["allow_is_causal_skip"] = False
    windowed = bool(named.get("local_size") or named["use_vmap"])
    if named["q_length"] == 1:
        mask = sdpa_mask(**named)
        return None if mask is None else as_ours(mask, windowed)
    if cuts is None and not windowed and _is_only_causal(named):
        return None

    parts = _unmasked(named)
    if cuts is not None:
        cuts = cuts.to(parts.real.device).expand(len(parts.real), -1)
    if cuts is not None and (not can_read(cuts) or cuts.any()):
        require((parts.places[0] == 0) | ~cuts.any(), FOLLOWS_CACHE)
        runs = 0 if cached else min(cuts.numel(), MOST_DOCUMENTS)
        runs = _bound(cuts) if can_read(cuts) else runs
        cuts = parts.cuts | pad(cuts, (0, named["kv_length"] - named["q_length"]))
        parts = parts._replace(cuts=cuts, form=parts.form._replace(runs=runs))
    else:
        cuts = None

    if (found := _usual(parts, named) or _read(parts, named)) is None:
        mask = sdpa_mask(**named | {"allow_is_causal_skip": False})
        return mask if cuts is None else mask & parts.mask()
    form = found.form
    skip = "allow_is_causal_skip" if form.causal else "allow_is_bidirectional_skip"
    is_whole = cuts is None and form.shifts and not form.padded
    is_whole &= named["kv_length"] < (named.get("local_size") or named["kv_length"] + 1)
    if (
        is_whole
        and named.get(skip)
        and (not form.causal or named["q_length"] == named["kv_length"])
    ):
        return None
    as_ours(found.real, windowed)
    return found._replace(form=form._replace(windowed=windowed)).pattern()


def _is_only_causal(named: dict[str, Any]) -> bool:
    """The usual step of training needs no launch to tell that."""
    if named["attention_mask"] is not None or not named.get("allow_is_causal_skip"):
        return False
    is_plain = named["mask_function"].__name__ == "causal_mask_function"
    return is_plain and named["q_length"] == named["kv_length"]


def _bound(starts: Tensor) -> int:
    """Layers that are compiled on their own see few different bounds."""
    return 1 << int(starts.sum()).bit_length()


def _needs_explicit_mask(config: Any, queries: int) -> bool:
    """Whether this model goes wrong if a causal mask is left implied, as it is for SDPA."""
    if config.model_type == "doge":  # it adds a bias to the mask, and passes on only the sum
        return True
    # Layers that share their keys keep only the last queries, and the same rows of the mask.
    shares_keys = getattr(config.get_text_config(), "num_kv_shared_layers", 0)
    return bool(shares_keys) and config.model_type.startswith("gemma4") and queries > 1


def _unmasked(named: dict[str, Any]) -> Parts:
    """Every query sees every key that is not padding."""
    batch, queries, keys = named["batch_size"], named["q_length"], named["kv_length"]
    padding, first, device = named["attention_mask"], named["kv_offset"], named["device"]
    offset = named["q_offset"] - first
    if padding is None:
        real = torch.ones(batch, keys, dtype=torch.bool, device=device)
    else:
        real = pad(padding, (0, max(0, first + keys - padding.shape[1])))[:, first : first + keys]
        real = real.expand(batch, -1).clone()
    padded = padding is not None and not (can_read(real) and bool(real.all()))
    flush = queries == keys or (not torch.is_tensor(offset) and offset + queries == keys)
    places = (torch.arange(queries, device=device) + offset).clamp(0, keys - 1)
    cuts = (torch.arange(keys, device=device) == 0).repeat(batch, 1)
    form = Form(causal=False, padded=padded, flush=bool(flush))
    return Parts(real, cuts, torch.zeros_like(cuts), places, form)


def _usual(parts: Parts, named: dict[str, Any]) -> Parts | None:
    """The mask, if no model or caller has laid anything over one of Transformers' own."""
    function, size, keys = named["mask_function"], named.get("local_size"), named["kv_length"]
    own = ("and_mask",) if size else ("causal_mask_function", "bidirectional_mask_function")
    if named["use_vmap"] or function.__name__ not in own:
        return None
    form = parts.form
    if "allow_is_bidirectional_skip" in named:
        if not size:
            return parts
        if named["q_length"] != keys:
            return None
        if size >= keys:
            return parts
        form = form._replace(causal=True, window=size + 1, reach=size)
        return parts._replace(joins=~parts.cuts, form=form)
    form = form._replace(causal=True, window=size if size and size < keys else 0)
    if size and size == getattr(named["config"], "attention_chunk_size", None):
        runs = form.runs + len(parts.real) * (keys // size + 1)
        cuts = parts.cuts | _chunks(function, parts, named["kv_offset"])
        return parts._replace(cuts=cuts, form=form._replace(shifts=False, runs=runs))
    return parts._replace(form=form)


def _chunks(function: Callable[..., Tensor], parts: Parts, offset: int) -> Tensor:
    """Where a key is hidden from the next one's query. Each document starts its own chunks."""
    batch, keys = parts.real.shape
    places = torch.arange(keys, device=parts.real.device)
    starts = torch.where(parts.cuts, places, 0).cummax(1).values
    first_real = parts.real.int().argmax(1, keepdim=True)  # the function counts from it
    places = places + offset - torch.where(starts > 0, starts - first_real, 0)
    rows = torch.arange(batch, device=places.device)[:, None]
    return ~function(rows, rows * 0, places, places - 1)


def _read(parts: Parts, named: dict[str, Any]) -> Parts | None:
    """Any other mask, if runs, spans and a window give exactly it. This waits for the device."""
    if not can_read(parts.real) or (bounds := _bounds(named)) is None:
        return None
    (first, end), places, keys = bounds, parts.places, named["kv_length"]
    if not ((places.diff() == 1).all() and ((first <= places) & (places < end)).all()):
        return None
    cuts, joins = parts.cuts.clone(), parts.joins.clone()
    cuts[:, places] |= first == places
    joins[:, places[1:]] = (end > places + 1)[:, :-1]
    run_starts = torch.where(cuts, torch.arange(keys, device=cuts.device), 0).cummax(1).values
    span_ends = torch.where(joins, keys, torch.arange(keys, device=cuts.device))
    span_ends = pad(span_ends[:, 1:], (0, 1), value=keys).flip(1).cummin(1).values.flip(1)
    run_starts, span_ends = run_starts[:, places], span_ends[:, places]
    # A document hides what is before it. A cut of the mask's own must hold for all later queries.
    own_starts = torch.where(first == places, places, 0).cummax(1).values
    if (first < own_starts).any():
        return None
    first = first.maximum(run_starts)
    window = int((places - first).max()) + 1 if (first > run_starts).any() else 0
    reach = int((end - places).max()) - 1 if (end < span_ends).any() else -int(joins.any())
    if not (
        torch.equal(first, run_starts.maximum(places - window + 1) if window else run_starts)
        and torch.equal(end, span_ends.minimum(places + reach + 1) if reach > 0 else span_ends)
    ):
        return None
    form = parts.form._replace(causal=True, window=window, reach=reach, shifts=False)
    runs = _bound(cuts | (~joins & pad(joins[:, 1:], (0, 1))))
    return Parts(parts.real, cuts, joins & ~parts.cuts, places, form._replace(runs=runs))


def _bounds(named: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The first key that each query sees and the end of its keys, unless some query's have gaps."""
    from transformers.masking_utils import sdpa_mask

    queries, keys = named["q_length"], named["kv_length"]
    step = max(1, _SLICE // (named["batch_size"] * keys))
    whole = {"attention_mask": None, "allow_is_causal_skip": False}
    whole["allow_is_bidirectional_skip"] = False
    firsts, ends, exact = [], [], []
    for start in range(0, queries, step):
        rows = {"q_length": min(step, queries - start), "q_offset": named["q_offset"] + start}
        seen = sdpa_mask(**named | whole | rows)[:, 0].to(torch.uint8)
        firsts.append(seen.argmax(-1))
        ends.append(keys - seen.flip(-1).argmax(-1))
        exact.append((seen.sum(-1) == ends[-1] - firsts[-1]).all())
    return (torch.cat(firsts, 1), torch.cat(ends, 1)) if torch.stack(exact).all() else None
