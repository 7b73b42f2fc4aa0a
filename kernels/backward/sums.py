"""How each step's dQ reaches its chunk's fp32 sums.

The sums are never cleared: a chunk's first visitor stores, and the others wait for that and add.
In deterministic mode each waits for the one before it. Two adder warps take the steps in turn, and
do that waiting for the consumers. The sums keep the order of the consumers' registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ..lib import ptx
from ..lib.memory import store_shared
from .geometry import Geometry, Place, Scratch
from .instructions import add_bulk, add_floats, count_up, order_proxies, wait_for_count
from .plan import CONSUMERS, STRIP_BYTES, Plan
from .schedule import TileRing

ADDERS = 2
WRITTEN, ALLOWED = Plan.barriers["dQ"], Plan.barriers["dQ"] + Plan.empty_row
NAP = 40  # nanoseconds between looks at a counter


def initialize_handoff(shared: cute.Pointer) -> None:
    """Each pair of a consumer and an adder has an mbarrier in each direction."""
    for pair in range(CONSUMERS * ADDERS):
        for row, arrivals in ((WRITTEN, 4), (ALLOWED, 1)):
            cute.arch.mbarrier_init(ptx.aligned(shared + (row + 8 * pair), Int64, 8), arrivals)


@dataclass(frozen=True)
class Sums:
    plan: Plan
    geometry: Geometry
    scratch: Scratch
    shared: cute.Pointer
    passed: cute.Tensor  # the steps that this CTA has done so far

    def _advance(self, steps: Int32 | int) -> None:
        self.passed[0] += steps

    def _pair(self, consumer: Int32 | int, adder: Int32) -> Int32:
        return self.shared.toint() + 8 * (ADDERS * consumer + adder)

    def _wait(self, row: int, consumer: Int32 | int, count: Int32) -> None:
        pair = self._pair(consumer, count & 1)
        ptx.wait_parity(pair, row, (count >> 1) & 1, self.plan.bounded_waits)

    def _tell(self, row: int, consumer: Int32 | int, count: Int32) -> None:
        ptx.arrive(self._pair(consumer, count & 1), row, cute.arch.lane_idx() == 0)

    def _target(self, tile: Place, step: Int32) -> tuple[Int32, Int32]:
        """A step's chunk, and how many of its visitors come before this tile."""
        head, block = self.geometry.visit(tile, step)
        before = self.geometry.earlier_visitors(tile, block)
        return self.geometry.chunk(tile.request, head, block), before

    def _part(self, chunk: Int32, consumer: Int32 | int) -> Int64:
        return self.scratch.sums + Int64(CONSUMERS * chunk + consumer) * self.plan.part_bytes

    def _staging(self, consumer: Int32 | int) -> Int32:
        return self.shared.toint() + self.plan.offset("dQ") + consumer * self.plan.part_bytes


@dataclass(frozen=True)
class Handoff(Sums):
    """A consumer's end. It writes to shared memory with `stage_dq`, and else to the sums."""

    warp: Int32  # among the consumers' warps

    def acquire(self) -> None:
        self._wait(ALLOWED, self.warp >> 2, self.passed[0])

    def give(self, panels: Sequence[cute.Tensor], tile: Place, step: Int32) -> None:
        consumer, own = self.warp >> 2, 16 * (32 * (self.warp & 3) + cute.arch.lane_idx())
        values = [panel[i] for panel in panels for i in range(cute.size(panel))]
        strips = [values[i : i + 4] for i in range(0, len(values), 4)]
        if self.plan.stage_dq:
            for index, strip in enumerate(strips):
                store_shared(self._staging(consumer) + own + index * STRIP_BYTES, strip)
        else:
            chunk, before = self._target(tile, step)
            target = self._part(chunk, consumer) + Int64(own)
            for index, strip in enumerate(strips):
                add_floats(target, index * STRIP_BYTES, strip, before == 0)
        cute.arch.sync_warp()
        self._tell(WRITTEN, consumer, self.passed[0])
        self._advance(1)


@dataclass(frozen=True)
class Adder(Sums):
    number: Int32
    tiles: TileRing

    @cute.jit
    def run(self) -> None:
        if (self.number == 0) & self.plan.stage_dq:  # the staging buffers start out free
            for consumer in cutlass.range_constexpr(CONSUMERS):
                self._tell(ALLOWED, consumer, Int32(0))
        more = self.tiles.wait()
        while more:
            tile = self.tiles.read()
            self.tiles.release()
            steps = self.geometry.steps(tile)
            for step in cutlass.range((self.passed[0] ^ self.number) & 1, steps, ADDERS, unroll=1):
                self._add(tile, step, self.passed[0] + step)
            self._advance(steps)
            more = self.tiles.wait()

    def _add(self, tile: Place, step: Int32, count: Int32) -> None:
        plan = self.plan
        chunk, before = self._target(tile, step)
        needed = before if plan.deterministic else cute.min(before, Int32(1))
        wait_for_count(self.scratch.visits(chunk), needed, NAP, plan.bounded_waits)
        if plan.stage_dq:
            self._copy(chunk, before, count)
        else:
            for consumer in range(CONSUMERS):
                self._tell(ALLOWED, consumer, count)
            for consumer in range(CONSUMERS):
                self._wait(WRITTEN, consumer, count)
        with cute.arch.elect_one():
            count_up(self.scratch.visits(chunk))

    def _copy(self, chunk: Int32, before: Int32, count: Int32) -> None:
        order_proxies()
        for consumer in range(CONSUMERS):
            self._wait(WRITTEN, consumer, count)
            # TMA sees ordinary writes only after a fence. Here it costs the consumers nothing.
            cute.arch.fence_view_async_shared()
            source, target = self._staging(consumer), self._part(chunk, consumer)
            with cute.arch.elect_one():
                add_bulk(target, source, self.plan.part_bytes, before == 0)
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            self._tell(ALLOWED, consumer, count + 1)
        cute.arch.cp_async_bulk_wait_group(0)
        order_proxies()
