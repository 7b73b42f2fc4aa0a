"""The roles beside the scheduler: a warp each to load Q, K and V, and the consumer warpgroups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from ..hopper import ptx
from ..hopper.channel import Channel
from ..hopper.paced import PacedLoop
from ..hopper.plan import WARPGROUP_ROWS, WARPGROUP_THREADS
from ..hopper.steps import Steps
from .epilogue import Epilogue
from .geometry import at_least, divide_up
from .instructions import zero_shared
from .items import Item, ItemRing
from .loaders import Loader
from .masks import Mask, own_rows
from .merge import Merge, warpgroup_barrier, warpgroup_thread
from .plan import ROW_BYTES, Plan
from .products import RaggedProducts
from .scores import add_sinks, soft_cap

DEMAND_KEYS = 256  # K's loader asks for the next item when it has this many keys left to load


@dataclass(frozen=True)
class Producer:
    plan: Plan
    items: ItemRing
    demand: Channel
    loader: Loader

    @cute.jit
    def run(self) -> None:
        while self.items.wait():
            item = self.items.item()
            self.items.release()
            if const_expr(self.loader.name == "Q"):
                self.loader.fill(item, Int32(0))
            else:
                self.load_keys(item)

    @cute.jit
    def load_keys(self, item: Item) -> None:
        self.loader.start(item)
        asking = at_least(item.blocks - max(1, DEMAND_KEYS // self.plan.tile_n), 0)
        for step in cutlass.range(item.blocks, unroll=1):
            if const_expr(self.plan.prefill and self.loader.name == "K"):  # noqa: SIM102
                if step == asking:
                    self.demand.close()
            self.loader.fill(item, step)


@dataclass(frozen=True)
class Consumer:
    """A warpgroup that owns 64 rows of each tile."""

    plan: Plan
    items: ItemRing
    q: Channel
    steps: Steps[RaggedProducts]
    mask: Mask
    epilogue: Epilogue
    merge: Merge
    cap_scale: Float32
    sinks: Any  # a float32 for each head, or None

    @property
    def number(self) -> Int32:
        return self.mask.warp >> 2

    @cute.jit
    def run(self) -> None:
        self.steps.turn.start()
        while self.items.wait():
            item = self.items.item()
            if const_expr(self.plan.consumers == 1):  # noqa: SIM114 (only this is known early)
                self.attend(item)
            elif self.number * WARPGROUP_ROWS < item.queries * self.plan.group:
                self.attend(item)
            else:
                self.stand_by(item)
            self.items.release()

    def attend(self, item: Item) -> None:
        first, last = item.bounds
        self.q.wait()
        self.walk(item, first, last)

    @cute.jit
    def walk(self, item: Item, first: int, last: Int32) -> None:
        """Go through the item's blocks, once its queries are there."""
        if const_expr(not self.plan.half_diagonal):
            self.first_step(item, last)
        elif self.mask.sees_only_half(item, last):
            self.first_step(item, last, half=True)
        else:
            self.first_step(item, last)
        self.zero_tail(item, last)
        if const_expr(self.plan.pace > 0):
            PacedLoop(self.steps).run(first, last, partial(self.receive, item))
        else:
            for done in cutlass.range(last - first, unroll=1):
                self.step(item, last - done - 1)
        self.last_step()

    def step(self, item: Item, block: Int32) -> None:
        self.steps.step(partial(self.receive, item, block))

    @cute.jit
    def stand_by(self, item: Item) -> None:
        """The tile has no rows for this warpgroup, so it only keeps the others going."""
        self.q.wait()
        self.q.release()
        for step in cutlass.range(item.blocks, unroll=1):
            self._pass_on(self.steps.k)
            if step > 0:
                self.steps.turn.take()
                self.steps.turn.give()
            self._pass_on(self.steps.v)

    def first_step(self, item: Item, block: Int32, half: bool = False) -> None:
        k, products = self.steps.k, self.steps.products
        k.wait()
        scores = products.issue_qk(k.slot, half)
        products.wait()
        k.release()
        products.output.fill(0.0)
        self.receive(item, block, scores, first=True)
        self.steps.start(scores)

    def receive(self, item: Item, block: Int32, scores: cute.Tensor, first: bool = False) -> None:
        """Give Q back after its last product, and cap and mask that product's scores."""
        self.q.release(when=block == 0)
        self.shape_scores(item, block, scores, first)

    def shape_scores(self, item: Item, block: Int32, scores: cute.Tensor, first: bool) -> None:
        if self.plan.capped:
            soft_cap(scores, self.cap_scale)
        if self.plan.causal or first:
            self.mask.apply(scores, item, block)

    @cute.jit
    def zero_tail(self, item: Item, block: Int32) -> None:
        """TMA loads whole boxes, so V may go on past the request's last key. That could be NaN,
        which a weight of zero does not cancel."""
        plan, v = self.plan, self.steps.v
        if const_expr(plan.box_rows > 0):
            keys = item.keys - (item.origin + block * plan.tile_n)
            loaded = divide_up(keys, plan.box_rows) * plan.box_rows
            if (keys < plan.tile_n) & (keys < loaded):
                v.wait()
                start = v.shared.toint() + plan.offset("V") + v.slot * plan.slot_bytes("V")
                own = keys * ROW_BYTES + 16 * warpgroup_thread()
                for at in cutlass.range(own, loaded * ROW_BYTES, 16 * WARPGROUP_THREADS, unroll=1):
                    for panel in cutlass.range_constexpr(plan.panels("V")):
                        zero_shared(start + at + panel * plan.tile_n * ROW_BYTES)
                cute.arch.fence_view_async_shared()
                warpgroup_barrier(self.number)

    def last_step(self) -> None:
        v, products = self.steps.v, self.steps.products
        v.wait()
        products.issue_pv(v.slot)
        item, piece = self.items.item(), self.items.piece()
        factors = self._count_sinks(item, piece.piece == 0) if self.plan.sinks else (1.0, 1.0)
        normalizers, lse = self.steps.softmax.finish()
        normalizers = [each * factor for each, factor in zip(normalizers, factors, strict=True)]
        products.wait()
        v.release()
        self._store(item, piece, self.normalized(item, normalizers), lse)

    def normalized(self, item: Item, normalizers: Sequence[Float32]) -> list[Float32]:
        output = self.steps.products.output
        return [output[i] * normalizers[i // 2 % 2] for i in range(cute.size(output))]

    @cute.jit
    def _store(self, item: Item, piece: Any, values: Any, lse: Any) -> None:
        if piece.pieces == 1:
            self.epilogue.store(item, values, lse)
        else:
            self.merge.deposit(item, piece, values, lse)
            self.merge.finish_if_last(item, piece)

    def _count_sinks(self, item: Item, counted: Any) -> Any:
        """Only the first piece of a split tile counts them."""
        heads = [self.epilogue.outputs.head(item, row) for row in own_rows(self.mask.warp)]
        sinks = [ptx.select(counted, self.sinks[head], Float32(-math.inf)) for head in heads]
        return add_sinks(self.steps.softmax, sinks)

    def _pass_on(self, channel: Channel) -> None:
        channel.wait()
        channel.release()
