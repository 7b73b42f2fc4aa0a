"""Runs a program with PyTorch's own operations, in float64 and int64."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fa4opt.variants.program import Captured, Node, walk

_TYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}
_NAMES = {"min": "minimum", "max": "maximum", "low": "bitwise_and"}
_NAMES |= {op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")}
_NAMES |= {"shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}


def evaluate(root: Node, captured: Captured, given: Mapping[str, Tensor]) -> Tensor:
    """`given` has the score and the places, which broadcast together."""
    device, values = next(iter(given.values())).device, dict[Node, Tensor]()
    for each in walk(root):
        args, dtype = [values[arg] for arg in each.args], _TYPES[each.kind]
        if each.op in ("constant", "number", "wide"):
            number = each.detail if each.op == "constant" else captured.numbers[each.detail]
            values[each] = torch.full((), number, dtype=dtype, device=device)
        elif each.op == "read":
            values[each] = _read(captured.tensors[each.detail[0]], args).to(dtype)
        else:
            values[each] = (_computed(each, args) if args else given[each.op]).to(dtype)
    return values[root]


def _read(tensor: Tensor, indices: list[Tensor]) -> Tensor:
    """A negative index counts from the end. One that is still outside reads the last element."""
    inside = []
    for index, size in zip(indices, tensor.shape, strict=True):
        inside.append(index.where((index >= -size) & (index < size), size - 1))
    return tensor.detach()[tuple(inside)]


def _computed(made: Node, args: list[Tensor]) -> Any:
    if made.op in ("cast", "sloped", "detach"):
        return args[0]
    if made.op in ("wrap", "round"):
        return args[0].to(getattr(torch, made.detail))
    if made.op in ("floordiv", "mod"):  # a divisor of 0 counts as 1
        divide = torch.floor_divide if made.op == "floordiv" else torch.remainder
        return divide(args[0], args[1] + (args[1] == 0))
    return getattr(torch, _NAMES.get(made.op, made.op))(*args)
