"""From S to P, and from dP to dS, on a transposed accumulator.

A thread holds two keys, eight apart. Element `i` is of key `i // 2 % 2`, and of query
`8 * (i // 4) + i % 2 + 2 * (lane % 4)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..lib import ptx
from ..lib.hardware import FLOAT_BYTES, WARP_ROWS
from ..lib.memory import load_shared
from .geometry import Place
from .plan import STATISTICS, TILE_KEYS, Plan

OFFSETS, DELTAS = 0, 1  # a chunk has its negated LSEs in log2 units, and then its deltas
PART_BYTES = 16 * FLOAT_BYTES


class Scales(NamedTuple):
    softmax: Float32
    exponent: Float32  # turns a score, or its tanh under a cap, into log2 units
    cap: Float32  # the softmax scale over the cap


def statistic_index(query: Int32) -> Int32:
    """Where a chunk keeps a query's statistic, so that a thread reads four of its own at once."""
    return (query & ~15) + 2 * (query & 6) + ((query >> 2) & 2) + (query & 1)


def _load_part(start: Int32, part: int) -> Sequence[Float32]:
    return load_shared(start + part * PART_BYTES, Float32)


@dataclass(frozen=True)
class Statistics:
    """One statistic of a chunk's queries, as this thread reads it: 16 queries at a time."""

    address: Int32 | None  # None if the product has it already
    early: tuple[Sequence[Float32], ...]  # the first parts, which have been read already

    def of_part(self, part: int) -> list[Float32]:
        """For each element of 16 queries, that of its query."""
        if self.address is None:
            return [Float32(0)] * 8
        four = self.early[part] if part < len(self.early) else _load_part(self.address, part)
        return [four[i // 4 * 2 + i % 2] for i in range(8)]


@dataclass(frozen=True)
class Scores:
    plan: Plan
    shared: cute.Pointer
    warp: Int32  # among the consumers' warps
    window: Int32
    scales: Scales

    def statistics(self, slot: Int32, which: int) -> Statistics:
        plan = self.plan
        if plan.fold_statistics:
            return Statistics(None, ())
        start = self.shared.toint() + slot * plan.statistics_bytes + 16 * (cute.arch.lane_idx() & 3)
        start += STATISTICS + which * plan.tile_m * FLOAT_BYTES
        parts = range(min(plan.early_statistics, plan.tile_m) // 16)
        return Statistics(start, tuple(tuple(_load_part(start, n)) for n in parts))

    def exponentiate(
        self, scores: cute.Tensor, tile: Place, block: Int32, statistics: Statistics
    ) -> Callable[[], list[Int32]]:
        """Each score becomes P's slope, with the row's sum held fixed.

        Returns a function that gives P as an operand, which takes more registers.
        """
        for i in range(cute.size(scores) if self.plan.capped else 0):
            scores[i] = ptx.tanh(scores[i] * self.scales.cap)
        self._mask(scores, tile, block)
        words = cute.make_rmem_tensor(cute.size(scores) // 2, Int32)
        self._in_place(scores, words, statistics)
        if self.plan.capped:
            return lambda: [words[i] for i in range(cute.size(words))]
        return lambda: self.pack([scores[i] for i in range(cute.size(scores))])

    @cute.jit
    def _in_place(self, scores: cute.Tensor, words: cute.Tensor, statistics: Statistics) -> None:
        """The condition always holds. Not knowing that, ptxas must leave each result in its
        score's register, and cannot put the work off until dP is done. Without it, it spills."""
        if self.scales.exponent > 0:
            self._exponentiate(scores, words, statistics)

    def _exponentiate(
        self, scores: cute.Tensor, words: cute.Tensor, statistics: Statistics
    ) -> None:
        for part in range(self.plan.tile_m // 16):
            offsets = dict(enumerate(statistics.of_part(part), start=8 * part))
            p = [ptx.exp2(self._exponent(scores[i], offsets[i])) for i in offsets]
            for i, word in enumerate(self.pack(p) if self.plan.capped else (), start=4 * part):
                words[i] = word
            for i, weight in zip(offsets, p, strict=True):
                # A masked score is -inf, and the maximum keeps its slope from becoming NaN.
                cap_slope = cute.arch.fmax(1.0 - scores[i] * scores[i], 0.0)
                scores[i] = weight * cap_slope if self.plan.capped else weight

    def _exponent(self, score: Float32, offset: Float32) -> Float32:
        if self.plan.fold_statistics:
            return score * self.scales.exponent
        return ptx.fma(score, self.scales.exponent, offset)

    def ds(self, slopes: cute.Tensor, dp: cute.Tensor, statistics: Statistics) -> list[Float32]:
        """Without the softmax scale, which dQ and dK get once, at the end."""
        return [
            slopes[i] * (dp[i] - delta)
            for part in range(self.plan.tile_m // 16)
            for i, delta in enumerate(statistics.of_part(part), start=8 * part)
        ]

    def pack(self, values: Sequence[Float32]) -> list[Int32]:
        return ptx.pack_all(values, self.plan.dtype)

    @cute.jit
    def _mask(self, scores: cute.Tensor, tile: Place, block: Int32) -> None:
        """Queries past the end need no mask: their LSE makes P zero."""
        key = tile.block * TILE_KEYS + self.warp * WARP_ROWS
        # How far past the warp's first key the chunk's first query can see.
        reach = block * self.plan.tile_m + tile.request.shift - key
        if self._hides_any(tile.request.keys - key, reach):
            self._hide(scores, tile.request.keys - key, reach)

    def _hides_any(self, keys_left: Int32, reach: Int32) -> Boolean:
        if not self.plan.causal:
            return keys_left < WARP_ROWS
        if not self.plan.windowed:
            return reach < WARP_ROWS - 1
        return (reach < WARP_ROWS - 1) | (reach + self.plan.tile_m > self.window)

    def _hide(self, scores: cute.Tensor, keys_left: Int32, reach: Int32) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        distance = reach + 2 * (lane & 3) - (lane >> 2)
        for i in range(cute.size(scores)):
            key, query = 8 * (i // 2 % 2), 8 * (i // 4) + i % 2
            seen = distance >= key - query if plan.causal else (lane >> 2) + key < keys_left
            if plan.windowed:
                seen &= distance - self.window < key - query
            scores[i] = ptx.select(seen, scores[i], Float32(-Float32.inf))
