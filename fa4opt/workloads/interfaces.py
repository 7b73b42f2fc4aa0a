"""What every family's workloads, cases and problems offer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from fa4opt.workloads.gate import Errors

if TYPE_CHECKING:
    import torch

# How a case is launched after its first time. "redrawn" replays one graph on new draws, and
# "rearranged" asks the problem for its `rearrangements()`.
Mode = Literal["once", "repeat", "graph", "streams", "redrawn", "rearranged"]


class Rearrangement(NamedTuple):
    """Some of a problem's work in another call, which must give the same bits."""

    arguments: tuple[Any, ...]
    outputs: Sequence["torch.Tensor"]
    expected: Sequence["torch.Tensor"]


class Problem(Protocol):
    """Inputs on a device, buffers for the outputs, and the truth to hold them to."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What a bound kernel is called with."""

    @property
    def inputs(self) -> Sequence["torch.Tensor"]: ...

    @property
    def outputs(self) -> Sequence["torch.Tensor"]: ...

    def draw(self, seed: int) -> None:
        """Put new values at the same addresses."""

    def errors(self) -> Errors:
        """How far the outputs are from the truth."""


class Case(Protocol):
    """One of the gate's inputs. It runs on the same binary as the workload that it came from."""

    @property
    def name(self) -> str: ...

    @property
    def workload(self) -> "Workload": ...

    @property
    def mode(self) -> Mode: ...

    def problem(self, seed: int, device: str) -> Problem: ...


class Workload(Protocol):
    @property
    def key(self) -> str:
        """The full text form, which `parse_workload` reads back."""

    @property
    def description(self) -> str: ...

    @property
    def flops(self) -> float: ...

    @property
    def bytes(self) -> int:
        """What a call must read and write, once each."""

    def fields(self) -> dict[str, Any]: ...

    def coordinates(self) -> tuple[float, ...]:
        """Its place in its family. The tuned config that it gets is that of the nearest workload,
        by the sum of the absolute differences."""

    def distance(self, other: Any) -> float:
        """How unlike two workloads are for tuning; 0 for the same one."""

    def target_case(self) -> Case: ...

    def hard_cases(self, thorough: bool) -> Sequence[Case]: ...

    def companions(self) -> Sequence["Workload"]:
        """Workloads that share this one's tuned config, but need a binary of their own."""
