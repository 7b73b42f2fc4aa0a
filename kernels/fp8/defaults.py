"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import Attention

from ..hopper.plan import WARPGROUP_ROWS
from ..serving.plan import DECODE_QUERIES
from .constraints import invariant_settings

_ALWAYS: Config = {
    "overlap": True,
    "early_launch": True,
    "evict_first": True,
    "head_team": 8,
    "short_boxes": True,
    "pingpong": True,
    "rescale_threshold": 12,
    "lazy_max": True,
    "adaptive_max": True,
}


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    fixed = invariant_settings(workload.head_dim, workload.head_dim_v)
    exact = {"lazy_max": False, "early_exps": 0} | fixed if workload.batch_invariant else {}
    decode = workload.max_queries <= DECODE_QUERIES
    for config in _decode(workload) if decode else _prefill(workload):
        yield _ALWAYS | config | exact


def _decode(workload: Attention) -> Iterator[Config]:
    fits = workload.max_queries * workload.group <= WARPGROUP_ROWS
    for tile_m, tile_n, q_stages in product((64, 128) if fits else (128,), (128, 64), (2, 1)):
        sizes: Config = {"tile_m": tile_m, "tile_n": tile_n, "q_stages": q_stages}
        yield sizes | {"converter_registers": 56 if tile_m == 64 else 24}


def _prefill(workload: Attention) -> Iterator[Config]:
    for tile_n, in_registers, early_exps, q_stages, store_columns in product(
        (128, 64), (True, False), (24, 8, 0), (2, 1), (128, 64, 0)
    ):
        sizes: Config = {"tile_n": tile_n, "q_stages": q_stages, "store_columns": store_columns}
        yield sizes | {
            "q_in_registers": in_registers,
            "early_exps": early_exps,
            "half_diagonal": True,
        }
