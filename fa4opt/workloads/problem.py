"""The tensors of one case of attention, in either pass, and how far its outputs are off."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from random import Random
from typing import Any

import torch
from torch import Generator, Tensor

from fa4opt.core.errors import BadInput
from fa4opt.variants.files import captured_on
from fa4opt.workloads import arguments, truth
from fa4opt.workloads.error_measures import count_non_finite
from fa4opt.workloads.gate import Errors
from fa4opt.workloads.interfaces import Rearrangement
from fa4opt.workloads.layouts import allocate, key_padding
from fa4opt.workloads.requests import Request
from fa4opt.workloads.setups import Setup
from fa4opt.workloads.values import Keys, Operands

CANARY = 1234.0
GARBAGE = (2**31 - 1, -(2**31), 2**24, -1)
CHUNK_SIZES = (1, 3, 16, 17, 100)  # queries
SAMPLED_CHUNKS = 10  # of each size in each request, beside its first and its last

_BY_QUERY, _BY_KEY = ("q", "out", "d_out", "dq"), ("dk", "dv")
_STATISTICS = ("lse", "d_lse")  # their last axis is the row


class AttentionProblem:
    def __init__(self, case: Setup, seed: int, device: str) -> None:
        self.case, self.device = case, device
        self.work = work = case.workload  # with the lengths that the tensors now hold
        if work.backward and (work.page_size or work.dtype == "fp8"):
            raise BadInput("a backward pass takes 16-bit tensors without pages")
        allocated = allocate(case, device)
        if work.variant:
            allocated = allocated._replace(captured=captured_on(work.variant, device))
        self._operands = Operands(case, allocated, self._stored_keys)
        self.given = given = self._operands.given
        self._names: tuple[str, ...] = arguments.RAGGED if work.ragged else arguments.DENSE
        if work.backward:
            self._names = arguments.PACKED_BACKWARD if work.ragged else arguments.DENSE_BACKWARD
        tensors = [name for name in self._names if torch.is_tensor(getattr(given, name))]
        self._written = [each.name for each in arguments.outputs_of(work) if each.name in tensors]
        self.inputs = [getattr(given, name) for name in tensors if name not in self._written]
        if self._operands.descales is not None:
            self._names += arguments.DESCALES
            self.inputs.append(self._operands.descales)
        if case.clear_padding:
            self._names = arguments.CLEARING
        self._names += ("captured",) if work.variant else ()
        self.arguments = self.ordered(given)
        self._guarded = case.layout == "fenced" or any(case.padding)
        self._fill(work.requests, seed)

    def ordered(self, given: arguments.Arguments) -> tuple[Any, ...]:
        """As this case's kernel takes them."""
        return tuple(getattr(given, name) for name in self._names)

    @property
    def outputs(self) -> list[Tensor]:
        return [part for name in self._written for part in self._to_write(name)]

    def draw(self, seed: int) -> None:
        """A case whose mode is `redrawn` gets new lengths too, up to those that it began with."""
        requests, chance = self.case.workload.requests, Random(seed)

        def up_to(most: int) -> int:
            return chance.choice((0, 1, most, *(chance.randint(0, most) for _ in range(3))))

        if self.case.mode == "redrawn" and self.work.ragged:
            self._fill([(up_to(queries), up_to(keys)) for queries, keys in requests], seed)
        elif self.work.backward and (truth.is_sampled(self.work) or self.case.capture):
            # The forward pass is the dear part, and a new dO alone changes every gradient.
            self._draw_gradients(Generator(self.device).manual_seed(seed))
            self._finish(seed)
        else:
            self._fill(requests, seed)

    def errors(self) -> Errors:
        wrong = stray = 0
        for name in self._written:
            tensor, parts = getattr(self.given, name), self._to_write(name)
            for part in parts:  # a row that sees nothing has an infinite LSE
                wrong += int(part.isnan().sum()) if name == "lse" else count_non_finite(part)
            if self.case.clear_padding:
                cleared = -torch.inf if name == "lse" else 0
                wrong += int(((tensor != cleared) & self._padding(name)).sum())
            if self._guarded:
                inside = sum(int((part != CANARY).sum()) for part in parts)
                stray += int((_storage(tensor) != CANARY).sum()) - inside
        return Errors(**self.truth.errors(), non_finite=wrong, stray_writes=stray)

    def rearrangements(self) -> Iterator[Rearrangement]:
        """Each request alone, all in reverse, and all many times over. Under a causal mask, also
        some of each request's rows as a server decodes them or prefills them in chunks."""
        whole = [(index, range(q)) for index, (q, _) in enumerate(self.work.requests) if q]
        yield from map(self._rearranged, [*([each] for each in whole), whole[::-1], whole * 8])
        chance = Random(0)
        for size in CHUNK_SIZES if self.work.causal else ():
            chunks = []
            for index, rows in (each for each in whole if len(each[1]) > size):
                tops = rows[::size]
                chosen = {0, tops[-1], *chance.sample(tops, min(len(tops), SAMPLED_CHUNKS))}
                chunks += [(index, rows[top : top + size]) for top in sorted(chosen)]
            if chunks:
                yield self._rearranged(chunks)

    def _rearranged(self, chunks: list[tuple[int, range]]) -> Rearrangement:
        """Each chunk, which is some rows of a request, becomes a request over the keys so far."""

        def gathered(spans: list[range]) -> tuple[Tensor, Tensor]:
            rows = torch.cat([torch.arange(span.start, span.stop) for span in spans])
            return rows.to(self.device), self._int32([*accumulate(map(len, spans), initial=0)])

        given, requests, order = self.given, self.work.requests, [index for index, _ in chunks]
        rows, starts = gathered([self._spans[i][part.start : part.stop] for i, part in chunks])
        lengths = [max(0, requests[i][1] - requests[i][0] + part.stop) for i, part in chunks]
        expected = {"out": given.out[rows]}
        if given.lse is not None:
            expected["lse"] = given.lse[:, rows]
        outputs = {name: each.new_full(each.shape, torch.nan) for name, each in expected.items()}
        new: dict[str, Any] = outputs | {"q": given.q[rows], "query_starts": starts}
        new["key_lengths"] = self._int32(lengths)
        for name in ("page_table", *arguments.DESCALES):
            if (table := getattr(given, name)) is not None:
                new[name] = table[order]
        if given.key_starts is not None:
            keys, new["key_starts"] = gathered([self._key_spans[index] for index in order])
            new |= {"k": given.k[keys], "v": given.v[keys]}
        call = self.ordered(given._replace(**new))
        return Rearrangement(call, [*outputs.values()], [*expected.values()])

    def _fill(self, requests: Sequence[Request], seed: int) -> None:
        generator = Generator(self.device).manual_seed(seed)
        if self.work.ragged:
            self._place(requests, seed)
        self._operands.draw(generator)
        self.given.draw_parameters(generator)
        if self.work.backward:
            assert self.given.lse is not None
            self.given.out.zero_(), self.given.lse.zero_()  # for the rows of no request
            truth.run_forward(self.work, self.given, self.case.empty_lse)
            self._draw_gradients(generator)
        self._finish(seed)

    def _draw_gradients(self, generator: Generator) -> None:
        assert self.given.d_out is not None
        self.given.d_out.normal_(generator=generator)
        if self.given.d_lse is not None:  # as large as dP, so that it is a large part of dS
            self.given.d_lse.normal_(0, self.work.head_dim_v**0.5, generator=generator)

    def _finish(self, seed: int) -> None:
        """Spoil what no request uses, guard the outputs, and work out the truth."""
        if self.case.timed_only:
            return
        given = self.given
        if self.case.unused != "finite":
            unused = torch.ones(given.k.shape[:-2], dtype=torch.bool, device=self.device)
            unused[self._stored_keys().slots] = False
            for cache in (given.k, given.v):
                cache.view(torch.int8).masked_fill_(unused[..., None, None], -1)  # NaN in any type
            given.q.view(torch.int8).masked_fill_(self._padding("q"), -1)
            for name in ("out", "d_out", *_STATISTICS):
                if (tensor := getattr(given, name)) is not None:
                    tensor.masked_fill_(self._padding(name), torch.nan)
        for name in self._written if self._guarded else ():
            _storage(getattr(given, name)).fill_(CANARY)
        kind = truth.BackwardTruth if self.work.backward else truth.ForwardTruth
        self.truth = kind(self.work, given, Random(seed))

    def _place(self, requests: Sequence[Request], seed: int) -> None:
        """Fill in the starts, the lengths and the page table."""
        case, given, (queries, keys) = self.case, self.given, zip(*requests, strict=True)
        starts = [*accumulate(queries, initial=case.padding[0])]
        for index, start in case.starts:
            starts[index] = start
        before, between, _ = key_padding(case)
        key_starts = [*accumulate((length + between for length in keys), initial=before)]
        self._spans = [range(a, min(b, len(given.q)) if a >= 0 else a) for a, b in pairwise(starts)]
        self._key_spans = [range(*bounds) for bounds in pairwise(key_starts)]
        # A spare request keeps a stale length, and has no keys.
        spare = [bool(count and not span) for count, span in zip(queries, self._spans, strict=True)]
        live = zip(map(len, self._spans), keys, spare, strict=True)
        self.work = case.workload.with_requests([(q, 0 if idle else k) for q, k, idle in live])
        tables = {"query_starts": starts, "key_starts": key_starts, "key_lengths": keys}
        for name, values in tables.items():
            if (table := getattr(given, name)) is not None:
                table.copy_(self._int32(values))
        if given.page_table is not None:
            table = self._scatter_pages(given.page_table.shape[1], seed)
            given.page_table.copy_(table.masked_fill_(torch.tensor(spare)[:, None], -1))

    def _scatter_pages(self, width: int, seed: int) -> Tensor:
        size, first = self.work.page_size, int(self.case.unused != "finite")
        counts = [-(-keys // size) for _, keys in self.work.requests]
        free = torch.randperm(len(self.given.k) - first, generator=Generator().manual_seed(seed))
        columns, freed = torch.arange(width), torch.tensor(self._first_stored()) // size
        held = (columns >= freed[:, None]) & (columns < torch.tensor(counts)[:, None])
        table = torch.zeros(held.shape, dtype=torch.int64)
        if self.case.unused == "garbage":
            table += torch.tensor(GARBAGE)[columns % len(GARBAGE)]
        table[held] = free[: int(held.sum())] + first
        for second in range(1, len(counts), 2) if self.case.shared_pages else ():
            whole = columns < min(counts[second - 1 : second + 1]) - 1
            common = whole & held[second - 1] & held[second]
            table[second, common] = table[second - 1, common]
        return table

    def _first_stored(self) -> list[int]:
        """By request. Under a window, hostile cases free the pages that no query sees."""
        work, size = self.work, self.work.page_size
        if not size or self.case.unused == "finite":
            return [0] * work.request_count
        firsts = (work.first_visible_key(*each) - self.case.kept_keys for each in work.requests)
        return [max(0, first) // size * size for first in firsts]

    def _stored_keys(self) -> Keys:
        ends = self._int32([keys for _, keys in self.work.requests]).long()
        counts = ends - self._int32(self._first_stored())
        requests = torch.repeat_interleave(counts)
        index = torch.arange(len(requests), device=self.device)
        positions = index + (ends - counts.cumsum(0))[requests]
        return Keys(self.given.slots(requests, positions), requests, positions, ends[requests])

    def _to_write(self, name: str) -> list[Tensor]:
        """The runs of an output's rows that a kernel must write. It must leave the rest alone."""
        tensor, by_row = getattr(self.given, name), (*_BY_QUERY, *_BY_KEY, *_STATISTICS)
        if not self.work.ragged or self.case.clear_padding or name not in by_row:
            return [tensor]
        runs = _runs(self._key_spans if name in _BY_KEY else self._spans)
        return [tensor[:, run] if name in _STATISTICS else tensor[run] for run in runs]

    def _padding(self, name: str) -> Tensor:
        """A mask of the rows that are in no request, for a tensor that has a row for each query."""
        mask = torch.ones(len(self.given.q), dtype=torch.bool, device=self.device)
        for run in _runs(self._spans):
            mask[run] = False
        return mask if name in _STATISTICS else mask[:, None, None]

    def _int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _runs(spans: list[range]) -> list[slice]:
    """Spans that touch are joined."""
    edges = sorted({span.start for span in spans if span} ^ {span.stop for span in spans if span})
    return [slice(*bounds) for bounds in zip(edges[::2], edges[1::2], strict=True)]


def _storage(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())
