"""Reads values from the device once for all the layers of a model's step."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fa4opt.core.errors import BadInput

T = TypeVar("T")
_kept = WeakIdKeyDictionary()


def as_ours(mask: torch.Tensor, windowed: bool) -> torch.Tensor:
    """Marks a mask, or a part of one, that was made here. It serves one step, and never changes."""
    if not torch.compiler.is_compiling():
        mask.fa4opt_windowed = windowed  # type: ignore[attr-defined]
    return mask


def can_read(tensor: torch.Tensor) -> bool:
    """Reading waits for the device, which a graph that is compiled or captured cannot do."""
    if torch.compiler.is_compiling():
        return False
    return tensor.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def once(tensor: torch.Tensor, key: Hashable, read: Callable[[], T]) -> T:
    """The result of `read`, which is kept for as long as the tensor is known to be unchanged."""
    if not can_read(tensor) or (tensor.is_inference() and not hasattr(tensor, "fa4opt_windowed")):
        return read()
    state = key, tensor.is_inference() or tensor._version, torch.is_inference_mode_enabled()
    if (kept := _kept.get(tensor)) is None or kept[0] != state:
        kept = _kept[tensor] = state, read()
    return kept[1]


def require(holds: torch.Tensor, complaint: str) -> None:
    """Inside a graph, this is an assertion on the device, whose text must be under 255 bytes."""
    if not can_read(holds):
        torch._assert_async(holds, complaint)
    elif not holds:
        raise BadInput(complaint)


def counts_up_to(values: torch.Tensor, size: int) -> torch.Tensor:
    """How many are at most 0, 1, and so on. PyTorch 2.11 cannot compile every `searchsorted`."""
    places = values.long().clamp(0, size)
    return places.new_zeros(size + 1).scatter_add(0, places, torch.ones_like(places)).cumsum(0)[:-1]
