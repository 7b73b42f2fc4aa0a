"""The serving kernel's entry, with the lists and the captured values as more arguments."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..lib.channel import Channel
from ..lib.entry import fake_operand, fake_words
from ..serving.geometry import Geometry
from ..serving.kernel import Serving, Tensors
from ..serving.loaders import Loader
from .functions import fake_values
from .plan import Plan
from .roles import ChainedConsumer, Consumer, Lists, QueryLoader, Scheduler, listed_loader


class Added(NamedTuple):
    values: Any
    lists: Lists | None
    query_gap: Int32


def fake_lists(*ranks: int) -> tuple[cute.Tensor, ...]:
    return tuple(fake_words(Int32, *(cute.sym_int() for _ in range(rank))) for rank in ranks)


@dataclass(frozen=True, repr=False)
class Variant(Serving):
    symbol = "variant"
    plan: Plan
    given: Any = None  # on the host, during a call

    def fake_arguments(self) -> tuple[Any, ...]:
        lists = fake_lists(3, 2, 2, 1) if self.plan.listed else None
        q, *usual = super().fake_arguments()
        q = fake_operand(q.element_type, cute.sym_int(), *q.shape[1:])  # it may have gaps
        return (q, *usual), fake_values(self.plan.parameters), lists, Int32(0)

    @cute.jit
    def __call__(
        self, usual: tuple, values: tuple, lists: Any, query_gap: Int32, stream: Any
    ) -> None:
        self._launch(usual, values, lists, query_gap, stream)

    def _launch(self, usual: Any, values: Any, lists: Any, query_gap: Int32, stream: Any) -> None:
        added = Added(values, lists and Lists(*lists), query_gap)
        Serving.__call__(replace(self, given=lambda: added), *usual, stream)

    def added(self) -> Added:
        return self.given()

    def scheduler(self, geometry: Geometry, policy: Any, tensors: Tensors, *rings: Any) -> Any:
        usual = super().scheduler(geometry, policy, tensors, *rings)
        return Scheduler(**vars(usual), lists=tensors.added.lists) if self.plan.listed else usual

    def query_loader(self, geometry: Geometry, q: Channel, source: Any, tensors: Tensors) -> Loader:
        return QueryLoader(self.plan, geometry, q, source, tensors.added.query_gap)

    def key_loader(self, geometry: Geometry, ring: Channel, source: Any, tensors: Tensors) -> Any:
        usual = super().key_loader(geometry, ring, source, tensors)
        return listed_loader(usual, tensors.added.lists) if self.plan.listed else usual

    def consume(self, _: Any, *others: Any) -> None:
        """A score function gives log2 units, so the softmax has nothing left to multiply by."""
        *first, tensors, window, scores = others
        kind = ChainedConsumer if self.plan.chain_tiles else Consumer
        consumer = partial(kind, tensors=tensors, scale_log2=scores.scale_log2)
        if self.plan.score:
            scores = scores._replace(scale_log2=Float32(1))
        super().consume(consumer, *first, tensors, window, scores)  # type: ignore[call-arg]
