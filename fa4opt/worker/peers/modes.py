"""The ways in which a peer can be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged_problem import RaggedProblem
from fa4opt.workloads.ragged_truth import Arguments

Call = Callable[..., torch.Tensor]  # takes a problem's inputs, and returns its first output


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
    if isinstance(problem, RaggedProblem):
        return problem.given
    q, k, v, out = (tensor.flatten(0, 1) for tensor in problem.arguments[:4])
    requests = torch.arange(workload.request_count + 1, dtype=torch.int32, device=q.device)
    query_starts, key_starts = requests * workload.max_queries, requests * workload.max_keys
    lengths = torch.full_like(requests[1:], workload.max_keys)
    return Arguments(
        q, k, v, out, None, problem.scale, query_starts, key_starts, lengths, None, None
    )


def with_caches_of(given: Arguments, call: Callable[[torch.Tensor, torch.Tensor], Any]) -> Call:
    """Wrap a function of K and V, so that it gets each launch's copy in the shape of `given`'s."""
    return lambda _, k, v, *rest: call(k.view(given.k.shape), v.view(given.v.shape))
