"""The two warp roles. A producer warp loads; each consumer warpgroup owns 64 rows of the tile."""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from ..lib.blocks import KeyBlocks, KeyRange
from ..lib.channel import Channel, Mailbox
from ..lib.integers import divide
from ..lib.main_loop import MainLoop
from .epilogue import Epilogue, Work
from .geometry import Queries, Sizes, Tile, own_part, strip_of
from .loaders import DenseLoader
from .plan import Plan
from .schedule import Schedule


@dataclass(frozen=True)
class Producer:
    plan: Plan
    sizes: Sizes
    mailbox: Mailbox
    q: Channel
    k: Channel
    v: Channel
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
            self.post_end()
        self.k.outlast()
        self.v.outlast()

    @cute.jit
    def load(self, rank: Int32) -> Int32:
        """Load in the order of use: K runs one block ahead of V. Returns the next tile's rank."""
        tile = self.schedule.tile(rank)
        kv_head, last = self.kv_head(tile), tile.key_blocks - 1
        self.k.acquire()
        self.loader.fill(self.k, last, kv_head, tile.batch)
        self.load_queries(tile)
        for done in cutlass.range(last, unroll=1):
            self.k.acquire()
            self.loader.fill(self.k, last - done - 1, kv_head, tile.batch)
            self.v.acquire()
            self.loader.fill(self.v, last - done, kv_head, tile.batch)
        following = self.schedule.after(rank)  # the trip to the counter hides in the wait for V
        self.v.acquire()
        self.loader.fill(self.v, Int32(0), kv_head, tile.batch)
        return following

    def kv_head(self, tile: Tile) -> Int32:
        return divide(tile.head, self.sizes.heads_per_kv)[0]

    def load_queries(self, tile: Tile) -> None:
        """The tile's description goes with them."""
        plan = self.plan
        self.q.acquire()
        self.mailbox.enclose(*tile)
        if plan.strips:
            consumers = range(plan.consumers)
            strips = [strip_of(plan, self.sizes, tile.query_block, each) for each in consumers]
            self.loader.fill_queries(self.q, strips, tile)
        elif plan.q_buffers > 1:
            self.loader.fill_queries(self.q, [tile.query_block], tile)
        else:
            self.loader.fill(self.q, tile.query_block, tile.head, tile.batch)

    def post_end(self) -> None:
        self.q.acquire()
        self.mailbox.enclose(Int32(-1))
        self.q.close()


@dataclass(frozen=True)
class Consumer(MainLoop):
    plan: Plan
    sizes: Sizes
    mailbox: Mailbox
    epilogue: Epilogue

    @cute.jit
    def run(self) -> None:
        self.steps.turn.start()
        self.q.wait()
        if const_expr(self.plan.persistence == "off"):
            self.take(self.posted_tile())
        else:
            while self.mailbox.read(0)[0] >= 0:
                self.take(self.posted_tile())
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
                self.skip_block(done < tile.key_blocks - 1)  # a tile's last PV takes no turn
            if part.key_blocks > 0:
                self.attend(part)

    def posted_tile(self) -> Tile:
        return Tile(*self.mailbox.read(0, len(Tile._fields)))

    def part_of(self, tile: Tile) -> Tile:
        return own_part(self.plan, self.sizes, tile, self.steps.turn.consumer)

    def blocks_of(self, part: Tile) -> KeyBlocks:
        rows = Queries(self.plan, self.sizes, part)
        return KeyRange(self.plan, part.key_blocks, 0, rows, self.epilogue.warp)

    def attend(self, part: Tile) -> None:
        self.begin(self.blocks_of(part))
        self.later_steps(self.blocks_of(part))
        self.last_step(part)

    def first_step(self, blocks: KeyBlocks, block: Int32, half: bool = False) -> None:
        if not self.plan.chained:
            self.steps.products.load_queries(self.q.shared, self.epilogue.warp)
        super().first_step(blocks, block, half)

    def release_queries(self, block: Int32, first: bool) -> None:
        if first or not self.plan.q_in_registers:
            self.q.release(when=self.plan.q_in_registers or block == 0)

    def last_step(self, tile: Tile) -> None:
        self.issue_last_pv()
        normalizers, lse = self.steps.softmax.finish()
        self.await_output()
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
