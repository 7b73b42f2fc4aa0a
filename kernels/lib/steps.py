"""One step of a consumer's main loop, in three arrangements.

A step makes the scores S of one block of keys, turns them into weights P, and adds the previous
block's P times V to the output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import cutlass.cute as cute
from cutlass import Float32

from . import ptx
from .channel import Channel, Turn
from .lazy_max import LazyMax, lazy_max
from .pipeline import Pipeline
from .products import Products
from .softmax import Softmax, row_sums

Inspect = Callable[[cute.Tensor], None]  # masks or changes a block's scores in place
AnyProducts = TypeVar("AnyProducts", bound=Products)


@dataclass(frozen=True)
class Steps(Generic[AnyProducts]):
    plan: Pipeline
    k: Channel
    v: Channel
    turn: Turn
    products: AnyProducts
    softmax: Softmax
    lazy_max: LazyMax

    @staticmethod
    def create(
        plan: Pipeline, k: Channel, v: Channel, turn: Turn, products: AnyProducts, scale: Float32
    ) -> "Steps[AnyProducts]":
        """`scale` is the softmax scale times log2(e)."""
        softmax = Softmax.create(plan, scale)
        return Steps(plan, k, v, turn, products, softmax, lazy_max(plan, softmax, products))

    def start(self, scores: cute.Tensor) -> None:
        """Turn a tile's first block of scores into weights."""
        self.lazy_max.start()
        self.softmax.start(scores)
        self.products.keep_probabilities(scores)

    def start_halfway(self, scores: cute.Tensor) -> Callable[[], None]:
        """As `start`, while the tile before this one ends. Half of the exponentials run beside its
        last PV. The function that is returned does the rest beside its store, which needs other
        pipes."""
        softmax = self.softmax
        self.lazy_max.start()
        softmax.start_max(scores)
        early = softmax.weights(scores, slice(cute.size(scores) // 2))
        ptx.fence_after(early)

        def finish() -> None:
            weights = early + softmax.weights(scores, slice(len(early), None))
            softmax.row_sum[0], softmax.row_sum[1] = row_sums(weights)
            self.products.keep_probabilities(weights)
            ptx.fence_after(weights)

        return finish

    def step(self, inspect: Inspect) -> None:
        if self.plan.lazy:
            self.lazy_step(inspect)
        elif self.plan.overlap:
            self.overlapped_step(inspect)
        else:
            self.serial_step(inspect)

    def overlapped_step(self, inspect: Inspect) -> None:
        """This block's softmax runs while the tensor core works on the previous block's PV."""
        scores = self.issue_both()
        self.products.wait(leave=1)
        self.k.release()
        inspect(scores)
        self.softmax.observe(scores)
        self.products.wait()
        self.v.release()
        self._weigh(scores)

    def _weigh(self, scores: cute.Tensor) -> None:
        self.softmax.rescale(self.products.output)
        self.softmax.exponentiate(scores)
        self.products.keep_probabilities(scores)

    def lazy_step(self, inspect: Inspect) -> None:
        """Bets that `row_max` will not move, and keeps the scores in case it does.

        So the weights cannot replace the scores, and most of them must wait for the registers that
        the previous PV reads.
        """
        early = self.plan.early_exps
        scores = self.start_lazily(inspect, leave=1 if early else 0)
        weights = self.softmax.weights(scores, slice(early))
        if early:
            ptx.compute_first(*row_sums(weights))
        if self.plan.late_turn:
            self.turn.give()  # only now, so that the next consumer's QK does not delay this PV
            ptx.fence_after(weights)  # work hoisted to here would take the registers of a probe
        if early:
            self.products.wait()
        self.v.release()
        weights += self.softmax.weights(scores, slice(early, None))
        self.lazy_max.accept(weights, scores)

    def start_lazily(self, inspect: Inspect, leave: int) -> cute.Tensor:
        """A lazy step as far as its scores, with `leave` products still running."""
        scores = self.issue_both(keep_turn=self.plan.late_turn)
        self.products.wait(leave)
        self.k.release()
        inspect(scores)
        self.lazy_max.prepare(scores)
        return scores

    def serial_step(self, inspect: Inspect) -> None:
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
        self.k.release()
        inspect(scores)
        self.softmax.observe(scores)
        self._weigh(scores)

    def issue_both(self, half: bool = False, keep_turn: bool = False) -> cute.Tensor:
        """Start this block's QK, and behind it the previous block's PV."""
        self.k.wait()
        self.turn.take()
        scores = self.products.issue_qk(self.k.slot, half)
        self.v.wait()
        self.products.issue_pv(self.v.slot)
        if not keep_turn:
            self.turn.give()
        return scores
