"""How a call carries a mask or score function: as a program's name, numbers and tensors."""

import json
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, Options
from fa4opt.variants.tracing import Blocks, Function, Traced, TracedMask, trace


def with_functions(
    call: Call, score_mod: Function | None, mask_mod: Function | None, blocks: Blocks | None = None
) -> Call:
    if not isinstance(call.q, torch.Tensor):
        return call  # its check says so
    if isinstance(mask_mod, TracedMask) and score_mod is None and blocks is None:
        return _carrying(call, mask_mod.name, mask_mod.numbers, (mask_mod.tensor,))
    given = score_mod, mask_mod, call.q.device, blocks
    if torch.compiler.is_compiling():
        from fa4opt.variants.tape import trace_by_tape  # it imports TorchDynamo, and so Triton

        if taped := trace_by_tape(*given):
            return _carrying(call, *taped)
    return _carrying(call, *_traced(*given))


@torch._disable_dynamo
def _traced(*arguments: Any) -> Traced:
    name, captured = trace(*arguments)
    return name, json.dumps(captured.numbers), captured.tensors


def _carrying(call: Call, name: str, numbers: str, tensors: tuple[torch.Tensor, ...]) -> Call:
    if not name:
        return call
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise BadInput(
                "fa4opt gives no gradient to a tensor that score_mod or mask_mod captures, and one "
                f"of shape {tuple(tensor.shape)} requires it. Detach it."
            )
    options: dict[str, Any] = dict(zip(Options._fields, call.options, strict=True))
    options = options | {"variant": name, "numbers": numbers}
    return Call(Options(**options), *call[1:-1], tensors)
