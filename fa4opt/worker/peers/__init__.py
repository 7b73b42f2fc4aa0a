"""Other people's attention kernels, called as their users call them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import cudnn, fa3, fa4, flashinfer, flex, latent
from fa4opt.worker.peers.modes import Mode
from fa4opt.workloads import Problem
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.families import family_of

# Peers as one forward call with their defaults. Each gives that call, and its version.
BY_NAME: dict[str, Callable[..., Any]] = {"cudnn": cudnn.forward}
# Peers with several modes, of which the best is timed.
MODES: dict[str, Callable[[Attention], list[Mode]]] = {
    "upstream": fa4.modes,
    "fa3": fa3.modes,
    "vllm": fa3.modes_in_vllm,
    "flashinfer": flashinfer.modes,
    "flex": flex.modes,
    "flashmla": latent.flashmla_modes,
}


def modes_of(name: str, workload: Any, problem: Problem) -> list[Mode]:
    """`workload` is that of the problem's case. Raises `RunFailed` if the peer cannot take it."""
    own = family_of(workload).own_peers
    if name == "cudnn" and isinstance(workload, Attention) and workload.variant:
        return cudnn.variant_modes(workload)
    if name == "cudnn" and isinstance(workload, Attention) and workload.backward:
        return cudnn.backward_modes(workload)
    if name == "fa3" and isinstance(workload, Attention) and workload.latent:
        return latent.fa3_modes(workload)
    if name in MODES and name not in own:
        return MODES[name](workload)
    if not (peer := own.get(name) or BY_NAME.get(name)):
        raise RunFailed(f"the family of {workload.key} does not say how to call {name}")
    made = cache(partial(peer, workload))  # once for each copy of the inputs
    return [Mode(made(*problem.inputs)[1], "default", lambda _: lambda *inputs: made(*inputs)[0]())]
