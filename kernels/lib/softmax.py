"""Online softmax on a WGMMA accumulator.

A thread holds two rows, eight apart, and shares each with the three lanes beside it. Element `i`
is in row `i // 2 % 2`, at column `8 * (i // 4) + i % 2 + 2 * (lane % 4)`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, const_expr

from . import ptx
from .pipeline import Pipeline
from .polynomial import EXP2_COEFFICIENTS

ROWS = (0, 1)
ROUNDER = 1.5 * 2**23  # adding this leaves a float's integer part in the low mantissa bits
LOWEST = -3.4e38  # the maximum of a row that has seen no key, since -inf less -inf would be NaN

Combine = Callable[[Float32, Float32], Float32]


def elements(fragment: cute.Tensor, row: int) -> list[int]:
    return [i for i in range(cute.size(fragment)) if i // 2 % 2 == row]


def own_rows(top: Int32) -> list[Int32]:
    """This thread's two rows, in a warp whose first is `top`."""
    return [top + (cute.arch.lane_idx() >> 2) + 8 * row for row in ROWS]


def by_row(fragment: cute.Tensor, factors: Sequence[Float32]) -> list[Float32]:
    """Each element times its row's factor."""
    return [fragment[i] * factors[i // 2 % 2] for i in range(cute.size(fragment))]


def polynomial_exp2(x: Float32, degree: int) -> Float32:
    """2^x on the FMA pipe. It is exactly 0 at -127 and below, so masked scores stay masked."""
    x = cute.arch.fmax(x, -127.0)
    rounded = ptx.add_rounding_down(x, Float32(ROUNDER))
    fraction = x - (rounded - ROUNDER)
    highest, *rest = (Float32(c) for c in reversed(EXP2_COEFFICIENTS[degree]))
    power = reduce(lambda total, c: ptx.fma(total, fraction, c), rest, highest)
    return (power.bitcast(Int32) + (rounded.bitcast(Int32) << 23)).bitcast(Float32)


def _fold(combine: Combine, values: Sequence[Float32]) -> Float32:
    """Two chains a row keep four independent instructions in flight."""
    return combine(reduce(combine, values[0::2]), reduce(combine, values[1::2]))


def row_sums(weights: Sequence[Float32]) -> list[Float32]:
    """Of this thread's part of each row."""
    return [_fold(add, [w for i, w in enumerate(weights) if i // 2 % 2 == row]) for row in ROWS]


def across_row(combine: Combine, value: Float32) -> Float32:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


@dataclass(frozen=True)
class Softmax:
    plan: Pipeline
    scale: Float32  # the softmax scale times log2(e); positive
    row_max: cute.Tensor  # subtracted from each row, in log2 units; it may lag the true maximum
    row_sum: cute.Tensor  # this thread's part of each row's sum
    factor: cute.Tensor  # what O must be multiplied by, since `row_max` moved
    moved: cute.Tensor  # whether it did, in any row of the warp

    @staticmethod
    def create(plan: Pipeline, scale: Float32) -> "Softmax":
        row_max, row_sum, factor = (cute.make_rmem_tensor(2, Float32) for _ in range(3))
        return Softmax(plan, scale, row_max, row_sum, factor, ptx.variable(Int32(0)))

    def start(self, scores: cute.Tensor) -> None:
        """Turn a tile's first block of scores into unnormalized probabilities."""
        self.start_max(scores)
        for row, total in enumerate(self._exponentiate(scores)):
            self.row_sum[row] = total

    def start_max(self, scores: cute.Tensor) -> None:
        for row, top in enumerate(self.tops(scores)):
            self.row_max[row] = cute.arch.fmax(across_row(cute.arch.fmax, top), LOWEST)

    def observe(self, scores: cute.Tensor) -> None:
        """Move `row_max` if a later block needs it. `rescale` must precede that block's PV."""
        self._follow(*self.tops(scores))

    def exponentiate(self, scores: cute.Tensor) -> None:
        self.count(*self._exponentiate(scores))

    @cute.jit
    def rescale(self, output: cute.Tensor) -> None:
        if const_expr(self.plan.rescale_threshold == 0) or self.moved[0] != 0:
            self.multiply(output)

    def weights(self, scores: cute.Tensor, part: slice = slice(None)) -> list[Float32]:
        """2^(score - row_max) for that part of the scores, which stay as they are."""
        places = range(cute.size(scores))[part]
        return [self.power(self._exponent(scores[i], i), i) for i in places]

    def exponents(self, scores: cute.Tensor, part: slice) -> list[Float32]:
        return [self._exponent(scores[i], i) for i in range(cute.size(scores))[part]]

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalizer and natural log-sum-exp: 0 and -inf for a row with no keys."""
        totals = [across_row(add, self.row_sum[row]) for row in ROWS]
        normalizers = [ptx.select(t == 0.0, Float32(0), cute.arch.rcp_approx(t)) for t in totals]
        return normalizers, [
            (self.row_max[row] + ptx.log2(totals[row])) * math.log(2) for row in ROWS
        ]

    def tops(self, scores: cute.Tensor) -> list[Float32]:
        """The largest of this thread's scores in each row, in log2 units."""
        rows = ([scores[i] for i in elements(scores, row)] for row in ROWS)
        return [_fold(cute.arch.fmax, values) * self.scale for values in rows]

    @cute.jit
    def _follow(self, top0: Float32, top1: Float32) -> None:
        threshold = self.plan.rescale_threshold
        if const_expr(threshold == 0):
            self.raise_max(top0, top1)
        else:
            # The vote covers the row's other lanes, so the usual path needs no shuffles.
            over = (top0 > self.row_max[0] + threshold) | (top1 > self.row_max[1] + threshold)
            moved = Boolean(cute.arch.vote_any_sync(over))
            self.moved[0] = Int32(moved)
            if moved:
                self.raise_max(top0, top1)

    def count(self, *sums: Float32) -> None:
        for row, total in enumerate(sums):
            self.row_sum[row] += total

    def raise_max(self, *tops: Float32) -> None:
        """Move `row_max` and `row_sum`, and leave in `factor` what O must be multiplied by."""
        for row, top in enumerate(tops):
            before = self.row_max[row]
            self.row_max[row] = cute.arch.fmax(before, across_row(cute.arch.fmax, top))
            self.factor[row] = ptx.exp2(before - self.row_max[row])
            product = ptx.multiply if self.plan.fixed_rounding else mul
            self.row_sum[row] = product(self.row_sum[row], self.factor[row])

    def _exponentiate(self, scores: cute.Tensor) -> list[Float32]:
        weights = self.weights(scores)
        for i, weight in enumerate(weights):
            scores[i] = weight
        return row_sums(weights)

    def _exponent(self, score: Float32, i: int) -> Float32:
        return ptx.fma(score, self.scale, -self.row_max[i // 2 % 2])

    def power(self, x: Float32, i: int) -> Float32:
        """2^x, for this thread's element `i`."""
        plan = self.plan
        place = 2 * (i // 4) + i % 2  # among this thread's elements of the row
        if int((place + 1) * plan.exp_emu_ratio) == int(place * plan.exp_emu_ratio):
            return ptx.exp2(x)
        if plan.lazy:
            x = cute.arch.fmin(x, 127.0)  # past this, the polynomial's exponent would wrap
        return polynomial_exp2(x, plan.exp_emu_degree)

    def multiply(self, output: cute.Tensor) -> None:
        for i in range(cute.size(output)):
            output[i] *= self.factor[i // 2 % 2]
