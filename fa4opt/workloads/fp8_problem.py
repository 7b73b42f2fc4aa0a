"""Tensors for one case in FP8. The truth is taken from the same rounded values, in float64."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from fa4opt.workloads import Rearrangement, fp8_values
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.dense_cases import DenseCase
from fa4opt.workloads.dense_problem import DenseProblem
from fa4opt.workloads.fp8_values import DescaleTables, Keys
from fa4opt.workloads.gate import FP8_FLOOR
from fa4opt.workloads.quantizing import quantize
from fa4opt.workloads.ragged_cases import RaggedCase
from fa4opt.workloads.ragged_problem import RaggedProblem
from fa4opt.workloads.ragged_truth import Descales

# The tensor core sums scores in 14 bits, so the error of an LSE past this size may grow with it.
LARGE_LSE = 64


class _Fp8(ABC):
    """What the dense and the ragged problem share."""

    least_error: float | None = FP8_FLOOR
    large_lse: float = LARGE_LSE

    def _allocate_descales(self, case: DenseCase | RaggedCase, device: str) -> None:
        workload: Attention = case.workload
        self._values = case.values
        self._tables = DescaleTables(
            case.descales, workload.request_count, workload.kv_heads, device
        )
        q, k, v = [None] * 3 if case.descales == "none" else self._tables.views
        self.descales = Descales(None if workload.wide_queries else q, k, v)

    @abstractmethod
    def _keys(self) -> Keys: ...

    def _draw_into(
        self, tensors: list[torch.Tensor], scale: float, generator: torch.Generator
    ) -> None:
        values = [
            torch.randn(each.shape, generator=generator, dtype=torch.bfloat16, device=each.device)
            for each in tensors
        ]
        if self._values == "sunken":
            for tensor, value in zip(tensors, (64, -64, 1), strict=True):
                tensor.fill_(value)
            self._tables.fill((1, 1, 1), None)
        elif self._values == "stairs":
            of_scores = fp8_values.build_stairs(values, self._keys(), scale, generator)
            fp8_values.store_normal(tensors, values, scaled=False)
            self._tables.fill((1, of_scores, 1), None)
        else:
            if self._values == "needles":
                fp8_values.plant_needles(values, self._keys(), scale, generator)
            q, k, v = fp8_values.store_normal(tensors, values, self._tables.kind != "none")
            sharpness = fp8_values.SHARPNESS if self._values == "sharp" else 1
            self._tables.fill((q, k * sharpness, v), generator)


class Fp8DenseProblem(_Fp8, DenseProblem):
    def __init__(self, case: DenseCase, seed: int, device: str) -> None:
        self._allocate_descales(case, device)
        super().__init__(case, seed, device)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *super().arguments, *self.descales

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [*super().inputs, self._tables.memory]

    def _store_captured(self, captured: list[torch.Tensor]) -> None:
        rows = (each.to(self.device).flatten(0, 1) for each in captured)
        *stored, descales = quantize(*rows, wide_queries=self.shape.wide_queries)
        for tensor, values in zip((self.q, self.k, self.v), stored, strict=True):
            tensor.copy_(values.view(tensor.shape))
        for table, descale in zip(self._tables.memory, descales, strict=True):
            if descale is not None:
                table.copy_(descale[:, None])

    def _draw_values(self, generator: torch.Generator) -> None:
        if self.case.capture:  # as in 16 bits, columns of V are negated
            signs = torch.empty(self.v[:, :1].shape, device=self.device)
            self.v.copy_(self.v.float() * (2 * signs.bernoulli_(generator=generator) - 1))
        else:
            self._draw_into([self.q, self.k, self.v], self.scale, generator)

    def _keys(self) -> Keys:
        length = self.shape.seqlen_k
        every = torch.arange(self.shape.batch * length, device=self.device)
        slots = every // length, every % length
        return Keys(slots, *slots, torch.full_like(every, length))


class Fp8RaggedProblem(_Fp8, RaggedProblem):
    def __init__(self, case: RaggedCase, seed: int, device: str) -> None:
        self._allocate_descales(case, device)
        super().__init__(case, seed, device)
        self.arguments = (*self.given, *self.descales)

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [*super().inputs, self._tables.memory]

    def _rearranged(self, order: list[int]) -> Rearrangement:
        plain = super()._rearranged(order)
        descales = (None if each is None else each[order] for each in self.descales)
        return plain._replace(arguments=(*plain.arguments, *descales))

    def _draw_values(self, generator: torch.Generator) -> None:
        given = self.given
        self._draw_into([given.q, given.k, given.v], given.scale, generator)

    def _keys(self) -> Keys:
        requests, positions = self._stored_keys()
        lengths = self.given.key_lengths[requests].long()
        return Keys(self.given.slots(requests, positions), requests, positions, lengths)
