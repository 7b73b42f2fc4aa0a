"""What shapes the main loop of a forward pass. The shared device code reads only this."""

from dataclasses import dataclass

from .hardware import WARPGROUP_ROWS
from .roles import CtaPlan


@dataclass(frozen=True)
class Pipeline(CtaPlan):
    dtype: str
    head_dim: int
    causal: bool
    lse: bool

    tile_m: int
    tile_n: int
    kv_stages: int
    overlap: bool
    q_in_registers: bool
    rescale_threshold: int
    lazy_max: bool
    adaptive_max: bool
    early_exps: int
    paced_exps: int
    late_turn: bool
    half_diagonal: bool
    keep_addresses: bool
    exp_emu_ratio: float
    exp_emu_degree: int
    store_columns: int

    @property
    def consumers(self) -> int:
        return self.tile_m // WARPGROUP_ROWS

    @property
    def output_columns(self) -> int:
        return self.head_dim

    @property
    def lazy(self) -> bool:
        return self.overlap and self.lazy_max

    @property
    def pace(self) -> int:
        """The exponentials between two fences of a lazy step, or 0 to leave its order to ptxas."""
        return self.paced_exps if self.lazy else 0

    @property
    def fixed_rounding(self) -> bool:
        """Whether every arrangement of the loop must round alike."""
        return False

    @property
    def probability_registers(self) -> int:
        return self.tile_n // 4

    @property
    def query_registers(self) -> int:
        return self.head_dim // 4

    @property
    def fragment_registers(self) -> int:
        """For O, S, P and Q. Eight early weights fit in the registers that any softmax works in."""
        probabilities = self.probability_registers if self.overlap else 0
        queries = self.query_registers if self.q_in_registers else 0
        early = max(0, self.early_exps - 8) if self.lazy else 0
        return self.output_columns // 2 + self.tile_n // 2 + probabilities + queries + early
