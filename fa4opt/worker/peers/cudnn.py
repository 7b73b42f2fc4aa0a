"""cuDNN, as PyTorch calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fa4opt.core.errors import RunFailed
from fa4opt.variants import eager, files
from fa4opt.variants.program import SCORE, TRUE
from fa4opt.variants.slopes import ONE, slope
from fa4opt.variants.store import program_named
from fa4opt.worker.peers import masks, terms
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.attention import Attention

MOST_BIASES = 2**30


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
    return [Mode(build, "default", partial(_passes, workload, None, workload.causal))]


def variant_modes(workload: Attention) -> list[Mode]:
    masks.require_plain("cuDNN", workload)
    if slope(program_named(workload.variant).score) is not ONE:
        raise RunFailed("cuDNN takes only a score function that adds a bias")
    return [Mode(f"cuDNN {torch.backends.cudnn.version()}", "default", partial(_biased, workload))]


def _biased(workload: Attention, problem: Any) -> Call:
    """A causal mask is given as such. All else goes into a bias for every score."""
    program, q = program_named(workload.variant), problem.given.q
    score_mod, mask_mod, *_ = files.load(workload.variant)
    causal = bool((mask := masks.mask_of(workload, q.device)) and mask.is_causal)
    if causal and program.score is SCORE:
        return _passes(workload, None, True, problem)
    parts = []
    for each in masks.places(workload, q.device, program.score, TRUE if causal else program.mask):
        size = masks.size_of(each)
        if size[0] * size[1] * each.queries * each.keys > MOST_BIASES:
            raise RunFailed(f"its bias would have over {MOST_BIASES:,} elements")
        bias = q.new_zeros(size, dtype=torch.float32)
        bias = eager.changed(score_mod, bias, each) if score_mod else bias
        if mask_mod and not causal:
            bias = bias.masked_fill(~eager.visible(mask_mod, each), -torch.inf)
        parts.append(bias.to(q.dtype))
    return _passes(workload, torch.cat(parts, 2), causal, problem)


def _build(peer: str, workload: Attention, causal: bool) -> str:
    terms.require(peer, workload)
    if causal and any(queries != keys for queries, keys in workload.lengths):
        raise RunFailed("PyTorch aligns the causal mask top-left, which is another problem")
    return f"cuDNN {torch.backends.cudnn.version()}"


def _passes(workload: Attention, bias: Any, causal: bool, problem: Any) -> Call:
    """The operators behind PyTorch's autograd. The backward one reads what the other has left."""
    given, aten = problem.given, torch.ops.aten
    lengths = given.query_starts, given.key_starts, workload.max_queries, workload.max_keys

    def turned(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Dense tensors have their heads first there."""
        return tensors if workload.ragged else tuple(each.transpose(1, 2) for each in tensors)

    def forward(*operands: torch.Tensor) -> Any:
        settings = bias, *lengths, workload.backward, 0.0, causal, False
        return aten._cudnn_attention_forward(*turned(*operands), *settings, scale=given.scale)

    if not workload.backward:
        return lambda *operands: turned(forward(*operands)[0])
    out, lse, *_, seed, offset, _ = forward(*given[:3])

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
        saved = (*turned(given.d_out, q, k, v), out, lse, seed, offset, bias, *lengths)
        return turned(*aten._cudnn_attention_backward(*saved, 0.0, causal, scale=given.scale))

    return call
