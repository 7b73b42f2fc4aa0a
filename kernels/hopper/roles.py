"""The two warp roles. A producer warp loads; each consumer warpgroup owns 64 rows of the tile.

Key blocks run from last to first, so the ones that need a mask come first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from .channel import Channel, Turn
from .epilogue import Epilogue, Work
from .geometry import Sizes, Tile, divide, own_part, strip_of
from .loaders import DenseLoader
from .masks import DenseMask
from .paced import PacedLoop
from .plan import Plan
from .products import DenseProducts
from .schedule import Mailbox, Schedule
from .steps import Steps


@dataclass(frozen=True)
class Role:
    plan: Plan
    sizes: Sizes
    shared: cute.Pointer
    mailbox: Mailbox
    q: Channel
    k: Channel
    v: Channel


@dataclass(frozen=True)
class Producer(Role):
    loader: DenseLoader
    schedule: Schedule

    @cute.jit
    def run(self) -> None:
        rank = self.schedule.first()
        if const_expr(self.plan.persistence == "off"):
            self.load(rank)
        else:
            while rank < self.schedule.tiles:
                rank = self.load(rank)
            self.q.acquire()
            self.mailbox.post_end()
            self.q.close()
        self.k.outlast()
        self.v.outlast()

    @cute.jit
    def load(self, rank: Int32) -> Int32:
        """Load in the order of use: K runs one block ahead of V. Returns the next tile's rank."""
        tile = self.schedule.tile(rank)
        kv_head = divide(tile.head, self.sizes.heads_per_kv)[0]
        first, last = tile.bounds
        self.k.acquire()
        self.loader.fill("k", self.k, last, kv_head, tile.batch)
        self.q.acquire()
        self.mailbox.post(tile)
        self.load_queries(tile)
        for done in cutlass.range(last - first, unroll=1):
            self.k.acquire()
            self.loader.fill("k", self.k, last - done - 1, kv_head, tile.batch)
            self.v.acquire()
            self.loader.fill("v", self.v, last - done, kv_head, tile.batch)
        following = self.schedule.after(rank)  # the trip to the counter hides in the wait for V
        self.v.acquire()
        self.loader.fill("v", self.v, first, kv_head, tile.batch)
        return following

    def load_queries(self, tile: Tile) -> None:
        plan = self.plan
        if plan.strips:
            consumers = range(plan.consumers)
            strips = [strip_of(plan, self.sizes, tile.query_block, each) for each in consumers]
            self.loader.fill_queries(self.q, strips, tile)
        elif plan.q_buffers > 1:
            self.loader.fill_queries(self.q, [tile.query_block], tile)
        else:
            self.loader.fill("q", self.q, tile.query_block, tile.head, tile.batch)


@dataclass(frozen=True)
class Consumer(Role):
    turn: Turn
    steps: Steps[DenseProducts]
    mask: DenseMask
    epilogue: Epilogue

    @cute.jit
    def run(self) -> None:
        self.turn.start()
        self.q.wait()
        if const_expr(self.plan.persistence == "off"):
            self.take(self.mailbox.read())
        else:
            while self.mailbox.has_tile():
                self.take(self.mailbox.read())
                self.q.wait()
        self.epilogue.drain()

    @cute.jit
    def take(self, tile: Tile) -> None:
        if const_expr(not self.plan.strips):
            self.attend(tile)
        else:
            part = self.part_of(tile)
            self.q.release(when=part.key_blocks == 0)
            for done in cutlass.range(tile.key_blocks - part.key_blocks, unroll=1):
                self.skip_block(turn=done < tile.key_blocks - 1)  # a tile's last PV takes no turn
            if part.key_blocks > 0:
                self.attend(part)

    def part_of(self, tile: Tile) -> Tile:
        return own_part(self.plan, self.sizes, tile, self.turn.consumer)

    @cute.jit
    def skip_block(self, turn: Boolean) -> None:
        """Keep in step with the consumers that do need this block."""
        self.k.wait()
        self.k.release()
        if turn:
            self.turn.take()
            self.turn.give()
        self.v.wait()
        self.v.release()

    def attend(self, tile: Tile) -> None:
        self.begin(tile)
        self.later_steps(tile)
        self.last_step(tile)

    @cute.jit
    def begin(self, tile: Tile) -> None:
        last = tile.bounds[1]
        if const_expr(not (self.plan.half_diagonal and self.plan.causal)):
            self.first_step(tile, last)
        elif self.mask.sees_only_half(tile, last):
            self.first_step(tile, last, half=True)
        else:
            self.first_step(tile, last)

    def first_step(self, tile: Tile, block: Int32, half: bool = False) -> None:
        products = self.steps.products
        if not self.plan.chained:
            products.load_queries(self.shared, self.epilogue.warp)
        self.k.wait()
        scores = products.issue_qk(self.k.slot, half)
        products.wait()
        self.k.release()
        if not self.plan.chained:
            self.q.release(when=self.plan.q_in_registers or block == 0)
        products.clear_output()
        self.mask.apply(scores, tile, block)
        self.steps.start(scores)

    @cute.jit
    def later_steps(self, tile: Tile) -> None:
        first, last = tile.bounds
        if const_expr(self.plan.pace > 0):
            PacedLoop(self.steps).run(first, last, partial(self.receive, tile))
        else:
            for done in cutlass.range(last - first, unroll=1):
                self.steps.step(partial(self.receive, tile, last - done - 1))

    def receive(self, tile: Tile, block: Int32, scores: cute.Tensor) -> None:
        """Give Q back after its last product, and mask that product's scores."""
        if not (self.plan.q_in_registers or self.plan.chained):
            self.q.release(when=block == 0)
        if self.plan.causal:
            self.mask.apply(scores, tile, block)

    def last_step(self, tile: Tile) -> None:
        products = self.steps.products
        self.v.wait()
        products.issue_pv(self.v.slot)
        normalizers, lse = self.steps.softmax.finish()
        products.wait()
        self.v.release()
        self.write(tile, normalizers, lse)

    def write(
        self,
        tile: Tile,
        normalizers: Sequence[Float32],
        lse: Sequence[Float32],
        meanwhile: Work = lambda: None,
    ) -> None:
        self.epilogue.store(tile, self.steps.products.output, normalizers, meanwhile)
        if self.plan.lse:
            self.epilogue.store_lse(tile, lse)
