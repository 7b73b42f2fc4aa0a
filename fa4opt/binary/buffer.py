"""The layout of the global-memory buffer that probes write to.

Every warp of the grid has a 64-byte header. A recorded warp has it at the start of a slot of its
own, with 8-byte records after it; the others' headers lie together at the start of the buffer.

A slot fills from its end down. A warp that is out of room, or is not recorded, writes to the last
word of its header, and goes on counting. So writes stay in bounds, and drops are known exactly.
"""

import math

import numpy as np

from fa4opt.core.records import Record

RECORD_BYTES = 8
HEADER = np.dtype(
    [
        ("entry_clock", "<u4"),
        ("sm", "<u4"),
        ("entry_ns", "<u8"),
        ("empty_pair", "<u4", 2),  # two clock reads with nothing between them
        ("exit_clock", "<u4"),
        ("room", "<i4"),  # bytes left at exit; negative after drops
        ("exit_ns", "<u8"),
        ("go_clock", "<u4"),  # when the wait for the previous launch ended, if there is one
        ("unused", "<u4"),
        ("go_ns", "<u8"),
        ("overflow", "<u8"),
    ]
)


def header_offset(name: str) -> int:
    assert HEADER.fields
    return HEADER.fields[name][1]


class Layout(Record):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    capacity: int = 0  # records a slot
    first_cta: int = 0
    recorded_ctas: int = 0
    warp_shift: int = 2  # one warp in 2^this is recorded: the first of each warpgroup
    outer_warps: bool = False  # with entry and exit probes alone: only the first and last stamp

    @property
    def ctas(self) -> int:
        return math.prod(self.grid)

    @property
    def warps(self) -> int:
        return math.ceil(math.prod(self.block) / 32)

    @property
    def recorded_warps(self) -> range:
        return range(0, self.warps, 1 << self.warp_shift)

    @property
    def slots_start(self) -> int:
        return self.ctas * self.warps * HEADER.itemsize

    @property
    def slot_bytes(self) -> int:
        return HEADER.itemsize + self.capacity * RECORD_BYTES

    @property
    def size(self) -> int:
        return self.slots_start + self.recorded_ctas * len(self.recorded_warps) * self.slot_bytes
