"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import Attention

_ALWAYS: Config = {
    "pingpong": True,
    "finish_early": True,
    "early_launch": True,
    "early_statistics": 32,
}
# At head size 256, K and V leave room for one slot of Q and one of dO.
_WIDEST: Config = {"tile_m": 64, "q_stages": 1, "dp_first": True, "prefetch_steps": 2}


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    widest = max(workload.head_dim, workload.head_dim_v)
    # Grouped heads bring more queries to each tile, so fewer tiles fill L2.
    teams: Config = {"team_tiles": 64, "last_tiles": 128} if workload.group > 1 else {}
    for apart, tile_m, stage_sums in product((False, True), _heights(workload), (True, False)):
        if apart and widest > 192:
            break
        sizes: Config = {"dv_apart": apart, "tile_m": tile_m, "stage_sums": stage_sums}
        yield _ALWAYS | teams | sizes | {"stage_dq": True, "do_stages": 2}
    yield _ALWAYS | teams | _WIDEST


def _heights(workload: Attention) -> tuple[int, ...]:
    """Tall chunks read less shared memory for each query. Under a causal mask, those that do not
    divide a tile waste more on the diagonal. A soft cap needs more registers."""
    if max(workload.head_dim, workload.head_dim_v) <= 64:
        return (96,) if workload.softcap else (128,)
    return (64, 48, 32) if workload.causal or workload.softcap else (80, 64, 48, 32)
