"""Sizes that Hopper's instructions fix."""

import math

WARP_THREADS, WARPGROUP_THREADS = 32, 128
WARP_ROWS, WARPGROUP_ROWS = 16, 64  # of one WGMMA's result
REGISTERS = 65536  # of an SM
ELEMENT_BYTES, FLOAT_BYTES = 2, 4
# Shared memory holds a block as swizzled panels, whose rows have this many bytes.
ROW_BYTES = 128
PANEL_COLUMNS = ROW_BYTES // ELEMENT_BYTES
WARP_PANEL_BYTES = WARP_ROWS * ROW_BYTES
SWIZZLE_PERIOD = 8 * ROW_BYTES
LOG2_E = math.log2(math.e)  # exponentials have base 2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
