"""What every kernel asks of its tensors and its scale."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from math import gcd
from typing import Any

import torch


def allocator(
    size: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Inductor's, which takes a third of the host time of `torch.empty`. Use it `on_device`."""
    strides = [1]
    for length in size[:0:-1]:
        strides.append(strides[-1] * (length or 1))
    return partial(_allocation_on(device), tuple(size), tuple(strides[::-1]), dtype)


@cache
def _allocation_on(device: torch.device) -> Any:
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def has_tma_strides(tensor: torch.Tensor) -> bool:
    return are_tma_strides(tensor.itemsize, tensor.stride())


@lru_cache(maxsize=1024)
def are_tma_strides(itemsize: int, *strides: tuple[int, ...]) -> bool:
    """Of any number of tensors."""
    for *outer, column in strides:
        if column != 1 or 0 in outer or gcd(*outer) * itemsize % 16:
            return False
    return True


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if TMA can read it in place, else a copy."""
    if has_tma_strides(tensor) and not tensor.data_ptr() % 16:
        return tensor
    return contiguous_copy(tensor)


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def as_floats(tensor: torch.Tensor) -> torch.Tensor:
    return detached(tensor).float().contiguous()


def with_positive_scale(q: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """The same scores from a scale of at most 0. Kernels take the maximum before they scale."""
    if not scale:
        return torch.zeros_like(q), 1.0
    return -q if q.itemsize > 1 else (-q.float()).to(q.dtype), -scale  # e4m3 has no negation


def on_device(launch: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Kernels launch on the current device, so switch to the tensors' if there are several."""
    if torch.cuda.device_count() <= 1:
        return launch

    def switched(*arguments: Any) -> Any:
        if torch._C._cuda_getDevice() == device.index:
            return launch(*arguments)
        with torch.cuda.device(device.index):
            return launch(*arguments)

    return switched
