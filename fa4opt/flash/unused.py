"""`seqused_q`: requests that use only their first queries."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import Call, given_tensors
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.arguments import DESCALES

Tensor = torch.Tensor


def with_used_queries(call: Call, used: Any) -> Call:
    """The rest of each request's queries become a request of their own, which has no keys."""
    if used is None:
        return call
    requests, starts, key_starts = Checker(call).check(), call.query_starts, call.key_starts
    if starts is None or key_starts is None:
        raise BadInput("fa4opt.flash takes `seqused_q` only with `cu_seqlens_q` and `cu_seqlens_k`")
    like_starts = isinstance(used, Tensor) and used.device == starts.device
    if not like_starts or used.dtype != torch.int32 or used.shape != (requests,):
        raise BadInput(f"`seqused_q` must be {requests} int32 lengths on {starts.device}")
    rests = (starts[:-1] + used.clamp(min=0).minimum(starts.diff())).where(starts[:-1] >= 0, -1)
    lengths = key_starts.diff() if call.key_lengths is None else call.key_lengths
    given: dict[str, Any] = given_tensors(call) | {
        "query_starts": torch.cat([_alternate(starts[:-1], rests), starts[-1:]]),
        "key_starts": torch.cat([_alternate(key_starts[:-1], key_starts[1:]), key_starts[-1:]]),
        "key_lengths": _alternate(lengths, torch.zeros_like(lengths)),
    }
    for name in DESCALES:
        if name in given:
            given[name] = given[name].expand(requests, call.k.shape[-2]).repeat_interleave(2, 0)
    return Call(call.options, call.scale, **given)


def _alternate(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], 1).flatten()
