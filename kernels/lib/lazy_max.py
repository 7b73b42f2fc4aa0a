"""The lazy maximum: a block's weights are made with no look at its largest score.

No weight exceeds its row's sum, so a small sum proves that `row_max` was high enough. If a sum is
large, the bet is lost, and the block is done again. Scores that keep rising would lose it in every
block, so `adaptive_max` has a cheaper answer for each type.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from . import ptx
from .pipeline import Pipeline
from .products import Products
from .softmax import ROWS, Softmax, across_row, row_sums

BF16_REACH = 4  # with `adaptive_max`, bf16 weights may reach 2^(this x rescale_threshold)
LARGEST_SUM = 2.0**120  # below this, no weight has overflowed
STILL_RISING = 0.25  # a factor below this means that a maximum rose by over two log2 units


def _any_over(sum0: Float32, sum1: Float32, limit: float) -> Boolean:
    return Boolean(cute.arch.vote_any_sync((sum0 > limit) | (sum1 > limit)))


@dataclass(frozen=True)
class LazyMax:
    softmax: Softmax
    products: Products

    @property
    def limit(self) -> float:
        return 2.0**self.softmax.plan.rescale_threshold

    def start(self) -> None:
        """Called at the start of a tile."""

    def prepare(self, scores: cute.Tensor) -> None:
        """Called before a block's weights are made."""

    def accept(self, weights: Sequence[Float32], scores: cute.Tensor) -> None:
        """Keep a block's weights for the next PV, and put right what they got wrong."""
        self.products.keep_probabilities(weights)
        self._check(*row_sums(weights), scores)

    @cute.jit
    def _check(self, sum0: Float32, sum1: Float32, scores: cute.Tensor) -> None:
        if self.is_lost(sum0, sum1):
            self.recover(sum0, sum1, scores)
        else:
            self.softmax.count(sum0, sum1)

    def is_lost(self, sum0: Float32, sum1: Float32) -> Boolean:
        return _any_over(sum0, sum1, self.limit)

    def recover(self, sum0: Float32, sum1: Float32, scores: cute.Tensor) -> None:
        self._redo(scores)

    def _redo(self, scores: cute.Tensor) -> None:
        softmax = self.softmax
        softmax.raise_max(*softmax.tops(scores))
        softmax.multiply(self.products.output)
        softmax.exponentiate(scores)
        self.products.keep_probabilities(scores)


@dataclass(frozen=True)
class ScalingMax(LazyMax):
    """bf16 has float32's range, so large weights are still right. They are only scaled down."""

    @property
    def limit(self) -> float:
        return 2.0 ** (BF16_REACH * self.softmax.plan.rescale_threshold)

    @cute.jit
    def recover(self, sum0: Float32, sum1: Float32, scores: cute.Tensor) -> None:
        if _any_over(sum0, sum1, LARGEST_SUM):
            self._redo(scores)
        else:
            self._scale_down(sum0, sum1)

    def _scale_down(self, *sums: Float32) -> None:
        """By a power of two, which rounds nothing. A row goes as far below 1 as it was above, which
        leaves room for its scores to go on rising."""
        softmax, pairs = self.softmax, []
        softmax.count(*sums)
        for row in ROWS:
            largest = cute.arch.fmax(across_row(cute.arch.fmax, sums[row]), 1.0)
            exponent = cute.min(2 * ((largest.bitcast(Int32) >> 23) - 127), Int32(126))
            factor = (127 - exponent) << 23
            softmax.factor[row] = factor.bitcast(Float32)
            softmax.row_max[row] += Float32(exponent)
            softmax.row_sum[row] *= softmax.factor[row]
            pairs.append(factor | (factor >> 16))
        softmax.multiply(self.products.output)
        words = cute.recast_tensor(self.products.probabilities, Int32)
        for index in range(cute.size(words)):
            words[index] = ptx.multiply_bf16_pairs(words[index], pairs[index % 2])


@dataclass(frozen=True)
class WaryMax(LazyMax):
    """Large weights overflow fp16. So after a lost bet the warp looks for the maximum first, until
    a block leaves it where it is."""

    rising: cute.Tensor

    def start(self) -> None:
        self.rising[0] = Int32(0)  # a tile's bits must not depend on the tile before it

    @cute.jit
    def prepare(self, scores: cute.Tensor) -> None:
        if self.rising[0] != 0:
            self._look(scores)

    def _look(self, scores: cute.Tensor) -> None:
        self.softmax.raise_max(*self.softmax.tops(scores))

    def is_lost(self, sum0: Float32, sum1: Float32) -> Boolean:
        return _any_over(sum0, sum1, self.limit) | (self.rising[0] != 0)

    @cute.jit
    def recover(self, sum0: Float32, sum1: Float32, scores: cute.Tensor) -> None:
        if self.rising[0] == 0:
            self._redo(scores)
        else:
            self._follow(sum0, sum1)
        self._note_rise()

    def _follow(self, sum0: Float32, sum1: Float32) -> None:
        """The weights are right, since `prepare` moved the maximum. O has yet to follow it."""
        self.softmax.multiply(self.products.output)
        self.softmax.count(sum0, sum1)

    def _note_rise(self) -> None:
        factor = self.softmax.factor
        rose = (factor[0] < STILL_RISING) | (factor[1] < STILL_RISING)
        self.rising[0] = Int32(cute.arch.vote_any_sync(rose))


def lazy_max(plan: Pipeline, softmax: Softmax, products: Products) -> LazyMax:
    if not plan.adaptive_max:
        return LazyMax(softmax, products)
    if plan.dtype == "bf16":
        return ScalingMax(softmax, products)
    return WaryMax(softmax, products, ptx.variable(Int32(0)))
