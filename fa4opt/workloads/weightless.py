"""Builds and runs a PyTorch model of any size on the CPU, in little time and memory.

A small tensor is real, so code that branches on positions or lengths still runs. A large one is a
single zero that is expanded, and an operation on it works out only the shape of its result.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fa4opt.core.errors import BadInput

Tensor = torch.Tensor
SMALL = 2**13  # elements
AFFORDABLE = 2**24  # for an operation whose result's shape depends on the values
MAX_OPERATIONS = 500_000
_ATEN = torch.ops.aten


class Weightless(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.softmaxes: set[tuple[int, ...]] = set()  # the shapes of their scores
        self._operations = 0
        self._results: dict[Any, Any] = {}  # a model's layers repeat the same few operations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise BadInput(f"its model takes over the limit of {MAX_OPERATIONS:,} operations")
        kwargs = kwargs or {}
        if func.is_view and func is not _ATEN.view_as_complex.default:  # it asks for real strides
            return func(*args, **kwargs)
        if func is _ATEN._softmax.default:
            self.softmaxes.add(tuple(args[0].shape))
        elif func is _ATEN._scaled_dot_product_flash_attention_for_cpu.default:
            self.softmaxes.add((*args[0].shape[:-1], args[1].shape[-2]))
        largest = max((each.numel() for each in _tensors((*args, *kwargs.values()))), default=None)
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            is_real = (largest or 0) <= SMALL and 0 not in target.stride()
            return func(*args, **kwargs) if is_real else target
        if largest is not None and largest <= SMALL:
            return func(*args, **kwargs)
        try:
            shaped = self._shaped(func, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if largest is None or largest > AFFORDABLE:
                raise
            return func(*args, **kwargs)
        makes_values = largest is None and func is not _ATEN.empty.memory_format
        if makes_values and all(each.numel() <= SMALL for each in _tensors([shaped])):
            return func(*args, **kwargs)
        return _mapped(_zeros, shaped)

    def _shaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = func, _mapped(lambda each: (each.shape, each.dtype), (args, (*kwargs.items(),)))
        if key not in self._results:
            named = {name: _mapped(_meta, each) for name, each in kwargs.items()}
            named |= {"device": "meta"} if "device" in named else {}
            self._results[key] = func(*_mapped(_meta, args), **named)
        return self._results[key]


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _mapped(change: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _zeros(like: Tensor) -> Tensor:
    stored = like.shape if like.numel() <= SMALL else ()
    return torch.zeros(stored, dtype=like.dtype, device="cpu").expand(like.shape)
