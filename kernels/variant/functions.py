"""Applies the user's functions to the scores that a thread holds, in either pass."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from fa4opt.variants.program import Node

from ..lib.hardware import LOG2_E
from .emitter import Atom, Emitter, Place, Sum
from .instructions import branch, hidden_unless
from .intervals import interval
from .parameters import Parameters, Values


def fake_values(parameters: Parameters) -> Values:
    return tuple(getattr(cutlass, name)(1) for name in parameters.types())


def request_place(emitter: Emitter, number: Int32, queries: Int32, keys: Int32) -> dict[str, Any]:
    b = emitter.parameters.request(emitter.values, number)
    return {"b": Sum.of(b), "queries": Sum.of(queries), "keys": Sum.of(keys)}


def scale_place(scale_log2: Float32) -> dict[str, Any]:
    return {"scale_log2": Atom(scale_log2), "scale": Atom(scale_log2 * (1 / LOG2_E))}


class Functions:
    """For one tile. Element `i` of an accumulator is in line `i // 2 % 2`."""

    def __init__(
        self, emitter: Emitter, lines: Sequence[Place], roots: Sequence[Node], *changing: str
    ) -> None:
        """What `roots` need is worked out now, unless it depends on a place that is `changing`."""
        self._emitter, self._lines = emitter, lines
        for root in roots:
            emitter.hoist(root, lines, *changing)

    def with_place(self, **changed: Sum) -> "Functions":
        return Functions(self._emitter, [{**line, **changed} for line in self._lines], ())

    def change(self, score: Node, scores: cute.Tensor, first: Int32) -> None:
        """`first` is the index, along the lines, of the accumulator's first column."""

        def write(emitter: Emitter, places: Sequence[Place]) -> None:
            for i, place in enumerate(places):
                scores[i] = emitter.value(score, {**place, "product": Atom(scores[i], True)})

        self.run(write, score, cute.size(scores), first)

    def hide(self, visible: Node, scores: cute.Tensor, first: Int32) -> None:
        def write(emitter: Emitter, places: Sequence[Place]) -> None:
            for i, place in enumerate(places):
                scores[i] = hidden_unless(emitter.value(visible, place), scores[i])

        self.run(write, visible, cute.size(scores), first)

    def surely_holds(self, test: Node, **corners: Int32) -> Boolean:
        """Whether the corners of a block show that `test` holds all over it."""
        return self._at_corners(interval(test).low, corners)

    def may_hold(self, test: Node, **corners: Int32) -> Boolean:
        return self._at_corners(interval(test).high, corners)

    def _at_corners(self, verdict: Node, corners: dict[str, Int32]) -> Boolean:
        place = {**self._lines[0], **{name: Sum.of(each) for name, each in corners.items()}}
        return self._emitter.inner().value(verdict, place)

    def run(self, write: Callable[..., None], root: Node, size: int, first: Int32) -> None:
        """Call `write` with an emitter and each element's place. Where `root` reads tensors, that
        is done in two branches, one of which needs no checks of their bounds."""
        emitter, start = self._emitter.inner(), Sum.of(first + 2 * (cute.arch.lane_idx() & 3))
        places = [
            {**self._lines[i // 2 % 2], emitter.along: start.after(8 * (i // 4) + i % 2)}
            for i in range(size)
        ]
        indices, tests = emitter.bounds(root, places)
        if tests:
            inside = Boolean(cute.arch.vote_all_sync(reduce(and_, tests)))
            branch(inside, *(partial(write, emitter.inner(each), places) for each in (indices, ())))
        else:
            write(emitter, places)
