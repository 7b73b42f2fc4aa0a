"""Brings a tile's queries and descales to the consumers, and splits bf16 queries for e4m3."""

import math
from dataclasses import dataclass
from functools import reduce

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import ptx
from ..lib.channel import Channel
from ..lib.hardware import WARP_ROWS
from ..lib.integers import at_least
from ..lib.memory import load_shared, store_shared
from ..lib.softmax import across_row, own_rows
from ..serving.items import Item
from ..serving.loaders import QueryLoader
from ..serving.merge import warpgroup_barrier
from .instructions import narrow_pairs, subtract_pairs, unpack_bf16, widen
from .plan import SCALES, Plan

FLOAT_BIAS = 127
SPLIT_EXPONENT = 7  # of a row's largest value, so that rounding up stays within e4m3


def slot_scales(q: Channel) -> cute.Tensor:
    """What the scores and the output of the tile in Q's current slot are multiplied by."""
    return ptx.shared_words(q.shared + (SCALES + 8 * q.slot), 2, alignment=8, dtype=Float32)


@dataclass(frozen=True)
class ScaledQueryLoader(QueryLoader):
    """Reads the descales too, so that no consumer waits for global memory."""

    descales: tuple[cute.Tensor, ...]  # of Q, K and V, each as (request, KV head)

    def fill(self, item: Item, step: Int32) -> None:
        q, k, v = (each[item.request, item.kv_head] for each in self.descales)
        self.channel.acquire()
        scales = slot_scales(self.channel)
        # The softmax takes the largest product for the largest score. A negative scale would make
        # that wrong without a sign, so it gives NaN.
        scales[0], scales[1] = q * k, ptx.select(q * k >= 0.0, v, Float32(math.nan))
        super().fill(item, step)


def split_queries(plan: Plan, q: Channel, warp: Int32) -> list[Float32]:
    """Rewrite a warpgroup's bf16 rows in place, each as a power of two times the sum of two e4m3
    rows. Returns that power for this thread's two rows.

    Two terms have all eight bits of bf16, for every value within 2^9 of its row's largest. The 64
    bytes of 32 columns become 32 leading terms and then 32 remainders.
    """
    start = q.data
    factors = [_split_row(plan, start, row) for row in own_rows(warp * WARP_ROWS)]
    cute.arch.fence_view_async_shared()
    warpgroup_barrier(warp >> 2)
    return factors


def _split_row(plan: Plan, start: Int32, row: Int32) -> Float32:
    """Four lanes share a row, and each takes 8 of every 32 columns."""
    quarter, groups = cute.arch.lane_idx() & 3, range(plan.query_steps // 2)

    def address(group: int, chunk: Int32) -> Int32:
        panel = start + group // 2 * plan.panel_bytes("Q")
        return panel + ptx.swizzled(row, 4 * (group % 2) + chunk)

    pairs = [unpack_bf16(word) for group in groups for word in load_shared(address(group, quarter))]
    largest = reduce(cute.arch.fmax, (cute.math.absf(value) for pair in pairs for value in pair))
    exponent = across_row(cute.arch.fmax, largest).bitcast(Int32) >> 23
    power = at_least(exponent - SPLIT_EXPONENT, 1)  # with the bias of a float
    inverse = ((2 * FLOAT_BIAS - power) << 23).bitcast(Float32)
    halves = [ptx.pack(low * inverse, high * inverse, "fp16") for low, high in pairs]
    leading = [narrow_pairs(*halves[i : i + 2]) for i in range(0, len(halves), 2)]
    rounded = [pair for word in leading for pair in widen(word)]
    rests = [subtract_pairs(*both) for both in zip(halves, rounded, strict=True)]
    remainders = [narrow_pairs(*rests[i : i + 2]) for i in range(0, len(rests), 2)]
    for group in groups:
        for term, words in enumerate((leading, remainders)):
            target = address(group, 2 * term + (quarter >> 1)) + 8 * (quarter & 1)
            store_shared(target, words[2 * group : 2 * group + 2])
    return (power << 23).bitcast(Float32)
