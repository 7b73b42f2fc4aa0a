"""The backward kernel's entry, with the lists and the captured values as more arguments."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass.cute as cute

from ..backward.kernel import Backward
from ..variant.functions import fake_values
from ..variant.kernel import fake_lists
from .consumer import Consumer
from .geometry import Geometry, Lists
from .plan import Plan


class Added(NamedTuple):
    values: Any
    lists: Lists | None


@dataclass(frozen=True, repr=False)
class VariantBackward(Backward):
    symbol = "variant_backward"
    consumer_class = Consumer
    plan: Plan
    given: Any = None  # on the host, during a call

    @property
    def geometry_class(self) -> Any:  # type: ignore[override]
        return Geometry if self.plan.listed else Backward.geometry_class

    def fake_arguments(self) -> tuple[Any, ...]:
        lists = fake_lists(3, 2, 3, 1) if self.plan.listed else None
        return super().fake_arguments(), fake_values(self.plan.parameters), lists

    @cute.jit
    def __call__(self, usual: tuple, values: tuple, lists: Any, stream: Any) -> None:
        self._launch(usual, values, lists, stream)

    def _launch(self, usual: Any, values: Any, lists: Any, stream: Any) -> None:
        added = Added(values, lists and Lists(*lists))
        Backward.__call__(replace(self, given=lambda: added), *usual, stream)

    def added(self) -> Added:
        return self.given()
