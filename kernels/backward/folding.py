"""Folded statistics: the tensor core adds each query's offset to S, and takes its delta from dP.

A query is a column, so otherwise each warp would read a chunk's statistics in eight copies. Here
they are the B operand of one more step of each product. A is a *picker*, which is 1/2 where it
meets the terms that are wanted and else 0. A step sums over 16 terms, and reads the same 8 twice.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import tcgen05

from ..lib import products, ptx
from ..lib.memory import store_shared
from .plan import MATRIX_BYTES, STATISTICS, Plan

TWO_HALVES = 0x3F003F00  # in bf16
BLANK = -(2.0**127)  # in place of an offset of -inf, which dP's picker would turn into NaN


def term_word(offset: Float32, delta: Float32, unit: Float32, index: Int32) -> Int32:
    """One of the four words of a query's row. `unit` is the score that doubles a weight.

    Three bf16 terms hold every bit of a float."""
    offset = ptx.select(offset == -Float32.inf, Float32(BLANK), offset * unit)
    rest, terms = ptx.select(index < 2, offset, -delta), []
    for _ in range(3):
        terms.append((rest.bitcast(Int32) & -0x10000).bitcast(Float32))
        rest -= terms[-1]
    high, middle, low = terms
    return ptx.select(index & 1 == 0, ptx.pack(high, middle, "bf16"), low.bitcast(Int32))


def write_pickers(plan: Plan, shared: cute.Pointer) -> None:
    """One warp writes eight rows of the offsets' picker, and then eight of the deltas'."""
    lane = cute.arch.lane_idx()
    word = ptx.select(lane & 1 == lane >> 4, Int32(TWO_HALVES), Int32(0))
    store_shared(shared.toint() + plan.pickers_offset + 8 * lane, [word, word])
    cute.arch.fence_view_async_shared()


def issue_fold(
    plan: Plan, shared: cute.Pointer, which: int, scores: cute.Tensor, q_slot: Int32
) -> None:
    """Start adding statistic `which` of the chunk in a slot of Q, as a group of its own."""
    start = shared.toint()
    terms = _unswizzled(start + STATISTICS + q_slot * plan.statistics_bytes, MATRIX_BYTES)
    picker = _unswizzled(start + plan.pickers_offset + which * MATRIX_BYTES, 0)
    products.issue(products.product("bf16", plan.tile_m, False), scores, picker, terms, True)


def _unswizzled(start: Int32, stride: int) -> cute.Tensor:
    """An operand of one step. `stride` leads to the next eight rows, and the other stride is 0."""
    bits = Int64((start >> 4) & 0x3FFF) | ((stride >> 4) << 32)
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(bits), cute.make_layout((1, 1, 1)))
