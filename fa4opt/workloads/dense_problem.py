"""Tensors for one case of dense attention, and its truth: the formula, in float64."""

import math
import random
from typing import Any

import torch

from fa4opt.core.dtypes import FP8, SIXTEEN_BIT
from fa4opt.workloads.dense_cases import DenseCase
from fa4opt.workloads.error_measures import (
    BLOCK_ROWS,
    count_non_finite,
    error_ratios,
    error_share,
    lse_error,
)
from fa4opt.workloads.gate import Errors
from fa4opt.workloads.ragged_truth import Descales
from fa4opt.workloads.scores import (
    STAIR_STEPS,
    STAIR_WIDTHS,
    carry_rise,
    carry_stairs,
    rise,
    stairs,
)

DTYPES = {dtype.name: getattr(torch, dtype.torch) for dtype in (*SIXTEEN_BIT, FP8)}
CANARY = 1234.0
FENCE = 256  # rows on either side; no tile is larger
FULL_TRUTH_LIMIT = 2**26  # scores; past this the truth is sampled
SAMPLED_HEADS = 8


class DenseProblem:
    least_error: float | None = None  # as a share of the truth's norm, if not the output type's
    large_lse: float = 1  # from this size on, the error of LSE is taken as relative
    descales = Descales()

    def __init__(self, case: DenseCase, seed: int, device: str) -> None:
        self.case, self.shape, self.device = case, case.workload, device
        self.scale = self.shape.head_dim**-0.5
        self._fences: list[torch.Tensor] = []
        self.q, self.k, self.v, self.out = self._allocate()
        self.lse = self._allocate_lse() if self.shape.lse else None
        if case.capture:
            self._store_captured(case.capture.load())
        self.draw(seed)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.q, self.k, self.v, self.out, self.lse, self.scale

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.q, self.k, self.v]

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [self.out] if self.lse is None else [self.out, self.lse]

    def draw(self, seed: int) -> None:
        self._draw_values(torch.Generator(self.device).manual_seed(seed))
        self._sample = self._choose_sample(random.Random(seed))
        self._truth = self._work_out_truth()

    def _store_captured(self, captured: list[torch.Tensor]) -> None:
        for tensor, values in zip(self.inputs, captured, strict=True):
            tensor.copy_(values)

    def _draw_values(self, generator: torch.Generator) -> None:
        if self.case.capture:
            # Negating columns of V gives an output that nobody knows, and changes no score and no
            # rounding error.
            signs = torch.empty_like(self.v[:, :1]).bernoulli_(generator=generator)
            self.v.mul_(2 * signs - 1)
        else:
            for tensor in self.inputs:
                tensor.normal_(generator=generator)
        if self.case.values == "sunken":
            for tensor, value in zip(self.inputs, (64, -64, 1), strict=True):
                tensor.fill_(value)
        elif self.case.values == "stairs":
            self._build_stairs(generator)
        elif self.shape.rising:
            carry_rise(self.q)
            self.k[..., :2] = rise(torch.arange(self.shape.seqlen_k), self.scale).to(self.k)

    def errors(self) -> Errors:
        batch, head, rows = self._sample
        truth, truth_lse = self._truth
        sampled = self.out[batch[:, None], rows, head[:, None]]
        whole, worst_block = error_ratios(sampled, truth, least=self.least_error)
        non_finite, lse = count_non_finite(self.out), None
        if self.lse is not None:
            non_finite += int(self.lse.isnan().sum())
            lse = lse_error(
                self.lse[batch[:, None], head[:, None], rows], truth_lse, self.large_lse
            )
        return Errors(
            ratio=whole,
            block_ratio=worst_block,
            relative=error_share(sampled, truth),
            lse=lse,
            non_finite=non_finite,
            stray_writes=sum(int((fence != CANARY).sum()) for fence in self._fences),
        )

    def _allocate(self) -> list[torch.Tensor]:
        s, layout = self.shape, self.case.layout
        query, key = (s.seqlen_q, s.heads), (s.seqlen_k, s.kv_heads)
        sizes = [(s.batch, *rest, s.head_dim) for rest in (query, key)]
        sizes += [(s.batch, *rest, s.head_dim_v) for rest in (key, query)]

        typed = list(zip((s.query_dtype, s.dtype, s.dtype, s.output_dtype), sizes, strict=True))

        def new(dtype: str, *size: int) -> torch.Tensor:
            return torch.empty(size, dtype=DTYPES[dtype], device=self.device)

        if layout == "transposed":
            return [new(dtype, b, h, n, d).transpose(1, 2) for dtype, (b, n, h, d) in typed]
        if layout == "packed":
            heads = [s.heads, s.kv_heads, s.kv_heads]
            q, k, v = new(s.dtype, s.batch, s.seqlen_q, sum(heads), s.head_dim).split(heads, dim=2)
            q = new(s.query_dtype, *sizes[0]) if s.wide_queries else q
            v = v if v.shape == sizes[2] else new(s.dtype, *sizes[2])
            return [q, k, v, new(s.output_dtype, *sizes[3])]
        if layout == "far":
            room = max(math.prod(size[1:]) for size in sizes)
            stride = 2**31 + 4 * room
            length = (s.batch - 1) * stride + 4 * room
            memory = {dtype: new(dtype, length) for dtype in {s.dtype, s.output_dtype}}
            return [
                memory[dtype].as_strided((b, n, h, d), (stride, h * d, d, 1), index * room)
                for index, (dtype, (b, n, h, d)) in enumerate(typed)
            ]
        if layout == "fenced":
            *inputs, out = (
                new(dtype, b, n + 2 * FENCE, h, d).fill_(torch.nan) for dtype, (b, n, h, d) in typed
            )
            return [*(tensor[:, FENCE:-FENCE] for tensor in inputs), self._fence(out, dim=1)]
        return [new(dtype, *size) for dtype, size in typed]

    def _allocate_lse(self) -> torch.Tensor:
        s, fenced = self.shape, self.case.layout == "fenced"
        lse = torch.empty((s.batch, s.heads, s.seqlen_q + 2 * FENCE * fenced), device=self.device)
        return self._fence(lse, dim=2) if fenced else lse

    def _fence(self, padded: torch.Tensor, dim: int) -> torch.Tensor:
        inner = padded.shape[dim] - 2 * FENCE
        before, inside, after = padded.fill_(CANARY).split([FENCE, inner, FENCE], dim)
        self._fences += [before, after]
        return inside

    def _build_stairs(self, generator: torch.Generator) -> None:
        s = self.shape
        carry_stairs(self.q, generator)
        widths = torch.tensor([STAIR_WIDTHS[b % len(STAIR_WIDTHS)] for b in range(s.batch)])
        steps = torch.tensor([STAIR_STEPS[h % len(STAIR_STEPS)] for h in range(s.kv_heads)])
        column = stairs(torch.arange(s.seqlen_k), widths[:, None], steps, self.scale)
        self.k[..., 0] = column.to(self.k)

    def _choose_sample(self, chance: random.Random) -> tuple[torch.Tensor, ...]:
        """Heads and rows to check: all if that is cheap, else both ends and some in between."""
        s = self.shape
        heads: Any = range(s.batch * s.heads)
        rows: Any = range(s.seqlen_q)
        if len(heads) * s.seqlen_q * s.seqlen_k > FULL_TRUTH_LIMIT:
            count = max(SAMPLED_HEADS, 4 * BLOCK_ROWS // s.seqlen_q)
            heads = sorted({0, heads[-1], *chance.sample(heads, min(count, len(heads)))})
            last = max(0, s.seqlen_q - BLOCK_ROWS)
            starts = (0, last, chance.randint(0, last), chance.randint(0, last))
            rows = sorted({row for start in starts for row in rows[start : start + BLOCK_ROWS]})
        flat = torch.tensor(heads, device=self.device)
        return flat // s.heads, flat % s.heads, torch.tensor(rows, device=self.device)

    def _work_out_truth(self) -> tuple[torch.Tensor, torch.Tensor]:
        s = self.shape
        batches, heads, rows = self._sample
        at_once = max(1, FULL_TRUTH_LIMIT // (s.seqlen_k * max(len(rows), s.head_dim)))
        own_key = rows[:, None] + s.seqlen_k - s.seqlen_q
        behind = own_key - torch.arange(s.seqlen_k, device=self.device)
        hidden = (behind < 0) | (behind >= (s.window or s.seqlen_k))
        outs, lses = [], []
        for batch, head in zip(batches.split(at_once), heads.split(at_once), strict=True):
            kv_head = head // (s.heads // s.kv_heads)
            q = self.q[batch[:, None], rows, head[:, None]].double()
            k, v = self.k[batch, :, kv_head].double(), self.v[batch, :, kv_head].double()
            for values, descale in zip((q, k, v), self.descales, strict=True):
                if descale is not None:
                    values *= descale[batch, kv_head, None, None]
            scores = q @ k.mT * self.scale
            if s.softcap:
                scores = s.softcap * torch.tanh(scores / s.softcap)
            if s.causal:
                scores.masked_fill_(hidden, -torch.inf)
            lses.append(scores.logsumexp(-1))
            weights = scores.softmax(-1).nan_to_num_(0)  # a row with no keys gives zeros
            outs.append(weights @ v)
        return torch.cat(outs), torch.cat(lses)
