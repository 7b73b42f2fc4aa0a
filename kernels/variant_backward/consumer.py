"""The consumer and its scores, with the user's functions and the score function's slope."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from fa4opt.variants.program import TRUE

from ..backward import consumer, scores
from ..backward.geometry import Place
from ..backward.plan import TILE_KEYS
from ..backward.scores import Statistics
from ..lib import ptx
from ..lib.hardware import WARP_ROWS
from ..lib.softmax import own_rows
from ..variant.emitter import Atom, Emitter, Sum
from ..variant.functions import Functions, request_place, scale_place
from ..variant.instructions import when
from .plan import Plan


@dataclass(frozen=True)
class Scores(scores.Scores):
    """For one step. A line of scores is a key's."""

    plan: Plan
    functions: Functions
    block: Int32
    is_partial: Boolean | None

    def exponentiate(
        self, scores: cute.Tensor, tile: Place, block: Int32, statistics: Statistics
    ) -> Callable[[], list[Int32]]:
        if not self.plan.slope:
            return super().exponentiate(scores, tile, self.block, statistics)
        self._mask(scores, tile, self.block)
        words = cute.make_rmem_tensor(cute.size(scores) // 2, Int32)
        self._in_place(scores, words, statistics)
        return lambda: [words[i] for i in range(cute.size(words))]

    def _mask(self, scores: cute.Tensor, tile: Place, block: Int32) -> None:
        plan, first = self.plan, block * self.plan.tile_m
        if plan.score and not plan.slope:
            self.functions.change(plan.score, scores, first)
        if plan.mask is not TRUE:
            when(self.is_partial, partial(self.functions.hide, plan.mask, scores, first))
        super()._mask(scores, tile, block)

    def _exponent(self, score: Float32, offset: Float32) -> Float32:
        return score + offset if self.plan.score else super()._exponent(score, offset)

    def _exponentiate(
        self, scores: cute.Tensor, words: cute.Tensor, statistics: Statistics
    ) -> None:
        if not (self.plan.slope and self.plan.score):
            return super()._exponentiate(scores, words, statistics)
        write = partial(self._with_slopes, scores, words, statistics)
        first = self.block * self.plan.tile_m
        return self.functions.run(write, self.plan.score, cute.size(scores), first)

    def _with_slopes(
        self,
        scores: cute.Tensor,
        words: cute.Tensor,
        statistics: Statistics,
        emitter: Emitter,
        places: Sequence[Any],
    ) -> None:
        """The masks have run already, and a hidden product is -inf. What the function makes of
        that, or of a query past the end, must not count."""
        assert self.plan.score and self.plan.slope
        for part in range(self.plan.tile_m // 16):
            weights = []
            for i, offset in enumerate(statistics.of_part(part), start=8 * part):
                place = {**places[i], "product": Atom(scores[i], True)}
                hidden = (scores[i] == -math.inf) | (offset == -math.inf)
                weight = ptx.exp2(emitter.value(self.plan.score, place) + offset)
                weights.append(ptx.select(hidden, Float32(0), weight))
                sloped = weight * emitter.value(self.plan.slope, place)
                scores[i] = ptx.select(hidden | (weight == 0), Float32(0), sloped)
            for i, word in enumerate(self.pack(weights), start=4 * part):
                words[i] = word


@dataclass(frozen=True)
class Consumer(consumer.Consumer):
    plan: Plan
    functions: Functions | None = None  # of the tile in hand

    def attend(self, tile: Place) -> None:
        plan, request, usual = self.plan, tile.request, self.scores
        emitter = Emitter(plan, self.geometry.sizes.added.values, "q")
        line = request_place(emitter, request.number, request.queries, request.keys)
        line |= scale_place(usual.scales.exponent) | {"h": Sum.of(tile.head)}
        key = Sum.of(own_rows(tile.block * TILE_KEYS + usual.warp * WARP_ROWS)[0])
        lines = [line | {"k": key.after(8 * row)} for row in (0, 1)]
        changing = ("h",) if plan.grouped else ()
        functions = Functions(emitter, lines, (plan.score or TRUE, plan.mask), *changing)
        consumer.Consumer.attend(replace(self, functions=functions), tile)

    def step(self, tile: Place, step: Int32, last: Boolean) -> None:
        consumer.Consumer.step(self._at(tile, step), tile, step, last)

    def step_for_dv(self, tile: Place, step: Int32, last: Boolean) -> None:
        consumer.Consumer.step_for_dv(self._at(tile, step), tile, step, last)

    def _at(self, tile: Place, step: Int32) -> "Consumer":
        """The entry is read ahead of the wait for the operands."""
        plan, functions = self.plan, self.functions
        assert functions
        if plan.listed:
            head, entry = self.geometry.entry(tile, step)  # type: ignore[attr-defined]
            block, is_partial = entry >> 1, entry & 1 == 1
        else:
            (head, block), is_partial = self.geometry.visit(tile, step), None
        if plan.grouped:
            functions = functions.with_place(h=Sum.of(head))
        own = {"functions": functions, "block": block, "is_partial": is_partial}
        return replace(self, scores=Scores(**vars(self.scores), **own))
