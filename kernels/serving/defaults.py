"""A good config for a workload that has not been tuned, worked out from what fits on an SM."""

from collections.abc import Iterator
from itertools import product

from fa4opt.knobs import Config
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.wide_heads import WIDE_HEAD

from ..lib.hardware import ROW_BYTES, SWIZZLE_PERIOD, WARPGROUP_ROWS, ceil_div, round_up
from .constraints import invariant_settings
from .knobs import SPLITTING

SHORT_WINDOW = 256  # keys; a tile then has only a block or two
SMS = 132
SPLIT_KEYS = 1280  # a dense call that splits its keys loses about as long as these take
MANY_TURNS = 64  # tiles. Fewer are split so far that tall ones lose up to 28% on an H200
_ALWAYS: Config = {
    "overlap": True,
    "early_launch": True,
    "evict_first": True,
    "head_team": 4,
    "short_boxes": True,
    "copy_lanes": 4,
}
_LAZY: Config = {"pingpong": True, "rescale_threshold": 12, "lazy_max": True, "adaptive_max": True}
_PREFILL: Config = {"box_stores": True, "keep_addresses": True}


def kind_of(workload: Attention) -> tuple[int, ...]:
    """Workloads of one kind want much the same config. The host knows all of this."""
    decode = workload.max_queries <= MAX_DECODE_QUERIES
    return (
        workload.head_dim,
        workload.head_dim_v,
        decode,
        decode and _fits_one_consumer(workload),
        0 < workload.window <= SHORT_WINDOW,
        _copies(workload) and not decode,
        workload.batch_invariant,
        _fits_three_consumers(workload),
    )


def beats_dense(workload: Attention) -> bool:
    """Whether a dense call is better run here. The dense kernel gives each head tiles of its own,
    and never splits their keys."""
    queries, keys = workload.max_queries, workload.max_keys
    tiles = workload.request_count * workload.heads * ceil_div(queries, 2 * WARPGROUP_ROWS)
    packs = workload.group > 1 and queries <= WARPGROUP_ROWS and tiles > SMS
    splits = keys >= 4 * queries and keys * (SMS - tiles) > SPLIT_KEYS * SMS
    return queries <= MAX_DECODE_QUERIES or packs or splits


def splitting(workload: Attention) -> Config:
    """Beside a long prompt, few SMs decode, so each has memory to itself. Among many requests, the
    tiles of others fill most of what a last wave leaves idle."""
    long_prompt: Config = {"share_cost": 70} if workload.max_queries > 1024 else {}
    many: Config = {"split_keys": 2048} if workload.request_count > 4 else {}
    return SPLITTING | (long_prompt | many if workload.max_queries > MAX_DECODE_QUERIES else {})


def _copies(workload: Attention) -> bool:
    """Whether the pages are too small for TMA."""
    return workload.page_size * ROW_BYTES % SWIZZLE_PERIOD != 0


def _fits_one_consumer(workload: Attention) -> bool:
    return workload.max_queries * workload.group <= WARPGROUP_ROWS


def _fits_three_consumers(workload: Attention) -> bool:
    """Whether these are turns on cached prefixes, whose rows need two tiles of two consumers."""
    if not MAX_DECODE_QUERIES < workload.max_queries <= WARPGROUP_ROWS:
        return False
    sizes = SizeClass.of(workload.request_count, workload.total_queries, workload.max_queries)
    fits = 2 * WARPGROUP_ROWS < sizes.max_queries * workload.group <= 3 * WARPGROUP_ROWS
    cached = workload.page_size > 0 and not _copies(workload) and not sizes.step.mixed
    more = workload.window or workload.softcap or workload.batch_invariant or workload.variant
    suits = fits and sizes.requests * workload.kv_heads >= MANY_TURNS and cached and not more
    return suits and workload.head_dim == workload.head_dim_v == 128


def candidates(workload: Attention) -> Iterator[Config]:
    """From the most wanted to the least. The first that the constraints allow is the default."""
    fixed = invariant_settings(workload.head_dim, workload.head_dim_v)
    decode = workload.max_queries <= MAX_DECODE_QUERIES
    choose = _wide if workload.head_dim == WIDE_HEAD else _decode if decode else _prefill
    for config in choose(workload):
        exact = {"lazy_max": False, "early_exps": 0} | fixed if workload.batch_invariant else {}
        yield _ALWAYS | splitting(workload) | config | exact


def _wide(workload: Attention) -> Iterator[Config]:
    """Q takes over half of shared memory, which leaves two short blocks and no staging for O."""
    sizes: Config = {"tile_m": 128, "tile_n": 32, "q_stages": 1, "kv_stages": 2, "store_columns": 0}
    yield sizes | {"pingpong": True, "rescale_threshold": 8}


def _decode(workload: Attention) -> Iterator[Config]:
    """Memory is the limit. A short ring is enough to keep it busy, and a longer one only makes
    every load wait longer: 2 stages beat 4 by 7% on an H100 at decode-small."""
    fits = _fits_one_consumer(workload)
    tile_n = 128 if max(workload.head_dim, workload.head_dim_v) <= 64 else 64
    # One block for a window and the start of its first page: 10% on an H200 at gpt-oss's decodes.
    if tile_n == 128 and 128 <= (keys := workload.window + workload.max_queries - 1) <= 144:
        tile_n = round_up(keys + 15, 16)
    for tile_m, q_stages in product((64, 128) if fits else (128,), (2, 1)):
        yield {"kv_stages": 2, "tile_m": tile_m, "tile_n": tile_n, "q_stages": q_stages}


def _one_block(workload: Attention, consumers: Config) -> Config:
    """One block holds all that a tile sees, which is worth 17% on an H100 at gpt-oss-window."""
    keys = workload.window + int(consumers["tile_m"]) // max(1, workload.group)
    return {"tile_n": round_up(keys, 32), "overlap": False, "q_stages": 2, "store_columns": 128}


def _prefill(workload: Attention) -> Iterator[Config]:
    """The tensor core is the limit, so tiles are as large as registers and shared memory allow."""
    three = _PREFILL | {"tile_m": 192, "producer_registers": 32, "early_exps": 8}
    two = _PREFILL | {"tile_m": 128, "early_exps": 32 if workload.head_dim_v <= 128 else 0}
    if _copies(workload) and max(workload.head_dim, workload.head_dim_v) <= 128:
        two["producer_registers"] = 56  # for more addresses: 5% on an H200 at page1-prefill
    for config in (_LAZY | each | _one_block(workload, each) for each in (three, two)):
        if workload.window and config["tile_n"] in (128, 160, 192) and not workload.batch_invariant:
            yield config
    # One tile reads their keys once, which is worth 1.5x on an H200 at short-turns.
    if _fits_three_consumers(workload):
        sizes: Config = {"tile_n": 80, "q_stages": 2, "store_columns": 128}
        yield _LAZY | three | sizes | {"half_diagonal": True}
    narrow = max(workload.head_dim, workload.head_dim_v) <= 96
    for consumers, tile_n, q_stages, store_columns in product(
        (three, two) if narrow else (two,), (128, 96, 64), (2, 1), (128, 64)
    ):
        sizes = {"tile_n": tile_n, "q_stages": q_stages, "store_columns": store_columns}
        yield _LAZY | consumers | sizes | {"half_diagonal": True}
