"""What the host does for each call: it finds scratch memory, and starts each launch."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.spec import Launch
from fa4opt.workloads.attention import Attention

from ..lib.hardware import FLOAT_BYTES, LOG2_E
from .parts import split_of
from .plan import (
    CONSUMER_WARPS,
    FIRST_CHUNK,
    MAP_BYTES,
    OPERANDS,
    PREPARE_WARPS,
    TEAM_KNOBS,
    TILE_KEYS,
    Plan,
)

COUNTED = 8  # a chunk has two tickets, which are signed and need room to step past the end


def bind_call(
    main: Any, plan: Plan, workload: Attention, launch: Launch, **stages: Any
) -> Callable[..., None]:
    passes = [stages["dv"], main] if "dv" in stages else [main]
    prepare = stages["prepare"]
    cap, group = float(workload.softcap), workload.group
    knobs, ctas = launch.arguments, launch.grid[0]
    constants = (workload.window, ctas, *(knobs[name] for name in TEAM_KNOBS))
    split_for = lru_cache(64)(partial(split_of, knobs, ctas, workload.window, plan.packed))

    def run(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        d_out: Any,
        d_lse: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        scale: float,
        sinks: Any,
        d_sinks: Any,
        query_starts: Any = None,
        key_starts: Any = None,
    ) -> None:
        if not scale > 0:
            raise BadInput(f"the backward kernel takes a positive softmax scale, not {scale}")
        *_, rows, heads, _ = q.shape
        requests = len(query_starts) - 1 if plan.packed else len(q)
        head_chunks = plan.head_chunks(requests, rows)
        if head_chunks * max(heads * COUNTED, group**2) >= 2**32:
            raise BadInput(f"the backward kernel cannot count {rows} queries of {heads} heads")
        maps = requests * len(OPERANDS) * MAP_BYTES // 4 if plan.packed else 0
        split = split_for(requests, rows, group, *k.shape[-3:-1])
        words = FIRST_CHUNK + heads * head_chunks
        of_pass = split.relayed * CONSUMER_WARPS  # each has its own counters for the relay
        counters = lse.new_empty(maps + words + len(passes) * of_pass, dtype=torch.int32)
        if plan.packed:
            counters = counters[maps:]
            stages["maps"](q, k, v, d_out, query_starts, key_starts, counters)
        scratch = (
            lse.new_empty((heads, head_chunks, plan.statistics_bytes // FLOAT_BYTES)),
            lse.new_empty((heads, head_chunks, plan.sums_bytes // FLOAT_BYTES)),
            counters,
        )
        floats = split.relayed * TILE_KEYS * plan.gradient_columns
        part_sums = lse.new_empty(max(1, floats)) if plan.in_parts else None
        terms = None if sinks is None else lse.new_empty(heads * head_chunks * PREPARE_WARPS)
        lses, has_dlse = (lse, lse if d_lse is None else d_lse), int(d_lse is not None)
        prepare(out, d_out, *lses, sinks, terms, query_starts, *scratch, has_dlse)
        scales = (scale, cap * LOG2_E, scale / cap) if cap else (scale, scale * LOG2_E, 0.0)
        tensors = (q, k, v, d_out, dq, dk, dv, query_starts, key_starts)
        for index, function in enumerate(passes):
            relay = (part_sums, words + index * of_pass, *split) if plan.in_parts else None
            function(*tensors, *scratch, relay, *scales, *constants)
        if terms is not None:
            torch.sum(terms.view(heads, -1), dim=1, out=d_sinks)

    return run
