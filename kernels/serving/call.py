"""What the host does for each call: it finds scratch memory and counters, and launches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fa4opt.runtime.lasting import lasting_tensor
from fa4opt.runtime.tensors import allocator
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention

from ..lib.counters import COUNTERS
from ..lib.hardware import LOG2_E
from .plan import COUNTER_WORDS, Plan
from .policy import Policy

ONE_AS_BITS = 0x3F800000


@cache
def _ones(device: int) -> torch.Tensor:
    """A descale whose strides are zero, so it serves any request and head. An axis of length 1
    might be given another stride on its way to the kernel."""
    return lasting_tensor(device, [ONE_AS_BITS]).view(torch.float32).expand(2, 2)


def bind_call(
    function: Any, plan: Plan, workload: Attention, launch: Launch
) -> Callable[..., None]:
    ctas, cap, in_fp8 = launch.grid[0], float(workload.softcap), workload.dtype == "fp8"
    constants = (workload.window, ctas, tuple(launch.arguments[name] for name in Policy._fields))
    # Only a share's first and last item can be a piece. Decodes and tiles each have shares.
    rows = 2 * ctas * plan.tile_m * (2 if plan.splits_tiles else 1) if plan.splits else 1
    new_scratch = allocator((rows, plan.partial_floats), torch.float32, torch.device("cuda"))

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
        q_descale: Any = None,
        k_descale: Any = None,
        v_descale: Any = None,
        clear_padding: bool = False,
    ) -> None:
        device = q.get_device()
        descales = [q_descale, k_descale, v_descale]
        if in_fp8:
            descales = [_ones(device) if each is None else each for each in descales]
        tensors = (q, k, v, out, lse, query_starts, key_starts, key_lengths, page_table, sinks)
        scratch, counters = new_scratch(), COUNTERS.get(device, COUNTER_WORDS)
        scales = (cap * LOG2_E, scale / cap) if cap else (scale * LOG2_E, 0.0)
        function(*tensors, *descales, scratch, counters, *scales, int(clear_padding), *constants)

    return run
