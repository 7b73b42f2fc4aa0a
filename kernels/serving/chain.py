"""The consumer under `chain_tiles`, where a CTA's items form one stream of blocks.

The step that crosses from one item to the next issues the old one's last PV behind the new one's
first QK, so the tensor core has work while the output is stored. A piece ends a chain, since a
merge needs the registers that the next scores would take.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32, const_expr

from ..lib.blocks import KeyBlocks
from ..lib.products import Overwriting
from .items import Item
from .products import RaggedProducts
from .roles import Consumer


@dataclass(frozen=True)
class ChainedProducts(Overwriting, RaggedProducts):
    filled: cute.Tensor


@dataclass(frozen=True)
class ChainedConsumer(Consumer):
    """Every block takes one turn, an item's last one too."""

    @cute.jit
    def walk(self, item: Item) -> None:
        self.begin(self.key_blocks(item))
        linked = Boolean(True)
        while linked:
            self._go_on(self.items.item())
            linked, following = self.items.piece().pieces == 1, self.items.following()
            if linked:
                linked = following.wait() & self.has_rows(following.item())
                if linked:
                    self.cross(self.key_blocks(following.item()))
                    self.items.release()
        self.steps.turn.pass_on()
        self.last_step()

    def takes_turn(self, step: Int32) -> Boolean:
        return Boolean(True)

    def _go_on(self, item: Item) -> None:
        blocks = self.key_blocks(item)
        self.zero_tail(item, blocks)
        self.later_steps(blocks)

    @cute.jit
    def cross(self, blocks: KeyBlocks) -> None:
        self.q.wait()
        if const_expr(not self.plan.half_diagonal):
            self.crossing_step(blocks)
        elif blocks.sees_only_half(blocks.count - 1):
            self.crossing_step(blocks, half=True)
        else:
            self.crossing_step(blocks)
        self.steps.products.clear_output()

    def crossing_step(self, blocks: KeyBlocks, half: bool = False) -> None:
        steps = self.steps
        scores = steps.issue_both(half)
        normalizers, lse = self.finish(self.items.item(), Boolean(True))
        steps.products.wait(leave=1)
        steps.k.release()
        self.receive(blocks, blocks.count - 1, scores, first=True)
        finish_weights = steps.start_halfway(scores)
        self.await_output()
        item = self.items.item()
        self.epilogue.store(item, self.normalized(item, normalizers), lse, finish_weights)
