"""The products for a tile of 8 to 32 rows. They are transposed, so that no row is padding.

Keys and channels lie on WGMMA's M axis, and the tile's rows on N. A thread's element `i` is at
`16 * warp + lane // 4 + 8 * (i // 2 % 2)` on M, and in its own row number `2 * (i // 4) + i % 2`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any, Self

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, WARP_ROWS
from ..lib.memory import store_global
from ..lib.products import accumulator, issue, product, shared_a, shared_b
from ..lib.softmax import LOWEST, Combine, own_rows
from . import instructions
from .instructions import read_floats, scorer_barrier, write_floats
from .operands import block
from .outputs import Outputs, Tile
from .plan import OWN_CHANNELS, Plan


def _row_number(i: int) -> int:
    return 2 * (i // 4) + i % 2


def _rows(plan: Plan) -> list[Int32]:
    own = 2 * (cute.arch.lane_idx() & 3)
    return [own + 8 * (number // 2) + number % 2 for number in range(plan.tile_m // 4)]


def _read(plan: Plan, table: Int32) -> list[Float32]:
    return [value for row in _rows(plan)[::2] for value in read_floats(table + 4 * row, 2)]


@dataclass(frozen=True)
class NarrowScores:
    """A row's scores are spread over all four warps. So that they seldom need to compare maxima,
    these only move when a score passes one by the threshold."""

    plan: Plan
    shared: Int32
    warp: Int32
    scale: Float32
    row_max: cute.Tensor  # in log2 units
    row_sum: cute.Tensor  # this thread's part
    factor: cute.Tensor

    fragment = None

    @classmethod
    def create(cls, plan: Plan, shared: Int32, scale: Float32, warp: Int32) -> Self:
        by_row = [cute.make_rmem_tensor(plan.tile_m // 4, Float32) for _ in range(3)]
        return cls(plan, shared, warp, scale, *by_row)

    def reset(self) -> None:
        self.row_max.fill(LOWEST)
        self.row_sum.fill(0.0)

    def issue(self, keys: Int32, slot: Int32) -> cute.Tensor:
        plan, scores = self.plan, self._biased(slot)
        mma, panels = product(plan.score_dtype, plan.tile_m, False), plan.query_panels
        a = shared_a(mma, block(plan, "KV", keys, panels))
        b = shared_b(mma, block(plan, "Q", self.shared + plan.offset("Q"), panels))
        issue(mma, scores, a, b, plan.chosen, plan.query_steps())
        return scores

    def hide(self, scores: cute.Tensor, first: Int32, end: Callable[[Int32], Int32]) -> None:
        """Mask all but the block's keys from `first` to each row's `end`."""
        keys, ends = own_rows(self.warp * WARP_ROWS), [end(row) for row in _rows(self.plan)]
        for i in range(cute.size(scores)):
            seen = (keys[i // 2 % 2] >= first) & (keys[i // 2 % 2] < ends[_row_number(i)])
            scores[i] = ptx.select(seen, scores[i], Float32(-math.inf))

    def exponentiate(self, scores: cute.Tensor) -> None:
        self.factor.fill(1.0)
        self._follow(scores)
        for i in range(cute.size(scores)):
            row = _row_number(i)
            scores[i] = ptx.exp2(ptx.fma(scores[i], self.scale, -self.row_max[row]))
            self.row_sum[row] += scores[i]

    def store(self, weights: cute.Tensor, target: Int32, slot: Int32, of_keys: Int32) -> None:
        self._store_weights(self._listed(weights), target)
        self._store_factors(slot)

    def finish(self, gain: Float32) -> None:
        scorer_barrier()  # the last maxima have been read
        totals = self._across_keys(add, self._listed(self.row_sum))
        inverses = [ptx.select(t == 0.0, Float32(0), cute.arch.rcp_approx(t)) for t in totals]
        self._write("normalizers", 0, [each * gain for each in inverses], self.warp == 0)
        lse = [(self.row_max[row] + ptx.log2(t)) * math.log(2) for row, t in enumerate(totals)]
        self._write("lse", 0, lse, self.warp == 0)

    def _biased(self, slot: Int32) -> cute.Tensor:
        """New scores. With chosen keys they start at -inf for those that are absent."""
        plan, biases = self.plan, self.shared + self.plan.biases(slot)
        scores = accumulator(product(plan.dtype, plan.tile_m, False), plan.tile_m)
        if plan.chosen:
            pair = [read_floats(biases + 4 * key)[0] for key in own_rows(self.warp * WARP_ROWS)]
            for i in range(cute.size(scores)):
                scores[i] = pair[i // 2 % 2]
        return scores

    def _store_weights(self, weights: list[Float32], target: Int32) -> None:
        lane, words = cute.arch.lane_idx(), ptx.pack_all(weights, self.plan.dtype)
        for step in range(self.plan.tile_m // 8):
            place = ptx.swizzled(8 * step + (lane & 7), 2 * self.warp + ((lane >> 3) & 1))
            instructions.store_two_transposed(target + place, words[2 * step : 2 * step + 2])

    def _store_factors(self, slot: Int32) -> None:
        self._write("factors", slot, self._listed(self.factor), self.warp == 0)

    @cute.jit
    def _follow(self, scores: cute.Tensor) -> None:
        if instructions.any_scorer(self._passes(scores)):
            self._raise_max(scores)

    def _tops(self, scores: cute.Tensor) -> list[Float32]:
        firsts = (i for i in range(cute.size(scores)) if i // 2 % 2 == 0)
        return [cute.arch.fmax(scores[i], scores[i + 2]) * self.scale for i in firsts]

    def _passes(self, scores: cute.Tensor) -> Any:
        limits = (each + self.plan.rescale_threshold for each in self._listed(self.row_max))
        return reduce(or_, (a > b for a, b in zip(self._tops(scores), limits, strict=True)))

    def _raise_max(self, scores: cute.Tensor) -> None:
        for row, top in enumerate(self._across_keys(cute.arch.fmax, self._tops(scores))):
            before = self.row_max[row]
            self.row_max[row] = cute.arch.fmax(before, top)
            self.factor[row] = ptx.exp2(before - self.row_max[row])
            self.row_sum[row] *= self.factor[row]

    def _across_keys(self, combine: Combine, values: list[Float32]) -> list[Float32]:
        for distance in (4, 8, 16):
            values = [combine(each, cute.arch.shuffle_sync_bfly(each, distance)) for each in values]
        self._write("exchange", self.warp, values, True)
        scorer_barrier()
        by_warp = [_read(self.plan, self._table("exchange", warp)) for warp in range(4)]
        return [reduce(combine, parts) for parts in zip(*by_warp, strict=True)]

    def _listed(self, by_row: cute.Tensor) -> list[Float32]:
        return [by_row[row] for row in range(cute.size(by_row))]

    def _table(self, name: str, slot: Any) -> Int32:
        return self.shared + self.plan.row_table(name) + 4 * self.plan.tile_m * slot

    def _write(self, name: str, slot: Any, values: list[Float32], when: Any) -> None:
        when = (cute.arch.lane_idx() < 4) & when
        for step, row in enumerate(_rows(self.plan)[::2]):
            write_floats(self._table(name, slot) + 4 * row, values[2 * step : 2 * step + 2], when)


@dataclass(frozen=True)
class NarrowValues:
    """One consumer's half of O, with a part for each panel."""

    plan: Plan
    warp: Int32  # in its warpgroup
    parts: tuple[cute.Tensor, ...]

    @classmethod
    def create(cls, plan: Plan, warp: Int32) -> Self:
        mma, panels = product(plan.dtype, plan.tile_m, False, "A"), OWN_CHANNELS // PANEL_COLUMNS
        parts = tuple(accumulator(mma, plan.tile_m) for _ in range(panels))
        return cls(plan, warp, parts)

    def sample(self, table: Int32) -> list[Float32]:
        """Between them, a warp's lanes get the numbers of all its rows."""
        return read_floats(table + 8 * (cute.arch.lane_idx() & (self.plan.tile_m // 2 - 1)), 2)

    def multiply(self, table: Int32) -> None:
        """By a number for each row."""
        for step, row in enumerate(self.rows()[::2]):
            pair = read_floats(table + 4 * row, 2)
            for part in self.parts:
                for i in range(4 * step, 4 * step + 4):
                    part[i] *= pair[i % 2]

    def issue(self, weights: Int32, values: Int32) -> None:
        plan = self.plan
        mma = product(plan.dtype, plan.tile_m, False, "A")
        b = shared_b(mma, block(plan, "P", weights, 1))
        for panel, part in enumerate(self.parts):
            start = values + panel * plan.panel_bytes("KV")
            issue(mma, part, shared_a(mma, block(plan, "KV", start, 1, turned=True)), b, True)

    def rows(self) -> list[Int32]:
        return _rows(self.plan)

    def store(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        for step in range(self.plan.tile_m // 8):
            row = 8 * step + (cute.arch.lane_idx() >> 2)
            start = outputs.address(tile, row, first_channel + self.warp * WARP_ROWS)
            for panel, part in enumerate(self.parts):
                words = ptx.pack_all([part[4 * step + i] for i in range(4)], self.plan.output_dtype)
                turned = [instructions.transpose(word) for word in words]
                outputs.store_sixteen(start + 2 * panel * PANEL_COLUMNS, turned, row < tile.rows)

    def deposit(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        channel, rows = first_channel + own_rows(self.warp * WARP_ROWS)[0], self.rows()
        starts = [outputs.partial(tile, tile.piece, row, channel) for row in rows]
        for panel, part in enumerate(self.parts):
            for i in range(cute.size(part)):
                number, offset = _row_number(i), panel * PANEL_COLUMNS + 8 * (i // 2 % 2)
                store_global(starts[number] + 4 * offset, [part[i]], rows[number] < tile.rows)
