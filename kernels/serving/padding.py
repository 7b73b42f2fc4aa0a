"""Gives the rows that are in no request a result: zeros in O, and -inf in LSE.

Q's loader does this once it has loaded its last tile, so it needs no launch of its own.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from ..lib import ptx
from ..lib.hardware import WARP_THREADS
from ..lib.integers import address_of, at_least, at_most, divide, warp_max, warp_sum
from ..lib.memory import store_global
from .geometry import Geometry


@dataclass(frozen=True)
class Padding:
    geometry: Geometry
    mO: cute.Tensor
    mLSE: Any

    @cute.jit
    def clear(self) -> None:
        """The CTAs take the rows in turn. As a rule the requests form one run, which is skipped."""
        geometry, rows = self.geometry, self.geometry.sizes.query_rows
        low, high, total = rows, Int32(0), Int32(0)
        for first in cutlass.range(0, geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = geometry.request(first + cute.arch.lane_idx())
            if request.queries > 0:
                low = at_most(low, request.query_start)
                high = at_least(high, request.query_start + request.queries)
                total += request.queries
        low, high, total = -warp_max(-low), warp_max(high), warp_sum(total)
        has_gaps = total < high - low
        run = ptx.select(has_gaps, Int32(0), at_least(high - low, 0))
        ctas = cute.arch.grid_dim()[0]
        for index in cutlass.range(cute.arch.block_idx()[0], rows - run, ctas, unroll=1):
            row, used = ptx.select(index < low, index, index + run), Boolean(False)
            if has_gaps:
                used = self._is_used(row)
            if ~used:
                self._clear_row(row)

    @cute.jit
    def _is_used(self, row: Int32) -> Boolean:
        used = Boolean(False)
        for first in cutlass.range(0, self.geometry.sizes.requests, WARP_THREADS, unroll=1):
            request = self.geometry.request(first + cute.arch.lane_idx())
            used |= (row >= request.query_start) & (row - request.query_start < request.queries)
        return Boolean(cute.arch.vote_any_sync(used))

    @cute.jit
    def _clear_row(self, row: Int32) -> None:
        """A lane writes 16 bytes at a time."""
        plan, lane, heads = self.geometry.plan, cute.arch.lane_idx(), self.mO.shape[1]
        parts = plan.head_dim_v // 8
        for index in cutlass.range(lane, heads * parts, WARP_THREADS, unroll=1):
            head, part = divide(index, parts)
            target = address_of(self.mO, row, head) + Int64(16 * part)
            store_global(target, [Int32(0)] * 4, Boolean(True))
            if const_expr(plan.lse):
                store_global(address_of(self.mLSE, head, row), [Float32(-math.inf)], part == 0)
        cute.arch.sync_warp()
