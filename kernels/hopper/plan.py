"""Everything that is fixed when the kernel is compiled, and the sizes that follow from it."""

from dataclasses import dataclass

from ..lib.hardware import WARPGROUP_ROWS
from ..lib.pipeline import Pipeline

# Offsets into dynamic shared memory, after the channels' barriers.
MAX_STAGES = 4
MAILBOX, MAIL_BYTES = 0xC0, 32  # the current tile, as the producer describes it to the consumers
RELAY = 0x100  # an mbarrier and a word a slot, for the tickets that a cluster shares


@dataclass(frozen=True)
class Plan(Pipeline):
    """The compile-time part of a dense workload, and the knobs that shape the code."""

    rings = ("queries", "K", "V", "O")
    barriers = {"Q": 0x00, "K": 0x40, "V": 0x80}
    empty_row = 8 * MAX_STAGES

    strips: bool
    chain_tiles: bool
    persistence: str
    tile_order: str
    cluster: int

    @property
    def ranks_per_ticket(self) -> int:
        """Tiles that a CTA takes at a time."""
        return 2 if self.tile_order == "paired" else 1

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

    def rows(self, name: str) -> int:
        """The ring "queries" holds the pieces of Q, whose channel passes a whole tile at once."""
        return {"Q": self.tile_m, "queries": self.q_rows, "O": self.tile_m}.get(name, self.tile_n)

    def columns(self, name: str) -> int:
        return self.store_columns if name == "O" else self.head_dim

    def stages(self, name: str) -> int:
        pieces = self.q_buffers * self.tile_m // self.q_rows
        return {"K": self.kv_stages, "V": self.kv_stages, "queries": pieces}.get(name, 1)
