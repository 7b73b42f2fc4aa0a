"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from __future__ import annotations

from dataclasses import dataclass

from ..hopper.plan import WARPGROUP_THREADS, ceil_div
from ..serving import plan as serving
from ..serving.plan import ROW_BYTES

# These lie between the serving kernel's barriers and its items, in dynamic shared memory.
SCALES = 0x290  # two floats for each slot of Q
CONVERTED_BARRIERS = 0x2A0  # of the ring "converted", which has at most four slots

E4M3_LARGEST = 448
E4M3_TOP_EXPONENT = 8  # of the largest power of two that e4m3 holds
WIDEST_PRODUCT = 192  # ptxas must fit one WGMMA in the registers that a thread is launched with


@dataclass(frozen=True)
class Plan(serving.Plan):
    """`dtype` is the type of P and of the converted V, which the shared main loop works in."""

    wide_queries: bool  # Q is bf16

    converted_stages: int
    converter_registers: int
    flush_blocks: int
    keep_addresses: bool
    paced_exps: int

    @property
    def pace(self) -> int:
        return self.paced_exps if self.lazy else 0

    @property
    def pv_type(self) -> str:
        return self.dtype

    @property
    def narrow(self) -> bool:
        """Whether PV runs in e4m3."""
        return self.dtype == "fp8"

    @property
    def output_dtype(self) -> str:
        return "bf16"

    @property
    def weight_offset(self) -> int:
        """A row's largest weight is 2 to this power, or up to `rescale_threshold` more."""
        return E4M3_TOP_EXPONENT - self.rescale_threshold if self.narrow else 0

    @property
    def query_steps(self) -> int:
        """The WGMMAs in one QK. Each takes 32 bytes of a row of Q."""
        return ceil_div(self.head_dim, 32) * self.element_bytes("Q")

    @property
    def pv_columns(self) -> int:
        """Of one WGMMA."""
        return self.head_dim_v if self.head_dim_v <= WIDEST_PRODUCT else 128

    @property
    def output_columns(self) -> int:
        return self.pv_columns * ceil_div(self.head_dim_v, self.pv_columns)

    @property
    def threads(self) -> int:
        return (2 + self.consumers) * WARPGROUP_THREADS

    @property
    def resident_ctas(self) -> int:
        return 1

    @property
    def consumer_registers(self) -> int:
        at_launch = 65536 // self.threads // 8 * 8
        others = self.producer_registers + self.converter_registers
        spare = at_launch * (2 + self.consumers) - others
        return min(240, spare // self.consumers // 8 * 8)

    @property
    def fragment_registers(self) -> int:
        probabilities = self.tile_n // (8 if self.narrow else 4) if self.overlap else 0
        queries = 4 * self.query_steps if self.q_in_registers else 0
        early = max(0, self.early_exps - 8) if self.lazy else 0
        return self.output_columns // 2 + self.tile_n // 2 + probabilities + queries + early

    def element_bytes(self, name: str) -> int:
        """Of "Q", "K", "V", "converted" or "O"."""
        wide = {"Q": self.wide_queries, "converted": not self.narrow, "O": True}
        return 2 if wide.get(name) else 1

    def columns(self, name: str) -> int:
        """In e4m3, a converted block is transposed: its columns are keys."""
        return self.tile_n if name == "converted" and self.narrow else super().columns(name)

    def box_columns(self, name: str) -> int:
        """A box of half a row still lands in whole rows. A wider one that TMA pads with zeros cost
        fp8-decode-d64 up to 23% on an H100."""
        half = self.panel_columns(name) // 2
        return half if name != "Q" and self.columns(name) <= half else 2 * half

    def rows(self, name: str) -> int:
        if name == "converted" and self.narrow:
            return 64 * self.panels("O")
        return super().rows(name)

    def stages(self, name: str) -> int:
        return self.converted_stages if name == "converted" else super().stages(name)

    def offset(self, name: str) -> int:
        if name == "converted":
            return super().offset("O")
        if name == "O":
            return super().offset("O") + self.converted_stages * self.slot_bytes("converted")
        return super().offset(name)

    @property
    def store_panels(self) -> int:
        """The flushed part of O waits in the staging buffer, which must then hold whole rows."""
        return self.panels("O") if self.flush_blocks else super().store_panels

    @property
    def converted_panel_bytes(self) -> int:
        return self.rows("converted") * ROW_BYTES
