"""Adds up dK and dV over the subgroups and parts of a split tile.

The first term stores its float32 sums, and the others wait for that and add theirs. The last waits
for them all, takes the sums, and writes the result. In deterministic mode, each waits for the one
before it. A term only waits for earlier tickets. Each warp has its own sums, in the order of its
registers, and its own count of the terms that are in them.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx
from ..lib.hardware import FLOAT_BYTES, WARP_ROWS, WARP_THREADS
from ..lib.integers import divide, divide_up
from ..lib.memory import load_or_zero
from .geometry import Geometry, Place, Splits
from .instructions import add_floats, count_up, wait_for_count
from .plan import CONSUMER_WARPS, TILE_KEYS, Plan

NAP = 100  # nanoseconds between looks at a counter
QUAD_BYTES = 4 * FLOAT_BYTES
AT_ONCE = 16  # quads that a thread has on their way

Quads = list[tuple[int, cute.Tensor, int]]  # an offset in the sums, a gradient, and a place in that


@dataclass(frozen=True)
class Relay:
    plan: Plan
    geometry: Geometry
    splits: Splits
    warp: Int32  # among the consumers' warps

    @cute.jit
    def add_up(self, gradients: dict[str, cute.Tensor], tile: Place) -> Boolean:
        """Returns whether the gradients are now those of the whole tile."""
        number, count, index = self._turn(tile)
        slot = Int64(index * CONSUMER_WARPS + self.warp)
        counter = self.splits.counters + 4 * slot
        sums = self.splits.sums + slot * (WARP_ROWS * self.plan.gradient_columns * FLOAT_BYTES)
        sums += Int64(QUAD_BYTES * tile.lane)
        is_last = number == count - 1
        if number > 0:
            needed = ptx.select(is_last | self.plan.deterministic, number, Int32(1))
            wait_for_count(counter, needed, NAP, self.plan.bounded_waits)
            if is_last:
                _take(_quads(gradients), sums)
        if ~is_last:
            _leave(_quads(gradients), sums, number == 0)
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                count_up(counter)
        return is_last

    def _turn(self, tile: Place) -> tuple[Int32, Int32, Int32]:
        """Which of how many terms this is, and where the tile's sums lie."""
        part, request, subgroups = tile.part, tile.request, self.splits.subgroups
        if not self.plan.has_subgroups:
            return part.number, part.count, part.tile
        first = request.number * divide_up(request.keys, TILE_KEYS)
        if self.plan.packed:
            first = divide(request.key_start, TILE_KEYS)[0] + request.number
        head, subgroup = self.geometry.kv_head(tile)
        index = (first + tile.block) * divide(self.geometry.sizes.kv_heads, subgroups)[0] + head
        index = ptx.select(subgroups > 1, index, part.tile)
        return subgroup * part.count + part.number, subgroups * part.count, index


def _quads(gradients: dict[str, cute.Tensor]) -> Quads:
    places = [(each, i) for each in gradients.values() for i in range(0, cute.size(each), 4)]
    return [(n * WARP_THREADS * QUAD_BYTES, *place) for n, place in enumerate(places)]


def _take(quads: Quads, sums: Int64) -> None:
    for first in range(0, len(quads), AT_ONCE):
        some = quads[first : first + AT_ONCE]
        loaded = [load_or_zero(sums, offset, Boolean(True), "cg") for offset, _, _ in some]
        for (_, gradient, start), words in zip(some, loaded, strict=True):
            for index, word in enumerate(words):
                gradient[start + index] += word.bitcast(Float32)


def _leave(quads: Quads, sums: Int64, first: Boolean) -> None:
    for offset, gradient, start in quads:
        add_floats(sums, offset, [gradient[start + i] for i in range(4)], first)
