"""A warpgroup that makes each block of V fit for the PV product.

WGMMA transposes only 16-bit operands, so it cannot read an e4m3 V as it lies in the cache. The
block is either widened to fp16 or transposed, into a ring of its own.

A slot starts at a multiple of the swizzle's period. So `address ^ (n << 4)` moves by `n` chunks
within a row, which spares a register for each address.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..lib import ptx
from ..lib.channel import Channel
from ..lib.hardware import ROW_BYTES
from ..lib.memory import load_matrices, load_shared, store_matrices, store_shared, zero_shared
from ..serving.items import ItemRing
from .instructions import pick_bytes, widen
from .plan import Plan

PATCH_KEYS = 32


@dataclass(frozen=True)
class Converter(ABC):
    """A warp works on patches of 32 keys and 16 columns, one patch in every 64 columns."""

    plan: Plan
    items: ItemRing
    v: Channel
    converted: Channel
    warp: Int32

    @cute.jit
    def run(self) -> None:
        while self.items.wait():
            item = self.items.item()
            self.items.release()
            self._zero_tail(item.keys - item.origin - (item.blocks - 1) * self.plan.tile_n)
            for _ in cutlass.range(item.blocks, unroll=1):
                self._convert()

    @abstractmethod
    def load(self, address: Int32) -> Sequence[Int32]:
        """Read a patch, given the address of each lane's key."""

    @abstractmethod
    def store(self, slot: Int32, key: int, column: int, words: Sequence[Int32]) -> None:
        """Write this warp's patch of those that start at a key and a column."""

    @cute.jit
    def _zero_tail(self, keys: Int32) -> None:
        """TMA loads whole boxes, so the last block may go on past the request's last key. That
        could be NaN, which a weight of zero does not cancel."""
        if keys < self.plan.tile_n:
            self.v.wait()
            for key in cutlass.range(0, self.plan.tile_n, PATCH_KEYS, unroll=1):
                self._zero_patches(key, key + cute.arch.lane_idx() >= keys)
            cute.arch.sync_warp()

    def _zero_patches(self, key: Int32, when: cutlass.Boolean) -> None:
        for column in range(0, self.plan.head_dim_v, 64):
            zero_shared(self._source(key, column), when)

    def _convert(self) -> None:
        plan, v, converted = self.plan, self.v, self.converted
        patches = [
            (key, column)
            for column in range(0, plan.head_dim_v, 64)
            for key in range(0, plan.tile_n, PATCH_KEYS)
        ]
        ahead = plan.converter_registers // 8 - 3  # the most patches that fit without spills
        v.wait()
        converted.acquire()
        loaded = [self.load(self._source(*patch)) for patch in patches[:ahead]]
        slot = converted.data
        for index, patch in enumerate(patches):
            # ptxas moves no load ahead of a store, so the next load goes first.
            loaded += [self.load(self._source(*later)) for later in patches[index + ahead :][:1]]
            self.store(slot, *patch, loaded[index])
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        converted.close()  # each warp counts itself in
        v.release()

    def _source(self, key: Int32 | int, column: int) -> Int32:
        """The address of this lane's key in a patch."""
        own = self.v.data + ptx.swizzled(cute.arch.lane_idx(), self.warp)
        return (own ^ column % 128) + (column // 128 * self.plan.tile_n + key) * ROW_BYTES


@dataclass(frozen=True)
class Widener(Converter):
    """Each lane takes one key, so the swizzle spreads both loads and stores over all banks."""

    def load(self, address: Int32) -> Sequence[Int32]:
        return load_shared(address)

    def store(self, slot: Int32, key: int, column: int, words: Sequence[Int32]) -> None:
        own = slot + ptx.swizzled(cute.arch.lane_idx(), 2 * self.warp)
        start = column // 64 * self.plan.panel_bytes("converted") + key * ROW_BYTES
        for half in (0, 1):
            pairs = widen(words[2 * half]) + widen(words[2 * half + 1])
            store_shared((own ^ 16 * half) + start, pairs)


@dataclass(frozen=True)
class Transposer(Converter):
    """Every 16 keys come out in the order 0 1 8 9, 2 3 10 11, and so on. A consumer's threads hold
    their scores in that order too, so P needs no shuffles."""

    def load(self, address: Int32) -> Sequence[Int32]:
        return load_matrices(address, transposed=True)

    def store(self, slot: Int32, key: int, column: int, words: Sequence[Int32]) -> None:
        # A thread has two neighbouring columns. The upper half of the warp stores its odd one
        # first, which gives each matrix eight rows in different banks.
        lane = cute.arch.lane_idx()
        first = ptx.select(lane < 16, Int32(0x6420), Int32(0x7531))
        matrices = [
            pick_bytes(words[pair], words[pair + 1], selector)
            for pair in (0, 2)
            for selector in (first, first ^ 0x1111)
        ]
        row = 16 * self.warp + 2 * (lane & 7) + (((lane >> 2) ^ (lane >> 3)) & 1)
        own = slot + ptx.swizzled(row, lane >> 4)
        start = key // 128 * self.plan.panel_bytes("converted") + column * ROW_BYTES
        store_matrices((own ^ key % 128) + start, matrices)
