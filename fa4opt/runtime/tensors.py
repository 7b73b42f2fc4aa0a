"""What every kernel asks of its tensors and its scale."""

from collections.abc import Callable, Mapping
from math import gcd
from typing import Any

import torch

from fa4opt.core.dtypes import SIXTEEN_BIT
from fa4opt.core.errors import BadInput

DTYPES = {getattr(torch, dtype.torch): dtype.name for dtype in SIXTEEN_BIT}
SINK_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require_tensors(named: Mapping[str, Any]) -> None:
    for name, given in named.items():
        if not isinstance(given, torch.Tensor):
            raise BadInput(f"{name} must be a torch.Tensor, not {type(given).__name__}")


def require_one_dtype(named: Mapping[str, torch.Tensor]) -> None:
    dtypes = [tensor.dtype for tensor in named.values()]
    if dtypes[0] not in DTYPES or len(set(dtypes)) > 1:
        got = ", ".join(map(str, dtypes))
        raise BadInput(f"{_listed(named)} must all be bfloat16 or all float16; got {got}")


def require_one_gpu(named: Mapping[str, torch.Tensor]) -> None:
    devices = [tensor.device for tensor in named.values()]
    if not next(iter(named.values())).is_cuda or len(set(devices)) > 1:
        got = ", ".join(map(str, devices))
        raise BadInput(f"{_listed(named)} must be on one CUDA device; got {got}")


def require_sinks(name: str, sinks: torch.Tensor, heads: int) -> None:
    if sinks.shape != (heads,) or sinks.dtype not in SINK_DTYPES:
        raise BadInput(
            f"{name} must hold one float32, bfloat16 or float16 logit for each of the {heads} "
            f"heads; got {sinks.dtype} of shape {tuple(sinks.shape)}"
        )


def _listed(named: Mapping[str, Any]) -> str:
    *most, last = named
    return f"{', '.join(most)} and {last}"


def has_tma_strides(tensor: torch.Tensor) -> bool:
    *outer, column = tensor.stride()
    return column == 1 and all(outer) and not gcd(*outer) * tensor.itemsize % 16


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if TMA can read it in place, else a copy."""
    if has_tma_strides(tensor) and not tensor.data_ptr() % 16:
        return tensor.detach() if tensor.requires_grad else tensor
    return contiguous_copy(tensor)


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def kernel_sinks(sinks: torch.Tensor) -> torch.Tensor:
    return (sinks.detach() if sinks.requires_grad else sinks).float().contiguous()


def with_positive_scale(q: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """The same scores from a scale of at most 0. Kernels take the maximum before they scale."""
    if not scale:
        return torch.zeros_like(q), 1.0
    return -q if q.itemsize > 1 else (-q.float()).to(q.dtype), -scale  # e4m3 has no negation


def on_device(launch: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """Kernels launch on the current device, so switch to the tensors' if there are several."""
    if torch.cuda.device_count() <= 1:
        return launch

    def switched(*arguments: Any) -> None:
        if torch.cuda.current_device() == device.index:
            return launch(*arguments)
        with torch.cuda.device(device.index):
            return launch(*arguments)

    return switched


def fill_without_keys(out: torch.Tensor, lse: torch.Tensor | None, sinks: Any = None) -> None:
    """The result of queries that see no key. The heads of `lse` are next to last."""
    out.zero_()
    if lse is not None and sinks is not None:
        lse.copy_(sinks[:, None])
    elif lse is not None:
        lse.fill_(-torch.inf)
