"""The two passes as separate functions, and the merge of results over parts of the keys.

Ring attention and context parallelism run the forward pass on each part, merge the results, and
then give the merged output and log-sum-exp to the backward pass of each part.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime import operators
from fa4opt.runtime.arguments import options_of, scale_of
from fa4opt.runtime.call import Call, output_dtype, result_sizes
from fa4opt.runtime.checks import Checker
from fa4opt.runtime.dispatch import attend

Tensor = torch.Tensor


@torch.no_grad()
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] | None = None,
    softcap: float = 0.0,
) -> tuple[Tensor, Any]:
    """The output and the log-sum-exp, of dense or packed tensors. Autograd records nothing."""
    options = options_of("fa4", causal, window_size, softcap, True, max_seqlen_q)
    starts = cu_seqlens_q, cu_seqlens_k
    return attend(Call(options, scale_of(softmax_scale), q, k, v, None, None, *starts))


@torch.no_grad()
def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`. If `out` and `lse` are of more keys than these, the first
    is this part's share of the sum."""
    options = options_of("fa4", causal, window_size, softcap, True, max_seqlen_q, deterministic)
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise BadInput(
            "attention_backward takes both `cu_seqlens_q` and `cu_seqlens_k`, or neither"
        )
    call = Call(options, scale_of(softmax_scale), q, k, v, None, None, cu_seqlens_q, cu_seqlens_k)
    Checker(call).check()
    out_size, lse_size = result_sizes(q, v)
    for name, given, size, dtype in (
        ("d_out", d_out, out_size, output_dtype(q)),
        ("out", out, out_size, output_dtype(q)),
        ("lse", lse, lse_size, torch.float32),
    ):
        found = isinstance(given, Tensor) and (given.shape, given.dtype, given.device)
        if found != (size, dtype, q.device):
            raise BadInput(f"`{name}` must be {dtype} of shape {size} on {q.device}")
    return tuple(operators.apply_backward(call, out, lse, d_out))


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all the parts, which may be stacked on a first axis.

    A part whose log-sum-exp is -inf saw no key, and its output is not read. The sum is taken in
    float32, and gradients flow through it.
    """
    if not len(outs) or len(outs) != len(lses):
        raise BadInput(f"there are {len(outs)} outputs and {len(lses)} log-sum-exps to merge")
    size = outs[0].shape
    for out, lse in zip(outs, lses, strict=True):
        if out.ndim < 3 or out.shape != size or lse.shape != result_sizes(out, out)[1]:
            raise BadInput(
                "each part must be (..., length, heads, size) with a log-sum-exp of (..., heads, "
                f"length), all alike; got {tuple(out.shape)} and {tuple(lse.shape)}"
            )
    logs = torch.stack(list(lses)).float()
    absent = logs == -torch.inf
    empty = absent.all(0)
    logs = logs.masked_fill(empty, 0)  # so that no gradient is NaN
    weights, hidden = (each.transpose(-1, -2).unsqueeze(-1) for each in (logs.softmax(0), absent))
    merged = outs[0].masked_fill(hidden[0], 0) * weights[0]
    for part in range(1, len(outs)):
        merged = merged.addcmul(outs[part].masked_fill(hidden[part], 0), weights[part])
    return merged.to(outs[0].dtype), logs.logsumexp(0).masked_fill(empty, -torch.inf)
