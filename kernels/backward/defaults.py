"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import Attention

_ALWAYS: Config = {
    "pingpong": True,
    "finish_early": True,
    "discard_sums": True,
    "early_launch": True,
    "team_tiles": 64,
}


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    widest = max(workload.head_dim, workload.head_dim_v)
    tallest = 128 if widest <= 64 else 64 if workload.causal or workload.softcap else 80
    if workload.softcap:
        tallest = min(tallest, 96)
    for tile_m in range(tallest, 16, -16):
        for apart, staged, do_stages, ds_stages in product(
            (False, True), (True, False), (2, 1), (2, 1)
        ):
            yield _ALWAYS | {
                "tile_m": tile_m,
                "dv_apart": apart,
                "stage_dq": staged,
                "do_stages": do_stages,
                "ds_stages": ds_stages,
            }
