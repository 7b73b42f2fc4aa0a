"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import Attention

from .plan import TILE_KEYS

LONG = 8192  # keys
MANY_TILES = 1536
_ALWAYS: Config = {
    "pingpong": True,
    "finish_early": True,
    "early_launch": True,
    "early_statistics": 32,
}
_STAGED: Config = {"stage_dq": True, "do_stages": 2}
_NARROW: Config = {"relay_queries": 192}
_SPARING_L2: Config = {"discard_sums": True, "evict_first": True}
# At head size 256, K and V leave room for one slot of Q and one of dO.
_WIDEST: Config = {"tile_m": 64, "q_stages": 1, "dp_first": True, "prefetch_steps": 2}


def are_alike(one: Attention, other: Attention) -> bool:
    """Whether two workloads want much the same config."""

    def kind(each: Attention) -> tuple[object, ...]:
        masks = each.causal, each.window, each.softcap, each.ragged, each.deterministic
        return each.head_dim, each.head_dim_v, each.group > 1, *masks

    def within(factor: int, *sizes: int) -> bool:
        return max(sizes) <= factor * min(sizes)

    similar = within(2, one.max_keys, other.max_keys) and within(4, _tiles(one), _tiles(other))
    return similar and kind(one) == kind(other)


def _tiles(workload: Attention) -> int:
    return workload.kv_heads * (workload.total_keys // TILE_KEYS + workload.request_count)


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    widest = max(workload.head_dim, workload.head_dim_v)
    teams = (
        _teams(workload) | _splitting(workload) | (_NARROW if _is_narrow(workload) else _SPARING_L2)
    )
    for fold in (True, False) if widest <= 128 and not workload.softcap else (False,):
        passes = (False,) if widest > 192 else (False, True)
        for apart, tile_m, stage_sums in product(passes, _heights(workload, fold), (True, False)):
            sizes: Config = {"dv_apart": apart, "tile_m": tile_m, "stage_sums": stage_sums}
            yield _ALWAYS | teams | sizes | _STAGED | {"fold_statistics": fold}
    yield _ALWAYS | teams | _WIDEST


def _teams(workload: Attention) -> Config:
    """Grouped heads bring more queries to each tile, so fewer tiles fill L2. In deterministic mode
    a tile waits for the one before it, and larger teams keep short causal ones apart."""
    if workload.group > 1:
        return {"team_tiles": 64 if workload.max_keys < LONG else 128, "last_tiles": 128}
    if workload.deterministic and workload.causal and workload.max_keys < LONG // 2:
        return {"team_tiles": 384 if _is_narrow(workload) else 192}
    return {}


def _splitting(workload: Attention) -> Config:
    """The code for parts has a cost, so it is left out where there are tiles enough."""
    tiles = _tiles(workload)
    if not (workload.causal or workload.ragged):
        return {"split_last_wave": not _is_narrow(workload) or tiles < MANY_TILES}
    if workload.group > 1:
        return {"least_tiles": 384 if workload.deterministic else 1024, "subgroup_queries": 32768}
    return {"least_tiles": 384 if tiles < MANY_TILES else 0}


def _is_narrow(workload: Attention) -> bool:
    return max(workload.head_dim, workload.head_dim_v) <= 64


def _heights(workload: Attention, fold: bool) -> tuple[int, ...]:
    """Tall chunks read less shared memory for each query. Under a causal mask, those that do not
    divide a tile waste more on the diagonal. A soft cap needs more registers. Folded statistics
    leave tall chunks no room to stage the sums, which short calls need."""
    if _is_narrow(workload):
        return (96,) if workload.softcap else (128,)
    seen = min(workload.total_keys // max(1, workload.request_count), workload.window or LONG)
    least = (LONG // 2 if workload.causal else 0) + (LONG // 2 if fold else 0)
    is_low = workload.softcap or (workload.causal and workload.deterministic) or seen < least
    return (64, 48, 32) if is_low else (80, 64, 48, 32)
