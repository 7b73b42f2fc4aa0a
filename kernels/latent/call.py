"""What the host does for each call: it finds scratch memory and counters, and launches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fa4opt.runtime.lasting import lasting_tensor
from fa4opt.runtime.tensors import allocator
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.latent_rows import rows_of_pages

from ..lib.counters import COUNTERS
from .plan import MAX_CTAS, PARTIAL_FLOATS, Plan

_SCHEDULING = ("team", "shares", "unit_cost", "patience")  # in their order


@cache
def _empty(device: int, dtype: torch.dtype, dimensions: int = 1) -> torch.Tensor:
    """It stands for a table that was not given, so that the same binary serves."""
    return lasting_tensor(device, [0]).view(dtype).view([1] * dimensions)[:0]


def bind_call(
    function: Any, plan: Plan, workload: Attention, launch: Launch
) -> Callable[..., None]:
    constants = (int(workload.causal), *(launch.arguments[name] for name in _SCHEDULING))
    # Only a share's first and last item can be a piece of a split tile.
    floats = 2 * launch.grid[0] * plan.tile_m * PARTIAL_FLOATS
    new_scratch = allocator((floats,), torch.float32, torch.device("cuda"))

    def run(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        scale: float,
        query_starts: Any,
        key_lengths: Any,
        page_table: Any,
        chosen_keys: Any,
        chosen_counts: Any,
        q_descale: Any = None,
        k_descale: Any = None,
        qv: Any = None,
        sinks: Any = None,
        extra_k: Any = None,
        extra_keys: Any = None,
        extra_counts: Any = None,
    ) -> None:
        device, tables = q.get_device(), (query_starts, key_lengths, page_table)
        if plan.chosen:
            counts = _empty(device, torch.int32) if chosen_counts is None else chosen_counts
            tables = (None, counts, chosen_keys)
        if plan.extra and extra_counts is None:
            extra_counts = _empty(device, torch.int32)
        if plan.page_scales:
            k, extra_k = rows_of_pages(k), rows_of_pages(extra_k) if plan.extra else None
        descales = [q_descale, k_descale]
        if plan.fp8:
            descales = [_empty(device, torch.float32) if d is None else d for d in descales]
        if lse is None:
            lse = _empty(device, torch.float32, 3)
        elif lse.ndim == 2:
            lse = lse[None]
        operands = (q if qv is None else qv, q, k if v is None else v, k, out, lse)
        counters = COUNTERS.get(device, MAX_CTAS)
        others = (extra_k, extra_counts, extra_keys, sinks, *descales, new_scratch(), counters)
        function(*operands, *tables, *others, scale, *constants)

    return run
