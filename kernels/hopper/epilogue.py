"""Writes a finished tile. Each warp stores its own 16 rows, so no barrier is needed.

O has a staging buffer apart from Q's, so the next tile loads while this one drains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from . import ptx
from .geometry import Tile, query_of, warp_in_part
from .loaders import Tma
from .plan import ELEMENT_BYTES, WARP_ROWS, Plan
from .products import SWIZZLE_COLUMNS, buffer

PANEL_BYTES = WARP_ROWS * SWIZZLE_COLUMNS * ELEMENT_BYTES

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
        values = [output[i] * normalizers[i // 2 % 2] for i in range(cute.size(output))]
        words = [
            ptx.pack(values[i], values[i + 1], self.plan.dtype) for i in range(0, len(values), 2)
        ]
        if self.plan.store_columns:
            self._store_staged(tile, words, meanwhile)
        else:
            self._store_direct(tile, words)
            meanwhile()

    @cute.jit
    def store_lse(self, tile: Tile, lse: Sequence[Float32]) -> None:
        gLSE = self.mLSE[tile.batch, tile.head, None]
        for row in cutlass.range_constexpr(2):
            position = query_of(self.plan, tile, self.warp, row)
            if ((cute.arch.lane_idx() & 3) == 0) & (position < self.mO.shape[1]):
                gLSE[position] = lse[row]

    def drain(self) -> None:
        """The last store must have read its staging buffer before the CTA gives that up."""
        if self.plan.store_columns:
            cute.arch.cp_async_bulk_wait_group(0, read=self.plan.final_store_wait == "read")

    def _store_staged(self, tile: Tile, words: Sequence[Int32], meanwhile: Work) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        panels = plan.store_columns // SWIZZLE_COLUMNS
        start = self.shared + (plan.o_offset + self.warp * (panels * PANEL_BYTES))
        sO, gO = self.tma.partition(buffer(plan, start, WARP_ROWS, SWIZZLE_COLUMNS, panels))
        row_block = tile.query_block * (plan.q_rows // WARP_ROWS) + warp_in_part(plan, self.warp)
        for first in range(0, plan.head_dim // SWIZZLE_COLUMNS, panels):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            for step in range(4 * panels):
                place = ptx.swizzled(lane & 15, 2 * (step % 4) + (lane >> 4))
                word = 16 * first + 4 * step
                address = start.toint() + step // 4 * PANEL_BYTES + place
                ptx.store_matrices(address, words[word : word + 4])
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
            position = query_of(self.plan, tile, self.warp, row)
            if position < self.mO.shape[1]:
                gO = cute.recast_tensor(self.mO[tile.batch, position, tile.head, None], Int32)
                for step in cutlass.range_constexpr(len(words) // 2):
                    gO[4 * step + (cute.arch.lane_idx() & 3)] = words[2 * step + row]
