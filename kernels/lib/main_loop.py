"""A consumer's walk over a tile's key blocks, from the last to the first.

That order meets the blocks that need a causal mask first.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, const_expr

from .blocks import KeyBlocks
from .channel import Channel
from .paced import PacedLoop
from .pipeline import Pipeline
from .steps import Steps


@dataclass(frozen=True)
class MainLoop:
    """The base of a forward kernel's consumer, which adds the wait for a tile and its store."""

    plan: Pipeline
    q: Channel
    steps: Steps[Any]

    @cute.jit
    def begin(self, blocks: KeyBlocks) -> None:
        """Make the weights of the last block."""
        last = blocks.count - 1
        if const_expr(not self.plan.half_diagonal):
            self.first_step(blocks, last)
        elif blocks.sees_only_half(last):
            self.first_step(blocks, last, half=True)
        else:
            self.first_step(blocks, last)

    def first_step(self, blocks: KeyBlocks, block: Int32, half: bool = False) -> None:
        k, products = self.steps.k, self.steps.products
        k.wait()
        scores = products.issue_qk(k.slot, half)
        products.wait()
        k.release()
        products.clear_output()
        self.receive(blocks, block, scores, first=True)
        self.steps.start(scores)

    @cute.jit
    def later_steps(self, blocks: KeyBlocks) -> None:
        """Go through the other blocks. Only block 0's PV is then left to do."""
        last = blocks.count - 1
        if const_expr(self.plan.pace > 0):
            PacedLoop(self.steps).run(last, partial(self.receive, blocks))
        else:
            for done in cutlass.range(last, unroll=1):
                self.step(blocks, last - done - 1)

    def step(self, blocks: KeyBlocks, block: Int32) -> None:
        self.steps.step(partial(self.receive, blocks, block))

    def receive(
        self, blocks: KeyBlocks, block: Int32, scores: cute.Tensor, first: bool = False
    ) -> None:
        self.release_queries(block, first)
        self.change_scores(scores)
        if first or not blocks.all_but_last_are_full:
            blocks.mask(scores, blocks.first_key(block), self.plan.tile_n)

    def release_queries(self, block: Int32, first: bool) -> None:
        """Give Q's slot back after its last product. Queries in registers did so earlier."""
        if not self.plan.q_in_registers:
            self.q.release(when=block == 0)

    def change_scores(self, scores: cute.Tensor) -> None:
        """Called on every block, ahead of the mask."""

    def issue_last_pv(self) -> None:
        self.steps.v.wait()
        self.steps.products.issue_pv(self.steps.v.slot)

    def await_output(self) -> None:
        self.steps.products.wait()
        self.steps.v.release()

    @cute.jit
    def skip_block(self, takes_turn: Any) -> None:
        """Keep in step with the consumers that do need a block."""
        self.steps.k.pass_on()
        if takes_turn:
            self.steps.turn.pass_on()
        self.steps.v.pass_on()
