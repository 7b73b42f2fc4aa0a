"""How a call carries a mask or score function: as a program's name, numbers and tensors."""

import json
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, Options, request_count
from fa4opt.variants.builtin import ALIBI
from fa4opt.variants.tracing import Blocks, Function, trace


def with_functions(
    call: Call, score_mod: Function | None, mask_mod: Function | None, blocks: Blocks | None = None
) -> Call:
    if not isinstance(call.q, torch.Tensor):
        return call  # its check says so
    return _carrying(call, *_traced(score_mod, mask_mod, call.q.device, blocks))


@torch.compiler.disable
def _traced(*arguments: Any) -> tuple[str, str, tuple[torch.Tensor, ...]]:
    name, captured = trace(*arguments)
    return name, json.dumps(captured.numbers), captured.tensors


def with_alibi(call: Call, slopes: Any) -> Call:
    """Each score loses its head's slope times its key's distance from the query's own."""
    if slopes is None or not isinstance(call.q, torch.Tensor):
        return call
    sizes = (request_count(call), call.q.shape[-2])
    if not isinstance(slopes, torch.Tensor) or tuple(slopes.shape) not in (sizes, sizes[1:]):
        raise BadInput(
            f"alibi_slopes must be a tensor of (heads = {sizes[1]}) or (batch = {sizes[0]}, heads)"
        )
    causal = call.options.causal or call.options.right == 0
    return _carrying(call, ALIBI[slopes.ndim == 2, causal], "[]", (slopes.float(),))


def _carrying(call: Call, name: str, numbers: str, tensors: tuple[torch.Tensor, ...]) -> Call:
    if not name:
        return call
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise BadInput(
                "fa4opt gives no gradient to a tensor that score_mod or mask_mod captures, or to "
                f"alibi_slopes, and one of shape {tuple(tensor.shape)} requires it. Detach it."
            )
    options: dict[str, Any] = dict(zip(Options._fields, call.options, strict=True))
    options = options | {"variant": name, "numbers": numbers}
    return Call(Options(**options), *call[1:-1], tensors)
