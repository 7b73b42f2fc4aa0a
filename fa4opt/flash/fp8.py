"""What a call with an e4m3 cache adds: its types, and the three descales."""

from collections.abc import Mapping
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash.operands import Operands
from fa4opt.workloads.quantizing import E4M3

Tensor = torch.Tensor
DESCALES = ("q_descale", "k_descale", "v_descale")


def with_descales(call: Operands, of_q: Any, of_k: Any, of_v: Any) -> Operands:
    """Only those of tensors in e4m3 apply. Engines pass them for 16-bit ones too."""
    if getattr(call.k, "dtype", None) != E4M3:
        return call
    of_q = of_q if getattr(call.q, "dtype", None) == E4M3 else None
    operands: tuple[Any, ...] = (*call[: -len(DESCALES)], of_q, of_k, of_v)
    return Operands(*operands)


def with_scales(call: Operands, scales: Any) -> Operands:
    """flash-attn-4 takes them as its `TensorwiseScales`, which has the fields of our `Descales`."""
    if scales is None:
        return call
    if getattr(scales, "_fields", None) != ("q", "k", "v"):
        raise BadInput(
            f"fa4opt.flash does not support `scales` of type {type(scales).__name__}; it takes "
            "its own Descales, or flash-attn-4's TensorwiseScales"
        )
    return with_descales(call, *scales)


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == E4M3 else q.dtype


def features_of(q: Tensor) -> dict[str, Any]:
    return {"dtype": "fp8", "wide_queries": q.dtype != E4M3}


def require_dtypes(given: Mapping[str, Tensor], names: Mapping[str, str]) -> None:
    """`given` has a call's operands by field, and its keys are in e4m3."""
    allowed = {"q": (E4M3, torch.bfloat16), "out": (torch.bfloat16,)}
    allowed |= dict.fromkeys(("v", "new_k", "new_v"), (E4M3,))
    allowed |= dict.fromkeys(DESCALES, (torch.float32,))
    for field, dtypes in allowed.items():
        if field in given and given[field].dtype not in dtypes:
            raise BadInput(
                f"with keys in {E4M3}, {names.get(field, field)} must be "
                f"{' or '.join(map(str, dtypes))}, not {given[field].dtype}"
            )


def require_descale_shape(name: str, descale: Tensor, size: tuple[int, int]) -> None:
    pairs = zip(reversed(descale.shape), reversed(size), strict=False)
    if descale.ndim > 2 or any(actual not in (1, wanted) for actual, wanted in pairs):
        raise BadInput(
            f"{name} must be (requests = {size[0]}, kv heads = {size[1]}) or broadcast to that, "
            f"not {tuple(descale.shape)}"
        )


def kernel_descales(call: Operands, size: tuple[int, int]) -> list[Tensor | None]:
    given = (call.q_descale, call.k_descale, call.v_descale)
    detached = (
        each.detach() if each is not None and each.requires_grad else each for each in given
    )
    return [each if each is None or each.shape == size else each.expand(size) for each in detached]
