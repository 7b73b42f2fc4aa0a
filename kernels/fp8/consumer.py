"""The serving kernel's consumer, with the descales, split queries and flushes that FP8 adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr

from ..lib.blocks import KeyBlocks
from ..lib.hardware import WARP_ROWS
from ..lib.lazy_max import lazy_max
from ..lib.softmax import Softmax
from ..lib.steps import Steps
from ..serving.epilogue import Epilogue
from ..serving.items import Item, ItemRing
from ..serving.roles import Consumer
from .flush import Flusher
from .plan import Plan
from .queries import slot_scales, split_queries

LEAST_SCALE = 2.0**-126  # a scale of zero would turn a masked score, which is -inf, into NaN


@dataclass(frozen=True)
class ConsumerItems(ItemRing):
    def release(self) -> None:
        """One lane releases the item. If the loop ended with that, ptxas would let the others run
        on ahead, and would then use no uniform registers in all of the consumer."""
        super().release()
        cute.arch.sync_warp()


@dataclass(frozen=True)
class Fp8Epilogue(Epilogue):
    def lane(self, item: Item) -> Int32:
        """A count has no sign bit, but the compiler cannot tell. Otherwise it would work out this
        lane's addresses once for all tiles, and spill them."""
        return cute.arch.lane_idx() ^ (item.queries >> 31)


@dataclass(frozen=True)
class Fp8Softmax(Softmax):
    plan: Plan
    rows: int  # of a thread's two, that may hold a query; the compiler drops the work on the other

    def tops(self, scores: cute.Tensor) -> list[Float32]:
        """Subtracting less than the maximum lifts the weights to the top of e4m3's range."""
        offset = self.plan.weight_offset
        tops = [top - offset if offset else top for top in super().tops(scores)]
        return [top if row < self.rows else Float32(0) for row, top in enumerate(tops)]

    def power(self, x: Float32, i: int) -> Float32:
        return super().power(x, i) if i // 2 % 2 < self.rows else Float32(0)


@dataclass(frozen=True)
class Fp8Consumer(Consumer):
    """Each tile has its own scales, so a `TileConsumer` is made for each."""

    plan: Plan

    @cute.jit
    def attend(self, item: Item) -> None:
        """A block of e4m3 keys arrives so soon that a decode waits for its softmax, and most
        decodes fill only the first of each thread's two rows."""
        if const_expr(self.plan.tiled or self.plan.group > WARP_ROWS // 2):
            self._attend(item, rows=2)
        elif item.queries * self.plan.group <= WARP_ROWS // 2:
            self._attend(item, rows=1)
        else:
            self._attend(item, rows=2)

    def _attend(self, item: Item, rows: int) -> None:
        plan, q, warp, products = self.plan, self.q, self.warp, self.steps.products
        q.wait()
        qk_descale, v_descale = (slot_scales(q)[index] for index in (0, 1))
        row_factors = split_queries(plan, q, warp) if plan.wide_queries else None
        if plan.q_in_registers:
            products.load_queries(self.epilogue.lane(item))
            q.release()
        scale, cap_scale = self.steps.softmax.scale, self.scores.cap_scale
        if plan.capped:
            cap_scale *= qk_descale
        else:
            scale = cute.arch.fmax(scale * qk_descale, LEAST_SCALE)
        scores = self.scores._replace(cap_scale=cap_scale)
        own: dict[str, Any] = {"steps": self._steps_with(scale, rows), "scores": scores}
        TileConsumer(
            **vars(self) | own,
            v_descale=v_descale,
            row_factors=row_factors,
            flusher=Flusher.create(plan, self.epilogue.room, products.output),
        ).walk(item)

    def _steps_with(self, scale: Float32, rows: int) -> Steps[Any]:
        softmax = Fp8Softmax(**vars(Softmax.create(self.plan, scale)), rows=rows)
        lazy = lazy_max(self.plan, softmax, self.steps.products)
        return replace(self.steps, softmax=softmax, lazy_max=lazy)


@dataclass(frozen=True)
class TileConsumer(Consumer):
    plan: Plan
    v_descale: Float32
    row_factors: Any  # what `split_queries` took out of this thread's rows, or None
    flusher: Flusher

    def step(self, blocks: KeyBlocks, block: Int32) -> None:
        super().step(blocks, block)
        if self.plan.flush_blocks:
            self.flusher.after(blocks.count - 1 - block, self.steps.softmax.row_max)

    def change_scores(self, scores: cute.Tensor) -> None:
        if self.plan.wide_queries:
            for i in range(cute.size(scores)):
                scores[i] *= self.row_factors[i // 2 % 2]
        super().change_scores(scores)

    def zero_tail(self, item: Item, blocks: KeyBlocks) -> None:
        """The converter has done that."""

    def last_step(self) -> None:
        if self.plan.flush_blocks:
            self.flusher.follow(self.steps.softmax.row_max)  # before the softmax's end moves it
        super().last_step()

    def normalized(self, item: Item, normalizers: Sequence[Float32]) -> list[Float32]:
        if self.plan.flush_blocks:
            self.flusher.take_back(item.blocks)
        return super().normalized(item, [each * self.v_descale for each in normalizers])
