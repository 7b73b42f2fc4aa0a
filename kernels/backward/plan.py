"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

import math
from dataclasses import dataclass
from itertools import takewhile

from ..hopper.plan import ELEMENT_BYTES, WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_THREADS, ceil_div

LOG2_E = math.log2(math.e)
CONSUMERS = 2
TILE_KEYS = CONSUMERS * WARPGROUP_ROWS
PANEL_COLUMNS = 64  # of 16-bit elements, which fill the swizzle's 128 bytes
ROW_BYTES = PANEL_COLUMNS * ELEMENT_BYTES
FLOAT_BYTES = 4
STRIP_QUERIES = 8  # a strip is 8 queries by 64 columns of dQ: four floats for each of 128 threads
STRIP_BYTES = STRIP_QUERIES * PANEL_COLUMNS * FLOAT_BYTES
PREPARE_THREADS = 128
PREPARE_WARPS = PREPARE_THREADS // 32
TEAM_KNOBS = ("team_tiles", "last_tiles")  # they are arguments of the launch, in this order

# Offsets into dynamic shared memory. Each channel has one 8-byte mbarrier a slot, in two rows.
TILE_STAGES = 4
EMPTY_ROW = 0x20
BARRIERS = {"tile": 0x00, "K": 0x40, "V": 0x80, "Q": 0xC0, "dO": 0x100, "dS": 0x140, "dQ": 0x180}
BARRIERS["sums"] = 0x1C0
MAILBOX, MAIL_BYTES = 0x200, 32
STATISTICS = 0x280
SWIZZLE_PERIOD = 1024
BUFFERS = ("K", "V", "Q", "dO", "dS", "dQ", "sums")

# Words of the counters. Each kind of ticket has a cache line, and then each chunk has a word.
MAIN_TICKETS, VALUE_TICKETS, FINISH_TICKETS, FIRST_CHUNK = 0, 32, 64, 96


@dataclass(frozen=True)
class Chunks:
    """How queries are cut up. A chunk is `tile_m` queries of one head.

    Each chunk has its statistics, its fp32 sums of dQ, and a count of the tiles that have added to
    those. This is all that the first launch depends on.
    """

    dtype: str
    head_dim: int
    head_dim_v: int
    packed: bool

    tile_m: int
    early_launch: bool

    def panels(self, name: str) -> int:
        return ceil_div(self.size(name), PANEL_COLUMNS)

    def size(self, name: str) -> int:
        return self.head_dim if name in ("Q", "K") else self.head_dim_v

    def head_chunks(self, requests: int, rows: int) -> int:
        """`rows` is a dense request's queries, or all those of a packed batch."""
        if self.packed:
            return rows // self.tile_m + requests
        return requests * ceil_div(rows, self.tile_m)

    @property
    def statistics_bytes(self) -> int:
        """Of a chunk: each query's LSE, and then each query's sum of dO times O."""
        return 2 * self.tile_m * FLOAT_BYTES

    @property
    def sums_bytes(self) -> int:
        return self.tile_m * self.panels("Q") * PANEL_COLUMNS * FLOAT_BYTES


@dataclass(frozen=True)
class Preparation(Chunks):
    sinks: bool


@dataclass(frozen=True)
class Plan(Chunks):
    """The compile-time part of a workload, and the knobs that shape the code."""

    grouped: bool
    causal: bool
    windowed: bool
    capped: bool
    deterministic: bool
    makes_dv: bool
    makes_dk: bool  # and dQ, since both come from dS

    k_stages: int
    q_stages: int
    do_stages: int
    ds_stages: int
    pingpong: bool
    dp_first: bool
    early_waits: str
    early_statistics: int
    prefetch_steps: int
    stage_dq: bool
    finish_early: bool
    stage_sums: bool
    producer_registers: int
    code_shift: int
    bounded_waits: bool

    @property
    def consumers(self) -> int:
        return CONSUMERS

    @property
    def threads(self) -> int:
        return (1 + CONSUMERS) * WARPGROUP_THREADS

    @property
    def consumer_registers(self) -> int:
        at_launch = 65536 // self.threads // 8 * 8
        return (at_launch * (1 + CONSUMERS) - self.producer_registers) // CONSUMERS // 8 * 8

    @property
    def fragment_registers(self) -> int:
        """Registers that a consumer thread needs at once for the operands of its products."""
        scores, packed = self.tile_m // 2, self.tile_m // 4
        kept = self.columns("V") // 2 if self.makes_dv else 0
        if not self.makes_dk:
            return kept + scores + packed
        early = packed if self.makes_dv and self.capped else 0
        dq = self.dq_panels * self.dq_queries // 2
        last = dq + packed * (2 if self.makes_dv else 1)
        return kept + self.columns("K") // 2 + max(2 * scores + early, last)

    @property
    def residents(self) -> tuple[str, ...]:
        """The operands that stay for a whole tile, in the order in which they are given up."""
        if not self.makes_dk:
            return ("K",)
        return ("K", "V") if self.k_stages > 1 else ("V", "K")

    def waits_early(self, name: str) -> bool:
        return self.early_waits in (name, "both")

    def columns(self, name: str) -> int:
        """The head size, rounded up to the 16 columns that one WGMMA sums over."""
        return ceil_div(self.size(name), 16) * 16

    @property
    def shares_panels(self) -> bool:
        """Whether the consumers divide dQ by its columns. If not, they divide its queries."""
        return self.panels("Q") % CONSUMERS == 0

    @property
    def dq_panels(self) -> int:
        """In one consumer's part of dQ."""
        return self.panels("Q") // (CONSUMERS if self.shares_panels else 1)

    @property
    def dq_queries(self) -> int:
        """In one consumer's part of dQ."""
        return self.tile_m // (1 if self.shares_panels else CONSUMERS)

    @property
    def part_bytes(self) -> int:
        return self.sums_bytes // CONSUMERS

    def rows(self, name: str) -> int:
        return TILE_KEYS if name in ("K", "V") else self.tile_m

    def stages(self, name: str) -> int:
        rings = {"tile": TILE_STAGES, "Q": self.q_stages, "dO": self.do_stages}
        return (rings | {"K": self.k_stages, "dS": self.ds_stages}).get(name, 1)

    def slot_bytes(self, name: str) -> int:
        if name == "dS":  # at a tile's end, each warp also turns 16 rows of dK and dV around in it
            return max(self.tile_m * CONSUMERS, 4 * CONSUMERS * WARP_ROWS) * ROW_BYTES
        if name == "dQ":
            return self.sums_bytes if self.makes_dk and self.stage_dq else 0
        if name == "sums":
            return self.part_bytes if self.stage_sums else 0
        if name == "V" and not self.makes_dk:
            return 0
        return self.rows(name) * self.panels(name) * ROW_BYTES

    def offset(self, name: str) -> int:
        small = STATISTICS + self.q_stages * self.statistics_bytes
        before = takewhile(lambda each: each != name, BUFFERS)
        start = ceil_div(small, SWIZZLE_PERIOD) * SWIZZLE_PERIOD
        return start + sum(self.stages(each) * self.slot_bytes(each) for each in before)

    @property
    def shared_bytes(self) -> int:
        return self.offset(BUFFERS[-1]) + self.slot_bytes(BUFFERS[-1])
