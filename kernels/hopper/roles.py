"""The two warp roles. A producer warp loads; each consumer warpgroup owns 64 rows of the tile.

Key blocks run from last to first, so the ones that need a mask come first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from . import ptx
from .channel import Channel, Turn
from .epilogue import Epilogue, Tma
from .plan import WARP_ROWS, Plan
from .products import Products, operand_buffers
from .schedule import Mailbox, Schedule, Sizes, Tile, divide
from .softmax import ROWS, Softmax, mask, row_sums


class Sources(NamedTuple):
    q: Tma
    k: Tma
    v: Tma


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
    sources: Sources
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
        last = tile.key_blocks - 1
        self.k.acquire()
        self._fill("k", last, kv_head, tile.batch)
        self.q.acquire()
        self.mailbox.post(tile)
        self._fill("q", tile.query_block, tile.head, tile.batch)
        for done in cutlass.range(last, unroll=1):
            self.k.acquire()
            self._fill("k", last - done - 1, kv_head, tile.batch)
            self.v.acquire()
            self._fill("v", last - done, kv_head, tile.batch)
        following = self.schedule.after(rank)  # the trip to the counter hides in the wait for V
        self.v.acquire()
        self._fill("v", 0, kv_head, tile.batch)
        return following

    def _fill(self, name: str, block: Int32, head: Int32, batch: Int32) -> None:
        source = getattr(self.sources, name)
        buffer = operand_buffers(self.plan, self.shared)["qkv".index(name)]
        slots, blocks = source.partition(buffer, getattr(self, name).ctas)
        size = self.plan.q_bytes if name == "q" else self.plan.kv_bytes
        getattr(self, name).fill(source.atom, blocks[None, block, 0, head, batch], slots, size)


@dataclass(frozen=True)
class Consumer(Role):
    turn: Turn
    products: Products
    softmax: Softmax
    epilogue: Epilogue

    @cute.jit
    def run(self) -> None:
        self.turn.start()
        self.q.wait()
        if const_expr(self.plan.persistence == "off"):
            self.attend(self.mailbox.read())
        else:
            while self.mailbox.has_tile():
                self.attend(self.mailbox.read())
                self.q.wait()
        self.epilogue.drain()

    @cute.jit
    def attend(self, tile: Tile) -> None:
        last = tile.key_blocks - 1
        if const_expr(not (self.plan.half_diagonal and self.plan.causal)):
            self.first_step(tile, last)
        elif self.sees_only_half(tile, last):
            self.first_step(tile, last, half=True)
        else:
            self.first_step(tile, last)
        for done in cutlass.range(last, unroll=1):
            if const_expr(self.plan.lazy):
                self.lazy_step(tile, last - done - 1)
            elif const_expr(self.plan.overlap):
                self.overlapped_step(tile, last - done - 1)
            else:
                self.serial_step(tile, last - done - 1)
        self.v.wait()
        self.products.issue_pv(self.v.slot)
        normalizers, lse = self.softmax.finish()
        self.products.wait()
        self.v.release()
        self.epilogue.store(tile, self.products.output, normalizers)
        if const_expr(self.plan.lse):
            self.epilogue.store_lse(tile, lse)

    def first_step(self, tile: Tile, block: Int32, half: bool = False) -> None:
        self.products.load_queries(self.shared, self.epilogue.warp)
        self.k.wait()
        scores = self.products.issue_qk(self.k.slot, half)
        self.products.wait()
        self.k.release()
        self.q.release(when=self.plan.q_in_registers or block == 0)
        self.products.output.fill(0.0)
        self.hide(scores, tile, block)
        self.softmax.start(scores)
        self.products.keep_probabilities(scores)

    def overlapped_step(self, tile: Tile, block: Int32) -> None:
        """This block's softmax runs while the tensor core works on the previous block's PV."""
        scores = self.issue_both()
        self.products.wait(leave=1)
        self.receive(scores, tile, block)
        self.softmax.observe(scores)
        if self.plan.pv_wait == "after_exp":
            # ptxas hoists a wait to the top of its basic block. The branch around the rescale
            # ends the block, which keeps the wait behind the exponentials.
            self.softmax.exponentiate(scores)
            self.softmax.rescale(self.products.output, settle=self.products.wait)
            self.products.wait()
            self.v.release()
        else:
            self.products.wait()
            self.v.release()
            self.softmax.rescale(self.products.output)
            self.softmax.exponentiate(scores)
        self.products.keep_probabilities(scores)

    def lazy_step(self, tile: Tile, block: Int32) -> None:
        """Bets that the peak will not move, and keeps the scores in case it does. So weights cannot
        replace them, and most must wait for the registers that the previous PV reads."""
        early = self.plan.early_exps
        scores = self.issue_both()
        self.products.wait(leave=1 if early else 0)
        self.receive(scores, tile, block)
        weights = self.softmax.weights(scores, slice(early))
        if early:
            ptx.compute_first(*row_sums(weights))
            self.products.wait()
        self.v.release()
        weights += self.softmax.weights(scores, slice(early, None))
        self.softmax.accept(weights, scores, self.products.output, self.products.keep_probabilities)

    def serial_step(self, tile: Tile, block: Int32) -> None:
        """One thing at a time, so S and P can share registers."""
        self.v.wait()
        self.turn.take()
        self.products.issue_pv(self.v.slot)
        self.products.wait()
        self.v.release()
        self.k.wait()
        scores = self.products.issue_qk(self.k.slot)
        self.turn.give()
        self.products.wait()
        self.receive(scores, tile, block)
        self.softmax.observe(scores)
        self.softmax.rescale(self.products.output)
        self.softmax.exponentiate(scores)
        self.products.keep_probabilities(scores)

    def issue_both(self) -> cute.Tensor:
        """Start this block's QK, and behind it the previous block's PV."""
        self.k.wait()
        self.turn.take()
        scores = self.products.issue_qk(self.k.slot)
        self.v.wait()
        self.products.issue_pv(self.v.slot)
        self.turn.give()
        return scores

    def receive(self, scores: cute.Tensor, tile: Tile, block: Int32) -> None:
        """Give back what QK has finished with, and mask its scores."""
        self.k.release()
        if not self.plan.q_in_registers:
            self.q.release(when=block == 0)
        if self.plan.causal:
            self.hide(scores, tile, block)

    @cute.jit
    def hide(self, scores: cute.Tensor, tile: Tile, block: Int32) -> None:
        """Mask the block, if the warp's top row, which sees the fewest keys, needs it."""
        first_key = block * self.plan.tile_n
        top = tile.query_block * self.plan.tile_m + self.epilogue.warp * WARP_ROWS
        if self.keys_seen(top) - first_key < self.plan.tile_n:
            self._mask(scores, tile, first_key)

    def sees_only_half(self, tile: Tile, block: Int32) -> Boolean:
        """Whether even the warpgroup's bottom row sees no key in the block's second half."""
        bottom = tile.query_block * self.plan.tile_m + (self.epilogue.warp | 3) * WARP_ROWS + 15
        return self.keys_seen(bottom) - block * self.plan.tile_n <= self.plan.tile_n // 2

    def keys_seen(self, query: Int32) -> Int32:
        """The causal mask is aligned bottom-right: the last query sees every key."""
        if not self.plan.causal:
            return self.sizes.seqlen_k
        return self.sizes.seqlen_k - cute.max(self.sizes.seqlen_q - 1 - query, Int32(0))

    def _mask(self, scores: cute.Tensor, tile: Tile, first_key: Int32) -> None:
        mask(scores, [self.keys_seen(self.epilogue.position(tile, r)) - first_key for r in ROWS])
