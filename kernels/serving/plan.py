"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fa4opt.workloads.attention import MAX_DECODE_QUERIES

from ..hopper.plan import ELEMENT_BYTES, Pipeline, ceil_div

LOG2_E = math.log2(math.e)
PANEL_COLUMNS = 64  # shared memory holds a block as swizzled panels of 128-byte rows
ROW_BYTES = PANEL_COLUMNS * ELEMENT_BYTES
SHORT_BOX_ROWS = 32
DECODE_QUERIES = MAX_DECODE_QUERIES  # a request with at most this many may have its keys split

# Offsets into dynamic shared memory. Each channel has one 8-byte mbarrier a slot, in two rows.
MAX_STAGES = 8
EMPTY_ROW = 8 * MAX_STAGES
BARRIERS = {"Q": 0x000, "K": 0x080, "V": 0x100, "item": 0x180, "demand": 0x200}
ARRIVALS = 0x280  # a word for each consumer: how many pieces of its rows are done
ITEMS, ITEM_STAGES, ITEM_BYTES = 0x300, 4, 64
BUFFERS = 0x400

# The counters in global memory: one for each of the two queues, then those that count pieces.
QUEUES = 2
MAX_SHARES = 1024
MAX_CONSUMERS = 3
COUNTERS = QUEUES + MAX_SHARES * MAX_CONSUMERS

# A batch-invariant request is cut into at most this many pieces over all its KV heads, and its
# pieces times its queries stay within the second limit, which bounds the scratch memory.
INVARIANT_PIECES, INVARIANT_ROWS = 128, 256


@dataclass(frozen=True)
class Plan(Pipeline):
    """The compile-time part of a workload, and the knobs that shape the code."""

    head_dim_v: int
    group: int  # query heads to a KV head
    paged: bool  # else K and V are packed, one request after another
    box_rows: int  # keys in one TMA copy; 0 where pages are too small, and cp.async loads them
    prefill: bool  # whether a request may have more than DECODE_QUERIES queries
    causal: bool
    windowed: bool
    capped: bool
    sinks: bool
    batch_invariant: bool

    q_stages: int
    short_boxes: bool
    l2_fetch_bytes: int
    half_diagonal: bool
    evict_first: bool
    early_launch: bool
    code_shift: int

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
        return 16 * ceil_div(self.head_dim_v, 16)

    @property
    def partial_floats(self) -> int:
        """A row of a piece's result holds O, then its LSE, padded to whole 32-byte sectors."""
        return self.head_dim_v + 8

    @property
    def resident_ctas(self) -> int:
        """With one consumer, registers leave room for the next launch to start beside this one."""
        return 2 if self.consumers == 1 else 1

    @property
    def consumer_registers(self) -> int:
        return 256 - self.producer_registers if self.consumers == 1 else super().consumer_registers

    def columns(self, name: str) -> int:
        """Of "Q", "K", "V" or "O"."""
        return self.head_dim if name in ("Q", "K") else self.head_dim_v

    def element_bytes(self, name: str) -> int:
        return ELEMENT_BYTES

    def panel_columns(self, name: str) -> int:
        return ROW_BYTES // self.element_bytes(name)

    def box_columns(self, name: str) -> int:
        """In one TMA copy."""
        return self.panel_columns(name)

    def panels(self, name: str) -> int:
        return ceil_div(self.columns(name), self.panel_columns(name))

    def rows(self, name: str) -> int:
        return self.tile_m if name == "Q" else self.tile_n

    def stages(self, name: str) -> int:
        return self.q_stages if name == "Q" else self.kv_stages

    def slot_bytes(self, name: str) -> int:
        return self.panels(name) * self.rows(name) * ROW_BYTES

    def offset(self, name: str) -> int:
        """Where the ring of "Q", "K" or "V" starts, or the staging buffer "O"."""
        before = "QKV"[: "QKVO".index(name)]
        return BUFFERS + sum(self.stages(each) * self.slot_bytes(each) for each in before)

    @property
    def store_panels(self) -> int:
        return min(self.store_columns // PANEL_COLUMNS, self.panels("O"))

    @property
    def shared_bytes(self) -> int:
        return self.offset("O") + self.store_panels * self.tile_m * ROW_BYTES
