"""The products for a tile of 64 rows, which lie on WGMMA's M axis as usual."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, WARP_PANEL_BYTES, WARP_ROWS
from ..lib.memory import store_global
from ..lib.products import accumulator, issue, product, register_a, shared_a, shared_b
from ..lib.softmax import LOWEST, ROWS, Softmax, own_rows, row_sums
from ..lib.staging import stage
from .instructions import read_floats, write_floats
from .operands import block
from .outputs import Outputs, Tile
from .plan import OWN_CHANNELS, Plan


@dataclass(frozen=True)
class WideScores:
    plan: Plan
    shared: Int32
    warp: Int32
    softmax: Softmax
    fragment: Any  # the panels of Q that stay in registers

    @staticmethod
    def create(plan: Any, shared: Int32, scale: Float32, warp: Int32) -> "WideScores":
        mma = product(plan.score_dtype, plan.tile_n, True)
        columns = plan.q_register_panels * PANEL_COLUMNS * (2 if plan.native else 1)
        fragment = register_a(mma, columns) if columns else None
        return WideScores(plan, shared, warp, Softmax.create(plan, scale), fragment)

    def reset(self) -> None:
        self.softmax.row_max.fill(LOWEST)
        self.softmax.row_sum.fill(0.0)

    def issue(self, keys: Int32, slot: Int32, between: Iterator[None] | None = None) -> cute.Tensor:
        """After each panel's products, `between` goes on to its next stop."""
        plan, kept = self.plan, self.plan.q_register_panels
        mma, first = (product(plan.score_dtype, plan.tile_n, held) for held in (False, True))
        scores, biases = accumulator(mma, plan.tile_n), self.shared + plan.biases(slot)
        for step in range(plan.tile_n // 8 if plan.chosen else 0):
            pair = read_floats(biases + 32 * step + 8 * (cute.arch.lane_idx() & 3), 2)
            for index in range(4):
                scores[4 * step + index] = pair[index % 2]
        left, rest = plan.query_panels - kept, keys + kept * plan.panel_bytes("KV")
        a = shared_a(mma, block(plan, "Q", self.shared + plan.offset("Q"), left))
        runs = [(mma, a, shared_b(mma, block(plan, "KV", rest, left)), plan.query_steps(kept))]
        if kept:
            b = shared_b(first, block(plan, "KV", keys, kept))
            runs.insert(0, (first, self.fragment, b, range(4 * kept)))
        adds = plan.chosen
        for kind, a, b, steps in runs:
            for part in [steps[at : at + 4] for at in steps[::4]] if between else [steps]:
                issue(kind, scores, a, b, adds, part)
                next(between or iter(()), None)
                adds = True
        return scores

    def hide(self, scores: cute.Tensor, first: Int32, end: Callable[[Int32], Int32]) -> None:
        """Mask all but the block's keys from `first` to each row's `end`."""
        own = 2 * (cute.arch.lane_idx() & 3)
        low, highs = first - own, [end(row) - own for row in own_rows(self.warp * WARP_ROWS)]
        for i in range(cute.size(scores)):
            key = 8 * (i // 4) + i % 2
            seen = (low <= key) & (highs[i // 2 % 2] > key)
            scores[i] = ptx.select(seen, scores[i], Float32(-math.inf))

    def exponentiate(self, scores: cute.Tensor) -> None:
        self.softmax.factor.fill(1.0)
        self.softmax.observe(scores)
        self.softmax.exponentiate(scores)

    def keep_exponents(self, scores: cute.Tensor, exponents: cute.Tensor) -> None:
        self.softmax.factor.fill(1.0)
        self.softmax.observe(scores)
        for i, each in enumerate(self.softmax.exponents(scores, slice(None))):
            exponents[i] = each

    def weigh(self, exponents: cute.Tensor, target: Int32, slot: Int32) -> Iterator[None]:
        """The rest of a block's softmax, with a stop for each panel of QK but the last two."""
        count, stops, weights = cute.size(exponents), self.plan.query_panels - 2, list[Float32]()
        for stop in range(stops):
            due = range(len(weights), count * (stop + 1) // stops)
            weights += [self.softmax.power(exponents[i], i) for i in due]
            if self.plan.overlap == 2:
                ptx.fence_after(weights[due.start :])
            yield
        self.softmax.count(*row_sums(weights))
        self._store(weights, target, slot)

    def store(self, weights: cute.Tensor, target: Int32, slot: Int32, of_keys: Int32) -> None:
        self._store([weights[i] for i in range(cute.size(weights))], target, slot)

    def _store(self, weights: list[Float32], target: Int32, slot: Int32) -> None:
        words = ptx.pack_all(weights, self.plan.dtype)
        stage(target + self.warp * WARP_PANEL_BYTES, words, cute.arch.lane_idx())
        self._write("factors", [self.softmax.factor[row] for row in ROWS], slot)

    def finish(self, gain: Float32) -> None:
        normalizers, lse = self.softmax.finish()
        self._write("normalizers", [each * gain for each in normalizers])
        self._write("lse", lse)

    def _write(self, table: str, values: list[Float32], slot: Any = 0) -> None:
        start = self.shared + self.plan.row_table(table) + 4 * self.plan.tile_m * slot
        for row, value in zip(own_rows(self.warp * WARP_ROWS), values, strict=True):
            write_floats(start + 4 * row, [value], cute.arch.lane_idx() & 3 == 0)


@dataclass(frozen=True)
class WideValues:
    """One consumer's half of O."""

    plan: Plan
    warp: Int32  # in its warpgroup
    parts: tuple[cute.Tensor, ...]

    @staticmethod
    def create(plan: Plan, warp: Int32) -> "WideValues":
        widths = [panels * PANEL_COLUMNS for panels in plan.pv_parts]
        parts = tuple(accumulator(product(plan.dtype, n, False, "B"), n) for n in widths)
        return WideValues(plan, warp, parts)

    def sample(self, table: Int32) -> list[Float32]:
        """Between them, a warp's lanes get the numbers of all its rows."""
        return read_floats(table + 4 * (self.warp * WARP_ROWS + (cute.arch.lane_idx() & 15)))

    def multiply(self, table: Int32) -> None:
        """By a number for each row."""
        factors = [read_floats(table + 4 * row)[0] for row in self.rows()]
        for part in self.parts:
            for i in range(cute.size(part)):
                part[i] *= factors[i // 2 % 2]

    def issue(self, weights: Int32, values: Int32) -> None:
        plan = self.plan
        for part, panels in zip(self.parts, plan.pv_parts, strict=True):
            mma = product(plan.dtype, panels * PANEL_COLUMNS, False, "B")
            a = shared_a(mma, block(plan, "P", weights, 1))
            b = shared_b(mma, block(plan, "KV", values, panels, turned=True))
            issue(mma, part, a, b, True, range(plan.tile_n // 16))
            values += panels * plan.panel_bytes("KV")

    def rows(self) -> list[Int32]:
        return own_rows(self.warp * WARP_ROWS)

    def store(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        for index, row in enumerate(self.rows()):
            words = ptx.pack_all(self._row(index), self.plan.output_dtype)
            start = outputs.address(tile, row, first_channel)
            for step in range(OWN_CHANNELS // 16):
                outputs.store_sixteen(
                    start + 32 * step, words[2 * step : 2 * step + 2], row < tile.rows
                )

    def deposit(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        for index, row in enumerate(self.rows()):
            channel = first_channel + 2 * (cute.arch.lane_idx() & 3)
            start, values = outputs.partial(tile, tile.piece, row, channel), self._row(index)
            for step in range(OWN_CHANNELS // 8):
                store_global(start + 32 * step, values[2 * step : 2 * step + 2], row < tile.rows)

    def _row(self, index: int) -> list[Float32]:
        places = ((part, i) for part in self.parts for i in range(cute.size(part)))
        return [part[i] for part, i in places if i // 2 % 2 == index]
