"""Hides the keys that a query may not see: those past the end, and those in its future."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from . import ptx
from .geometry import Sizes, Tile, query_of, top_query
from .plan import Plan
from .softmax import ROWS, elements


def keep_columns(
    scores: cute.Tensor, ends: Sequence[Int32], starts: Sequence[Int32] | None = None
) -> None:
    """Hide all of a block's columns but those from `starts[row]` up to `ends[row]`."""
    for row in ROWS:
        own = 2 * (cute.arch.lane_idx() & 3)  # this thread's first column
        end = ends[row] - own
        for i in elements(scores, row):
            column = 8 * (i // 4) + i % 2
            visible = end > column
            if starts is not None:
                visible &= starts[row] - own <= column
            scores[i] = ptx.select(visible, scores[i], Float32(-math.inf))


@dataclass(frozen=True)
class DenseMask:
    plan: Plan
    sizes: Sizes
    warp: Int32  # among the consumers' warps

    @cute.jit
    def apply(self, scores: cute.Tensor, tile: Tile, block: Int32) -> None:
        """Mask the block, if the warp's top row, which sees the fewest keys, needs it."""
        first_key = block * self.plan.tile_n
        top = top_query(self.plan, tile, self.warp)
        if self._keys_seen(top) - first_key < self.plan.tile_n:
            self._hide(scores, tile, first_key)

    @cute.jit
    def apply_by_halves(self, scores: cute.Tensor, tile: Tile, block: Int32) -> None:
        """Like `apply`, but a warp that sees all of the block's first half leaves that alone."""
        keys, size = self.plan.tile_n // 2, self.plan.tile_n // 4
        seen = self._keys_seen(top_query(self.plan, tile, self.warp))
        for half in cutlass.range_constexpr(cute.size(scores) // size):
            first_key = block * self.plan.tile_n + half * keys
            if seen - first_key < keys:
                piece = cute.make_tensor(scores.iterator + half * size, cute.make_layout(size))
                self._hide(piece, tile, first_key)

    def sees_only_half(self, tile: Tile, block: Int32) -> Boolean:
        """Whether even the warpgroup's bottom row sees no key in the block's second half."""
        bottom = top_query(self.plan, tile, self.warp | 3) + 15
        return self._keys_seen(bottom) - block * self.plan.tile_n <= self.plan.tile_n // 2

    def _keys_seen(self, query: Int32) -> Int32:
        """The causal mask is aligned bottom-right: the last query sees every key."""
        if not self.plan.causal:
            return self.sizes.seqlen_k
        return self.sizes.seqlen_k - cute.max(self.sizes.seqlen_q - 1 - query, Int32(0))

    def _hide(self, scores: cute.Tensor, tile: Tile, first_key: Int32) -> None:
        queries = (query_of(self.plan, tile, self.warp, row) for row in ROWS)
        keep_columns(scores, [self._keys_seen(query) - first_key for query in queries])
