"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention

from ..lib.hardware import WARPGROUP_ROWS
from ..serving.constraints import invariant_settings
from ..serving.defaults import splitting

_ALWAYS: Config = {
    "overlap": True,
    "early_launch": True,
    "evict_first": True,
    "head_team": 8,
    "short_boxes": True,
    "copy_lanes": 4,
    "pingpong": True,
    "rescale_threshold": 12,
    "lazy_max": True,
    "adaptive_max": True,
    "paced_exps": 4,
    "keep_addresses": True,
}


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    fixed = invariant_settings(workload.head_dim, workload.head_dim_v)
    exact = {"lazy_max": False, "early_exps": 0} | fixed if workload.batch_invariant else {}
    decode = workload.max_queries <= MAX_DECODE_QUERIES
    for config in _decode(workload) if decode else _prefill(workload):
        yield _ALWAYS | splitting(workload) | config | exact


def _is_narrow(workload: Attention) -> bool:
    return max(workload.head_dim, workload.head_dim_v) <= 64


def _decode(workload: Attention) -> Iterator[Config]:
    fits = workload.max_queries * workload.group <= WARPGROUP_ROWS
    blocks = (192, 128, 64) if _is_narrow(workload) else (128, 64)
    for tile_m, tile_n, early_exps, q_stages in product(
        (64, 128) if fits else (128,), blocks, (24, 0), (2, 1)
    ):
        sizes: Config = {"tile_m": tile_m, "tile_n": tile_n, "q_stages": q_stages}
        yield sizes | {"early_exps": early_exps, "converter_registers": 56 if tile_m == 64 else 24}


def _prefill(workload: Attention) -> Iterator[Config]:
    """A consumer's pace is set by its own softmax. So it gets all the registers that can be spared,
    and two of them need not take turns."""
    common: Config = {"half_diagonal": True, "producer_registers": 24}
    if _is_narrow(workload) and not workload.batch_invariant:
        yield common | {"tile_m": 192, "tile_n": 96, "q_stages": 2, "early_exps": 8}
    for tile_n, early_exps, in_registers, q_stages, store_columns in product(
        (128, 64), (32, 24, 8, 0), (True, False), (2, 1), (128, 64, 0)
    ):
        if early_exps < tile_n // 2:
            sizes: Config = {"tile_n": tile_n, "q_stages": q_stages, "store_columns": store_columns}
            steps: Config = {"q_in_registers": in_registers, "early_exps": early_exps}
            yield common | sizes | steps | {"pingpong": False}
