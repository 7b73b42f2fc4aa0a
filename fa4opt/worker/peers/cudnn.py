"""cuDNN, as PyTorch calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import terms
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.attention import Attention


def forward(shape: Attention, *inputs: torch.Tensor) -> tuple[Callable[[], torch.Tensor], str]:
    causal = shape.causal and shape.max_queries > 1  # a single query sees every key
    if shape.ragged:
        raise RunFailed("PyTorch calls cuDNN's forward pass for dense shapes only")
    build = _build("cuDNN", shape, causal)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=shape.group > 1
            ).transpose(1, 2)

    return run, build


def backward_modes(workload: Attention) -> list[Mode]:
    build = _build("cuDNN's backward", workload, workload.causal)
    return [Mode(build, "default", partial(_backward, workload))]


def _build(peer: str, workload: Attention, causal: bool) -> str:
    terms.require(peer, workload)
    if causal and any(queries != keys for queries, keys in workload.lengths):
        raise RunFailed("PyTorch aligns the causal mask top-left, which is another problem")
    return f"cuDNN {torch.backends.cudnn.version()}"


def _backward(workload: Attention, problem: Any) -> Call:
    """The operators behind PyTorch's autograd. They read what their own forward pass left."""
    given, aten = problem.given, torch.ops.aten
    lengths = given.query_starts, given.key_starts, workload.max_queries, workload.max_keys

    def turned(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Dense tensors have their heads first there."""
        return tensors if workload.ragged else tuple(each.transpose(1, 2) for each in tensors)

    out, lse, *_, seed, offset, _ = aten._cudnn_attention_forward(
        *turned(*given[:3]), None, *lengths, True, 0.0, workload.causal, False, scale=given.scale
    )

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
        saved = (*turned(given.d_out, q, k, v), out, lse, seed, offset, None, *lengths)
        return turned(
            *aten._cudnn_attention_backward(*saved, 0.0, workload.causal, scale=given.scale)
        )

    return call
