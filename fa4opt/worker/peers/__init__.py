"""Other people's attention kernels, called as their users call them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import backward, fa3, fa4, flashinfer, fp8
from fa4opt.worker.peers.modes import Mode
from fa4opt.workloads import Problem
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.families import family_of

Peer = tuple[Callable[[], torch.Tensor], str]  # a call that returns the output, and the version


def upstream(shape: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Peer:
    build = fa4.build()
    return partial(fa4.dense_call(shape), q, k, v), build


def cudnn(shape: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Peer:
    if not isinstance(shape, Shape) or shape.runs_as_batch or shape.window or shape.softcap:
        raise RunFailed("PyTorch calls cuDNN for dense attention with no window, cap or sinks")
    causal = shape.causal and shape.seqlen_q > 1  # a single query sees every key
    if causal and shape.seqlen_q != shape.seqlen_k:
        raise RunFailed("PyTorch aligns the causal mask top-left, which is another problem")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=shape.heads != shape.kv_heads
            ).transpose(1, 2)

    return run, f"cuDNN {torch.backends.cudnn.version()}"


# Peers as one call with their defaults, and peers with several modes, of which the best is timed.
BY_NAME: dict[str, Callable[..., Peer]] = {"upstream": upstream, "cudnn": cudnn}
MODES = {"upstream": fa4.modes, "fa3": fa3.modes, "flashinfer": flashinfer.modes}


def modes_of(name: str, workload: Any, problem: Problem) -> list[Mode]:
    """`workload` is that of the problem's case. Raises `RunFailed` if the peer cannot take it."""
    if isinstance(workload, Attention) and workload.backward:
        return backward.MODES[name](workload)
    if isinstance(workload, Attention) and workload.dtype == "fp8":
        if name not in fp8.MODES:
            raise RunFailed("it has no FP8 kernel for Hopper")
        return fp8.MODES[name](workload)
    own = family_of(workload).own_peers
    if name in MODES and name not in own:
        return MODES[name](workload)
    if not (peer := own.get(name) or BY_NAME.get(name)):
        raise RunFailed(f"the family of {workload.key} does not say how to call {name}")
    made = cache(partial(peer, workload))  # once for each copy of the inputs
    return [Mode(made(*problem.inputs)[1], "default", lambda _: lambda *inputs: made(*inputs)[0]())]
