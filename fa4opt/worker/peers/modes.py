"""The ways in which a peer can be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.attention import Attention

Call = Callable[..., Any]  # takes a problem's inputs, and returns its first output or its gradients


@dataclass(frozen=True)
class Mode:
    build: str  # the package and its version
    name: str
    # Takes a problem, and does all that depends only on its lengths. This is not timed.
    prepare: Callable[[Any], Call]

    @property
    def label(self) -> str:
        return f"{self.build}: {self.name}"


def ragged_arguments(workload: Attention, problem: Any) -> Arguments:
    """The problem's own, or its dense tensors seen as a packed batch of equal requests."""
    given: Arguments = problem.given
    if workload.ragged:
        return given
    packed = {name: getattr(given, name).flatten(0, 1) for name in ("q", "k", "v", "out")}
    requests = torch.arange(workload.request_count + 1, dtype=torch.int32, device=given.q.device)
    return given._replace(
        **packed,
        lse=None,
        query_starts=requests * workload.max_queries,
        key_starts=requests * workload.max_keys,
        key_lengths=torch.full_like(requests[1:], workload.max_keys),
    )


def starts_of(workload: Attention, given: Arguments) -> dict[str, Any]:
    """As all of FlashAttention's functions name them."""
    queries = {"cu_seqlens_q": given.query_starts, "max_seqlen_q": workload.max_queries}
    return queries | {"cu_seqlens_k": given.key_starts, "max_seqlen_k": workload.max_keys}


def backward_mode(build: str, workload: Attention, prepare: Callable[..., Call]) -> Mode:
    """`prepare` takes the arguments, and then the keywords that FA3 and FA4 name alike."""

    def with_shared(problem: Any) -> Call:
        given = problem.given
        shared = {name: getattr(given, name) for name in ("out", "dq", "dk", "dv")}
        shared |= {"softmax_scale": given.scale, "deterministic": workload.deterministic}
        return prepare(given, **shared, **(starts_of(workload, given) if workload.ragged else {}))

    return Mode(build, "deterministic=True" if workload.deterministic else "default", with_shared)


def with_caches_of(given: Arguments, call: Callable[[torch.Tensor, torch.Tensor], Any]) -> Call:
    """Wrap a function of K and V, so that it gets each launch's copy in the shape of `given`'s."""
    return lambda _, k, v, *rest: call(k.view(given.k.shape), v.view(given.v.shape))
