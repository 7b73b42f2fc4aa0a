"""A family of workloads made from two functions: one draws the inputs, and one is the truth."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from fa4opt.core.errors import BadInput
from fa4opt.workloads.families import Family
from fa4opt.workloads.gate import Errors, Output
from fa4opt.workloads.interfaces import Mode

MARGIN = 256  # elements on each side of an output, in which a stray write shows
CANARY = 77


@dataclass(frozen=True)
class _Recipe:
    name: str
    inputs: Callable[..., Any]
    reference: Callable[..., Any]
    outputs: tuple[str, ...]
    cost: Callable[..., tuple[float, int]]
    also_check: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Sized:
    """Each family has a subclass of its own, which holds its recipe."""

    recipe: ClassVar[_Recipe]

    sizes: tuple[int, ...]

    @property
    def key(self) -> str:
        return f"{self.recipe.name}:{'x'.join(map(str, self.sizes))}"

    @property
    def description(self) -> str:
        return ", ".join(f"{size} {name}" for name, size in self.fields().items())

    @property
    def flops(self) -> float:
        return float(self.recipe.cost(*self.sizes)[0])

    @property
    def bytes(self) -> int:
        return int(self.recipe.cost(*self.sizes)[1])

    def fields(self) -> dict[str, Any]:
        return dict(zip(_parameters(self.recipe.inputs), self.sizes, strict=True))

    def coordinates(self) -> tuple[float, ...]:
        return tuple(map(math.log2, self.sizes))

    def distance(self, other: "Sized") -> float:
        return sum(abs(a - b) for a, b in zip(self.coordinates(), other.coordinates(), strict=True))

    def target_case(self) -> "_Case":
        return _Case("target", self, "once")

    def hard_cases(self, thorough: bool) -> list["_Case"]:
        others = (replace(self, sizes=sizes) for sizes in self.recipe.also_check)
        # Timing replays a graph, so even the quick gate must see that one does the work.
        cases = [_Case("a CUDA graph on new inputs", self, "redrawn")]
        return [_Case(each.key, each, "repeat") for each in others] + cases

    def companions(self) -> list["Sized"]:
        return []


@dataclass(frozen=True)
class _Case:
    name: str
    workload: Sized
    mode: Mode

    def problem(self, seed: int, device: str) -> "_Problem":
        return _Problem(self.workload, seed, device)


class _Problem:
    def __init__(self, workload: Sized, seed: int, device: str) -> None:
        self._recipe, self._sizes, self._device = workload.recipe, workload.sizes, device
        self.inputs = self._drawn(seed)
        likes = _tensors(self._recipe.reference(*self.inputs))
        self._padded = [each.new_full((each.numel() + 2 * MARGIN,), CANARY) for each in likes]
        self.outputs = [
            padded[MARGIN:-MARGIN].view(like.shape)
            for padded, like in zip(self._padded, likes, strict=True)
        ]
        self.arguments = (*self.inputs, *self.outputs)

    def draw(self, seed: int) -> None:
        for tensor, new in zip(self.inputs, self._drawn(seed), strict=True):
            tensor.copy_(new)

    def errors(self) -> Errors:
        """Each element's error is relative to its size plus the whole output's typical size."""
        exact = (each.double() if each.is_floating_point() else each for each in self.inputs)
        truths, worst = _tensors(self._recipe.reference(*exact)), {}
        for name, out, truth in zip(self._recipe.outputs, self.outputs, truths, strict=True):
            truth = truth.double()
            if not truth.isfinite().all():
                raise BadInput(f"the reference of {self._recipe.name} gives a NaN or an infinity")
            scale = truth.abs() + truth.square().mean().sqrt()
            error = (out.double().nan_to_num(0, 0, 0) - truth).abs() / scale.clamp(min=1e-30)
            worst[name] = float(error.max())
        margins = [end for each in self._padded for end in (each[:MARGIN], each[-MARGIN:])]
        return Errors(
            outputs=worst,
            non_finite=sum(int((~out.isfinite()).sum()) for out in self.outputs),
            stray_writes=sum(int((end != end.new_tensor(CANARY)).sum()) for end in margins),
        )

    def _drawn(self, seed: int) -> list[Any]:
        import torch

        torch.manual_seed(seed)
        with torch.device(self._device):
            return _tensors(self._recipe.inputs(*self._sizes))


def function_family(
    name: str,
    inputs: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    tolerances: dict[str, float],
    cost: Callable[..., tuple[float, int]],
    also_check: Sequence[Sequence[int]] = (),
) -> Family:
    """`inputs` takes sizes and returns random tensors, and `reference` takes those and returns the
    outputs. `tolerances` names the outputs, in order. `cost` takes the sizes, and returns a call's
    FLOPs and bytes. `also_check` lists sizes at which every config must be right too."""
    others = tuple(map(tuple, also_check))
    recipe = _Recipe(name, inputs, reference, tuple(tolerances), cost, others)
    kind, sizes = type(name, (Sized,), {"recipe": recipe}), _parameters(inputs)
    if any(len(each) != len(sizes) for each in others):
        raise ValueError(f"each of also_check must give {', '.join(sizes)}")
    form = re.compile(f"{re.escape(name)}:" + "x".join([r"([1-9][0-9]{0,11})"] * len(sizes)))

    def parse(text: str) -> Any:
        if not (found := form.fullmatch(text.strip().lower())):
            wanted = "x".join(each.upper() for each in sizes)
            raise BadInput(f"bad shape {text[:200]!r}; write it as {name}:{wanted}")
        return kind(tuple(map(int, found.groups())))

    return Family(
        name=name,
        kind=kind,
        parse=parse,
        inputs=_parameters(reference),
        outputs=tuple(Output(name=each, budget=most) for each, most in tolerances.items()),
        deterministic=lambda _: False,
    )


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _tensors(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]
