"""The products over an FP8 cache whose keys stay packed in shared memory.

Keys are the first operand, so they can be widened on their way through the registers. A panel then
has 128 channels, which share a scale if keys have those. The scales go into the scores after QK,
and into a copy of P for each panel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from ..fp8.instructions import pick_bytes, widen
from ..lib import ptx
from ..lib.hardware import PANEL_COLUMNS, WARP_ROWS
from ..lib.memory import load_matrices, store_global
from ..lib.products import accumulator, issue, product, register_a, shared_a, shared_b
from ..lib.softmax import own_rows
from .instructions import read_floats
from .narrow import NarrowScores, NarrowValues
from .operands import block
from .outputs import Outputs, Tile
from .plan import LATENT_PANELS, PACKED_PANELS, SCALED_GAIN


def _operand(mma: cute.TiledMma, words: Sequence[Int32]) -> cute.Tensor:
    fragment = register_a(mma, 4 * len(words))
    target = cute.recast_tensor(fragment, Int32)
    for index, word in enumerate(words):
        target[index] = word
    return fragment


def _alternates(word: Int32) -> list[Int32]:
    """Bytes 0 and 2 as a pair, and then 1 and 3."""
    return widen(pick_bytes(word, Int32(0), Int32(0x3120)))


@dataclass(frozen=True)
class PackedScores(NarrowScores):
    """For bf16 queries. A lane's four channels in a row become its places 0, 1, 8 and 9 of a step,
    and Q is stored to match."""

    def issue(self, keys: Int32, slot: Int32) -> cute.Tensor:
        plan, scores = self.plan, self._biased(slot)
        mma = product(plan.dtype, plan.tile_m, True)
        if plan.row_scales:
            self._issue_rotary(scores, keys)
            return self._with_scales(scores, keys, slot)
        for panel in range(PACKED_PANELS + plan.rotary):
            a, b = self._operands(mma, keys, panel)
            issue(mma, scores, a, b, plan.chosen or panel > 0)
            warpgroup.wait_group(1)  # frees the registers of the panel before
        return scores

    def store(self, weights: cute.Tensor, target: Int32, slot: Int32, of_keys: Int32) -> None:
        plan = self.plan
        if not plan.row_scales:
            return super().store(weights, target, slot, of_keys)
        for panel, pair in enumerate(self._scales(of_keys)):
            raised = [each * SCALED_GAIN for each in pair]
            scaled = [weights[i] * raised[i // 2 % 2] for i in range(cute.size(weights))]
            self._store_weights(scaled, target + panel * plan.panel_bytes("P"))
        self._store_factors(slot)

    def _issue_rotary(self, scores: cute.Tensor, keys: Int32) -> None:
        plan = self.plan
        mma, start = product("bf16", plan.tile_m, False), PACKED_PANELS * plan.panel_bytes("KV")
        a = shared_a(mma, block(plan, "KV", keys + start, 1, dtype="bf16"))
        issue(mma, scores, a, self._queries(mma, LATENT_PANELS, 1, "bf16"), plan.chosen)

    def _with_scales(self, scores: cute.Tensor, keys: Int32, slot: Int32) -> cute.Tensor:
        plan, parts, scales = self.plan, list[cute.Tensor](), self._scales(slot)
        mma = product(plan.dtype, plan.tile_m, True)
        for panel in range(PACKED_PANELS + 1):
            if panel < PACKED_PANELS:
                parts.append(accumulator(mma, plan.tile_m))
                a, b = self._operands(mma, keys, panel)
                issue(mma, parts[panel], a, b, False)
            warpgroup.wait_group(int(panel < PACKED_PANELS))
            for i in range(cute.size(scores) if panel else 0):
                scores[i] = ptx.fma(parts[panel - 1][i], scales[panel - 1][i // 2 % 2], scores[i])
        return scores

    def _scales(self, slot: Int32) -> list[tuple[Float32, ...]]:
        """For each panel, those of this thread's two keys."""
        plan = self.plan
        start = self.shared + plan.offset("scales") + slot * plan.slot_bytes("scales")
        by_key = [read_floats(start + 16 * key, 4) for key in own_rows(self.warp * WARP_ROWS)]
        return list(zip(*by_key, strict=True))

    def _operands(self, mma: cute.TiledMma, keys: Int32, panel: int) -> tuple[cute.Tensor, ...]:
        plan, lane, words = self.plan, cute.arch.lane_idx(), []
        of_q = 2 if panel < PACKED_PANELS else 1
        for step in range(2 * of_q):
            place = ptx.swizzled(self.warp * WARP_ROWS + (lane & 15), 2 * step + (lane >> 4))
            found = load_matrices(keys + panel * plan.panel_bytes("KV") + place)
            for upper, lower in (found[:2], found[2:]):
                pairs = zip(widen(upper), widen(lower), strict=True)
                words += [word for pair in pairs for word in pair]
        return _operand(mma, words), self._queries(mma, 2 * panel, of_q)

    def _queries(self, mma: cute.TiledMma, first: int, panels: int, dtype: str = "") -> cute.Tensor:
        plan = self.plan
        start = self.shared + plan.offset("Q") + first * plan.panel_bytes("Q")
        return shared_b(mma, block(plan, "Q", start, panels, dtype=dtype))


@dataclass(frozen=True)
class PackedValues(NarrowValues):
    """A thread's two places on the M axis hold neighbouring channels."""

    def issue(self, weights: Int32, values: Int32) -> None:
        """A group is 32 keys of one part. Its bytes are fetched while the one before is widened."""
        plan, words = self.plan, list[Int32]()
        mma = product(plan.dtype, plan.tile_m, True)
        groups = [(i, key) for i in range(len(self.parts)) for key in range(0, plan.tile_n, 32)]
        fetches = (self._fetch(values, *each) for each in groups)
        ahead: Any = next(fetches)
        for index, key in groups:
            found, ahead = ahead, next(fetches, None)
            words[key // 4 :] = [pair for word in found for pair in _alternates(word)]
            own = weights + (index // 2 * plan.panel_bytes("P") if plan.row_scales else 0)
            a, b = _operand(mma, words), shared_b(mma, block(plan, "P", own, 1))
            issue(mma, self.parts[index], a, b, True, range(key // 16, key // 16 + 2))
            warpgroup.wait_group(1)  # frees the registers of the group before

    def _fetch(self, values: Int32, part: int, key: int) -> Sequence[Int32]:
        place = ptx.swizzled(key + cute.arch.lane_idx(), 4 * (part % 2) + self.warp)
        return load_matrices(values + part // 2 * self.plan.panel_bytes("KV") + place, True)

    def store(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        for number, row in enumerate(self.rows()):
            start = outputs.address(tile, row, first_channel + self._channel())
            for index, pair in enumerate(self._pairs(number)):
                word = ptx.pack(*pair, self.plan.output_dtype)
                store_global(start + 2 * index * PANEL_COLUMNS, [word], row < tile.rows)

    def deposit(self, outputs: Outputs, tile: Tile, first_channel: Int32) -> None:
        for number, row in enumerate(self.rows()):
            start = outputs.partial(tile, tile.piece, row, first_channel + self._channel())
            for index, pair in enumerate(self._pairs(number)):
                store_global(start + 4 * index * PANEL_COLUMNS, pair, row < tile.rows)

    def _channel(self) -> Int32:
        return self.warp * WARP_ROWS + 2 * (cute.arch.lane_idx() >> 2)

    def _pairs(self, number: int) -> list[tuple[Float32, Float32]]:
        first = 4 * (number // 2) + number % 2
        return [(part[first], part[first + 2]) for part in self.parts]
