"""The lazy main loop, with its instructions in an order of our own.

A warp may start one exponential in eight cycles. ptxas fills the first gaps with all of the other
work, which runs slowly beside the tensor core, and leaves the last exponentials with nothing to
hide. Here the work is dealt out evenly, with a fence after every `paced_exps` exponentials.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from . import ptx
from .softmax import ROWS, row_sums
from .steps import Inspect, Steps

Receive = Callable[[Int32, cute.Tensor], None]  # an `Inspect` that is told the block's number


@dataclass(frozen=True)
class PacedLoop:
    steps: Steps[Any]

    @cute.jit
    def run(self, last: Int32, receive: Receive) -> None:
        """Go through the blocks before `last`. A lost bet leaves the inner loop, so that a lap need
        not jump over the code that puts it right."""
        block = last
        while block > 0:
            scores = cute.make_rmem_tensor(self.steps.plan.tile_n // 2, Float32)
            sums = cute.make_rmem_tensor(len(ROWS), Float32)
            going, lost = Boolean(True), Boolean(False)
            while going:
                block -= 1
                lost = self._bet(partial(receive, block), scores, sums)
                going = (block > 0) & ~lost
            if lost:
                self.steps.lazy_max.recover(sums[0], sums[1], scores)

    def _bet(self, inspect: Inspect, kept_scores: cute.Tensor, kept_sums: cute.Tensor) -> Boolean:
        steps = self.steps
        scores = steps.start_lazily(inspect, leave=1)
        weights = self._weights(scores)
        steps.products.keep_probabilities(weights)
        for i in range(cute.size(scores)):
            kept_scores[i] = scores[i]
        kept_sums[0], kept_sums[1] = sums = row_sums(weights)
        lost = steps.lazy_max.is_lost(*sums)
        steps.softmax.count(*(ptx.select(lost, Float32(0), each) for each in sums))
        return lost

    def _weights(self, scores: cute.Tensor) -> list[Float32]:
        """Beside a group's exponentials run the next one's exponents, the last one's sums and, once
        PV has let go of P, a share of the packing. The compiler reuses those sums and packs."""
        plan, softmax = self.steps.plan, self.steps.softmax
        count, group = cute.size(scores), plan.pace
        early = min(plan.early_exps, count - group)
        exponents = softmax.exponents(scores, slice(group))
        weights: list[Float32] = []
        for start in range(0, count, group):
            if start == early:
                self._wait_for_pv()
            due = min(start, count * max(0, start + group - early) // (count - early))
            pairs = [ptx.pack(weights[i - 1], weights[i], plan.dtype) for i in range(1, due, 2)]
            sums = row_sums(weights) if weights else []
            end = start + group
            weights += [softmax.power(x, i) for i, x in enumerate(exponents, start)]
            exponents = softmax.exponents(scores, slice(end, end + group))
            ptx.fence_after([*weights[start:], *exponents, *sums, *pairs])
        return weights

    def _wait_for_pv(self) -> None:
        if self.steps.plan.late_turn:
            self.steps.turn.give()
        self.steps.products.wait()
        self.steps.v.release()
