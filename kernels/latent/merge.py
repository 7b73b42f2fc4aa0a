"""Joins the pieces of a tile whose keys were split, in the same launch.

A piece is 2 KiB a row, so one SM would take longer to read them all than the rest of a launch.
Every piece but the last ends its CTA's share. Those CTAs wait for the others, and each merges a
slice. One that has waited too long gives up, and whoever arrives last then merges everything. So
the launch ends even if its CTAs cannot all run at once. The bits do not depend on who merges.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, const_expr

from fa4opt.workloads.features import LATENT_CHANNELS

from ..lib import ptx
from ..lib.entry import own_warp
from ..lib.hardware import FLOAT_BYTES, LOG2_E, WARP_THREADS
from ..lib.integers import at_most, divide, divide_up
from ..lib.memory import FOUR_RESULTS, FOUR_ZEROS, store_global
from ..lib.softmax import LOWEST
from .instructions import consumer_barrier, consumer_thread, load_acquiring
from .outputs import Outputs, Tile
from .plan import VERDICT, Plan

# A tile's counter has three fields, which count the pieces that are done, those that gave up
# waiting, and those that will not look at it again.
ARRIVED, GAVE_UP, LEFT, FIELD = 1, 2**10, 2**20, 2**10 - 1
NOTHING, SLICE, EVERYTHING = range(3)
LOADS = 16  # of four floats, that a thread has in flight
MOST_AT_ONCE = 8  # pieces; a tile with more spreads them over several lanes


def _add(counter: Int64, amount: int, when: Boolean, order: str) -> Int32:
    """Returns the value from before. It has no branch, after which ptxas would take the warp to be
    divided, and would keep PV's descriptors out of the uniform registers."""
    code = f"mov.b32 {{$w0}}, 0; @go atom.{order}.gpu.global.add.u32 {{$w0}}, [{{$r0}}], {amount};"
    return ptx.guarded(code, when, counter, results=[Int32])


def _add_once(counter: Int64, amount: int) -> Int32:
    """For a whole warp."""
    return cute.arch.make_warp_uniform(_add(counter, amount, cute.arch.lane_idx() == 0, "acq_rel"))


def _load_four(address: Int64, offset: int, when: Boolean) -> Any:
    """From L2, where another SM's writes can be seen. ptxas keeps volatile loads in order."""
    code = f"{FOUR_ZEROS}@go ld.volatile.global.v4.f32 {FOUR_RESULTS}, [{{$r0}}+{offset}];"
    return ptx.guarded(code, when, address, results=[Float32] * 4)


def _load_lse(address: Int64, when: Boolean) -> Float32:
    code = "mov.b32 {$w0}, 0xff800000; @go ld.volatile.global.f32 {$w0}, [{$r0}];"
    return ptx.guarded(code, when, address, results=[Float32])


@dataclass(frozen=True)
class Merge:
    plan: Plan
    shared: cute.Pointer
    outputs: Outputs
    patience: Int32  # looks at the counter

    @cute.jit
    def join(self, tile: Tile) -> None:
        """All the consumers' threads call this, once they have written their piece."""
        verdict = ptx.shared_words(self.shared + VERDICT, 1)
        consumer_barrier()
        if own_warp() & 7 == 0:
            verdict[0] = self._arrive(tile)
        consumer_barrier()
        part = cute.arch.make_warp_uniform(verdict[0])
        seen = _add(self._counter(tile), LEFT, consumer_thread() == 0, "relaxed")
        if part != NOTHING:
            if tile.pieces <= 2:
                self._merge(tile, part, 2)
            elif tile.pieces <= 4:
                self._merge(tile, part, 4)
            else:
                self._merge(tile, part, MOST_AT_ONCE)
        store_global(self._counter(tile), [Int32(0)], divide(seen, LEFT)[0] == tile.pieces - 1)

    def _counter(self, tile: Tile) -> Int64:
        return (self.outputs.results.counters.iterator + tile.counter).toint()

    @cute.jit
    def _arrive(self, tile: Tile) -> Int32:
        counter, verdict = self._counter(tile), Int32(NOTHING)
        seen = _add_once(counter, ARRIVED) + ARRIVED
        if (seen & FIELD == tile.pieces) & (seen & (FIELD * GAVE_UP) != 0):
            verdict = Int32(EVERYTHING)
        elif tile.piece < tile.pieces - 1:
            looks = Int32(0)
            while (seen & FIELD < tile.pieces) & (looks < self.patience):
                seen, looks = cute.arch.make_warp_uniform(load_acquiring(counter)), looks + 1
            if seen & FIELD < tile.pieces:
                seen = _add_once(counter, GAVE_UP)
            verdict = ptx.select(seen & FIELD == tile.pieces, Int32(SLICE), verdict)
        return verdict

    @cute.jit
    def _merge(self, tile: Tile, part: Int32, at_once: cutlass.Constexpr) -> None:
        """A task is some columns of one row. `2^spread` lanes share it, each with some pieces."""
        spread = Int32(0)
        if const_expr(at_once == MOST_AT_ONCE):
            while (at_once << spread) < tile.pieces:
                spread += 1
        first, end = Int32(0), tile.rows * (LATENT_CHANNELS // 4 // (LOADS // at_once))
        if (part == SLICE) & (end > 0):
            size = divide_up(end, 2 * (tile.pieces - 1)) * 2  # whole sectors
            first, end = tile.piece * size, at_most((tile.piece + 1) * size, end)
        lane, of_warp = cute.arch.lane_idx(), Int32(WARP_THREADS) >> spread
        own, group = lane & (of_warp - 1), lane >> (5 - spread)
        for top in cutlass.range(first + (own_warp() & 7) * of_warp, end, 8 * of_warp, unroll=1):
            self._task(tile, top + own, top + own < end, group, spread, at_once)

    def _task(
        self, tile: Tile, task: Int32, wanted: Boolean, group: Int32, spread: Int32, at_once: int
    ) -> None:
        outputs, fours = self.outputs, LOADS // at_once
        step = LATENT_CHANNELS // fours  # between a task's runs of four columns
        row, column = divide(4 * task, step)
        lses, values = [], []
        for turn in range(at_once):
            piece = group * at_once + turn
            start, when = outputs.partial(tile, piece, row, 0), wanted & (piece < tile.pieces)
            lses.append(_load_lse(start + FLOAT_BYTES * LATENT_CHANNELS, when))
            start += Int64(FLOAT_BYTES * column)
            runs = (_load_four(start, FLOAT_BYTES * step * run, when) for run in range(fours))
            values.append([value for run in runs for value in run])

        sums = cute.make_rmem_tensor(4 * fours + 1, Float32)
        largest = ptx.variable(reduce(cute.arch.fmax, lses, Float32(LOWEST)))
        if at_once == MOST_AT_ONCE:
            _across_groups(largest, spread, cute.arch.fmax)
        weights = [ptx.exp2((lse - largest[0]) * LOG2_E) for lse in lses]
        for index, of_pieces in enumerate(zip(*values, strict=True)):
            total = Float32(0)
            for weight, value in zip(weights, of_pieces, strict=True):
                total = ptx.fma(weight, value, total)
            sums[index] = total
        sums[4 * fours] = sum(weights[1:], weights[0])
        if at_once == MOST_AT_ONCE:
            _across_groups(sums, spread, Float32.__add__)

        total, when = sums[4 * fours], wanted & (group == 0)
        normalizer = ptx.select(total == 0.0, Float32(0), cute.arch.rcp_approx(total))
        lse = ptx.fma(ptx.log2(total), Float32(math.log(2)), largest[0])
        if self.plan.sinks:
            normalizer *= outputs.beside_sink(tile, row, lse)
        target = outputs.address(tile, row, column)
        for run in range(fours):
            four = [sums[4 * run + index] * normalizer for index in range(4)]
            store_global(target + 2 * step * run, ptx.pack_all(four, self.plan.output_dtype), when)
        outputs.store_lse(tile, row, lse, when & (column == 0))


@cute.jit
def _across_groups(values: cute.Tensor, spread: Int32, combine: cutlass.Constexpr) -> None:
    for turn in cutlass.range(spread, unroll=1):
        for index in cutlass.range_constexpr(cute.size(values)):
            other = cute.arch.shuffle_sync_bfly(values[index], Int32(16) >> turn)
            values[index] = combine(values[index], other)
