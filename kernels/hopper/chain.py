"""The two roles under `chain_tiles`, where a CTA's tiles form one stream of blocks.

The step that crosses from one tile to the next issues the old tile's last PV behind the new tile's
first QK, so the tensor core has work while the output is stored. For that, the next queries must
arrive early. A consumer therefore releases Q as soon as it starts a tile. It either has the queries
in registers by then, or the producer loads the next ones into a second buffer.
"""

from dataclasses import dataclass
from typing import Any, Self

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from ..lib import ptx
from ..lib.blocks import KeyBlocks
from ..lib.channel import Channel
from ..lib.products import Overwriting
from .geometry import Tile
from .plan import Plan
from .products import DenseProducts
from .roles import Consumer, Producer

DESCRIPTOR_UNIT = 16  # a WGMMA descriptor counts shared memory in these many bytes


@dataclass(frozen=True)
class ChainedProducts(Overwriting, DenseProducts):
    q_buffer: cute.Tensor  # which of Q's two buffers holds this tile's queries
    filled: cute.Tensor

    @classmethod
    def create(cls, plan: Plan, shared: cute.Pointer, consumer: Int32, **more: Any) -> Self:
        cells = {"q_buffer": ptx.variable(Int32(1)), "filled": ptx.variable(Int32(0))}
        return super().create(plan, shared, consumer, **cells, **more)

    @property
    def current_queries(self) -> cute.Tensor:
        if self.plan.q_buffers == 1:
            return self.queries
        buffers = cute.make_layout(2, stride=self.plan.slot_bytes("Q") // DESCRIPTOR_UNIT)
        both = cute.make_tensor(self.queries.iterator, cute.append(self.queries.layout, buffers))
        return both[None, None, None, self.q_buffer[0]]

    def load_queries(self, shared: cute.Pointer, warp: Int32) -> None:
        self.q_buffer[0] ^= 1
        super().load_queries(shared, warp)


@dataclass(frozen=True)
class ChainedProducer(Producer):
    @cute.jit
    def run(self) -> None:
        """K runs one block ahead of V, across the ends of tiles too."""
        schedule = self.schedule
        rank = schedule.first()
        tile = schedule.tile(rank)
        self.announce(tile)
        while rank < schedule.tiles:
            last = tile.key_blocks - 1
            for done in cutlass.range(last, unroll=1):
                self.load_block(self.k, tile, last - done - 1)
                self.load_block(self.v, tile, last - done)
            rank = schedule.after(rank)
            following = schedule.tile(cute.min(rank, schedule.tiles - 1))
            if rank < schedule.tiles:
                self.announce(following)
            else:
                self.post_end()
            self.load_block(self.v, tile, Int32(0))
            tile = following
        self.k.outlast()
        self.v.outlast()

    def announce(self, tile: Tile) -> None:
        """Post a tile, and load what its first QK needs."""
        self.load_queries(tile)
        self.load_block(self.k, tile, tile.key_blocks - 1)

    def load_block(self, channel: Channel, tile: Tile, block: Int32) -> None:
        kv_head = self.kv_head(tile)
        channel.acquire()
        self.loader.fill(channel, block, kv_head, tile.batch)


@dataclass(frozen=True)
class ChainedConsumer(Consumer):
    """Every block takes one turn, a tile's last one too."""

    @cute.jit
    def run(self) -> None:
        self.steps.turn.start()
        tile = self.next_tile()
        while tile.id >= 0:
            if const_expr(not self.plan.strips):
                tile = self.follow(tile)
            else:
                part = self.part_of(tile)
                for _ in cutlass.range(tile.key_blocks - part.key_blocks, unroll=1):
                    self.skip_block(Boolean(True))
                if part.key_blocks > 0:  # noqa: SIM108, since the DSL needs a statement here
                    tile = self.follow(part)
                else:
                    tile = self.next_tile()
        self.epilogue.drain()

    def next_tile(self) -> Tile:
        self.q.wait()
        tile = self.posted_tile()
        self.steps.products.load_queries(self.q.shared, self.epilogue.warp)
        self.q.release()
        return tile

    def release_queries(self, block: Int32, first: bool) -> None:
        """`next_tile` has done that."""

    @cute.jit
    def follow(self, part: Tile) -> Tile:
        """Work on tile after tile. Returns the first whose start this consumer does not need, or
        the mark of the end."""
        self.begin(self.blocks_of(part))
        tile, linked = part, Boolean(True)
        while linked:
            self.later_steps(self.blocks_of(part))
            tile = self.next_tile()
            following = self.part_of(tile)
            linked = (tile.id >= 0) & (following.key_blocks == tile.key_blocks)
            if linked:
                self.cross(part, self.blocks_of(following))
                part = following
        self.steps.turn.pass_on()
        self.last_step(part)
        return tile

    @cute.jit
    def cross(self, ending: Tile, blocks: KeyBlocks) -> None:
        if const_expr(not self.plan.half_diagonal):
            self.crossing_step(ending, blocks)
        elif blocks.sees_only_half(blocks.count - 1):
            self.crossing_step(ending, blocks, half=True)
        else:
            self.crossing_step(ending, blocks)
        self.steps.products.clear_output()

    def crossing_step(self, ending: Tile, blocks: KeyBlocks, half: bool = False) -> None:
        steps, products, softmax = self.steps, self.steps.products, self.steps.softmax
        scores = steps.issue_both(half)
        normalizers, lse = softmax.finish()
        products.wait(leave=1)
        steps.k.release()
        self.mask_last(blocks, scores)
        finish_weights = steps.start_halfway(scores)
        self.await_output()
        self.write(ending, normalizers, lse, meanwhile=finish_weights)

    def mask_last(self, blocks: KeyBlocks, scores: cute.Tensor) -> None:
        """Under a causal mask, a warp that sees all of the block's first half leaves that alone."""
        keys = self.plan.tile_n // (2 if self.plan.causal else 1)
        for first in range(0, 2 * cute.size(scores), keys):
            part = cute.make_tensor(scores.iterator + first // 2, cute.make_layout(keys // 2))
            blocks.mask(part, blocks.first_key(blocks.count - 1) + first, keys)
