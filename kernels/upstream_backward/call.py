"""One call: the scratch memory that upstream's launches pass to each other, and their order."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.workloads.arguments import PACKED_BACKWARD, Arguments
from fa4opt.workloads.attention import Attention

from ..lib.hardware import ceil_div, round_up
from ..upstream.plan import TENSOR_MAP_WORDS, Plan


def bind_stages(
    work: Attention, plan: Plan, main: Any, prepare: Any, round_dq: Any, round_dkv: Any = None
) -> Callable[..., None]:
    tile_m, tile_n = plan.config.tile_m, plan.config.tile_n
    width, grouped = round_up(plan.head_dim, plan.config.hdim_multiple_of), plan.group > 1

    def run(*arguments: Any) -> None:
        given = Arguments(**dict(zip(PACKED_BACKWARD, arguments, strict=False)))
        q, k, query_starts, key_starts = given.q, given.k, given.query_starts, given.key_starts
        requests = len(q) if query_starts is None else len(query_starts) - 1

        def sums(like: torch.Tensor, tile: int, row: int, make: Any = torch.empty) -> Any:
            """A packed request starts at a whole tile, so each may need one more."""
            *batch, rows, heads, _ = like.shape
            rows = round_up(rows + (requests * tile if plan.ragged else 0), tile)
            return make((*batch, heads, rows * row), dtype=torch.float32, device=q.device)

        def turns(heads: int, blocks: int, each: int) -> torch.Tensor:
            return q.new_zeros((requests, heads, blocks, each), dtype=torch.int32)

        delta, lse_log2, dq_sum = (sums(q, tile_m, row) for row in (1, 1, width))
        dk, dv, maps = given.dk, given.dv, None
        order: list[torch.Tensor | None] = [None] * 3
        if grouped:
            dk, dv = (sums(k, tile_n, width, torch.zeros) for _ in range(2))
        if plan.deterministic:
            order[0] = turns(work.heads, ceil_div(work.max_queries, tile_m), 1)
        if plan.deterministic and grouped:
            order[1:] = (turns(work.kv_heads, ceil_div(work.max_keys, tile_n), 2) for _ in range(2))
        if plan.ragged:  # each CTA writes its own descriptors of K and V
            ctas = (len(k) // tile_n + requests + 1) * work.heads
            maps = q.new_empty((ctas, 2, TENSOR_MAP_WORDS), dtype=torch.int64)

        prepare(
            given.out, given.d_out, delta, given.lse, lse_log2, dq_sum, query_starts, given.d_lse
        )
        tensors = q, k, given.v, given.d_out, lse_log2, delta, dq_sum, dk, dv
        main(*tensors, given.scale, work.window - 1, query_starts, key_starts, *order, maps)
        unused = (None,) * 4
        of_sinks = (delta, given.lse, given.sinks, given.d_sinks) if plan.sinks else unused
        round_dq(dq_sum, given.dq, given.scale, query_starts, *of_sinks)
        if grouped:
            round_dkv(dk, given.dk, given.scale, key_starts, *unused)
            round_dkv(dv, given.dv, 1.0, key_starts, *unused)

    return run
