"""What the host does for each call: it finds scratch memory, and starts each launch."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.tensors import allocator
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
LEAST_FOLDED_SCALE = 2.0**-100  # LSE is divided by it, and must stay finite


class _Scratch(NamedTuple):
    """What all calls of the same sizes need. The functions allocate."""

    statistics: Callable[[], Any]
    sums: Callable[[], Any]
    counters: Callable[[], Any]
    part_sums: Callable[[], Any]
    sink_terms: Callable[[], Any]
    map_words: int  # they lie ahead of the counters
    passes: list[tuple[Any, tuple[int, ...]]]  # each one's function, and its relay's numbers


def _scratch(
    plan: Plan, workload: Attention, launch: Launch, passes: list[Any], *sizes: Any
) -> _Scratch:
    requests, (*_, rows, heads, _), (*_, keys, kv_heads, _), device = sizes
    head_chunks, group = plan.head_chunks(requests, rows), workload.group
    if head_chunks * max(heads * COUNTED, group**2) >= 2**32:
        raise BadInput(f"the backward kernel cannot count {rows} queries of {heads} heads")
    settings = plan, launch.arguments, launch.grid[0], workload.window
    split = split_of(*settings, requests, rows, group, keys, kv_heads)
    maps = requests * len(OPERANDS) * MAP_BYTES // 4 if plan.packed else 0
    words = FIRST_CHUNK + heads * head_chunks
    of_pass = split.relayed * CONSUMER_WARPS  # each has its own counters for the relay

    def floats(*size: int) -> Callable[[], Any]:
        return allocator(size, torch.float32, device)

    return _Scratch(
        floats(heads, head_chunks, plan.statistics_bytes // FLOAT_BYTES),
        floats(heads, head_chunks, plan.sums_bytes // FLOAT_BYTES),
        allocator((maps + words + len(passes) * of_pass,), torch.int32, device),
        floats(max(1, split.relayed * TILE_KEYS * plan.gradient_columns)),
        floats(heads * head_chunks * PREPARE_WARPS),
        maps,
        [(each, (words + index * of_pass, *split)) for index, each in enumerate(passes)],
    )


def bind_call(
    main: Any, plan: Plan, workload: Attention, launch: Launch, **stages: Any
) -> Callable[..., None]:
    functions = [stages["dv"], main] if "dv" in stages else [main]
    prepare, packed, in_parts = stages["prepare"], plan.packed, plan.in_parts
    cap, knobs = float(workload.softcap), launch.arguments
    constants = (workload.window, launch.grid[0], *(knobs[name] for name in TEAM_KNOBS))
    scratch_for = lru_cache(256)(partial(_scratch, plan, workload, launch, functions))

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
        if scale < LEAST_FOLDED_SCALE and plan.fold_statistics:
            raise BadInput(f"a softmax scale of {scale} needs fold_statistics=off")
        shape = q.shape
        requests = query_starts.shape[0] - 1 if packed else shape[0]
        new = scratch_for(requests, shape, k.shape, q.device)
        statistics, sums, counters = new.statistics(), new.sums(), new.counters()
        part_sums = new.part_sums() if in_parts else None
        terms = None if sinks is None else new.sink_terms()
        if packed:  # `prepare` does not wait for the launch before it, so that must be this one
            counters = counters[new.map_words :]
            stages["maps"](q, k, v, d_out, query_starts, key_starts, counters)
        d_lse, has_dlse = (lse, 0) if d_lse is None else (d_lse, 1)
        scratch = statistics, sums, counters
        prepare(out, d_out, lse, d_lse, sinks, terms, query_starts, *scratch, has_dlse, scale)
        scales = (scale, cap * LOG2_E, scale / cap) if cap else (scale, scale * LOG2_E, 0.0)
        tensors = (q, k, v, d_out, dq, dk, dv, query_starts, key_starts)
        for function, numbers in new.passes:
            relay = (part_sums, *numbers) if in_parts else None
            function(*tensors, *scratch, relay, *scales, *constants)
        if terms is not None:
            torch.sum(terms.view(shape[-2], -1), dim=1, out=d_sinks)

    return run
