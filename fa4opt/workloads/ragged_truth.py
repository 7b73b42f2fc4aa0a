"""The truth for a ragged batch: the formula, in float64. It shares no code with any kernel."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from fa4opt.workloads.ragged import Batch

FULL_TRUTH_LIMIT = 2**29  # scores; past this, the rows of long requests are sampled
AT_ONCE = 2**26  # elements in one temporary tensor
END_ROWS, MIDDLE_ROWS = 8, 80  # sampled at each end of a request, and between them


class Arguments(NamedTuple):
    """What a kernel that is bound to a ragged batch is called with."""

    q: torch.Tensor  # (rows, heads, head_dim)
    k: torch.Tensor  # (rows, kv_heads, head_dim), or (pages, page_size, kv_heads, head_dim)
    v: torch.Tensor
    out: torch.Tensor  # (rows, heads, head_dim_v); rows past the last request are not written
    lse: torch.Tensor | None  # (heads, rows)
    scale: float
    query_starts: torch.Tensor  # (requests + 1)
    key_starts: torch.Tensor | None  # (requests + 1), unless the keys are paged
    key_lengths: torch.Tensor  # (requests)
    page_table: torch.Tensor | None  # (requests, the most pages)
    sinks: torch.Tensor | None  # (heads)

    def slots(self, requests: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The index into `k` and `v` of these requests' keys at these positions."""
        if self.page_table is None:
            assert self.key_starts is not None
            return (self.key_starts[requests] + positions,)
        page_size = self.k.shape[1]
        return self.page_table[requests, positions // page_size].long(), positions % page_size


class Descales(NamedTuple):
    """An FP8 call's last three arguments. A value is the stored one times its descale.

    Each is float32 of shape (requests, kv_heads) with any strides, or None for 1.
    """

    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None


class Truth(NamedTuple):
    rows: torch.Tensor  # of `q`, in rising order
    out: torch.Tensor  # (rows, heads, head_dim_v)
    lse: torch.Tensor  # (rows, heads)


@dataclass(frozen=True)
class _Piece:
    """Some rows of one request."""

    request: int
    rows: Sequence[int]  # counted from the request's first
    start: int  # the request's first row in `q`
    diagonal: int  # the position of row 0's own key
    first: int  # the first key that the request sees
    span: int  # the keys from there on


def work_out_truth(
    batch: Batch, given: Arguments, descales: Descales, chance: random.Random
) -> Truth:
    """`batch` has the lengths that `given` holds, and at least one query."""
    chunks = _chunks(batch, _pieces(batch, chance))
    parts = [_attend(batch, given, descales, chunk) for chunk in chunks]
    rows, out, lse = (torch.cat(each) for each in zip(*parts, strict=True))
    order = rows.argsort()
    return Truth(rows[order], out[order], lse[order])


def _pieces(batch: Batch, chance: random.Random) -> Iterator[_Piece]:
    sampled = batch.heads * sum(q * k for q, k in batch.requests) > FULL_TRUTH_LIMIT
    starts = accumulate((queries for queries, _ in batch.requests), initial=0)
    for request, ((queries, keys), start) in enumerate(zip(batch.requests, starts, strict=False)):
        rows: Sequence[int] = range(queries)
        if sampled and queries > 2 * END_ROWS + MIDDLE_ROWS:
            middle = chance.sample(rows[END_ROWS:-END_ROWS], MIDDLE_ROWS)
            rows = [*rows[:END_ROWS], *middle, *rows[-END_ROWS:]]
        first = batch.first_visible_key(queries, keys)
        step = max(1, AT_ONCE // (batch.heads * max(1, keys - first)))
        for at in range(0, len(rows), step):
            yield _Piece(request, rows[at : at + step], start, keys - queries, first, keys - first)


def _chunks(batch: Batch, pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Pieces of like size go together, so that many short requests take few launches."""
    by_size: dict[tuple[int, int], list[_Piece]] = {}
    for piece in pieces:
        size = (len(piece.rows) - 1).bit_length(), max(63, piece.span - 1).bit_length()
        by_size.setdefault(size, []).append(piece)
    for (row_bits, key_bits), alike in by_size.items():
        width = max(batch.heads << row_bits, batch.kv_heads * batch.head_dim)
        step = max(1, AT_ONCE // (width << key_bits))
        yield from (alike[at : at + step] for at in range(0, len(alike), step))


def _attend(batch: Batch, given: Arguments, descales: Descales, pieces: list[_Piece]) -> Truth:
    device = given.q.device
    height, span = max(len(p.rows) for p in pieces), max(1, *(p.span for p in pieces))
    numbers = [(p.request, p.start, p.diagonal, p.first, p.span) for p in pieces]
    request, start, diagonal, first, spans = torch.tensor(numbers, device=device).T[..., None]
    rows = torch.tensor([[*p.rows, *[-1] * (height - len(p.rows))] for p in pieces], device=device)
    steps = torch.arange(span, device=device)
    exists, positions = steps < spans, first + steps

    # Padding reads the first key of the tensor, whatever that holds, and is then set to zero.
    slots = tuple(index * exists for index in given.slots(request, positions * exists))
    k, v = (
        cache[slots].double().masked_fill_(~exists[..., None, None], 0)
        for cache in (given.k, given.v)
    )
    q = given.q[start + rows.clamp(min=0)].double().unflatten(2, (batch.kv_heads, batch.group))
    for values, descale in zip((q, k[:, :, :, None], v[:, :, :, None]), descales, strict=True):
        if descale is not None:
            values *= descale[request][..., None, None]

    # n is the piece, r the row, h the KV head, g the head in its group, and k the key.
    scores = torch.einsum("nrhgd,nkhd->nhrgk", q * given.scale, k)
    if batch.softcap:
        scores = batch.softcap * torch.tanh(scores / batch.softcap)
    behind = (diagonal + rows)[:, :, None] - positions[:, None, :]
    visible = exists[:, None, :].expand_as(behind)
    if batch.causal:
        visible = visible & (behind >= 0)
    if batch.window:
        visible = visible & (behind < batch.window)
    scores.masked_fill_(~visible[:, None, :, None, :], -torch.inf)
    lse = scores.logsumexp(-1)
    if given.sinks is not None:
        lse = torch.logaddexp(lse, given.sinks.double().view(batch.kv_heads, 1, batch.group))
    weights = scores.sub_(lse.nan_to_num(neginf=0)[..., None]).exp_()  # zeros where no key is seen
    out = torch.einsum("nhrgk,nkhd->nrhgd", weights, v)

    real = (rows >= 0).nonzero(as_tuple=True)
    return Truth(
        (start + rows)[real], out[real].flatten(1, 2), lse.transpose(1, 2)[real].flatten(1)
    )
