"""The scorer: one warpgroup that runs QK and the softmax, and hands P to the consumers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr
from cutlass.cute.nvgpu import warpgroup

from ..lib.channel import Channel, Mailbox
from ..lib.hardware import LOG2_E
from ..lib.integers import at_most, divide
from .instructions import load_word
from .loaders import publish
from .narrow import NarrowScores
from .outputs import Tile
from .packed import PackedScores
from .plan import Plan
from .queries import Queries, QueryLoader
from .schedule import Item, Walk, own_share, shift_of
from .wide import WideScores

_ONE_AS_BITS = 0x3F800000


class Scales(NamedTuple):
    softmax: Float32
    q_descale: Any  # one number or none, like the next
    k_descale: Any


@dataclass(frozen=True)
class Scorer:
    plan: Plan
    walk: Walk
    kv: Channel
    p: Channel
    sums: Channel
    items: Mailbox
    loader: QueryLoader
    scores: Any
    gain: Float32  # of the values
    warp: Int32

    @staticmethod
    def create(
        walk: Walk, channels: Any, queries: Queries, scales: Scales, warp: Int32
    ) -> "Scorer":
        plan, (kv, p, items, sums) = walk.plan, channels
        scale, gain = scales.softmax * (LOG2_E * plan.gains[0]), Float32(plan.gains[1])
        if plan.fp8:
            of_q, of_k = (
                load_word(each.iterator.toint(), each.shape[0] > 0, _ONE_AS_BITS).bitcast(Float32)
                for each in scales[1:]
            )
            scale, gain = scale * of_q * of_k, gain * of_k
        shared = kv.shared.toint()
        kind: Any = PackedScores if plan.packed and not plan.native else NarrowScores
        kind = kind if plan.narrow else WideScores
        scores = kind.create(plan, shared, scale, warp)
        loader = QueryLoader(plan, queries, shared + plan.offset("Q"), warp)
        return Scorer(plan, walk, kv, p, sums, items, loader, scores, gain, warp)

    @cute.jit
    def run(self) -> None:
        more = Boolean(True)
        while more:
            more = self._take(self.walk.next())

    @cute.jit
    def _take(self, item: Item) -> Boolean:
        if self.warp == 0:
            self.items.post(*self._tile(item))
        if item.blocks > 0:
            self._attend(item)
        return item.blocks > 0

    @cute.jit
    def _attend(self, item: Item) -> None:
        self.loader.load(item, self.scores.fragment)
        self.scores.reset()
        if const_expr(self.plan.overlap):
            self._overlap(item)
        else:
            for step in cutlass.range(item.blocks, unroll=1):
                self._step(item, step)
        if const_expr(self.plan.late_post):
            self._post()
        self.sums.acquire()
        self.scores.finish(self.gain)
        publish(self.sums)
        self.sums.advance()

    @cute.jit
    def _step(self, item: Item, step: Int32) -> None:
        plan, kv, p, scores = self.plan, self.kv, self.p, self.scores
        slot = kv.slot
        if const_expr(plan.prefetch_queries):  # noqa: SIM102 (only this is known early)
            if step == item.blocks - 2:
                self.loader.prefetch(item)
        kv.wait()
        values = scores.issue(kv.data, slot)
        kv.advance()
        if const_expr(plan.late_post):  # noqa: SIM102 (only this is known early)
            if step > 0:
                self._post()
        warpgroup.wait_group(0)
        if const_expr(not plan.chosen):
            self._mask(values, item, item.first_block + step)
        scores.exponentiate(values)
        p.acquire()
        scores.store(values, p.data, p.slot, slot)
        cute.arch.fence_view_async_shared()
        if const_expr(not plan.late_post):
            self._post()

    @cute.jit
    def _overlap(self, item: Item) -> None:
        """A block's weights are worked out between the products of the next block's QK."""
        exponents = cute.make_rmem_tensor(self.plan.tile_n // 2, Float32)
        self._lap(item, Int32(0), exponents, False)
        for step in cutlass.range(1, item.blocks, unroll=1):
            self._lap(item, step, exponents, True)
        self._drain(exponents)

    def _lap(self, item: Item, step: Int32, exponents: cute.Tensor, follows: bool) -> None:
        kv, p, scores = self.kv, self.p, self.scores
        if follows:
            p.acquire()
        kv.wait()
        between = scores.weigh(exponents, p.data, p.slot) if follows else None
        values = scores.issue(kv.data, kv.slot, between)
        kv.advance()
        if follows:
            cute.arch.fence_view_async_shared()
            self._post()
        warpgroup.wait_group(0)
        if not self.plan.chosen:
            self._mask(values, item, item.first_block + step)
        scores.keep_exponents(values, exponents)

    def _drain(self, exponents: cute.Tensor) -> None:
        self.p.acquire()
        list(self.scores.weigh(exponents, self.p.data, self.p.slot))
        cute.arch.fence_view_async_shared()
        self._post()

    def _post(self) -> None:
        publish(self.p)
        self.p.advance()

    @cute.jit
    def _mask(self, values: cute.Tensor, item: Item, block: Int32) -> None:
        if (block + 1) * self.plan.tile_n > self._seen(item, Int32(0)):
            self._hide(values, item, block)

    def _hide(self, values: cute.Tensor, item: Item, block: Int32) -> None:
        shift = shift_of(self.plan, item.keys, block)
        origin = block * self.plan.tile_n - shift
        self.scores.hide(values, shift, lambda row: self._seen(item, row) - origin)

    def _seen(self, item: Item, row: Int32) -> Int32:
        """The causal mask is aligned bottom-right. A row of padding copies the last query."""
        query = at_most(divide(item.first_row + row, self.plan.heads)[0], item.queries - 1)
        return item.keys - self.walk.batch.causal * (item.queries - 1 - query)

    def _tile(self, item: Item) -> Tile:
        """A unit that starts in share `s` has the scratch memory of pieces `2s` and up. The next
        one to be split starts in a later share, and so they do not meet."""
        policy, plan = self.walk.policy, self.plan
        share, member = own_share(policy)
        return Tile(
            blocks=item.blocks,
            query_start=item.query_start,
            first_row=item.first_row,
            rows=at_most(item.queries * plan.heads - item.first_row, plan.tile_m),
            pieces=item.pieces,
            piece=share - item.first_share,
            counter=member * policy.shares.value + item.first_share,
        )
