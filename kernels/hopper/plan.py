"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

WARPGROUP_THREADS = 128
WARPGROUP_ROWS = 64  # the M of one WGMMA
WARP_ROWS = 16
ELEMENT_BYTES = 2

# Offsets into dynamic shared memory. Each channel has one 8-byte mbarrier a slot, in two rows.
MAX_STAGES = 4
BARRIERS = {"Q": 0x00, "K": 0x40, "V": 0x80}
EMPTY_ROW = 8 * MAX_STAGES
MAILBOX = 0xC0  # the current tile, as the producer describes it to the consumers
RELAY = 0x100  # an mbarrier and a word a slot, for the tickets that a cluster shares
BUFFERS = 0x400  # the 128-byte swizzle repeats every 1024 bytes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Typed(Protocol):
    """What the products read of any kernel's plan."""

    @property
    def dtype(self) -> str: ...


class Staffed(Protocol):
    """What channels and turns read of any kernel's plan."""

    @property
    def consumers(self) -> int: ...
    @property
    def pingpong(self) -> bool: ...
    @property
    def bounded_waits(self) -> bool: ...


@dataclass(frozen=True)
class Pipeline:
    """What shapes a consumer's main loop. The code that other kernels share reads only this."""

    dtype: str
    head_dim: int
    lse: bool

    tile_m: int
    tile_n: int
    kv_stages: int
    overlap: bool
    pv_wait: str
    pingpong: bool
    q_in_registers: bool
    rescale_threshold: int
    lazy_max: bool
    adaptive_max: bool
    early_exps: int
    exp_emu_ratio: float
    exp_emu_degree: int
    store_columns: int
    producer_registers: int
    bounded_waits: bool

    @property
    def consumers(self) -> int:
        return self.tile_m // WARPGROUP_ROWS

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError("each kernel lays out its own shared memory")

    @property
    def output_columns(self) -> int:
        return self.head_dim

    @property
    def lazy(self) -> bool:
        return self.overlap and self.lazy_max

    @property
    def holds_turn(self) -> bool:
        """Whether a lazy step keeps its turn at the tensor core through its early exponentials."""
        return False

    @property
    def pace(self) -> int:
        """The exponentials between two fences of a lazy step, or 0 to leave its order to ptxas."""
        return 0

    @property
    def consumer_registers(self) -> int:
        """An equal share of what the CTA was launched with, less the producer's."""
        at_launch = 65536 // self.threads // 8 * 8
        spare = at_launch * (1 + self.consumers) - self.producer_registers
        return min(240, spare // self.consumers // 8 * 8)

    @property
    def fragment_registers(self) -> int:
        """Registers a consumer thread needs at once for O, S, P and Q."""
        scores, probabilities = self.tile_n // 2, self.tile_n // 4
        queries = self.head_dim // 4 if self.q_in_registers else 0
        # Eight early weights fit in the registers that any softmax works in.
        early = max(0, self.early_exps - 8) if self.lazy else 0
        output = self.output_columns // 2
        return output + scores + (probabilities if self.overlap else 0) + queries + early


@dataclass(frozen=True)
class Plan(Pipeline):
    """The compile-time part of a dense workload, and the knobs that shape the code."""

    causal: bool

    half_diagonal: bool
    strips: bool
    chain_tiles: bool
    keep_addresses: bool
    late_turn: bool
    paced_exps: int
    persistence: str
    tile_order: str
    cluster: int
    final_store_wait: str
    code_shift: int

    @property
    def ranks_per_ticket(self) -> int:
        """Tiles that a CTA takes at a time."""
        return 2 if self.tile_order == "paired" else 1

    @property
    def holds_turn(self) -> bool:
        return self.late_turn

    @property
    def pace(self) -> int:
        return self.paced_exps if self.lazy else 0

    @property
    def chained(self) -> bool:
        return self.chain_tiles and self.overlap and self.persistence != "off"

    @property
    def q_buffers(self) -> int:
        """In a chain, the next tile's queries arrive while this tile's are still being read."""
        return 2 if self.chained and not self.q_in_registers else 1

    @property
    def q_rows(self) -> int:
        """Queries that are loaded in one piece."""
        return WARPGROUP_ROWS if self.strips else self.tile_m

    @property
    def q_bytes(self) -> int:
        return self.tile_m * self.head_dim * ELEMENT_BYTES

    @property
    def kv_bytes(self) -> int:
        """One slot of K, or one of V."""
        return self.tile_n * self.head_dim * ELEMENT_BYTES

    @property
    def k_offset(self) -> int:
        return BUFFERS + self.q_buffers * self.q_bytes

    @property
    def v_offset(self) -> int:
        return self.k_offset + self.kv_stages * self.kv_bytes

    @property
    def o_offset(self) -> int:
        return self.v_offset + self.kv_stages * self.kv_bytes

    @property
    def shared_bytes(self) -> int:
        return self.o_offset + self.tile_m * self.store_columns * ELEMENT_BYTES
