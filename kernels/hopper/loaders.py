"""Moves whole blocks of dense tensors between global and shared memory, with TMA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int16, Int32
from cutlass.cute.nvgpu import cpasync

from ..lib.channel import Channel
from ..lib.products import buffer_layout, ring
from .geometry import Tile
from .plan import Plan


class Tma(NamedTuple):
    """A tensor map, and the (position, column, head, batch) coordinates that it copies by."""

    atom: cute.CopyAtom
    tensor: cute.Tensor

    def partition(self, slots: cute.Tensor, ctas: int = 1) -> tuple[cute.Tensor, cute.Tensor]:
        """Shared (box, slot) and global (box, row block, column block, head, batch) views."""
        box = cute.product_each(slots.shape)[:2]
        boxes = cute.flat_divide(self.tensor, box)
        grouped = cute.group_modes(slots, 0, 2), cute.group_modes(boxes, 0, 2)
        rank = cute.arch.block_idx_in_cluster() if ctas > 1 else 0
        return cpasync.tma_partition(self.atom, rank, cute.make_layout(ctas), *grouped)


class Sources(NamedTuple):
    q: Tma
    k: Tma
    v: Tma


def tensor_map(
    plan: Plan, op: Any, tensor: cute.Tensor, rows: int, columns: int, ctas: int = 1
) -> Tma:
    """TMA reads zeros past the tensor's end and drops stores there, so any length works."""
    by_position = cute.make_tensor(tensor.iterator, cute.select(tensor.layout, mode=[1, 3, 2, 0]))
    box = cute.select(buffer_layout(plan.dtype, rows, columns, 1), mode=[0, 1])
    return Tma(*cpasync.make_tiled_tma_atom(op, by_position, box, (rows, columns), ctas))


@dataclass(frozen=True)
class DenseLoader:
    plan: Plan
    sources: Sources

    def fill(self, channel: Channel, block: Int32, head: Int32, batch: Int32) -> None:
        """Start loading a block into the slot that `channel` has acquired."""
        atom, slots, blocks = self._views(channel)
        source = blocks[None, block, 0, head, batch]
        full = channel.expect(self.plan.slot_bytes(channel.name))
        everyone = {"mcast_mask": Int16(2**channel.ctas - 1)} if channel.ctas > 1 else {}
        cute.copy(atom, source, slots[None, channel.slot], tma_bar_ptr=full, **everyone)
        channel.advance()

    def fill_queries(self, channel: Channel, parts: Sequence[Int32], tile: Tile) -> None:
        """Start loading a tile's queries, given the block of `plan.q_rows` for each part."""
        atom, slots, blocks = self._views(channel)
        full = channel.expect(self.plan.slot_bytes("Q"))
        first = 0 if self.plan.q_buffers == 1 else Int32(channel.position[0] & 1) * len(parts)
        for index, part in enumerate(parts):
            block = blocks[None, cute.max(part, Int32(0)), 0, tile.head, tile.batch]
            cute.copy(atom, block, slots[None, first + index], tma_bar_ptr=full)
        channel.advance()

    def _views(self, channel: Channel) -> tuple[cute.CopyAtom, cute.Tensor, cute.Tensor]:
        source = self.sources["QKV".index(channel.name)]
        name = "queries" if channel.name == "Q" else channel.name
        slots = ring(self.plan, channel.shared, name, self.plan.dtype)
        return source.atom, *source.partition(slots, channel.ctas)
