"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from dataclasses import dataclass

from ..lib.hardware import ceil_div, round_up
from ..serving import plan as serving

# These and the barriers of "converted" lie between the serving kernel's barriers and its items.
SCALES = 0x290  # two floats for each slot of Q
CONVERTER_WARPS = 4

E4M3_LARGEST = 448
E4M3_TOP_EXPONENT = 8  # of the largest power of two that e4m3 holds
WIDEST_PRODUCT = 192  # ptxas must fit one WGMMA in the registers that a thread is launched with


@dataclass(frozen=True)
class Plan(serving.Plan):
    """`dtype` is the type of P and of the converted V, which the shared main loop works in."""

    rings = ("Q", "K", "V", "converted", "staging")
    barriers = serving.Plan.barriers | {"converted": 0x2A0}  # it has at most four slots

    wide_queries: bool  # Q is bf16

    converted_stages: int
    converter_registers: int
    flush_blocks: int

    @property
    def helpers(self) -> dict[str, int]:
        return super().helpers | {"converter": self.converter_registers}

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
        return round_up(self.head_dim_v, self.pv_columns)

    @property
    def resident_ctas(self) -> int:
        return 1

    @property
    def probability_registers(self) -> int:
        return self.tile_n // (8 if self.narrow else 4)

    @property
    def query_registers(self) -> int:
        return 4 * self.query_steps

    def element_bytes(self, name: str) -> int:
        narrow = {"Q": not self.wide_queries, "K": True, "V": True, "converted": self.narrow}
        return 1 if narrow.get(name) else 2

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

    def writers(self, name: str) -> int:
        return CONVERTER_WARPS if name == "converted" else super().writers(name)

    def readers(self, name: str) -> int:
        return CONVERTER_WARPS if name == "V" else super().readers(name)

    @property
    def store_panels(self) -> int:
        """The flushed part of O waits in the staging buffer, which must then hold whole rows."""
        return self.panels("O") if self.flush_blocks else super().store_panels
