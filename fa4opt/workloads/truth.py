"""The truth of both passes: the formulas, in float64. It shares no code with any kernel.

Beside a backward pass's truth it works out a yardstick: the same formulas, rounded wherever
upstream's backward rounds. It reads the 16-bit O, and rounds P, dS and the results to 16 bits. The
gate measures a kernel's error in multiples of the yardstick's, so the budget fits each input and
needs no upstream.
"""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor, einsum
from torch.nn.utils.rnn import pad_sequence

from fa4opt.variants import eager, files
from fa4opt.workloads import error_measures as measures
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.features import Features
from fa4opt.workloads.gate import FP8_FLOOR

# Scores, past which the truth is sampled.
DENSE_LIMIT, RAGGED_LIMIT, BACKWARD_LIMIT = 2**26, 2**29, 2**28
SAMPLED_HEADS = 8  # KV heads of a dense shape, beside the first and the last
END_ROWS, MIDDLE_ROWS = 8, 80  # of a ragged request: at each end, and between them
AT_ONCE = 2**25  # elements in one temporary tensor
MAX_ROWS = 2048  # at once, so that most of what a causal mask hides is never computed
# In FP8 the tensor core sums scores in 14 bits, so the error of an LSE past this size may grow.
LARGE_FP8_LSE = 64
# A kernel's float32 sums and exponents are off by about this share of their operands. That only
# shows where 16 bits lose nothing, as with a single key, or where scores are huge.
FLOAT32_ERROR = 2.0**-22
# Upstream caps scores with an approximate tanh. It has about this many good bits, and more near 1.
TANH_BITS, TANH_ERROR_NEAR_ONE = 16, 2.0**-20


class Unit(NamedTuple):
    """One KV head of one request, with its query heads. No other unit adds to its gradients."""

    request: int
    kv_head: int
    queries: int
    keys: int
    rows: Tensor  # those of its queries that are worked out, on the CPU


class Part:
    """Units of like size, gathered and padded so that they take few launches.

    The axes are n, the unit; g, the head in its group; r, the row; k, the key; and d, the channel.
    """

    def __init__(
        self, features: Features, given: Arguments, units: Sequence[Unit], dtype: torch.dtype
    ) -> None:
        self.features, self.given, device = features, given, given.q.device
        numbers = torch.tensor([(*unit[:4], _first_key(features, unit)) for unit in units])
        queries, keys, first = numbers.T[2:, :, None]
        rows = pad_sequence([unit.rows for unit in units], batch_first=True, padding_value=-1)
        # Keys are counted from the first that is gathered. These stay on the host, to size blocks.
        self._own = rows + keys - queries - first
        self._last = self._own if features.causal else (keys - first - 1).expand_as(rows)
        self._steps = torch.arange(int((keys - first).max()), device=device)

        request, kv_head, queries, keys, first = numbers.to(device).T[..., None]
        rows, exists = rows.to(device)[:, None], first + self._steps < keys
        heads = kv_head * features.group + torch.arange(features.group, device=device)
        self.heads = heads[..., None]
        self.queries = (*given.rows(request[..., None], rows.clamp(min=0)), self.heads)
        self._places = request, rows.clamp(min=0), first + self._steps, queries, keys
        self._slopes: Tensor | float = 1.0  # of a score function, in the block that is in hand
        self.real = (rows >= 0).expand(-1, features.group, -1)
        # Padding reads the first key of the tensor, whatever that holds, and is then set to zero.
        slots = given.slots(request, (first + self._steps) * exists)
        self.keys = (*(index * exists for index in slots), kv_head)
        self.q = given.q[self.queries].to(dtype)
        self.k, self.v = (
            cache[self.keys].to(dtype).masked_fill_(~exists[..., None], 0) for cache in given[1:3]
        )
        for values, descale in zip((self.q, self.k, self.v), given.descales, strict=True):
            if descale is not None:
                values *= descale[request, kv_head].view(-1, *[1] * (values.ndim - 1))

    def blocks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Runs of rows, each with the keys that it may see and its scores over those."""
        window, cap = self.features.window, self.features.softcap
        count, group, height, _ = self.q.shape
        step = max(1, min(MAX_ROWS, AT_ONCE // (count * group * max(1, len(self._steps)))))
        limits = torch.stack([self._own - window, self._last]).to(self.q.device)
        for rows in (slice(top, top + step) for top in range(0, height, step)):
            first = int(self._own[:, rows].min()) - window + 1 if window else 0
            keys = slice(max(0, first), max(0, int(self._last[:, rows].max()) + 1))
            before, last = limits[:, :, None, rows, None]
            hidden = self._steps[keys] > last
            if window:
                hidden |= self._steps[keys] <= before
            q = self.q[:, :, rows] * self.given.scale
            scores = einsum("ngrd,nkd->ngrk", q, self.k[:, keys])
            if cap:
                scores.div_(cap).tanh_().mul_(cap)
            if self.features.variant:
                scores, hidden = self._varied(scores, hidden, rows, keys)
            yield rows, keys, scores.masked_fill_(hidden, -torch.inf)

    def _varied(
        self, scores: Tensor, hidden: Tensor, rows: slice, keys: slice
    ) -> tuple[Tensor, Tensor]:
        """The scores and what is hidden, under the user's own functions."""
        score_mod, mask_mod, *_ = files.load(self.features.variant)
        b, q, k, *lengths = self._places
        q, k = q[:, :, rows, None], k[:, None, None, keys]
        b, queries, key_count = (each[..., None, None] for each in (b, *lengths))
        places = eager.Places(b, self.heads[..., None], q, k, queries, key_count)
        if mask_mod:
            hidden = hidden | ~eager.visible(mask_mod, places)
        if score_mod and self.features.backward:
            self._slopes = (
                eager.slopes(score_mod, scores, places).nan_to_num_().masked_fill_(hidden, 0)
            )
        return eager.changed(score_mod, scores, places) if score_mod else scores, hidden

    def log_sum(self, scores: Tensor) -> Tensor:
        lse, sinks = scores.logsumexp(-1), self.given.sinks
        return lse if sinks is None else lse.logaddexp(sinks[self.heads].to(lse))

    def forward(self) -> tuple[Tensor, Tensor]:
        """O and LSE."""
        lse = self.q.new_empty(self.q.shape[:-1])
        out = self.q.new_empty(*lse.shape, self.v.shape[-1])
        for rows, keys, scores in self.blocks():
            lse[:, :, rows] = self.log_sum(scores)
            weights = _weights(scores, lse[:, :, rows])
            out[:, :, rows] = einsum("ngrk,nkd->ngrd", weights, self.v[:, keys])
            if self.features.latent:  # as in FlashMLA, a sink is no part of its LSE
                lse[:, :, rows] = scores.logsumexp(-1)
        return out, lse

    def backward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The exact dQ, dK and dV, and the yardstick's. The units must have equal lengths."""
        given, q, k, v, cap = self.given, self.q, self.k, self.v, self.features.softcap
        assert given.lse is not None and given.d_out is not None
        out, d_out = given.out[self.queries].double(), given.d_out[self.queries].double()
        given_lse = given.lse.mT[self.queries].double() * (1 + FLOAT32_ERROR)
        d_lse = torch.zeros_like(given_lse)
        if given.d_lse is not None:
            d_lse += given.d_lse.mT[self.queries]
        given_delta = torch.linalg.vecdot(out, d_out) - d_lse
        given_delta += FLOAT32_ERROR * out.norm(dim=-1) * d_out.norm(dim=-1)
        exact, yardstick = ([torch.zeros_like(each) for each in (q, k, v)] for _ in range(2))

        def add(sums: list[Tensor], p: Tensor, ds: Tensor, rows: slice, keys: slice) -> None:
            sums[0][:, :, rows] = einsum("ngrk,nkd->ngrd", ds, k[:, keys]) * given.scale
            sums[1][:, keys] += einsum("ngrk,ngrd->nkd", ds, q[:, :, rows]) * given.scale
            sums[2][:, keys] += einsum("ngrk,ngrd->nkd", p, d_out[:, :, rows])

        def rounded(values: Tensor) -> Tensor:
            return values.to(given.q.dtype).double()

        for rows, keys, scores in self.blocks():
            slope = 1 - (scores / cap).clamp_(min=-1).square_() if cap else self._slopes
            dp = einsum("ngrd,nkd->ngrk", d_out[:, :, rows], v[:, keys])
            p = _weights(scores, self.log_sum(scores))
            delta = torch.linalg.vecdot(p, dp) - d_lse[:, :, rows]
            add(exact, p, (dp - delta[..., None]).mul_(p).mul_(slope), rows, keys)
            if cap:
                mantissa, exponent = (scores / cap).frexp()
                scores = cap * (mantissa * 2**TANH_BITS).round().ldexp(exponent - TANH_BITS)
                slope = 1 - (1 - slope) * (1 - TANH_ERROR_NEAR_ONE) ** 2
            p = _weights(scores, given_lse[:, :, rows])
            ds = dp.sub_(given_delta[:, :, rows, None]).mul_(p).mul_(slope)
            add(yardstick, rounded(p), rounded(ds), rows, keys)
        return exact, [each.to(given.q.dtype) for each in yardstick]


class ForwardTruth:
    """O and LSE of some rows. `work` has the lengths that `given` holds."""

    def __init__(self, work: Attention, given: Arguments, chance: Random) -> None:
        self._work, self._given, found = work, given, []
        for part in _parts(work, given, _forward_units(work, chance)):
            real = part.real.nonzero(as_tuple=True)
            index = [each.expand_as(part.real) for each in part.queries]
            found.append([each[real] for each in (*part.forward(), *index)])
        self._columns = [torch.cat(column) for column in zip(*found, strict=True)]
        if found and work.ragged:  # a block of errors is then the heads of neighbouring rows
            order = (self._columns[2] * work.heads + self._columns[3]).argsort()
            self._columns = [column[order] for column in self._columns]

    def errors(self) -> dict[str, Any]:
        """Some fields of `Errors`."""
        if not self._columns:
            return {}
        (truth, truth_lse, *index), lse = self._columns, self._given.lse
        out, even = self._given.out[tuple(index)], self._work.ragged
        least, large = (FP8_FLOOR, LARGE_FP8_LSE) if self._work.dtype == "fp8" else (None, 1)
        whole, worst_block = measures.error_ratios(out, truth, even, least)
        found = {"ratio": whole, "block_ratio": worst_block}
        if lse is not None:
            found["lse"] = measures.lse_error(lse.mT[tuple(index)], truth_lse, large)
        return found | {"relative": measures.error_share(out, truth, even)}


class BackwardTruth:
    """The gradients of some units. `work` has the lengths that `given` holds."""

    def __init__(self, work: Attention, given: Arguments, chance: Random) -> None:
        self._given = given
        self.parts = [
            ((part.queries, part.keys, part.keys), *part.backward())
            for part in _parts(work, given, _backward_units(work, chance))
        ]

    def errors(self) -> dict[str, Any]:
        """Some fields of `Errors`."""
        given = self._given
        errors = {
            name: measures.relative_error(
                (getattr(given, name)[index[at]], exact[at], yardstick[at])
                for index, exact, yardstick in self.parts
            )
            for at, name in enumerate(("dq", "dk", "dv"))
        }
        ratio = max(errors.values())
        if given.d_sinks is not None:
            errors["d_sinks"] = measures.sum_error(given.d_sinks, self.sink_terms(), given.q.dtype)
        return {"ratio": ratio, "outputs": errors}

    def sink_terms(self) -> Tensor:
        """What each query adds to the gradient of its head's sink, by head."""
        given, starts = self._given, self._given.query_starts
        assert given.sinks is not None and given.lse is not None and given.d_out is not None
        slope = -torch.linalg.vecdot(given.out.float(), given.d_out.float()).double().mT
        if given.d_lse is not None:
            slope += given.d_lse
        terms = (given.sinks.double()[:, None] - given.lse).exp() * slope
        rows = slice(None) if starts is None else slice(int(starts[0]), int(starts[-1]))
        return terms[..., rows].movedim(-2, 0).flatten(1)


def run_forward(work: Attention, given: Arguments, empty_lse: float) -> None:
    """Fill in O and LSE, correctly rounded. Only where that is too dear is float32 used: at huge
    scores its LSE is a few ulps off, which no kernel could make up for."""
    assert given.lse is not None
    dtype = torch.float32 if is_sampled(work) else torch.float64
    for part in _parts(work, given, _units(work), dtype):
        out, lse = part.forward()
        given.out[part.queries] = out.to(given.out)
        given.lse.mT[part.queries] = lse.float().nan_to_num(neginf=empty_lse)


def is_sampled(work: Attention) -> bool:
    limit = BACKWARD_LIMIT if work.backward else RAGGED_LIMIT if work.ragged else DENSE_LIMIT
    return work.heads * sum(q * k * n for (q, k), n in work.lengths.items()) > limit


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    """A row that sees nothing has an infinite LSE, and gets zeros."""
    return (scores - lse.nan_to_num(posinf=0, neginf=0)[..., None]).exp_()


def _first_key(features: Features, unit: Unit) -> int:
    """Pages before a window may have been freed, but a backward pass owes those keys zeros."""
    return 0 if features.backward else features.first_visible_key(unit.queries, unit.keys)


def _units(work: Attention, rows: dict[int, Tensor] | None = None) -> list[Unit]:
    """`rows` has those to work out, by request, where that is not all of them."""
    every = {queries: torch.arange(queries) for queries, _ in work.lengths}
    return [
        Unit(request, kv_head, queries, keys, (rows or {}).get(request, every[queries]))
        for request, (queries, keys) in enumerate(work.requests)
        if queries or work.backward
        for kv_head in range(work.kv_heads)
    ]


def _forward_units(work: Attention, chance: Random) -> list[Unit]:
    """All if that is cheap, and otherwise both ends and some in between."""
    if not is_sampled(work):
        return _units(work)
    if work.ragged:
        sampled = {}
        for request, rows in enumerate(range(queries) for queries, _ in work.requests):
            if len(rows) > 2 * END_ROWS + MIDDLE_ROWS:
                middle = chance.sample(rows[END_ROWS:-END_ROWS], MIDDLE_ROWS)
                sampled[request] = torch.tensor([*rows[:END_ROWS], *middle, *rows[-END_ROWS:]])
        return _units(work, sampled)
    units, block, queries = _units(work), measures.BLOCK_ROWS, work.max_queries
    count = min(len(units), max(SAMPLED_HEADS, 4 * block // queries))
    chosen = sorted({0, len(units) - 1, *chance.sample(range(len(units)), count)})
    last = max(0, queries - block)
    tops = (0, last, chance.randint(0, last), chance.randint(0, last))
    blocks = torch.cat([units[0].rows[top : top + block] for top in tops]).unique()
    return [units[index]._replace(rows=blocks) for index in chosen]


def _backward_units(work: Attention, chance: Random) -> list[Unit]:
    """All if that is cheap. Otherwise the last, one at random, the first, and more if they fit."""
    units, chosen, scores = _units(work), set[int](), 0
    if not is_sampled(work):
        return units
    every = range(len(units))
    for index in (every[-1], chance.choice(every), 0, *chance.sample(every, len(every))):
        scores += units[index].queries * units[index].keys * work.group
        if scores > BACKWARD_LIMIT and len(chosen) > 1:
            break
        chosen.add(index)
    return [units[index] for index in sorted(chosen)]


def _parts(
    features: Features, given: Arguments, units: list[Unit], dtype: torch.dtype = torch.float64
) -> Iterator[Part]:
    alike: dict[tuple[int, int], list[Unit]] = {}
    for unit in units:
        rows, keys = len(unit.rows), unit.keys - _first_key(features, unit)
        if not features.backward:
            rows, keys = 1 << (rows - 1).bit_length(), 1 << max(63, keys - 1).bit_length()
        alike.setdefault((rows, keys), []).append(unit)
    for (rows, keys), same in alike.items():
        width, height = features.head_dim, features.group * min(rows, MAX_ROWS)
        size = max(max(height, width) * max(keys, width), features.group * rows * width)
        step = max(1, AT_ONCE // size)
        for at in range(0, len(same), step):
            yield Part(features, given, same[at : at + step], dtype)
