"""The truth for a backward pass: the formulas, in float64. It shares no code with any kernel.

Beside the truth it works out a yardstick: the same formulas, rounded wherever upstream's backward
rounds. It reads the 16-bit O, and rounds P, dS and the results to 16 bits. The gate measures a
kernel's error in multiples of the yardstick's, so the budget fits each input and needs no upstream.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

FULL_TRUTH_LIMIT = 2**28  # scores; past this, whole KV heads of some requests are sampled
AT_ONCE = 2**25  # elements in one temporary tensor
MAX_ROWS = 2048  # at once, so that most of what a causal mask hides is never computed
# A kernel's float32 sums and exponents are off by about this share of their operands. That only
# shows where 16 bits lose nothing, as with a single key, or where scores are huge.
FLOAT32_ERROR = 2.0**-22
# Upstream caps scores with an approximate tanh. It has about this many good bits, and more near 1.
TANH_BITS, TANH_ERROR_NEAR_ONE = 16, 2.0**-20


class Arguments(NamedTuple):
    """What a backward kernel is called with. A dense shape's call ends before the starts.

    Packed tensors lack the batch axis, and their rows past the last start are not written.
    """

    q: Tensor  # (batch, queries, heads, head_dim)
    k: Tensor  # (batch, keys, kv_heads, head_dim)
    v: Tensor
    out: Tensor
    lse: Tensor  # (batch, heads, queries), with the sink in it
    d_out: Tensor
    d_lse: Tensor | None
    dq: Tensor
    dk: Tensor
    dv: Tensor
    scale: float
    sinks: Tensor | None  # (heads)
    d_sinks: Tensor | None
    query_starts: Tensor | None = None  # (requests + 1)
    key_starts: Tensor | None = None


@dataclass(frozen=True)
class Part:
    """Some KV heads of requests that have the same lengths, as indices into a call's tensors."""

    queries: tuple[Tensor, ...]  # gives (n, group, queries) rows of Q, O, dO or dQ
    keys: tuple[Tensor, ...]  # gives (n, 1, keys) rows of K, V, dK or dV

    @property
    def heads(self) -> Tensor:
        return self.queries[-1]


class Truth(NamedTuple):
    part: Part
    exact: tuple[Tensor, ...]  # dQ, dK and dV
    yardstick: tuple[Tensor, ...]


def run_forward(work: Attention, given: Arguments, empty_lse: float) -> None:
    """Fill in O and LSE, correctly rounded. Only where that is too dear is float32 used: at huge
    scores its LSE is a few ulps off, which no kernel could make up for."""
    dtype = torch.float32 if is_sampled(work) else torch.float64
    for part in _parts(work, given, _units(work)):
        q = given.q[part.queries].to(dtype)
        k, v = given.k[part.keys].to(dtype), given.v[part.keys].to(dtype)
        out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1])
        for rows, keys, hidden in _blocks(work, q, k):
            scores, _ = _scores(work, given, q[..., rows, :], k[..., keys, :], hidden)
            lse[..., rows] = _log_sum(given, part, scores)
            out[..., rows, :] = _weights(scores, lse[..., rows]) @ v[..., keys, :]
        given.out[part.queries] = out.to(given.out)
        given.lse.mT[part.queries] = lse.float().nan_to_num(neginf=empty_lse)


def work_out_truth(work: Attention, given: Arguments, chance: random.Random) -> list[Truth]:
    return [
        _gradients(work, given, part)
        for part in _parts(work, given, _sample(work, _units(work), chance))
    ]


def sink_terms(given: Arguments, rows: int) -> Tensor:
    """What each of the first `rows` queries adds to the gradient of its head's sink, by head."""
    assert given.sinks is not None
    out, d_out = (each[..., :rows, :, :].float() for each in (given.out, given.d_out))
    slope = -torch.linalg.vecdot(out, d_out).double().mT
    if given.d_lse is not None:
        slope += given.d_lse[..., :rows]
    terms = (given.sinks.double()[:, None] - given.lse[..., :rows]).exp() * slope
    return terms.movedim(-2, 0).flatten(1)


def is_sampled(work: Attention) -> bool:
    return work.heads * sum(q * k * n for (q, k), n in work.lengths.items()) > FULL_TRUTH_LIMIT


def _gradients(work: Attention, given: Arguments, part: Part) -> Truth:
    q, d_out, out = (each[part.queries].double() for each in (given.q, given.d_out, given.out))
    k, v = given.k[part.keys].double(), given.v[part.keys].double()
    d_lse = q.new_zeros(q.shape[:-1])
    if given.d_lse is not None:
        d_lse += given.d_lse.mT[part.queries]
    given_lse = given.lse.mT[part.queries].double() * (1 + FLOAT32_ERROR)
    given_delta = torch.linalg.vecdot(out, d_out) - d_lse
    given_delta += FLOAT32_ERROR * out.norm(dim=-1) * d_out.norm(dim=-1)
    exact, yardstick = ([torch.zeros_like(each) for each in (q, k, v)] for _ in range(2))

    def add(sums: list[Tensor], p: Tensor, ds: Tensor, rows: slice, keys: slice) -> None:
        sums[0][..., rows, :] = ds @ k[..., keys, :] * given.scale
        sums[1][..., keys, :] += (ds.mT @ q[..., rows, :]).sum(1, keepdim=True) * given.scale
        sums[2][..., keys, :] += (p.mT @ d_out[..., rows, :]).sum(1, keepdim=True)

    def rounded(values: Tensor) -> Tensor:
        return values.to(given.q.dtype).double()

    for rows, keys, hidden in _blocks(work, q, k):
        scores, slope = _scores(work, given, q[..., rows, :], k[..., keys, :], hidden)
        dp = d_out[..., rows, :] @ v[..., keys, :].mT
        p = _weights(scores, _log_sum(given, part, scores))
        delta = torch.linalg.vecdot(p, dp) - d_lse[..., rows]
        add(exact, p, (dp - delta[..., None]).mul_(p).mul_(slope), rows, keys)
        if work.softcap:
            mantissa, exponent = (scores / work.softcap).frexp()
            scores = work.softcap * (mantissa * 2**TANH_BITS).round().ldexp(exponent - TANH_BITS)
            slope = 1 - (1 - slope) * (1 - TANH_ERROR_NEAR_ONE) ** 2
        p = _weights(scores, given_lse[..., rows])
        ds = dp.sub_(given_delta[..., rows, None]).mul_(p).mul_(slope)
        add(yardstick, rounded(p), rounded(ds), rows, keys)
    return Truth(part, tuple(exact), tuple(each.to(given.q.dtype) for each in yardstick))


def _scores(
    work: Attention, given: Arguments, q: Tensor, k: Tensor, hidden: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    """The scores, and the cap's derivative at each."""
    scores = (q * given.scale) @ k.mT
    slope: Tensor | float = 1.0
    if work.softcap:
        capped = torch.tanh(scores / work.softcap)
        scores, slope = work.softcap * capped, 1 - capped.square()
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf), slope


def _log_sum(given: Arguments, part: Part, scores: Tensor) -> Tensor:
    lse = scores.logsumexp(-1)
    return lse if given.sinks is None else lse.logaddexp(given.sinks[part.heads].to(lse))


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """A row that sees nothing has an infinite LSE, and gets zeros."""
    return (scores - lse.nan_to_num(posinf=0, neginf=0)[..., None]).exp_()


def _blocks(work: Attention, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Runs of rows, each with the keys that it may see and the mask over those."""
    queries, keys = q.shape[-2], k.shape[-2]
    step = max(1, min(MAX_ROWS, AT_ONCE // (q.shape[0] * q.shape[1] * max(1, keys))))
    for top in range(0, queries, step):
        bottom = min(queries, top + step)
        if not work.causal:
            yield slice(top, bottom), slice(0, keys), None
            continue
        end = max(0, keys - queries + bottom)
        first = min(end, max(0, keys - queries + top - work.window + 1)) if work.window else 0
        own = torch.arange(top, bottom, device=q.device)[:, None] + keys - queries
        behind = own - torch.arange(first, end, device=q.device)
        hidden = (behind < 0) | (behind >= (work.window or keys))
        yield slice(top, bottom), slice(first, end), hidden


class _Unit(NamedTuple):
    """One KV head of one request. No other unit adds to its gradients."""

    queries: int
    keys: int
    request: int
    query_start: int
    key_start: int
    kv_head: int


def _units(work: Attention) -> list[_Unit]:
    if isinstance(work, Batch):
        starts = (accumulate(each, initial=0) for each in zip(*work.requests, strict=True))
        requests = [
            (*lengths, index, *start)
            for index, (lengths, *start) in enumerate(zip(work.requests, *starts, strict=False))
        ]
    else:
        lengths = work.max_queries, work.max_keys
        requests = [(*lengths, index, 0, 0) for index in range(work.request_count)]
    return [_Unit._make((*each, head)) for each in requests for head in range(work.kv_heads)]


def _sample(work: Attention, units: list[_Unit], chance: random.Random) -> list[_Unit]:
    """All if that is cheap. Otherwise the last, one at random, the first, and more if they fit."""
    if not is_sampled(work):
        return units
    chosen, scores = set[_Unit](), 0
    for unit in (units[-1], chance.choice(units), units[0], *chance.sample(units, len(units))):
        scores += unit.queries * unit.keys * work.group
        if scores > FULL_TRUTH_LIMIT and len(chosen) > 1:
            break
        chosen.add(unit)
    return sorted(chosen)


def _parts(work: Attention, given: Arguments, units: Sequence[_Unit]) -> Iterator[Part]:
    device, alike = given.q.device, dict[tuple[int, int], list[_Unit]]()
    for unit in units:
        alike.setdefault((unit.queries, unit.keys), []).append(unit)
    for (queries, keys), same in alike.items():
        size = work.group * max(min(queries, MAX_ROWS), work.head_dim) * max(keys, work.head_dim)
        for chunk in torch.tensor(same, device=device).split(max(1, AT_ONCE // size)):
            request, query_start, key_start, kv_head = chunk.T[2:, :, None, None]
            heads = kv_head * work.group + torch.arange(work.group, device=device)[:, None]
            batch = () if isinstance(work, Batch) else (request,)
            yield Part(
                (*batch, query_start + torch.arange(queries, device=device), heads),
                (*batch, key_start + torch.arange(keys, device=device), kv_head),
            )
