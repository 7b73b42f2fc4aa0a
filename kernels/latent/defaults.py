"""The configs that run where nothing has been tuned."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import Attention

from ..lib.hardware import WARPGROUP_ROWS


def rows_of(workload: Attention) -> int:
    """The most rows that see the same keys."""
    return workload.heads * (1 if workload.top_k else max(1, workload.max_queries))


def tile_rows(workload: Attention) -> int:
    return next((rows for rows in (8, 16, 32) if rows_of(workload) <= rows), WARPGROUP_ROWS)


def candidates(workload: Attention) -> Iterator[Config]:
    fp8, tile_m = workload.dtype == "fp8", tile_rows(workload)
    config: Config = {"tile_m": tile_m, "rescale_threshold": 8, "early_launch": True}
    if tile_m < WARPGROUP_ROWS:
        # Several queries of a request may choose the same keys.
        config |= {"evict_first": not workload.top_k or workload.max_queries <= 1, "p_stages": 2}
        config |= {"unit_cost": 0 if workload.top_k else 1}
        for registers, stages in product((56, 112), (3, 2) if workload.top_k else (4, 3, 2)):
            yield config | {"kv_stages": stages, "producer_registers": registers}
        return
    config |= {"unit_cost": 2, "cluster": 2}
    if workload.query_dtype == "fp8":
        config |= {"kv_stages": 4, "p_stages": 2}
        if workload.top_k or workload.page_size % WARPGROUP_ROWS:
            yield config | {"q_register_panels": 1, "producer_registers": 56}
        yield config | {"q_register_panels": 4, "producer_registers": 32}
    elif fp8:
        yield config | {"producer_registers": 128}
    yield config | {"producer_registers": 72, "prefetch_queries": workload.top_k > 0}
