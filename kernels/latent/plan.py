"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fa4opt.workloads.features import LATENT_CHANNELS

from ..lib.hardware import (
    PANEL_COLUMNS,
    REGISTERS,
    SWIZZLE_PERIOD,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    round_up,
)
from ..lib.roles import CtaPlan

_OF_A_LATENT_CACHE = ("latent", "row_scales", "top_k", "extra_keys")
FEATURES = ("head_dim_v", "page_size", "wide_queries", "sinks", *_OF_A_LATENT_CACHE)

LATENT_PANELS = LATENT_CHANNELS // PANEL_COLUMNS
PACKED_PANELS = LATENT_PANELS // 2  # of latent channels in e4m3
CONSUMERS = 2
OWN_CHANNELS = LATENT_CHANNELS // CONSUMERS  # of O, in one consumer

# Offsets into dynamic shared memory, after the channels' barriers.
MAX_STAGES = 8
ITEMS, ITEM_STAGES, ITEM_BYTES = 0x200, 2, 32
VERDICT = 0x280  # which part of a split tile this CTA merges
ROW_FLOATS = 0x400  # tables with a float for each row
BIASES = 0x800  # a float for each key of each slot: 0, or -inf if it is absent
_ROW_TABLES = {"factors": 0, "normalizers": 2, "lse": 3, "exchange": 4}

MAX_CTAS = 256  # a warp merges up to this many pieces
PARTIAL_FLOATS = LATENT_CHANNELS + 8  # a piece's row: O, then its LSE, in whole 32-byte sectors
# Keys with scales are multiplied in fp16 as this many times their values, which centres its range.
SCALED_GAIN = 16


@dataclass(frozen=True)
class Plan(CtaPlan):
    """The compile-time part of a workload, and the knobs that shape the code."""

    rings: ClassVar[tuple[str, ...]] = ("KV", "scales", "Q", "P")
    barriers = {"KV": 0x000, "P": 0x080, "item": 0x100, "sums": 0x180}
    empty_row = 8 * MAX_STAGES
    # What the shared softmax asks of a plan, and this kernel does not vary.
    exp_emu_ratio: ClassVar[float] = 0
    fixed_rounding: ClassVar[bool] = False

    heads: int
    query_dtype: str
    fp8: bool
    row_scales: bool
    rotary: bool  # a key has 64 more channels, which are no part of V
    chosen: bool  # each query has a list of keys
    extra: bool  # and another, for a second cache
    sinks: bool
    boxed: bool  # TMA copies each block, from one page

    tile_m: int
    tile_n: int
    kv_stages: int
    p_stages: int
    q_register_panels: int
    pv_panels: int
    late_post: bool
    overlap: int
    cluster: int
    prefetch_blocks: int
    rescale_threshold: int
    l2_fetch_bytes: int
    evict_first: bool
    prefetch_queries: bool
    early_launch: bool

    @property
    def dtype(self) -> str:
        """Of PV. fp16 holds every e4m3 value, and loses an eighth of what bf16 would of a scale."""
        return "fp16" if self.fp8 else self.query_dtype

    @property
    def native(self) -> bool:
        """Whether QK runs in FP8."""
        return self.query_dtype == "fp8"

    @property
    def score_dtype(self) -> str:
        return "fp8" if self.native else self.dtype

    @property
    def page_scales(self) -> bool:
        """Whether a page has its keys' scales at its end, as powers of two."""
        return self.row_scales and not self.rotary

    @property
    def output_dtype(self) -> str:
        return "bf16" if self.fp8 else self.dtype

    @property
    def narrow(self) -> bool:
        """Whether the products are transposed, with the tile's rows on WGMMA's N axis."""
        return self.tile_m < WARPGROUP_ROWS

    @property
    def packed(self) -> bool:
        """Whether FP8 keys are widened only as they are multiplied, and not by the producer."""
        return self.native or (self.fp8 and self.narrow and not self.page_scales)

    @property
    def widened(self) -> bool:
        return self.fp8 and not self.packed

    @property
    def latent_panels(self) -> int:
        return PACKED_PANELS if self.packed else LATENT_PANELS

    @property
    def query_panels(self) -> int:
        return (PACKED_PANELS if self.native else LATENT_PANELS) + self.rotary

    def query_steps(self, first_panel: int = 0) -> range:
        """Of QK, 32 bytes each, from that panel on. In FP8 the rotary panel is half empty."""
        return range(4 * (self.query_panels - first_panel) - 2 * (self.native and self.rotary))

    @property
    def pv_parts(self) -> tuple[int, int]:
        """ptxas refuses a product of all 256 channels in a kernel that starts with 128 registers a
        thread, so a consumer's panels are in two parts."""
        return self.pv_panels, OWN_CHANNELS // PANEL_COLUMNS - self.pv_panels

    @property
    def gains(self) -> tuple[float, float]:
        """What the scores and the output must be multiplied by."""
        gain = 1 / SCALED_GAIN if self.row_scales else 1
        return gain if self.widened else 1, gain

    @property
    def consumers(self) -> int:
        return CONSUMERS

    @property
    def consumer_registers(self) -> int:
        """WGMMA's operands start at register 24, so 128 of O do not fit in 152."""
        if self.narrow:
            return 136 if self.tile_m == 32 else 120
        return 128 + (48 if self.packed else 32)

    @property
    def scorer_registers(self) -> int:
        others = self.producer_registers + CONSUMERS * self.consumer_registers
        return REGISTERS // WARPGROUP_THREADS - others

    @property
    def helpers(self) -> dict[str, int]:
        return {"producer": self.producer_registers, "scorer": self.scorer_registers}

    @property
    def roles(self) -> tuple[str, ...]:
        registers = self.helpers | {"consumer": self.consumer_registers}
        return tuple(sorted(registers, key=registers.__getitem__))

    @property
    def fragment_registers(self) -> int:
        """The scorer's: the operands that it holds, and a block's scores."""
        operands = 64 if self.packed and not self.native else 16 * self.q_register_panels
        return (
            operands + (2 if self.overlap else 1) * self.tile_m * self.tile_n // WARPGROUP_THREADS
        )

    @property
    def first_offset(self) -> int:
        return round_up(BIASES + 4 * self.tile_n * self.kv_stages, SWIZZLE_PERIOD)

    def biases(self, slot: Any) -> Any:
        return BIASES + 4 * self.tile_n * slot

    def row_table(self, name: str) -> int:
        return ROW_FLOATS + _ROW_TABLES[name] * 4 * self.tile_m

    def rows(self, name: str) -> int:
        if name == "scales":  # 16 bytes a key
            return self.tile_n // 8 if self.packed and self.row_scales else 0
        return self.tile_n if name == "KV" else self.tile_m

    def columns(self, name: str) -> int:
        """Counted as 16-bit values, in whole panels."""
        of_p = PACKED_PANELS if self.packed and self.row_scales else 1
        panels = {"KV": self.latent_panels + self.rotary, "P": of_p}
        panels["Q"] = self.query_panels - self.q_register_panels
        return panels.get(name, 1) * PANEL_COLUMNS

    def stages(self, name: str) -> int:
        stages = dict.fromkeys(("KV", "scales"), self.kv_stages)
        return (stages | {"P": self.p_stages, "item": ITEM_STAGES}).get(name, 1)

    def writers(self, name: str) -> int:
        """The arrivals that fill a slot: one a warp, and under cp.async one more for each lane."""
        if name == "KV" and not self.boxed:
            return 4 + (0 if self.widened else WARPGROUP_THREADS)
        return 1 if name in ("KV", "item") else 4
