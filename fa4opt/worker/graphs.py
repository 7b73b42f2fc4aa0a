"""CUDA graph capture without the garbage collection that `torch.cuda.graph` does each time."""

from collections.abc import Callable
from functools import cache

import torch


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@cache
def _pool_holder() -> torch.cuda.CUDAGraph:
    """A pool of memory lasts as long as some graph that was captured in it."""
    return as_graph(lambda: torch.zeros(1, device="cuda"))


def as_graph(
    run: Callable[[], object], times: int = 1, shared: bool = False
) -> torch.cuda.CUDAGraph:
    """`shared` graphs use the same scratch memory, so no two of them may run at once."""
    pool = _pool_holder().pool() if shared else None
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool)
        try:
            for _ in range(times):
                run()
        finally:
            graph.capture_end()
    return graph
