"""The producer: it fills the ring with blocks of keys, which are also the values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from fa4opt.workloads.features import LATENT_CHANNELS, ROTARY_CHANNELS

from ..fp8.instructions import widen
from ..lib import ptx
from ..lib.channel import Channel
from ..lib.hardware import PANEL_COLUMNS, ROW_BYTES
from ..lib.memory import store_shared
from ..lib.tma import EVICT_FIRST, EVICT_NORMAL, copy_box, prefetch_box
from . import instructions
from .cache import Place, Places, rotary_bytes, rotary_offset
from .instructions import (
    bf16_to_fp16,
    copy_or_zero,
    load_word,
    load_words,
    multiply_pairs,
)
from .plan import LATENT_PANELS, SCALED_GAIN, Plan
from .schedule import Blocks, Walk

_ROTARY_LANES = 16  # this lane and those after it find rotary channels, and the others latent ones


def publish(channel: Channel) -> None:
    """Count this warp's writes to the slot as done."""
    cute.arch.sync_warp()
    ptx.arrive(channel.full.toint(), 0, cute.arch.lane_idx() == 0)


@dataclass(frozen=True)
class Loader(ABC):
    plan: Plan
    kv: Channel
    places: Places
    state: Any

    @cute.jit
    def run(self) -> None:
        while self.places.ahead(0).exists:
            self._step()
        self.kv.outlast()

    def _step(self) -> None:
        self.fill(self.places.pop())
        self.kv.advance()
        if self.plan.prefetch_blocks:
            self.prefetch(self.places.ahead(self.plan.prefetch_blocks - 1))

    @abstractmethod
    def fill(self, place: Place) -> None:
        """Wait for a slot, and start to fill it."""

    @abstractmethod
    def prefetch(self, place: Place) -> None:
        """Bring a later block into L2."""


@dataclass(frozen=True)
class BoxLoader(Loader):
    """TMA, by one warp. Its state is the two tensor maps. In a cluster, each CTA loads half of the
    latent channels for both."""

    def fill(self, place: Place) -> None:
        plan, kv, (latent, rotary) = self.plan, self.kv, self.state
        policy = Int64(EVICT_FIRST if plan.evict_first else EVICT_NORMAL)
        copy = instructions.multicast_box if plan.cluster > 1 else copy_box
        kv.acquire()
        full, start = kv.expect(plan.slot_bytes("KV")).toint(), kv.data
        with cute.arch.elect_one():
            for panel in self._own_panels():
                target = start + panel * plan.panel_bytes("KV")
                copy(target, latent, (0, place.row, panel, place.entry), full, policy)
            if plan.rotary:
                target = start + plan.latent_panels * plan.panel_bytes("KV")
                copy_box(target, rotary, self._rotary_box(place), full, policy)

    def prefetch(self, place: Place) -> None:
        latent, rotary = self.state
        with cute.arch.elect_one():
            for panel in self._own_panels():
                prefetch_box(latent, (0, place.row, panel, place.entry))
            if self.plan.rotary:
                prefetch_box(rotary, self._rotary_box(place))

    def _own_panels(self) -> list[Any]:
        rank, half = cute.arch.block_idx()[0] & 1, self.plan.latent_panels // 2
        return [rank * half] if self.plan.cluster > 1 else [0, half]

    def _rotary_box(self, place: Place) -> tuple[Any, ...]:
        column = rotary_offset(self.plan, self.places.caches[0]) >> (0 if self.plan.fp8 else 1)
        return column, place.row, 0, place.entry


@dataclass(frozen=True)
class RowLoader(Loader):
    """Each warp gathers a quarter of a block's keys, one by one."""

    @property
    def rows(self) -> int:
        return self.plan.tile_n // 4

    @property
    def top(self) -> Int32:
        return (cute.arch.thread_idx()[0] >> 5) * self.rows

    def locate(self, place: Place) -> tuple[Int64, Boolean]:
        return self.places.address(place, cute.arch.lane_idx() >= _ROTARY_LANES)

    def spread(self, place: Place, lanes: int) -> Iterator[tuple[Int64, Int64, Boolean]]:
        """With `lanes` lanes to a key: the addresses of each of this lane's keys, and whether it
        is there."""
        address, present = self.locate(place)
        first = cute.arch.lane_idx() // lanes
        found = cute.arch.vote_ballot_sync(present) >> first
        return (
            (
                cute.arch.shuffle_sync(address, first + row),
                cute.arch.shuffle_sync(address, first + row + _ROTARY_LANES),
                (found >> row) & 1 == 1,
            )
            for row in range(0, self.rows, 32 // lanes)
        )

    def note_absent(self, place: Place) -> None:
        """Tell the scorer which keys are absent. Their rows hold zeros."""
        if self.plan.chosen:
            bias = ptx.select(self.locate(place)[1], Float32(0), Float32(-math.inf))
            address = self.kv.shared.toint() + self.plan.biases(self.kv.slot) + 4 * self.places.key
            when = cute.arch.lane_idx() < self.rows
            instructions.write_floats(address, [bias], when)

    def prefetch(self, place: Place) -> None:
        (address, present), plan = self.locate(place), self.plan
        instructions.prefetch_line(address, present)
        size = LATENT_CHANNELS * (1 if plan.fp8 else 2) + (16 if plan.row_scales else 0)
        for offset in range(ROW_BYTES, size, ROW_BYTES):
            is_latent = cute.arch.lane_idx() < _ROTARY_LANES
            instructions.prefetch_line(address + offset, present & is_latent)


@dataclass(frozen=True)
class CopyLoader(RowLoader):
    """cp.async, where eight lanes copy 128 bytes of a key."""

    def fill(self, place: Place) -> None:
        plan, lane, keys = self.plan, cute.arch.lane_idx(), list(self.spread(place, 8))
        self.kv.acquire()
        for index, (latent, rotary, present) in enumerate(keys):
            target = self.kv.data + ptx.swizzled(self.top + 4 * index + (lane >> 3), lane & 7)
            latent, rotary = (each + Int64(16 * (lane & 7)) for each in (latent, rotary))
            copy = partial(copy_or_zero, fetch_bytes=plan.l2_fetch_bytes, once=plan.evict_first)
            for panel in range(plan.latent_panels):
                copy(target + panel * plan.panel_bytes("KV"), latent + panel * ROW_BYTES, present)
            if rotary_bytes(plan) < ROW_BYTES:
                present &= 16 * (lane & 7) < rotary_bytes(plan)
            if plan.rotary:
                copy(target + plan.latent_panels * plan.panel_bytes("KV"), rotary, present)
        if plan.row_scales:
            self._copy_scales(place)
        instructions.arrive_after_copies(self.kv.full.toint())
        self.note_absent(place)
        publish(self.kv)

    @cute.jit
    def _copy_scales(self, place: Place) -> None:
        plan, (address, present) = self.plan, self.locate(place)
        start = (
            self.kv.shared.toint()
            + plan.offset("scales")
            + self.kv.slot * plan.slot_bytes("scales")
        )
        if cute.arch.lane_idx() < self.rows:
            copy_or_zero(start + 16 * self.places.key, address + LATENT_CHANNELS, present, 0)


@dataclass(frozen=True)
class WideningLoader(RowLoader):
    """Four lanes hold a key in FP8 in registers, which are its state. As soon as they have widened
    and stored it, they load one of the next block."""

    @staticmethod
    def parts(plan: Plan) -> int:
        """The 16 bytes that a lane holds of a key: one for a panel in e4m3, and two in bf16."""
        return LATENT_PANELS + plan.rotary + 2 * plan.row_scales

    def start(self) -> None:
        for index, key in enumerate(self.spread(self.places.ahead(0), 4)):
            self._load(index, *key)

    def fill(self, place: Place) -> None:
        keys = self.spread(self.places.ahead(0), 4)
        self.kv.acquire()
        self.note_absent(place)
        for index in range(self.rows // 8):
            self._store(index)
            if index == self.rows // 8 - 1:
                publish(self.kv)
            self._load(index, *next(keys))

    def _load(self, index: int, latent: Int64, second: Int64, present: Boolean) -> None:
        """Each lane holds one word of the scales."""
        plan, lane = self.plan, cute.arch.lane_idx() & 3
        in_e4m3, own = LATENT_CHANNELS - ROTARY_CHANNELS * plan.page_scales, Int64(16 * lane)
        parts = [(latent + own, offset) for offset in range(0, in_e4m3, PANEL_COLUMNS)]
        if plan.row_scales:
            rotary = latent + in_e4m3 if plan.page_scales else second
            parts += [(rotary + 2 * own, at) for at in (0, 16)]
            scales = second if plan.page_scales else latent + in_e4m3
            word = 4 * (lane & 1 if plan.page_scales else lane)
            self.state[0, len(parts), index] = load_word(scales + Int64(word), present, 0)
        elif plan.rotary:
            parts.append((second + own, 0))
        for part, (address, offset) in enumerate(parts):
            for at, word in enumerate(load_words(address, offset, 4, present)):
                self.state[at, part, index] = word

    def _store(self, index: int) -> None:
        plan, lane = self.plan, cute.arch.lane_idx()
        row = self.top + 8 * index + (lane >> 2)
        targets = [self.kv.data + ptx.swizzled(row, 2 * (lane & 3) + half) for half in (0, 1)]
        for panel, words in enumerate(self._widened(index)):
            for half, target in enumerate(targets):
                place = target + panel * plan.panel_bytes("KV")
                store_shared(place, words[4 * half : 4 * half + 4])

    def _widened(self, index: int) -> Iterator[list[Int32]]:
        """A panel at a time."""

        def held(part: int) -> list[Int32]:
            return [self.state[at, part, index] for at in range(4)]

        plan, in_e4m3 = self.plan, self.plan.panels("KV") - self.plan.row_scales
        factors = self._factors(index)
        for panel in range(in_e4m3):
            pairs = [pair for word in held(panel) for pair in widen(word)]
            factor = next(factors) if plan.row_scales else None
            yield pairs if factor is None else [multiply_pairs(each, factor) for each in pairs]
        if plan.row_scales:
            yield [bf16_to_fp16(pair, SCALED_GAIN) for pair in held(in_e4m3) + held(in_e4m3 + 1)]

    def _factors(self, index: int) -> Iterator[Int32]:
        """Each panel's scale, as a pair."""

        def paired(bits: Int32) -> Int32:
            factor = bits.bitcast(Float32) * SCALED_GAIN
            return ptx.pack(factor, factor, "fp16")

        own, first = self.state[0, self.parts(self.plan) - 1, index], cute.arch.lane_idx() & ~3
        for lane in range(4):
            if self.plan.page_scales:  # a byte is the exponent of a float32
                word = cute.arch.shuffle_sync(own, first + lane)
                yield from (paired(((word >> 8 * at) & 0xFF) << 23) for at in range(4))
            else:
                yield from [cute.arch.shuffle_sync(paired(own), first + lane)] * 2


@cute.jit
def produce(walk: Walk, kv: Channel, caches: Any, maps: Any, warp: Int32) -> None:
    plan, blocks = walk.plan, Blocks.of(walk)
    rows, depth = plan.tile_n // 4, 1 + max(plan.prefetch_blocks, int(plan.widened))
    key = warp * rows + (cute.arch.lane_idx() & (rows - 1))
    places = Places.start(plan, caches, blocks, key, depth)
    if const_expr(plan.boxed):
        BoxLoader(plan, kv, places, maps).run()
    elif const_expr(plan.widened):
        held = cute.make_rmem_tensor((4, WideningLoader.parts(plan), rows // 8), Int32)
        held.fill(0)
        loader = WideningLoader(plan, kv, places, held)
        loader.start()
        loader.run()
    else:
        CopyLoader(plan, kv, places, None).run()
