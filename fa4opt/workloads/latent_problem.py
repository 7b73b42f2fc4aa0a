"""The tensors of one case of latent attention.

Its truth is that of ordinary attention with one KV head, whose V is the latent part of K. With
chosen keys, each query is a request of its own there, and its keys are pages of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from fa4opt.workloads import arguments, truth
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.features import LATENT_CHANNELS, Features
from fa4opt.workloads.latent_rows import parts_of, read_scaled
from fa4opt.workloads.latent_values import LatentOperands
from fa4opt.workloads.layouts import allocate
from fa4opt.workloads.problem import CANARY, GARBAGE, AttentionProblem, _storage
from fa4opt.workloads.requests import Request

SAMPLED_QUERIES = 300  # with chosen keys, where each has a gather of its own
AT_ONCE = 2**26  # pairs of a query and a key to choose among
EXTRA_PAGE_SIZE = 6


class _List(NamedTuple):
    """Each query's chosen keys in one cache."""

    cache: Tensor
    keys: Tensor
    counts: Tensor | None

    @property
    def size(self) -> int:
        return self.cache.shape[:2].numel()

    def counted(self) -> Tensor:
        """A mask of the keys that count."""
        valid = (self.keys >= 0) & (self.keys < self.size)
        if self.counts is None:
            return valid
        return valid & (torch.arange(valid.shape[1], device=valid.device) < self.counts[:, None])


def _lists(given: Any) -> list[_List]:
    both = (given.k, given.chosen_keys, given.chosen_counts)
    return [
        _List(*each)
        for each in (both, (given.extra_k, given.extra_keys, given.extra_counts))
        if each[1] is not None
    ]


@dataclass(frozen=True)
class _Cache:
    """The real values of a cache, as the truth indexes them. A second cache follows the first."""

    features: Features
    given: Any
    channels: slice

    @property
    def shape(self) -> tuple[int, int]:
        return 0, 1 if self.features.top_k else self.features.page_size

    def __getitem__(self, index: tuple[Tensor, ...]) -> Tensor:
        given = self.given
        if not self.features.top_k:
            rows = self._read(given.k, index)
        else:
            slots, rows = index[0], None
            for each in _lists(given):
                own, size = slots.clamp(0, each.size - 1), each.cache.shape[1]
                found = self._read(each.cache, (own // size, own % size, index[2]))
                rows = found if rows is None else found.where(slots[..., None] >= 0, rows)
                slots = slots - each.size
        assert rows is not None
        return rows[..., self.channels] * (1 if given.k_descale is None else given.k_descale)

    def _read(self, cache: Tensor, index: tuple[Tensor, ...]) -> Tensor:
        if self.features.row_scales:
            return read_scaled(cache, index)
        parts = (each[index].double() for each in (self.given.v, cache) if each is not None)
        return torch.cat([*parts], -1)


class LatentProblem(AttentionProblem):
    def __init__(self, case: Any, seed: int, device: str) -> None:
        self.case: Any = case
        self.device, self.work = device, case.workload
        self._operands: Any = LatentOperands(case, self._allocate(), self._stored_keys)
        self.given = given = self._operands.given
        self._names, self._written = arguments.LATENT, ["out", "lse"][: 1 + self.work.lse]
        tensors = (getattr(given, name) for name in self._names if name not in self._written)
        self.inputs = [each for each in tensors if torch.is_tensor(each)]
        self.arguments = self.ordered(given)
        self._guarded = case.layout == "fenced" or any(case.padding)
        self._fill(self.work.requests, seed)

    def _allocate(self) -> Arguments:
        given, work = allocate(self.case, self.device), self.work
        changed: dict[str, Any] = {"v": None}
        if self.case.apart:
            q, k = given.q[..., LATENT_CHANNELS:], given.k[..., LATENT_CHANNELS:]
            changed = {"q": q, "k": k, "qv": torch.empty_like(given.q[..., :LATENT_CHANNELS])}
        if work.page_scales and not given.k[0].is_contiguous():  # only pages may lie apart
            changed["k"] = given.k.new_empty(len(given.k), 2, *given.k.shape[1:])[:, 1]
        if work.extra_keys:
            pages = work.request_count * work.extra_keys // EXTRA_PAGE_SIZE + 2
            changed["extra_k"] = given.k.new_empty(pages, EXTRA_PAGE_SIZE, *given.k.shape[2:])
        for name, width in (("chosen", work.top_k), ("extra", work.extra_keys)):
            if width:
                changed[f"{name}_keys"] = self._int32([0]).new_empty(len(given.q), width)
            if width and self.case.counted:
                changed[f"{name}_counts"] = self._int32([0] * len(given.q))
        return given._replace(**changed)

    def _fill(self, requests: Sequence[Request], seed: int) -> None:
        given, generator = self.given, Generator(self.device).manual_seed(seed)
        if self.work.top_k:  # every row of Q is then a query
            planned = self.case.workload.requests
            requests = [(mine[0], drawn[1]) for mine, drawn in zip(planned, requests, strict=True)]
        self._place(requests, seed)
        self._operands.draw(generator)
        given.draw_parameters(generator)
        if self.work.top_k:
            self._choose(generator)
        if self.case.unused != "finite":
            self._spoil()
        for name in self._written if self._guarded else ():
            _storage(getattr(given, name)).fill_(CANARY)
        if not self.case.timed_only:
            self.truth = truth.ForwardTruth(*self._as_ordinary(Random(seed)), Random(seed))

    def _choose(self, generator: Generator) -> None:
        """Each query gets some of the keys that it sees, in no order, and -1 if they run out."""
        given: Any = self.given
        work = self.work
        chosen, longest = given.chosen_keys.fill_(-1), max(1, work.max_keys)
        queries, keys = (self._int32(each).long() for each in zip(*work.requests, strict=True))
        requests = torch.repeat_interleave(queries)
        rows = torch.arange(len(chosen), device=self.device)
        seen = keys[requests] - work.causal * (queries.cumsum(0)[requests] - 1 - rows)
        for part in rows.split(max(1, AT_ONCE // longest)):
            ranks = torch.rand(len(part), longest, generator=generator, device=self.device)
            ranks.masked_fill_(torch.arange(longest, device=self.device) >= seen[part, None], -1)
            ranks, positions = ranks.topk(min(work.top_k, longest))
            pages, places = given.slots(requests[part, None], positions * (ranks >= 0))
            slots = (pages * work.page_size + places).masked_fill_(ranks < 0, -1)
            chosen[part, : slots.shape[1]] = slots.int()
        if width := work.extra_keys:
            places = (rows[:, None] + torch.arange(width, device=self.device)) % width
            given.extra_keys.copy_(requests[:, None] * width + places + 1)
        for each in _lists(given):
            if self.case.awkward:
                self._disturb(each.keys, each.size, generator)
            if each.counts is not None:
                each.counts.random_(each.keys.shape[1] + 9, generator=generator)[0] = 0

    def _disturb(self, chosen: Tensor, size: int, generator: Generator) -> None:
        half = chosen.shape[1] // 2
        chosen[0::6, -half:] = chosen[0::6, :half]
        chosen[1::6] = -1
        chosen[2::6, :half] = -1
        chosen[3::6, 1:] = chosen[3::6, :1]
        holes = torch.rand(chosen.shape, generator=generator, device=self.device) < 0.2
        outside = self._int32([size, *GARBAGE[:2], -1]).repeat(chosen.shape[1])[: chosen.shape[1]]
        chosen.copy_(torch.where(holes, outside, chosen))

    def _spoil(self) -> None:
        """All bits set are NaN in any type."""
        given = self.given
        used = [(each.cache, each.keys[each.counted()].long()) for each in _lists(given)]
        if not used:
            pages, rows = self._stored_keys().slots
            used = [(given.k, pages * self.work.page_size + rows)]
        spoiled = [(given.q, self._padding("q")), (given.qv, self._padding("q"))]
        for cache, slots in used:
            unused = torch.ones((*cache.shape[:2], 1, 1), dtype=torch.bool, device=self.device)
            unused.view(-1)[slots] = False
            spoiled += [(each, unused) for each in (*parts_of(cache), given.v)]
        for tensor, mask in spoiled:
            if tensor is not None:
                tensor.view(torch.int8).masked_fill_(mask, -1)

    def _as_ordinary(self, chance: Random) -> tuple[Any, Arguments]:
        given: Any = self.given
        work = self.work
        q = torch.cat([each.float() for each in (given.qv, given.q) if each is not None], -1)
        k, v = (_Cache(work, given, part) for part in (slice(None), slice(LATENT_CHANNELS)))
        scale = given.scale * (1 if given.q_descale is None else float(given.q_descale))
        view = given._replace(q=q, k=k, v=v, scale=scale, q_descale=None, k_descale=None)
        if not work.top_k:
            return work, view
        lists, rows = _lists(given), range(len(q))
        counted = torch.cat([each.counted() for each in lists], 1)
        keys = torch.cat([each.keys + at * lists[0].size for at, each in enumerate(lists)], 1)
        table = (keys * counted).gather(1, (~counted).byte().argsort(stable=True))
        sampled = {0, rows[-1], *chance.sample(rows, min(len(rows), SAMPLED_QUERIES))}
        requests = [(int(row in sampled), keys) for row, keys in enumerate(counted.sum(1).tolist())]
        alone = work.with_requests(requests, causal=False)
        return alone, view._replace(query_starts=self._int32(rows), page_table=table)
