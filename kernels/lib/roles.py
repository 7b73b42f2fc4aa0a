"""The table of a CTA's roles: each one's warpgroups and registers."""

from abc import abstractmethod
from dataclasses import dataclass

from .hardware import REGISTERS, WARPGROUP_THREADS
from .shared import SharedMemory

MOST_REGISTERS = 240


@dataclass(frozen=True)
class CtaPlan(SharedMemory):
    """What every warp-specialized kernel fixes when it is compiled.

    Each helper is one warpgroup. The consumers follow them, and share the remaining registers.
    """

    pingpong: bool
    producer_registers: int
    bounded_waits: bool
    code_shift: int

    @property
    def helpers(self) -> dict[str, int]:
        """Each one's registers a thread, in the order of their warps."""
        return {"producer": self.producer_registers}

    @property
    @abstractmethod
    def consumers(self) -> int: ...

    @property
    @abstractmethod
    def fragment_registers(self) -> int:
        """What a consumer thread needs at once for the operands of its products."""

    @property
    def resident_ctas(self) -> int:
        return 1

    @property
    def first_consumer_warp(self) -> int:
        return 4 * len(self.helpers)

    @property
    def threads(self) -> int:
        return (len(self.helpers) + self.consumers) * WARPGROUP_THREADS

    @property
    def consumer_registers(self) -> int:
        at_launch = REGISTERS // (self.resident_ctas * self.threads) // 8 * 8
        spare = at_launch * (len(self.helpers) + self.consumers) - sum(self.helpers.values())
        return min(MOST_REGISTERS, spare // self.consumers // 8 * 8)

    @property
    def roles(self) -> tuple[str, ...]:
        """In rising order of registers, by which a trace tells them apart."""
        return *sorted(self.helpers, key=self.helpers.__getitem__), "consumer"
