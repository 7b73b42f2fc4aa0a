"""The peers' backward passes. A call gives dQ, dK and dV, and all of its launches are timed."""

from functools import partial
from typing import Any

import torch

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import fa3, fa4
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.backward_truth import Arguments
from fa4opt.workloads.ragged import Batch


def upstream_modes(workload: Attention) -> list[Mode]:
    name = "deterministic=True" if workload.deterministic else "default"
    return [Mode(fa4.build(), name, partial(_upstream, workload))]


def fa3_modes(workload: Attention) -> list[Mode]:
    if not (build := fa3.own_package()):
        raise RunFailed("flash_attn_3 is not installed, and vLLM's build of it has no backward")
    if workload.sinks or workload.lse:
        raise RunFailed("FA3's backward takes neither sinks nor a gradient of LSE")
    name = "deterministic=True" if workload.deterministic else "default"
    return [Mode(build.name, name, partial(_fa3, build.operators, workload))]


def cudnn_modes(workload: Attention) -> list[Mode]:
    if workload.window or workload.softcap or workload.sinks or workload.lse:
        raise RunFailed("PyTorch calls cuDNN with no window, cap, sinks or gradient of LSE")
    if workload.deterministic:
        raise RunFailed("PyTorch has no deterministic backward in cuDNN")
    if workload.causal and any(queries != keys for queries, keys in workload.lengths):
        raise RunFailed("PyTorch aligns the causal mask top-left, which is another problem")
    build = f"cuDNN {torch.backends.cudnn.version()}"
    return [Mode(build, "default", partial(_cudnn, workload))]


MODES = {"upstream": upstream_modes, "fa3": fa3_modes, "cudnn": cudnn_modes}


def _upstream(workload: Attention, problem: Any) -> Call:
    from flash_attn.cute.interface import _flash_attn_bwd

    given: Arguments = problem.given
    backward = partial(
        _flash_attn_bwd,
        out=given.out,
        dout=given.d_out,
        lse=given.lse,
        dlse=given.d_lse,
        learnable_sink=given.sinks,
        causal=workload.causal,
        window_size_left=workload.window - 1 if workload.window else None,
        window_size_right=0 if workload.window else None,
        **_shared_options(workload, given),
    )
    return lambda q, k, v, *_: backward(q, k, v)


def _fa3(operators: Any, workload: Attention, problem: Any) -> Call:
    given: Arguments = problem.given
    backward = partial(
        operators.bwd,
        out=given.out,
        softmax_lse=given.lse,
        is_causal=workload.causal,
        window_size_left=workload.window - 1,
        window_size_right=0 if workload.window else -1,
        **_shared_options(workload, given),
    )

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
        backward(given.d_out, q, k, v)
        return given.dq, given.dk, given.dv

    return call


def _shared_options(workload: Attention, given: Arguments) -> dict[str, Any]:
    """Those that FA3 and FA4 have the same names for."""
    options = {
        "dq": given.dq,
        "dk": given.dk,
        "dv": given.dv,
        "softmax_scale": given.scale,
        "softcap": float(workload.softcap),
        "deterministic": workload.deterministic,
    }
    if isinstance(workload, Batch):
        options |= {"cu_seqlens_q": given.query_starts, "max_seqlen_q": workload.max_queries}
        options |= {"cu_seqlens_k": given.key_starts, "max_seqlen_k": workload.max_keys}
    return options


def _cudnn(workload: Attention, problem: Any) -> Call:
    """The operators behind PyTorch's autograd. They read what their own forward pass left."""
    given: Arguments = problem.given
    aten, packed = torch.ops.aten, isinstance(workload, Batch)
    lengths = given.query_starts, given.key_starts, workload.max_queries, workload.max_keys

    def turned(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Dense tensors have their heads first there."""
        return tensors if packed else tuple(each.transpose(1, 2) for each in tensors)

    out, lse, *_, seed, offset, _ = aten._cudnn_attention_forward(
        *turned(*given[:3]), None, *lengths, True, 0.0, workload.causal, False, scale=given.scale
    )

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
        saved = (*turned(given.d_out, q, k, v), out, lse, seed, offset, None, *lengths)
        return turned(
            *aten._cudnn_attention_backward(*saved, 0.0, workload.causal, scale=given.scale)
        )

    return call
