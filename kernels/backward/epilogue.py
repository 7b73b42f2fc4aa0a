"""Writes a finished tile's dK and dV. Each warp stores its own 16 rows."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import WARP_PANEL_BYTES, WARP_ROWS
from ..lib.staging import store_rows
from .geometry import Geometry, Place
from .plan import TILE_KEYS, Plan


@dataclass(frozen=True)
class Epilogue:
    plan: Plan
    geometry: Geometry
    warp: Int32  # among the consumers' warps
    mDK: cute.Tensor
    mDV: cute.Tensor
    scale: Float32

    def store(self, name: str, gradient: cute.Tensor, tile: Place, room: cute.Pointer) -> None:
        plan, request, lane = self.plan, tile.request, tile.lane
        tensor = self.mDK if name == "K" else self.mDV
        values = [gradient[i] for i in range(cute.size(gradient))]
        if name == "K":
            values = [value * self.scale for value in values]
        words = ptx.pack_all(values, plan.dtype)
        start = room.toint() + self.warp * WARP_PANEL_BYTES
        keys = tile.block * TILE_KEYS + self.warp * WARP_ROWS, request.keys
        head = self.geometry.kv_head(tile)[0]

        def address(key: Int32) -> Int64:
            return self.geometry.row_address(tensor, request, request.key_start + key, head)

        store_rows(start, 1, words, plan.columns(name), *keys, address, lane, plan.evict_first)
