"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from dataclasses import dataclass

from fa4opt.workloads.features import COMMON_FEATURES

from ..lib.hardware import (
    FLOAT_BYTES,
    PANEL_COLUMNS,
    SWIZZLE_PERIOD,
    WARP_PANEL_BYTES,
    WARPGROUP_ROWS,
    ceil_div,
    round_up,
)
from ..lib.roles import CtaPlan

# What a workload may have beyond plain dense attention.
FEATURES = (*COMMON_FEATURES, "backward", "deterministic")
CONSUMERS = 2
CONSUMER_WARPS = 4 * CONSUMERS
TILE_KEYS = CONSUMERS * WARPGROUP_ROWS
STRIP_QUERIES = 8  # a strip is 8 queries by 64 columns of dQ: four floats for each of 128 threads
STRIP_BYTES = STRIP_QUERIES * PANEL_COLUMNS * FLOAT_BYTES
PREPARE_THREADS = 128
PREPARE_WARPS = PREPARE_THREADS // 32
TEAM_KNOBS = ("team_tiles", "last_tiles")  # they are arguments of the launch, in this order
OPERANDS = ("Q", "K", "V", "dO")
MAP_BYTES = 128  # of a tensor map

# Offsets into dynamic shared memory, after the channels' barriers.
TILE_STAGES = 4
MAILBOX, MAIL_BYTES = 0x200, 32
STATISTICS = 0x280

TERMS_BYTES = 16  # of a query's folded statistics
MATRIX_BYTES = 8 * TERMS_BYTES  # the tensor core reads unswizzled rows eight at a time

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
    fold_statistics: bool

    def rows(self, name: str) -> int:
        return TILE_KEYS if name in ("K", "V") else self.tile_m

    def columns(self, name: str) -> int:
        return self.head_dim if name in ("Q", "K") else self.head_dim_v

    def head_chunks(self, requests: int, rows: int) -> int:
        """`rows` is a dense request's queries, or all those of a packed batch."""
        if self.packed:
            return rows // self.tile_m + requests
        return requests * ceil_div(rows, self.tile_m)

    @property
    def statistics_bytes(self) -> int:
        """Of a chunk: each query's LSE, and then each query's sum of dO times O. If they are
        folded, each query has a row that holds both, as three bf16 terms and a zero."""
        return self.tile_m * (TERMS_BYTES if self.fold_statistics else 2 * FLOAT_BYTES)

    @property
    def sums_bytes(self) -> int:
        return self.tile_m * round_up(self.head_dim, PANEL_COLUMNS) * FLOAT_BYTES


@dataclass(frozen=True)
class Preparation(Chunks):
    sinks: bool


@dataclass(frozen=True)
class Plan(Chunks, CtaPlan):
    """The compile-time part of a workload, and the knobs that shape the code."""

    rings = ("K", "V", "Q", "dO", "dS", "dQ", "sums")
    barriers = {name: 0x40 * index for index, name in enumerate(("tile", *rings))}
    empty_row = 0x20

    grouped: bool
    in_parts: bool  # whether tiles may be split
    causal: bool
    windowed: bool
    capped: bool
    deterministic: bool
    makes_dk: bool  # and dQ, since both come from dS

    dv_apart: bool
    k_stages: int
    q_stages: int
    do_stages: int
    ds_stages: int
    dp_first: bool
    early_waits: str
    early_statistics: int
    prefetch_steps: int
    stage_dq: bool
    finish_early: bool
    stage_sums: bool
    discard_sums: bool
    evict_first: bool

    @property
    def makes_dv(self) -> bool:
        return not (self.makes_dk and self.dv_apart)

    @property
    def has_subgroups(self) -> bool:
        return self.in_parts and self.grouped

    @property
    def consumers(self) -> int:
        return CONSUMERS

    @property
    def fragment_registers(self) -> int:
        """Registers that a consumer thread needs at once for the operands of its products."""
        scores, packed = self.tile_m // 2, self.tile_m // 4
        kept = self.summed("V") // 2 if self.makes_dv else 0
        if not self.makes_dk:
            return kept + scores + packed
        early = packed if self.makes_dv and self.capped else 0
        dq = self.dq_panels * self.dq_queries // 2
        last = dq + packed * (2 if self.makes_dv else 1)
        return kept + self.summed("K") // 2 + max(2 * scores + early, last)

    @property
    def gradient_columns(self) -> int:
        """Room for a row of dK and one of dV."""
        return (self.panels("K") + self.panels("V")) * PANEL_COLUMNS

    @property
    def residents(self) -> tuple[str, ...]:
        """The operands that stay for a whole tile, in the order in which they are given up."""
        if not self.makes_dk:
            return ("K",)
        return ("K", "V") if self.k_stages > 1 else ("V", "K")

    def waits_early(self, name: str) -> bool:
        return self.early_waits in (name, "both")

    def summed(self, name: str) -> int:
        """The head size, rounded up to the 16 columns that one WGMMA sums over."""
        return round_up(self.columns(name), 16)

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

    def stages(self, name: str) -> int:
        rings = {"tile": TILE_STAGES, "Q": self.q_stages, "dO": self.do_stages}
        return (rings | {"K": self.k_stages, "dS": self.ds_stages}).get(name, 1)

    def slot_bytes(self, name: str) -> int:
        if name == "dS":  # at a tile's end, each warp also turns 16 rows of dK and dV around in it
            return CONSUMERS * max(self.panel_bytes("dS"), 4 * WARP_PANEL_BYTES)
        if name == "dQ":
            return self.sums_bytes if self.makes_dk and self.stage_dq else 0
        if name == "sums":
            return self.part_bytes if self.stage_sums else 0
        if name == "V" and not self.makes_dk:
            return 0
        return super().slot_bytes(name)

    @property
    def pickers_offset(self) -> int:
        return STATISTICS + self.q_stages * self.statistics_bytes

    @property
    def first_offset(self) -> int:
        pickers = 2 * MATRIX_BYTES if self.fold_statistics else 0
        return round_up(self.pickers_offset + pickers, SWIZZLE_PERIOD)
