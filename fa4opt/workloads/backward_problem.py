"""Tensors for one case of a backward pass, dense or packed."""

import math
import random
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fa4opt.core.errors import BadInput
from fa4opt.workloads import scores
from fa4opt.workloads.backward_cases import BackwardCase
from fa4opt.workloads.backward_truth import (
    Arguments,
    is_sampled,
    run_forward,
    sink_terms,
    work_out_truth,
)
from fa4opt.workloads.dense_problem import CANARY, DTYPES, FENCE
from fa4opt.workloads.error_measures import count_non_finite, relative_error, sum_error
from fa4opt.workloads.gate import Errors
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.ragged_problem import SINK_RANGE, SPARE_COLUMNS, SPARE_ROWS

FAR = 2**31 + 2**27  # elements between the first and the last index of the far layout's first axis
DENSE_ARGUMENTS = Arguments._fields.index("query_starts")


class BackwardProblem:
    def __init__(self, case: BackwardCase, seed: int, device: str) -> None:
        self.case, self.work, self.device = case, case.workload, device
        if self.work.page_size or self.work.dtype not in DTYPES:
            raise BadInput("a backward pass takes 16-bit tensors without pages")
        self._packed, self._fenced = isinstance(self.work, Batch), case.layout == "fenced"
        self.given = self._allocate()
        self._fill(seed)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.given if self._packed else self.given[:DENSE_ARGUMENTS]

    @property
    def inputs(self) -> list[Tensor]:
        given = self.given
        tensors = (*given[:7], given.sinks, given.query_starts, given.key_starts)
        return [each for each in tensors if each is not None]

    @property
    def outputs(self) -> list[Tensor]:
        given, (queries, keys) = self.given, self._rows
        rows = zip((given.dq, given.dk, given.dv), (queries, keys, keys), strict=True)
        gradients = [each[..., :count, :, :] for each, count in rows]
        return gradients if given.d_sinks is None else [*gradients, given.d_sinks]

    def draw(self, seed: int) -> None:
        """A case whose mode is `redrawn` gets new lengths too, up to those that it began with."""
        if self.case.mode == "redrawn" and isinstance(self.case.workload, Batch):
            chance = random.Random(seed)

            def up_to(most: int) -> int:
                return chance.choice((0, 1, most, *(chance.randint(0, most) for _ in range(3))))

            requests = tuple((up_to(q), up_to(k)) for q, k in self.case.workload.requests)
            self.work = replace(self.case.workload, requests=requests)
        elif is_sampled(self.work) or self.case.capture:
            # The forward pass is the dear part, and a new dO alone changes every gradient.
            self._draw_gradients(torch.Generator(self.device).manual_seed(seed))
            self._truths = work_out_truth(self.work, self.given, random.Random(seed))
            return
        self._fill(seed)

    def errors(self) -> Errors:
        given, errors = self.given, {}
        for index, name in enumerate(("dq", "dk", "dv")):
            result = getattr(given, name)
            errors[name] = relative_error(
                (
                    result[truth.part.keys if index else truth.part.queries],
                    truth.exact[index],
                    truth.yardstick[index],
                )
                for truth in self._truths
            )
        ratio = max(errors.values())
        if given.d_sinks is not None:
            terms = sink_terms(given, self._rows[0])
            errors["d_sinks"] = sum_error(given.d_sinks, terms, given.q.dtype)
        return Errors(
            ratio=ratio,
            outputs=errors,
            non_finite=sum(map(count_non_finite, self.outputs)),
            stray_writes=sum(
                int((_storage(output) != CANARY).sum() - (output != CANARY).sum())
                for output in self.outputs
                if self._fenced
            ),
        )

    @property
    def _rows(self) -> tuple[int, int]:
        """Of Q and of K, leaving out those of a packed tensor that belong to no request."""
        work = self.work
        if self._packed:
            return work.total_queries, work.total_keys
        return work.max_queries, work.max_keys

    def _allocate(self) -> Arguments:
        work, case = self.work, self.case
        batch = () if self._packed else (work.request_count,)
        spare = SPARE_ROWS if self._packed and self._fenced else 0
        queries, keys = (count + spare for count in self._rows)
        sizes = [
            (*batch, queries, work.heads, work.head_dim),
            (*batch, keys, work.kv_heads, work.head_dim),
            (*batch, keys, work.kv_heads, work.head_dim_v),
        ]
        of_out = (*batch, queries, work.heads, work.head_dim_v)
        q, k, v, dq, dk, dv, out, d_out = self._lay_out([*sizes, *sizes, of_out, of_out])

        def floats(*size: int) -> Tensor:
            fence = FENCE * self._fenced
            memory = torch.full((math.prod(size) + 2 * fence,), torch.nan, device=self.device)
            return memory[fence : len(memory) - fence].view(size)

        def starts() -> Tensor | None:
            count = work.request_count + 1
            return q.new_zeros(count, dtype=torch.int32) if self._packed else None

        return Arguments(
            *(q, k, v, out),
            lse=floats(*batch, work.heads, queries),
            d_out=d_out,
            d_lse=floats(*batch, work.heads, queries) if case.d_lse or work.lse else None,
            dq=dq,
            dk=dk,
            dv=dv,
            scale=case.scale * work.head_dim**-0.5,
            sinks=floats(work.heads) if work.sinks else None,
            d_sinks=floats(work.heads) if work.sinks else None,
            query_starts=starts(),
            key_starts=starts(),
        )

    def _lay_out(self, sizes: list[tuple[int, ...]]) -> list[Tensor]:
        def new(*size: int) -> Tensor:
            return torch.empty(size, dtype=DTYPES[self.work.dtype], device=self.device)

        def side_by_side(sizes: list[tuple[int, ...]]) -> list[Tensor]:
            widths = [heads * size for *_, heads, size in sizes]
            parts = new(*sizes[0][:-2], sum(widths)).split(widths, -1)
            return [part.unflatten(-1, size[-2:]) for part, size in zip(parts, sizes, strict=True)]

        if self.case.layout == "transposed":
            return [new(*batch, h, n, d).transpose(-2, -3) for *batch, n, h, d in sizes]
        if self.case.layout == "packed":
            return [each for at in (0, 3, 6) for each in side_by_side(sizes[at : at + 3])]
        if self.case.layout == "far":
            count, room = sizes[0][0], max(math.prod(size[1:]) for size in sizes)
            stride = FAR // (count - 1) // 64 * 64
            memory = new((count - 1) * stride + len(sizes) * room)
            return [
                memory.as_strided(size, (stride, *new(*size[1:]).stride()), index * room)
                for index, size in enumerate(sizes)
            ]
        if self._fenced:
            padded = (new(*batch, n + 2 * FENCE, h, d + SPARE_COLUMNS) for *batch, n, h, d in sizes)
            return [each.fill_(torch.nan)[..., FENCE:-FENCE, :, :-SPARE_COLUMNS] for each in padded]
        return [new(*size) for size in sizes]

    def _fill(self, seed: int) -> None:
        given, generator = self.given, torch.Generator(self.device).manual_seed(seed)
        if isinstance(self.work, Batch):
            for starts, lengths in zip(
                given[-2:], zip(*self.work.requests, strict=True), strict=True
            ):
                assert isinstance(starts, Tensor)
                starts.copy_(torch.tensor(list(accumulate(lengths, initial=0))))
        self._draw_operands(generator)
        if given.sinks is not None:
            order = torch.randperm(self.work.heads, generator=generator, device=self.device)
            given.sinks.copy_(torch.linspace(*SINK_RANGE, len(order), device=self.device)[order])
        self._draw_gradients(generator)
        run_forward(self.work, given, self.case.empty_lse)
        if self._fenced:
            for output in (given.dq, given.dk, given.dv, *self.outputs[3:]):
                _storage(output).fill_(CANARY)
        self._truths = work_out_truth(self.work, given, random.Random(seed))

    def _draw_operands(self, generator: torch.Generator) -> None:
        """Rows that belong to no request keep the NaN that they were made with."""
        given, (queries, keys) = self.given, self._rows
        q, k, v = given.q[..., :queries, :, :], given.k[..., :keys, :, :], given.v[..., :keys, :, :]
        if self.case.capture:
            for tensor, captured in zip((q, k, v), self.case.capture.load(), strict=True):
                tensor.copy_(captured)
            return
        for tensor in (q, k, v):
            tensor.normal_(generator=generator)
        if self.case.values == "sunken":
            for tensor, value in ((q, 64), (k, -64), (v, 1)):
                tensor.fill_(value)
        elif self.case.values == "stairs":
            scores.carry_stairs(q, generator)
            steps = torch.tensor(scores.STAIR_STEPS).repeat(k.shape[-2])[: k.shape[-2]]
            width = torch.tensor(scores.STAIR_WIDTHS[-1])
            k[..., 0] = scores.stairs(self._positions(), width, steps, given.scale).to(k)
        elif self.work.rising:
            scores.carry_rise(q)
            k[..., :2] = scores.rise(self._positions(), given.scale).to(k)

    def _positions(self) -> Tensor:
        """Of each row of K in its request."""
        if isinstance(self.work, Batch):
            return torch.cat([torch.arange(keys) for _, keys in self.work.requests])
        return torch.arange(self.work.max_keys)

    def _draw_gradients(self, generator: torch.Generator) -> None:
        given, queries = self.given, self._rows[0]
        given.d_out[..., :queries, :, :].normal_(generator=generator)
        if given.d_lse is not None:
            # As large as dP, so that it is a large part of dS.
            given.d_lse[..., :queries].normal_(0, self.work.head_dim_v**0.5, generator=generator)


def _storage(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())
