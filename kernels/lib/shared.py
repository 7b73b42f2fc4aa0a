"""Lays out dynamic shared memory: barriers and mail at fixed offsets, and then rings of blocks."""

from abc import ABC, abstractmethod
from typing import ClassVar

from .hardware import ELEMENT_BYTES, ROW_BYTES, SWIZZLE_PERIOD, ceil_div


class SharedMemory(ABC):
    """A plan names its rings and gives their sizes. Each ring starts where the one before ends."""

    rings: ClassVar[tuple[str, ...]]
    # Each channel has two rows of mbarriers, "full" and then "empty", with 8 bytes for each slot.
    barriers: ClassVar[dict[str, int]]
    empty_row: ClassVar[int]

    @abstractmethod
    def rows(self, name: str) -> int: ...

    @abstractmethod
    def columns(self, name: str) -> int: ...

    @abstractmethod
    def stages(self, name: str) -> int:
        """The slots of a ring or of a channel."""

    def element_bytes(self, name: str) -> int:
        return ELEMENT_BYTES

    @property
    def first_offset(self) -> int:
        return SWIZZLE_PERIOD

    def panel_columns(self, name: str) -> int:
        return ROW_BYTES // self.element_bytes(name)

    def panels(self, name: str) -> int:
        return ceil_div(self.columns(name), self.panel_columns(name))

    def panel_bytes(self, name: str) -> int:
        return self.rows(name) * ROW_BYTES

    def slot_bytes(self, name: str) -> int:
        return self.panels(name) * self.panel_bytes(name)

    def offset(self, name: str) -> int:
        return self._end_of(self.rings[: self.rings.index(name)])

    @property
    def shared_bytes(self) -> int:
        return self._end_of(self.rings)

    @classmethod
    def wait_names(cls) -> dict[int, str]:
        """What a trace calls the wait at each offset."""
        full = {offset: f"wait {name}" for name, offset in cls.barriers.items()}
        return full | {offset + cls.empty_row: f"{wait} slot" for offset, wait in full.items()}

    def _end_of(self, rings: tuple[str, ...]) -> int:
        return self.first_offset + sum(self.stages(each) * self.slot_bytes(each) for each in rings)
