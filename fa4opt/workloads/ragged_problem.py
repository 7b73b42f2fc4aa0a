"""Tensors for one case of a ragged batch."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from fa4opt.workloads import Rearrangement, scores
from fa4opt.workloads.dense_problem import CANARY, DTYPES, FENCE
from fa4opt.workloads.error_measures import count_non_finite, error_ratios, error_share, lse_error
from fa4opt.workloads.gate import Errors
from fa4opt.workloads.ragged_cases import RaggedCase
from fa4opt.workloads.ragged_truth import Arguments, Descales, work_out_truth

SPARE_ROWS = 200  # of Q and O, past the last request
SPARE_KEYS = 5  # after each request's, where keys are packed
SPARE_PAGES = 3  # in the cache and in each row of the page table. Page 0 is one of them.
SPARE_COLUMNS = 8  # after each head, in the fenced layout; twice as many in FP8, for 16 bytes
GARBAGE = (2**31 - 1, -(2**31), 2**24, -1)
SINK_RANGE = (-2, 8)  # from no effect to the weight of thousands of keys
FAR = 3 * 2**30  # elements over which the far layout spreads the cache


class RaggedProblem:
    least_error: float | None = None  # as a share of the truth's norm, if not the output type's
    large_lse: float = 1  # from this size on, the error of LSE is taken as relative
    descales = Descales()

    def __init__(self, case: RaggedCase, seed: int, device: str) -> None:
        self.case, self.batch, self.device = case, case.workload, device
        self._hostile = case.unused != "finite"
        self._guarded: list[tuple[torch.Tensor, torch.Tensor]] = []  # memory, and an output in it
        self.given = self._allocate()
        self.arguments: tuple[Any, ...] = self.given
        self._fill(seed)

    @property
    def inputs(self) -> list[torch.Tensor]:
        given = self.given
        tables = given.query_starts, given.key_starts, given.key_lengths, given.page_table
        return [given.q, given.k, given.v, *(t for t in (*tables, given.sinks) if t is not None)]

    @property
    def outputs(self) -> list[torch.Tensor]:
        out, lse, rows = self.given.out, self.given.lse, self.batch.total_queries
        return [out[:rows]] if lse is None else [out[:rows], lse[:, :rows]]

    def draw(self, seed: int) -> None:
        """A case whose mode is `redrawn` gets new lengths too, up to those that it began with."""
        if self.case.mode == "redrawn":
            chance, (first, *rest) = random.Random(seed), self.case.workload.requests

            def up_to(most: int) -> int:
                return chance.choice((0, 1, most, *(chance.randint(0, most) for _ in range(3))))

            requests = [(first[0], up_to(first[1])), *((up_to(q), up_to(k)) for q, k in rest)]
            self.batch = replace(self.batch, requests=tuple(requests))
        self._fill(seed)

    def errors(self) -> Errors:
        (out, *with_lse), truth = self.outputs, self._truth
        whole, worst_block = error_ratios(out[truth.rows], truth.out, True, self.least_error)
        return Errors(
            ratio=whole,
            block_ratio=worst_block,
            relative=error_share(out[truth.rows], truth.out, even=True),
            lse=lse_error(with_lse[0].T[truth.rows], truth.lse, self.large_lse)
            if with_lse
            else None,
            non_finite=count_non_finite(out) + sum(int(lse.isnan().sum()) for lse in with_lse),
            stray_writes=sum(
                int((memory != CANARY).sum() - (output != CANARY).sum())
                for memory, output in self._guarded
            ),
        )

    def rearrangements(self) -> Iterator[Rearrangement]:
        """Each request alone, all in reverse, and all many times over."""
        every = [index for index, (queries, _) in enumerate(self.batch.requests) if queries]
        for order in (*([index] for index in every), every[::-1], every * 8):
            yield self._rearranged(order)

    def _rearranged(self, order: list[int]) -> Rearrangement:
        def gathered(starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            bounds = starts.tolist()
            spans = [torch.arange(bounds[index], bounds[index + 1]) for index in order]
            new_starts = list(accumulate(map(len, spans), initial=0))
            return torch.cat(spans).to(self.device), self._int32(new_starts)

        given = self.given
        rows, query_starts = gathered(given.query_starts)
        expected = [given.out[rows], *([] if given.lse is None else [given.lse[:, rows]])]
        outputs = [tensor.new_full(tensor.shape, torch.nan) for tensor in expected]
        new = given._replace(
            q=given.q[rows],
            out=outputs[0],
            lse=None if given.lse is None else outputs[1],
            query_starts=query_starts,
            key_lengths=given.key_lengths[order],
        )
        if given.page_table is not None:
            new = new._replace(page_table=given.page_table[order])
        elif given.key_starts is not None:
            keys, key_starts = gathered(given.key_starts)
            new = new._replace(k=given.k[keys], v=given.v[keys], key_starts=key_starts)
        return Rearrangement(new, outputs, expected)

    def _allocate(self) -> Arguments:
        batch, count, spare = self.batch, len(self.batch.requests), int(self._hostile)
        rows = batch.total_queries + SPARE_ROWS * spare
        page_table = key_starts = lse = None
        if batch.page_size:
            pages = self._page_counts()
            slots: tuple[int, ...] = (sum(pages) + SPARE_PAGES * spare, batch.page_size)
            page_table = self._int32([0]).repeat(count, max(pages) + SPARE_PAGES * spare)
        else:
            slots = (batch.total_keys + SPARE_KEYS * count * spare,)
            key_starts = self._int32([0] * (count + 1))
        q = self._new((rows, batch.heads, batch.head_dim), batch.query_dtype)
        out = self._new((rows, batch.heads, batch.head_dim_v), batch.output_dtype)
        if batch.lse:
            fence = FENCE if self.case.layout == "fenced" else 0
            lse = torch.empty((batch.heads, rows + 2 * fence), device=self.device)
            lse = lse[:, fence : fence + rows]
        return Arguments(
            q,
            *self._new_cache((*slots, batch.kv_heads)),
            out=out,
            lse=lse,
            scale=self.case.scale * batch.head_dim**-0.5,
            query_starts=self._int32([0] * (count + 1)),
            key_starts=key_starts,
            key_lengths=self._int32([0] * count),
            page_table=page_table,
            sinks=torch.empty(batch.heads, device=self.device) if batch.sinks else None,
        )

    def _new(self, size: tuple[int, ...], dtype: str) -> torch.Tensor:
        def empty(*size: int) -> torch.Tensor:
            return torch.empty(size, dtype=DTYPES[dtype], device=self.device)

        if self.case.layout == "transposed":
            return empty(*size[:-3], size[-2], size[-3], size[-1]).transpose(-2, -3)
        if self.case.layout == "fenced":
            fence = FENCE if len(size) == 3 else 1
            columns = size[-1] + SPARE_COLUMNS * 2 // DTYPES[dtype].itemsize
            padded = empty(size[0] + 2 * fence, *size[1:-1], columns)
            return padded.fill_(torch.nan)[fence:-fence, ..., : size[-1]]
        if self.case.layout == "far" and size[-1] == self.batch.head_dim + self.batch.head_dim_v:
            stride = max(FAR // size[0] // 64 * 64, math.prod(size[1:]))
            return empty(size[0], stride)[:, : math.prod(size[1:])].unflatten(1, size[1:])
        return empty(*size)

    def _new_cache(self, size: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        of_k, of_v, dtype = self.batch.head_dim, self.batch.head_dim_v, self.batch.dtype
        if self.case.layout in ("interleaved", "far"):
            both = self._new((*size, of_k + of_v), dtype)
            return both[..., :of_k], both[..., of_k:]
        return self._new((*size, of_k), dtype), self._new((*size, of_v), dtype)

    def _fill(self, seed: int) -> None:
        given, generator = self.given, torch.Generator(self.device).manual_seed(seed)
        self._lay_out(seed)
        self._draw_values(generator)
        if given.sinks is not None:
            order = torch.randperm(self.batch.heads, generator=generator, device=self.device)
            given.sinks.copy_(torch.linspace(*SINK_RANGE, len(order), device=self.device)[order])
        if self._hostile:
            self._spoil_unused()
        self._truth = work_out_truth(self.batch, given, self.descales, random.Random(seed))

    def _draw_values(self, generator: torch.Generator) -> None:
        given = self.given
        for tensor in (given.q, given.k, given.v):
            tensor.normal_(generator=generator)
        if self.case.values == "sunken":
            for tensor, value in ((given.q, 64), (given.k, -64), (given.v, 1)):
                tensor.fill_(value)
        elif self.case.values == "stairs":
            self._build_stairs(generator)
        elif self.batch.rising:
            requests, positions = self._stored_keys()
            scores.carry_rise(given.q)
            columns = scores.rise(positions, given.scale).to(given.k)
            given.k[..., :2][given.slots(requests, positions)] = columns

    def _lay_out(self, seed: int) -> None:
        given, (queries, keys) = self.given, zip(*self.batch.requests, strict=True)
        given.query_starts.copy_(self._int32(list(accumulate(queries, initial=0))))
        given.key_lengths.copy_(self._int32(keys))
        if given.key_starts is not None:
            rooms = (length + SPARE_KEYS * self._hostile for length in keys)
            given.key_starts.copy_(self._int32(list(accumulate(rooms, initial=0))))
        if given.page_table is not None:
            given.page_table.copy_(self._scatter_pages(given.page_table.shape[1], seed))

    def _scatter_pages(self, width: int, seed: int) -> torch.Tensor:
        """The page table. Under a window, hostile cases free the pages that no query sees."""
        first, counts = int(self._hostile), self._page_counts()
        free = torch.randperm(
            len(self.given.k) - first, generator=torch.Generator().manual_seed(seed)
        )
        columns = torch.arange(width)
        freed = torch.tensor(self._first_stored()) // self.batch.page_size
        held = (columns >= freed[:, None]) & (columns < torch.tensor(counts)[:, None])
        table = torch.zeros(held.shape, dtype=torch.int64)
        if self.case.unused == "garbage":
            table += torch.tensor(GARBAGE)[columns % len(GARBAGE)]
        table[held] = free[: int(held.sum())] + first
        if self.case.shared_pages:
            for second in range(1, len(counts), 2):
                whole = columns < min(counts[second - 1 : second + 1]) - 1
                common = whole & held[second - 1] & held[second]
                table[second, common] = table[second - 1, common]
        return table

    def _build_stairs(self, generator: torch.Generator) -> None:
        given, (requests, positions) = self.given, self._stored_keys()
        widths, steps = self._int32(scores.STAIR_WIDTHS), self._int32(scores.STAIR_STEPS)
        heads = torch.arange(self.batch.kv_heads, device=self.device)
        steps = steps[(requests[:, None] * len(heads) + heads) % len(steps)]
        scores.carry_stairs(given.q, generator)
        column = scores.stairs(positions, widths[requests % len(widths)], steps, given.scale)
        given.k[..., 0][given.slots(requests, positions)] = column.to(given.k)

    def _spoil_unused(self) -> None:
        given = self.given
        unused = torch.ones(given.k.shape[:-2], dtype=torch.bool, device=self.device)
        unused[given.slots(*self._stored_keys())] = False
        for cache in (given.k, given.v):
            cache.view(torch.int8).masked_fill_(unused[..., None, None], -1)  # NaN in every type
        given.q[self.batch.total_queries :] = torch.nan
        self._guarded = [
            (output.new_empty(0).set_(output.untyped_storage()).fill_(CANARY), output)
            for output in self.outputs
        ]

    def _stored_keys(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The request and the position of every key that the cache holds."""
        ends = self.given.key_lengths.long()
        counts = ends - self._int32(self._first_stored())
        requests = torch.repeat_interleave(counts)
        index = torch.arange(len(requests), device=self.device)
        return requests, index + (ends - counts.cumsum(0))[requests]

    def _first_stored(self) -> list[int]:
        batch, size = self.batch, self.batch.page_size
        if not (size and self._hostile):
            return [0] * len(batch.requests)
        firsts = (batch.first_visible_key(*each) - self.case.kept_keys for each in batch.requests)
        return [max(0, first) // size * size for first in firsts]

    def _page_counts(self) -> list[int]:
        return [-(-keys // self.batch.page_size) for _, keys in self.batch.requests]

    def _int32(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
