"""What the host does for each call: it finds scratch memory and counters, and launches."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.runtime.counters import Counters
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention

from .plan import COUNTERS, INVARIANT_ROWS, LOG2_E, Plan

_SCHEDULING = ("team", "share_keys", "share_ctas", "share_percent", "l2_bytes")  # in their order
_counters = Counters()
# Inductor's allocator takes a third of the host time of `torch.empty`. It uses the current device.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def bind_call(
    function: Any, plan: Plan, workload: Attention, launch: Launch
) -> Callable[..., None]:
    """The result passes on any arguments after `sinks`, for a kernel that is built on this one."""
    ctas, cap = launch.grid[0], float(workload.softcap)
    constants = (workload.window, ctas, *(launch.arguments[name] for name in _SCHEDULING))
    # Only a share's first and last item can be a piece of a split tile.
    share_rows = 2 * ctas * plan.tile_m
    request_rows = plan.group * INVARIANT_ROWS if plan.batch_invariant else 0
    floats = plan.partial_floats

    def run(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        scale: float,
        query_starts: Any,
        key_starts: Any,
        key_lengths: Any,
        page_table: Any,
        sinks: Any,
        *more: Any,
    ) -> None:
        rows = request_rows * len(key_lengths) if request_rows else share_rows
        scratch = _allocate((rows, floats), (floats, 1), torch.float32)
        counters = _counters.get(q.get_device(), COUNTERS)
        scales = (cap * LOG2_E, scale / cap) if cap else (scale * LOG2_E, 0.0)
        indices = (query_starts, key_starts, key_lengths, page_table)
        function(q, k, v, out, lse, *indices, sinks, scratch, counters, *scales, *constants, *more)

    return run
