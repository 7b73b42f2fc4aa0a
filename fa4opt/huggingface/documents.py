"""Documents that are packed into one row, each of which is attended alone.

Transformers puts them into the mask only if there is no cache. Otherwise only arguments mark them.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.huggingface.step import can_read, once, origin_of, require

Tensor = torch.Tensor
_WAY_OUT = "Pass `position_ids` and use_cache=False, and no `attention_mask`."


@dataclass(eq=False)
class Documents:
    numbers: Tensor  # of each token's document, as (batch, length)
    stated: bool  # positions only suggest documents: padding and custom masks repeat them too
    starts: Tensor | None = None  # among the whole batch's tokens, and then their end
    longest: int = 0

    def mask(self) -> Tensor:
        return self.numbers[:, None, :, None] == self.numbers[:, None, None, :]


def separate(
    options: dict[str, Any], mask: Tensor | None, q: Tensor, keys: int, causal: bool
) -> tuple[Tensor | None, Documents | None]:
    """The mask with the documents kept apart in it or, if there is no mask, the documents."""
    if (found := _find(options, q, keys, causal)) is None:
        return mask, None
    if found.numbers.shape[1] == q.shape[1] == keys:
        if mask is not None:
            return once(mask, found, lambda: _confined(mask, found, keys)), None
        if found.starts is not None:
            return None, found
        complaint = "in a compiled or captured graph, packed documents need `cu_seq_lens_q`"
    else:
        complaint = f"packed documents need as many keys as queries. {_WAY_OUT}"
    harmless = (found.numbers == found.numbers[:, :1]).all()
    if mask is not None and not _binds(found, mask):
        harmless |= ~_is_plain(mask, q.shape[1], keys)
    require(harmless, f"fa4opt: {complaint}")
    return mask, None


def _find(options: dict[str, Any], q: Tensor, keys: int, causal: bool) -> Documents | None:
    size, device = q.shape[:2], q.device
    starts, key_starts = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if starts is not None or key_starts is not None:
        if starts is None or key_starts is None or starts.shape != key_starts.shape:
            raise BadInput("fa4opt needs `cu_seq_lens_q` and `cu_seq_lens_k` to be the same")
        key = size, device, can_read(q) and id(key_starts)  # a compiler would specialize on it
        return once(starts, key, lambda: _from_starts(starts, key_starts, q))
    if (numbers := options.get("seq_idx")) is not None:
        return once(numbers, (size, device), lambda: _from_cuts(numbers.diff() != 0, q, True))
    positions = options.get("position_ids")
    # Positions of any other form are an image's, or those of queries that attend to another text.
    lengths = (size[1], keys) if causal or size[1] == keys else ()
    if positions is None or positions.ndim != 2 or len(positions) not in (1, size[0]):
        return None
    if positions.shape[1] < 2 or positions.shape[1] not in lengths:
        return None
    # As in Transformers' FlashAttention, a document starts wherever the lowest position is.
    return once(
        positions,
        (size, device),
        lambda: _from_cuts(positions[:, 1:] == positions.amin(1, keepdim=True), q, False),
    )


def _from_starts(starts: Tensor, key_starts: Tensor, q: Tensor) -> Documents:
    starts, (batch, length) = starts.to(q.device, torch.int32, copy=True), q.shape[:2]
    tokens = torch.arange(batch * length, dtype=torch.int32, device=q.device).view(batch, length)
    numbers = torch.searchsorted(starts, tokens, right=True)
    rises = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] == batch * length)
    require(
        rises
        & (numbers[1:, 0] != numbers[:-1, -1]).all()
        & (starts == key_starts.to(q.device)).all(),
        "fa4opt needs `cu_seq_lens_q` and `cu_seq_lens_k` to be the same, to rise from 0 to the "
        "number of tokens, and to start a document with each row",
    )
    return Documents(numbers, True, starts, int(starts.diff().max()) if can_read(q) else length)


def _from_cuts(cuts: Tensor, q: Tensor, stated: bool) -> Documents | None:
    """`cuts` says of each token but a row's first whether it starts a document."""
    if can_read(q) and not cuts.any():
        return None
    firsts = torch.nn.functional.pad(cuts.to(q.device), (1, 0), value=True).expand(len(q), -1)
    if not can_read(q):
        return Documents(firsts.cumsum(1), stated)
    starts = torch.nn.functional.pad(firsts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    return Documents(firsts.cumsum(1), stated, starts, int(starts.diff().max()))


def _confined(mask: Tensor, found: Documents, length: int) -> Tensor:
    """A mask that is not plain has the last word. Cutting it would not give what each document gets
    alone, since its chunks or its chosen keys were laid out over the whole row."""
    plain, others = _is_plain(mask, length, length), ~found.mask()
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    if _binds(found, mask):
        require(
            plain | ~(others & (mask > hidden)).any(),
            f"fa4opt cannot keep packed documents apart under this attention mask. {_WAY_OUT}",
        )
    confined = torch.where(others & plain, hidden, mask)
    if can_read(mask):
        confined.fa4opt_origin = origin_of(mask)  # type: ignore[attr-defined]
    return confined


def _binds(found: Documents, mask: Tensor) -> bool:
    """Whether these are surely documents, and not padding or the positions of a custom mask."""
    origin = origin_of(mask)
    return found.stated or bool(origin and not origin.padded)


def _is_plain(mask: Tensor, queries: int, keys: int) -> Tensor:
    """Whether the mask depends only on how far a key is from its query, as a window does."""
    mask = mask.expand(*mask.shape[:-2], queries, keys)
    return (mask[..., 1:, 1:] == mask[..., :-1, :-1]).all()
