"""Cuts the work into equal shares, from the lengths in device memory.

A *unit* is a team's tiles against all their keys. The units are laid end to end on a line, where
each takes a place for every block and a few more for its start and end. A team of CTAs takes one
share of the line. Each warp works this out for itself, so none is spent on scheduling.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..lib import ptx
from ..lib.hardware import WARP_THREADS
from ..lib.integers import (
    address_of,
    at_least,
    at_most,
    divide,
    divide_up,
    warp_running_sum,
    warp_sum,
)
from .divisor import Divisor
from .instructions import load_word
from .plan import Plan

AT_ONCE = 4  # requests that a lane reads in one trip to memory
# To merge tiles of 64 rows costs an H200 about 8 blocks. A share grows by a 32nd at most.
MERGE_BLOCKS, MERGE_SHARE = 8, 32


class Batch(NamedTuple):
    """With chosen keys, each query is a request."""

    query_starts: Any  # None with chosen keys
    key_lengths: Any  # with chosen keys it may be empty, and each query then takes its whole list
    query_rows: Int32
    max_keys: Int32  # that the table has room for
    causal: Int32
    extra_lengths: Any  # these two are the same for a second cache
    max_extra: Int32


class Policy(NamedTuple):
    team: Divisor  # CTAs that take the same keys, each with a tile of its own
    shares: Divisor
    unit_cost: Int32  # in blocks


class Request(NamedTuple):
    query_start: Int32
    queries: Int32
    keys: Int32
    extra: Int32  # keys of a second cache, whose blocks follow the others


class Item(NamedTuple):
    """One tile against a run of blocks. A tile's rows are the heads of its queries, in turn."""

    first_block: Int32
    blocks: Int32  # 0 or less after the last item
    source: Int32  # the row of the table that locates its keys
    keys: Int32
    extra: Int32
    query_start: Int32
    queries: Int32
    first_row: Int32  # counted from the first head of `query_start`
    first_share: Int32  # that holds any block of its unit
    pieces: Int32


@dataclass(frozen=True)
class Walk:
    """One warp's way along its CTA's share."""

    plan: Plan
    batch: Batch
    policy: Policy
    length: Int32  # of a share
    stop: Int32
    position: cute.Tensor
    number: cute.Tensor  # of a request that starts at or before `position`
    base: cute.Tensor  # where that request starts

    @staticmethod
    def start(plan: Plan, batch: Batch, policy: Policy) -> "Walk":
        zero = Int32(0)
        cells = [ptx.variable(zero) for _ in range(3)]
        survey = Walk(plan, batch, policy, zero, zero, *cells)
        total = survey._total()
        length = at_least(policy.shares.covering(total), 1)
        if not plan.narrow:
            length = survey._in_whole_units(length, total)
        begin = own_share(policy)[0] * length
        walk = Walk(plan, batch, policy, length, at_most(begin + length, total), *cells)
        walk.position[0] = begin
        walk._seek_start()
        return walk

    def next(self) -> Item:
        plan, policy = self.plan, self.policy
        self._seek(self._pass_one)
        request, position = self._request(self.number[0]), self.position[0]
        blocks = self._blocks(request)
        unit, done = divide(position - self.base[0], blocks + policy.unit_cost)
        origin = position - done + policy.unit_cost  # of the unit's first block
        first = at_least(position - origin, 0)
        self.position[0] = at_most(origin + blocks, self.stop)
        first_share = divide(origin, self.length)[0]
        return Item(
            first_block=first,
            blocks=at_most(blocks, self.stop - origin) - first,
            source=self.number[0],
            keys=request.keys,
            extra=request.extra,
            query_start=request.query_start,
            queries=request.queries,
            first_row=(unit * policy.team.value + own_share(policy)[1]) * plan.tile_m,
            first_share=first_share,
            pieces=divide(origin + blocks - 1, self.length)[0] - first_share + 1,
        )

    def _request(self, number: Int32) -> Request:
        """It is cut down to what the tensors hold, and has nothing if its start is negative."""
        batch = self.batch
        if self.plan.chosen:
            keys, extra = _counted(batch.key_lengths, number, batch.max_keys), Int32(0)
            if self.plan.extra:
                extra = _counted(batch.extra_lengths, number, batch.max_extra)
            return Request(number, Int32(number < batch.query_rows), keys, extra)
        count = batch.key_lengths.shape[0]
        index = at_most(number, count - 1)
        start = batch.query_starts[index]
        end = at_least(at_most(batch.query_starts[index + 1], batch.query_rows), start)
        queries = ptx.select((number < count) & (start >= 0), end - start, Int32(0))
        keys = at_least(at_most(batch.key_lengths[index], batch.max_keys), 0)
        return Request(start, queries, keys, Int32(0))

    def _blocks(self, request: Request) -> Int32:
        """Queries with no keys get one block, all masked, which gives them their zeros."""
        size = self.plan.tile_n
        return at_least(divide_up(request.keys, size) + divide_up(request.extra, size), 1)

    def _cost(self, number: Int32) -> Int32:
        plan, request = self.plan, self._request(number)
        units = self.policy.team.covering(divide_up(request.queries * plan.heads, plan.tile_m))
        return units * (self._blocks(request) + self.policy.unit_cost)

    def _all_alike(self) -> Boolean | bool:
        batch = self.batch
        if not self.plan.chosen:
            return False
        extra = batch.extra_lengths.shape[0] if self.plan.extra else 0
        return batch.key_lengths.shape[0] + extra == 0

    @property
    def _count(self) -> Int32:
        return self.batch.query_rows if self.plan.chosen else self.batch.key_lengths.shape[0]

    def _in_whole_units(self, length: Int32, total: Int32) -> Int32:
        """Among equal requests, slightly longer shares may split no tile, and need no merge."""
        unit = self._blocks(self._request(Int32(0))) + self.policy.unit_cost
        more = divide_up(length, unit) * unit - length
        pays = more <= at_most(length // MERGE_SHARE, MERGE_BLOCKS)
        alike = total == self._count * self._cost(Int32(0))
        return ptx.select(pays & alike, length + more, length)

    @cute.jit
    def _total(self) -> Int32:
        total, lane, count = Int32(0), cute.arch.lane_idx(), self._count
        if self._all_alike():
            total = count * self._cost(Int32(0))
        else:
            for first in cutlass.range(0, count, AT_ONCE * WARP_THREADS, unroll=1):
                for turn in cutlass.range_constexpr(AT_ONCE):
                    total += self._cost(first + turn * WARP_THREADS + lane)
            total = warp_sum(total)
        return total

    @cute.jit
    def _seek_start(self) -> None:
        if self._all_alike():
            self._jump()
        else:
            self._seek(self._pass_many)

    def _jump(self) -> None:
        self.number[0], done = divide(self.position[0], self._cost(Int32(0)))
        self.base[0] = self.position[0] - done

    @cute.jit
    def _seek(self, step: cutlass.Constexpr) -> None:
        """Find the request that holds `position`. A step says whether more may be needed."""
        more = self.position[0] < self.stop
        while more:
            more = step()

    def _pass_many(self) -> Boolean:
        cost = self._cost(self.number[0] + cute.arch.lane_idx())
        before = self.base[0] + warp_running_sum(cost) <= self.position[0]
        passed = warp_sum(Int32(before))
        self.number[0] += passed
        self.base[0] += warp_sum(ptx.select(before, cost, Int32(0)))
        return passed == WARP_THREADS

    def _pass_one(self) -> Boolean:
        end = self.base[0] + self._cost(self.number[0])
        passed = end <= self.position[0]
        self.number[0] += Int32(passed)
        self.base[0] = ptx.select(passed, end, self.base[0])
        return passed


def _counted(lengths: cute.Tensor, query: Int32, most: Int32) -> Int32:
    found = load_word(address_of(lengths, query), query < lengths.shape[0], 2**30)
    return at_least(at_most(found, most), 0)


def own_share(policy: Policy) -> tuple[Int32, Int32]:
    """And this CTA's place in the team."""
    return policy.team.into(cute.arch.block_idx()[0])


def shift_of(plan: Plan, keys: Int32, block: Int32) -> Int32:
    """A last block is moved back by this many keys, so that it ends with the last key. What lies
    past that may be NaN, and so is never read."""
    return Int32(0) if plan.chosen else at_least((block + 1) * plan.tile_n - keys, 0)


@dataclass(frozen=True)
class Blocks:
    """The blocks of one item after another, for a role that does not care where items end."""

    walk: Walk
    state: cute.Tensor  # the block, the end of its item, and the item's source, keys and extra

    @staticmethod
    def of(walk: Walk) -> "Blocks":
        state = cute.make_rmem_tensor(5, Int32)
        state.fill(0)
        return Blocks(walk, state)

    def next(self) -> tuple[Any, ...]:
        """Whether there is another block, and its number, source, keys and extra keys."""
        self._advance()
        block, end, *of_item = (self.state[index] for index in range(5))
        return block < end, block, *of_item

    @cute.jit
    def _advance(self) -> None:
        self.state[0] += 1
        if self.state[0] >= self.state[1]:
            self._open(self.walk.next())

    def _open(self, item: Item) -> None:
        self.state[0], self.state[1] = item.first_block, item.first_block + item.blocks
        self.state[2], self.state[3], self.state[4] = item.source, item.keys, item.extra
