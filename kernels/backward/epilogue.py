"""Writes a finished tile's dK and dV. Each warp turns its own 16 rows around in shared memory,
and stores them 16 bytes a lane."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..hopper import ptx
from ..hopper.plan import WARP_ROWS
from ..serving.instructions import load_shared, store_global
from .geometry import Geometry, Place
from .plan import PANEL_COLUMNS, ROW_BYTES, TILE_KEYS, Plan

PANEL_WORDS = WARP_ROWS * ROW_BYTES // (32 * 4)  # that one lane holds


@dataclass(frozen=True)
class Epilogue:
    plan: Plan
    geometry: Geometry
    warp: Int32  # among the consumers' warps
    mDK: cute.Tensor
    mDV: cute.Tensor
    scale: Float32

    def store(self, name: str, gradient: cute.Tensor, tile: Place, room: cute.Pointer) -> None:
        plan, request, lane = self.plan, tile.request, cute.arch.lane_idx()
        tensor = self.mDK if name == "K" else self.mDV
        values = [gradient[i] for i in range(cute.size(gradient))]
        if name == "K":
            values = [value * self.scale for value in values]
        words = [ptx.pack(values[i], values[i + 1], plan.dtype) for i in range(0, len(values), 2)]
        start = room.toint() + self.warp * (WARP_ROWS * ROW_BYTES)
        rows = [4 * turn + (lane >> 3) for turn in range(WARP_ROWS // 4)]
        keys = [tile.block * TILE_KEYS + self.warp * WARP_ROWS + row for row in rows]
        targets = [
            self.geometry.row_address(tensor, request, request.key_start + key, tile.head)
            + Int64(16 * (lane & 7))
            for key in keys
        ]
        for panel in range(plan.panels(name)):
            cute.arch.sync_warp()
            for word in range(panel * PANEL_WORDS, min((panel + 1) * PANEL_WORDS, len(words)), 4):
                place = ptx.swizzled(lane & 15, word % PANEL_WORDS // 2 + (lane >> 4))
                ptx.store_matrices(start + place, words[word : word + 4])
            cute.arch.sync_warp()
            pieces = [load_shared(start + ptx.swizzled(row, lane & 7)) for row in rows]
            left = plan.size(name) - panel * PANEL_COLUMNS
            for key, target, piece in zip(keys, targets, pieces, strict=True):
                when = key < request.keys
                if left < PANEL_COLUMNS:
                    when &= 8 * (lane & 7) < left
                store_global(target + panel * ROW_BYTES, piece, when)
