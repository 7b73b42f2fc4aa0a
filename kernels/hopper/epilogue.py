"""Writes a finished tile. Each warp stores its own 16 rows, so no barrier is needed.

O has a staging buffer apart from Q's, so the next tile loads while this one drains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, WARP_PANEL_BYTES, WARP_ROWS
from ..lib.products import buffer
from ..lib.softmax import by_row, own_rows
from ..lib.staging import PANEL_WORDS, stage
from .geometry import Tile, top_query, warp_in_part
from .loaders import Tma
from .plan import Plan

Work = Callable[[], None]


@dataclass(frozen=True)
class Epilogue:
    plan: Plan
    shared: cute.Pointer
    warp: Int32  # among the consumers' warps
    tma: Tma
    mO: cute.Tensor  # (batch, position, head, column)
    mLSE: Any  # (batch, head, position), or None

    def store(
        self, tile: Tile, output: cute.Tensor, normalizers: Sequence[Float32], meanwhile: Work
    ) -> None:
        """`meanwhile` is other work, which runs while the rows reach the staging buffer."""
        words = ptx.pack_all(by_row(output, normalizers), self.plan.dtype)
        if self.plan.store_columns:
            self._store_staged(tile, words, meanwhile)
        else:
            self._store_direct(tile, words)
            meanwhile()

    @cute.jit
    def store_lse(self, tile: Tile, lse: Sequence[Float32]) -> None:
        gLSE = self.mLSE[tile.batch, tile.head, None]
        for row in cutlass.range_constexpr(2):
            position = own_rows(top_query(self.plan, tile, self.warp))[row]
            if ((cute.arch.lane_idx() & 3) == 0) & (position < self.mO.shape[1]):
                gLSE[position] = lse[row]

    def drain(self) -> None:
        """The last store must have read its staging buffer before the CTA gives that up."""
        if self.plan.store_columns:
            cute.arch.cp_async_bulk_wait_group(0, read=False)

    def _store_staged(self, tile: Tile, words: Sequence[Int32], meanwhile: Work) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        panels = plan.panels("O")
        start = self.shared + (plan.offset("O") + self.warp * (panels * WARP_PANEL_BYTES))
        sO, gO = self.tma.partition(buffer(plan.dtype, start, WARP_ROWS, PANEL_COLUMNS, panels))
        row_block = tile.query_block * (plan.q_rows // WARP_ROWS) + warp_in_part(plan, self.warp)
        for first in range(0, plan.panels("V"), panels):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            stage(start.toint(), words[first * PANEL_WORDS : (first + panels) * PANEL_WORDS], lane)
            if first == 0:
                meanwhile()
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            for panel in range(panels):
                target = gO[None, row_block, first + panel, tile.head, tile.batch]
                cute.copy(self.tma.atom, sO[None, panel], target)
            cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def _store_direct(self, tile: Tile, words: Sequence[Int32]) -> None:
        for row in cutlass.range_constexpr(2):
            position = own_rows(top_query(self.plan, tile, self.warp))[row]
            if position < self.mO.shape[1]:
                gO = cute.recast_tensor(self.mO[tile.batch, position, tile.head, None], Int32)
                for step in cutlass.range_constexpr(len(words) // 2):
                    gO[4 * step + (cute.arch.lane_idx() & 3)] = words[2 * step + row]
