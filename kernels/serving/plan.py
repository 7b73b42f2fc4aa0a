"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from dataclasses import dataclass
from typing import ClassVar

from fa4opt.workloads.features import COMMON_FEATURES

from ..lib.hardware import PANEL_COLUMNS, round_up
from ..lib.pipeline import Pipeline

# What a workload may have beyond plain dense attention.
FEATURES = (*COMMON_FEATURES, "page_size", "batch_invariant")
SHORT_BOX_ROWS = 32

# Offsets into dynamic shared memory, after the channels' barriers.
MAX_STAGES = 8
ARRIVALS = 0x280  # a word for each consumer: how many pieces of its rows are done
ITEMS, ITEM_STAGES, ITEM_BYTES = 0x300, 4, 64

# The counters in global memory: one for each of the two queues, then two for each consumer's rows
# of each tile that is split.
QUEUES = 2
MAX_SHARES = 1024
MAX_CONSUMERS = 3
MAX_HELPERS = 16  # of a merge
COUNTER_WORDS = QUEUES + 2 * MAX_SHARES * MAX_CONSUMERS


@dataclass(frozen=True)
class Plan(Pipeline):
    """The compile-time part of a workload, and the knobs that shape the code."""

    rings: ClassVar[tuple[str, ...]] = ("Q", "K", "V", "staging")
    barriers = {"Q": 0x000, "K": 0x080, "V": 0x100, "item": 0x180, "demand": 0x200}
    empty_row = 8 * MAX_STAGES

    head_dim_v: int
    group: int  # query heads to a KV head
    paged: bool  # else K and V are packed, one request after another
    box_rows: int  # keys in one TMA copy; 0 where pages are too small, and cp.async loads them
    tiled: bool  # whether any request may go to the queue of whole tiles
    windowed: bool
    capped: bool
    sinks: bool
    batch_invariant: bool

    q_stages: int
    short_boxes: bool
    copy_lanes: int
    l2_fetch_bytes: int
    evict_first: bool
    early_launch: bool
    chain_tiles: bool
    box_stores: bool

    @property
    def splits(self) -> bool:
        """Whether a tile's keys may be cut into pieces. A row's bits then depend on the cuts, and
        so on the other queries of its step."""
        return not self.batch_invariant

    @property
    def splits_tiles(self) -> bool:
        """Whether that also holds for requests with many queries."""
        return self.splits and self.tiled and not self.windowed

    @property
    def fixed_rounding(self) -> bool:
        return self.batch_invariant

    @property
    def tile_queries(self) -> int:
        """A tile's rows are the heads of its first query, then those of the next, and so on."""
        return self.tile_m // self.group

    @property
    def box_queries(self) -> int:
        """Queries in one TMA copy."""
        short = self.short_boxes and SHORT_BOX_ROWS % self.group == 0
        return SHORT_BOX_ROWS // self.group if short else self.tile_queries

    @property
    def key_alignment(self) -> int:
        """A window's first block starts at a multiple of this."""
        if self.batch_invariant:
            return self.tile_n  # so that a row's blocks do not depend on its tile
        return max(1, self.box_rows) if self.paged else 1

    @property
    def output_dtype(self) -> str:
        return self.dtype

    @property
    def output_columns(self) -> int:
        return round_up(self.head_dim_v, 16)

    @property
    def partial_floats(self) -> int:
        """A row of a piece's result holds O, then its LSE, padded to whole 32-byte sectors."""
        return self.head_dim_v + 8

    @property
    def resident_ctas(self) -> int:
        """With one consumer, registers leave room for the next launch to start beside this one."""
        return 2 if self.consumers == 1 else 1

    @property
    def store_panels(self) -> int:
        return min(self.store_columns // PANEL_COLUMNS, self.panels("O"))

    def rows(self, name: str) -> int:
        return self.tile_m if name in ("Q", "staging") else self.tile_n

    def columns(self, name: str) -> int:
        if name == "staging":
            return self.store_panels * PANEL_COLUMNS
        return self.head_dim if name in ("Q", "K") else self.head_dim_v

    def box_columns(self, name: str) -> int:
        """In one TMA copy."""
        return self.panel_columns(name)

    def stages(self, name: str) -> int:
        rings = {"Q": self.q_stages, "K": self.kv_stages, "V": self.kv_stages}
        return (rings | {"item": ITEM_STAGES}).get(name, 1)

    def writers(self, name: str) -> int:
        """The arrivals that fill a slot of a channel. Under cp.async, each lane makes one."""
        return 32 if name in ("K", "V") and not self.box_rows else 1

    def readers(self, name: str) -> int:
        """The warps that release it. Every warp but the scheduler reads an item."""
        return self.threads // 32 - 1 if name == "item" else 4 * self.consumers
