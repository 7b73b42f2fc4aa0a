"""Keeps caches cold: memory-bound launches take turns on copies of the keys and values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

from fa4opt.workloads import Problem, Workload
from fa4opt.workloads.attention import Attention

MAX_BYTES = 16 * 10**9  # of all copies, which under a window are much larger than what is read


class Rotation:
    def __init__(self, workload: Workload, problem: Problem, most: float = math.inf) -> None:
        """With few launches to a sample, `most` copies are enough, if L2 is flushed before it."""
        self._caches = list(problem.inputs[1:3])
        copies = workload.cache_copies if isinstance(workload, Attention) else 1
        if copies > 1:
            copies = int(min(copies, most, MAX_BYTES // sum(each.nbytes for each in self._caches)))
        self._copies = [[cache.clone() for cache in self._caches] for _ in range(copies - 1)]

    def refresh(self) -> None:
        """Call this after the problem has drawn new values."""
        for copy in self._copies:
            for mine, original in zip(copy, self._caches, strict=True):
                mine.copy_(original)

    def runner(self, call: Callable[..., Any], arguments: Sequence[Any]) -> Callable[[], Any]:
        """Each run passes `arguments`, with the next copy in place of the caches."""
        runs = [partial(call, *arguments)]
        for copy in self._copies:
            swaps = dict(zip(map(id, self._caches), copy, strict=True))
            runs.append(partial(call, *(swaps.get(id(each), each) for each in arguments)))
        turns = cycle(runs)
        return lambda: next(turns)()
