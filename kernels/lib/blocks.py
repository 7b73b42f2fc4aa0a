"""Sources of key blocks: which blocks a tile visits, and what its rows may see of each.

A block is full if the warp's rows see all its keys, and else partial. Only a partial one is masked.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from . import ptx
from .hardware import WARP_ROWS
from .pipeline import Pipeline
from .softmax import elements, own_rows


@dataclass(frozen=True)
class KeyBlocks(ABC):
    """One consumer warp's view of a tile's blocks. The main loop goes from the last to block 0."""

    plan: Pipeline
    count: Int32

    @property
    def all_but_last_are_full(self) -> bool:
        """If the compiler knows that, the loop has no code for masks."""
        return False

    @abstractmethod
    def first_key(self, block: Int32) -> Int32: ...

    @abstractmethod
    def is_partial(self, first_key: Int32, keys: int) -> Boolean:
        """Whether any of these keys is hidden from any of the warp's rows."""

    @abstractmethod
    def hide(self, scores: cute.Tensor, first_key: Int32) -> None:
        """Set the scores of hidden keys to -inf."""

    def sees_only_half(self, block: Int32) -> Boolean:
        """Whether none of the warpgroup's rows sees a key in the block's second half."""
        return Boolean(False)

    @cute.jit
    def mask(self, scores: cute.Tensor, first_key: Int32, keys: int) -> None:
        if self.is_partial(first_key, keys):
            self.hide(scores, first_key)


class Rows(Protocol):
    """How a kernel numbers a tile's rows, and where the keys that each sees end."""

    def top(self, warp: Int32) -> Int32:
        """The first row of a consumer warp."""

    def end(self, row: Int32) -> Int32:
        """The key after the row's last. It never falls from one row to the next."""


@dataclass(frozen=True)
class KeyRange(KeyBlocks):
    """Neighbouring blocks, of which each row sees all the keys before its end."""

    origin: Int32 | int  # the first key of block 0
    rows: Rows
    warp: Int32  # among the consumers' warps

    @property
    def all_but_last_are_full(self) -> bool:
        return not self.plan.causal

    def first_key(self, block: Int32) -> Int32:
        return self.origin + block * self.plan.tile_n

    def is_partial(self, first_key: Int32, keys: int) -> Boolean:
        return self.rows.end(self.rows.top(self.warp)) - first_key < keys

    def sees_only_half(self, block: Int32) -> Boolean:
        bottom = self.rows.top(self.warp | 3) + (WARP_ROWS - 1)
        return self.rows.end(bottom) - self.first_key(block) <= self.plan.tile_n // 2

    def hide(self, scores: cute.Tensor, first_key: Int32) -> None:
        ends = [self.rows.end(row) - first_key for row in own_rows(self.rows.top(self.warp))]
        for row, end in enumerate(ends):
            own_end = end - 2 * (cute.arch.lane_idx() & 3)  # from this thread's first column
            for i in elements(scores, row):
                visible = self.sees(own_end, 8 * (i // 4) + i % 2)
                scores[i] = ptx.select(visible, scores[i], Float32(-math.inf))

    def sees(self, end: Int32, column: int) -> Boolean:
        return end > column


@dataclass(frozen=True)
class KeyWindow(KeyRange):
    """The same, where a row sees only the last `window` keys before its end."""

    window: Int32

    def is_partial(self, first_key: Int32, keys: int) -> Boolean:
        bottom_end = self.rows.end(self.rows.top(self.warp) + (WARP_ROWS - 1))
        return super().is_partial(first_key, keys) | (bottom_end - self.window > first_key)

    def sees(self, end: Int32, column: int) -> Boolean:
        return (end > column) & (end - self.window <= column)
