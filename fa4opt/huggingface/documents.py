"""Documents that are packed into one row, each of which is attended alone.

A mask's pattern has those that Transformers was told of as it made the mask. These are the ones
that an attention call's own arguments mark.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from fa4opt.core.errors import BadInput
from fa4opt.huggingface.pattern import Parts
from fa4opt.huggingface.step import can_read, counts_up_to, once, require

Tensor = torch.Tensor
_WAY_OUT = "Pass `position_ids` and use_cache=False, and no `attention_mask`."
FOLLOWS_CACHE = f"fa4opt: packed documents need as many keys as queries. {_WAY_OUT}"
_NOT_APART = f"fa4opt cannot keep packed documents apart under this attention mask. {_WAY_OUT}"


@dataclass(eq=False)
class Documents:
    cuts: Tensor  # (batch, queries), true where one starts, other than at a row's first token
    stated: bool  # positions only suggest documents: custom masks repeat them too
    most: int = 0  # how many there can be, if the host knows
    plans: dict[Any, Any] = field(default_factory=dict)  # what the step's layers share


def restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """As in Transformers' FlashAttention, a document starts wherever the lowest position is."""
    if real is not None:
        positions = torch.where(real, positions.to(real.device), torch.iinfo(torch.int32).max)
    lowest = positions == positions.amin(1, keepdim=True)
    if real is None:
        return pad(lowest[:, 1:], (1, 0))
    return lowest & real & (real.cumsum(1) > 1)


def unpadded_restarts(positions: Tensor) -> Tensor | None:
    """None if each row is known to rise by one. A step's mask and its first layer both ask."""

    def look() -> Tensor | None:
        rises = can_read(positions) and (positions.diff() == 1).all()
        return None if rises else restarts(positions, None)

    return once(positions, "restarts", look)


def find(options: dict[str, Any], q: Tensor, keys: int, causal: bool, parts: Parts | None) -> Any:
    """The `Documents`, or None. The same record serves all the layers of a step."""
    size, device = q.shape[:2], q.device
    starts, key_starts = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if starts is not None or key_starts is not None:
        if starts is None or key_starts is None or starts.shape != key_starts.shape:
            raise BadInput("fa4opt needs `cu_seq_lens_q` and `cu_seq_lens_k` to be the same")
        key = size, device, can_read(q) and id(key_starts)  # a compiler would specialize on it
        return once(starts, key, lambda: _from_starts(starts, key_starts, q))
    if (numbers := options.get("seq_idx")) is not None:
        return once(
            numbers, (size, device), lambda: _if_any(pad(numbers.diff() != 0, (1, 0)), q, True)
        )
    positions = options.get("position_ids")
    # Positions of any other form are an image's, or those of queries that attend to another text.
    if positions is None or positions.ndim != 2 or positions.shape[0] not in (1, size[0]):
        return None
    length = positions.shape[1]
    if length < 2 or not (causal or size[1] == keys) or length not in (size[1], keys):
        return None
    if parts is None or not parts.form.padded:
        return once(
            positions, (size, device), lambda: _if_any(unpadded_restarts(positions), q, False)
        )

    def beside_padding() -> Documents | None:
        real = parts.real if length == keys else parts.real[:, parts.places]
        return _if_any(restarts(positions, real), q, False)

    return once(parts.real, can_read(q) and id(positions), beside_padding)


def _from_starts(starts: Tensor, key_starts: Tensor, q: Tensor) -> Documents:
    starts, (batch, length) = starts.to(q.device), q.shape[:2]
    numbers = counts_up_to(starts, batch * length).view(batch, length)
    rises = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] == batch * length)
    require(
        rises
        & (numbers[1:, 0] != numbers[:-1, -1]).all()
        & (starts == key_starts.to(q.device)).all(),
        "fa4opt needs `cu_seq_lens_q` and `cu_seq_lens_k` to be the same, to rise from 0 to the "
        "number of tokens, and to start a document with each row",
    )
    return Documents(pad(numbers.diff() != 0, (1, 0)), True, len(starts) - 1)


def _if_any(cuts: Tensor | None, q: Tensor, stated: bool) -> Documents | None:
    if cuts is None or (can_read(q) and not cuts.any()):
        return None
    return Documents(cuts.to(q.device).expand(len(q), -1), stated)


def divided(parts: Parts, found: Documents) -> Parts:
    """The pattern, with these documents apart in it."""
    (batch, keys), queries, form = parts.real.shape, len(parts.places), parts.form
    if found.cuts.shape[1] != queries or not (form.causal or queries == keys):
        require(~found.cuts.any(), FOLLOWS_CACHE)
        return parts
    require((parts.places[0] == 0) | ~found.cuts.any(), FOLLOWS_CACHE)
    cuts = pad(found.cuts, (0, keys - queries))
    if not form.shifts:  # its chunks were laid out over the whole row
        require(~(cuts & ~parts.cuts).any(), _NOT_APART)
        return parts._replace(form=form._replace(runs=form.runs + found.most))
    if found.most:
        form = form._replace(runs=max(0, found.most - batch))
    return parts._replace(cuts=parts.cuts | cuts, joins=parts.joins & ~cuts, form=form)


def confined(mask: Tensor, found: Documents, queries: int, keys: int) -> Tensor:
    """A mask that was written out, with the documents apart in it.

    One that is not plain has the last word. Cutting it would not give what each document gets
    alone, since its chunks or its chosen keys were laid out over the whole row.
    """
    whole = mask.expand(*mask.shape[:-2], queries, keys)
    plain = (whole[..., 1:, 1:] == whole[..., :-1, :-1]).all()  # as a window is
    if not found.cuts.shape[1] == queries == keys:
        require(~found.cuts.any() if found.stated else ~(found.cuts.any() & plain), FOLLOWS_CACHE)
        return mask
    numbers = found.cuts.cumsum(1)
    others = numbers[:, None, :, None] != numbers[:, None, None, :]
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    if found.stated:
        require(plain | ~(others & (mask > hidden)).any(), _NOT_APART)
    return torch.where(others & plain, hidden, mask)


def refuse_unmarked(named: dict[str, Any]) -> None:
    """For a model that makes its own masks, and tells them only of `cu_seq_lens_q`."""
    positions, padding = named.get("position_ids"), named.get("attention_mask")
    if positions is None or positions.ndim != 2 or named.get("cu_seq_lens_q") is not None:
        return
    real = None
    if torch.is_tensor(padding) and padding.ndim == 2:
        real = padding[:, -positions.shape[1] :].bool()
    require(
        ~restarts(positions, real).any(),
        "fa4opt: this model's sparse masks keep packed documents apart only by `cu_seq_lens_q`. "
        "Give the collator return_flash_attn_kwargs=True.",
    )
