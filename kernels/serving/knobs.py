"""The kernel's knobs, and their likely winners."""

from fa4opt.knobs import Config, Knob

from ..lib import knobs as lib

STAGES = (1, 2, 3, 4, 5, 6, 8)

# These three groups are arguments of the launch.
OF_SHARES = (
    Knob(
        name="head_team",
        values=(1, 2, 4, 8),
        plain=1,
        doc="KV heads whose shares neighbouring CTAs read side by side, from the same pages.",
    ),
    Knob(
        name="item_keys",
        values=(0, 64, 128, 256, 512),
        plain=0,
        doc="Keys that the start of a tile counts for in a share, so that shares of many short "
        "requests are not late.",
    ),
    Knob(
        name="least_share_keys",
        values=(128, 256, 512, 1024, 2048),
        plain=128,
        doc="The fewest keys in a share of the decode work. A short piece may cost more to merge "
        "than it saves.",
    ),
    Knob(
        name="merge_rows",
        values=(0, 64, 128, 256, 512, 1024),
        plain=0,
        doc="Let several SMs merge a tile's pieces if a warpgroup has more rows of them than this; "
        "0 never does.",
    ),
)
OF_MIXED = (
    Knob(
        name="share_keys",
        values=(0, 512, 1024, 2048, 4096, 8192),
        plain=2048,
        doc="In a mixed batch, the keys in one share of the decode work. With 0, each CTA that "
        "starts on that work has one share, and no more are left.",
    ),
    Knob(
        name="share_cost",
        values=(25, 50, 70, 85, 100, 120, 150),
        plain=70,
        doc="In a mixed batch, the time of a decode block as a percentage of a prefill block's. "
        "It decides how many CTAs start on decode work.",
    ),
    Knob(
        name="share_sms",
        values=(50, 67, 80, 100),
        plain=67,
        doc="In a mixed batch, the largest percentage of the SMs that start on decode work.",
    ),
)
OF_SPLIT_TILES = (
    Knob(
        name="split_waves",
        values=(0, 0.75, 2, 4, 8, 64),
        plain=0.75,
        doc="Split the keys of tiles only in a batch with fewer tiles than this for each SM.",
    ),
    Knob(
        name="split_prefix",
        values=(2, 4, 8, 16),
        plain=8,
        doc="Split only requests with at least this many keys for each query.",
    ),
    Knob(
        name="split_keys",
        values=(256, 512, 1024, 2048, 4096),
        plain=512,
        doc="Split a request's last wave of tiles if that saves each SM more keys than this.",
    ),
    Knob(
        name="split_percent",
        values=(0, 3, 6, 12, 25),
        plain=0,
        doc="Split them only if that also saves this percentage of the time of all tiles.",
    ),
    Knob(
        name="split_team",
        values=(1, 2, 4, 8),
        plain=1,
        doc="Split tiles that neighbouring CTAs run side by side, so that L2 serves all but one.",
    ),
    Knob(
        name="least_piece_keys",
        values=(128, 256, 512, 1024, 2048),
        plain=128,
        doc="The fewest keys in a share of the split tiles.",
    ),
)

KNOBS = (
    lib.KNOBS["overlap"],
    lib.KNOBS["tile_n"].but(values=(32, 64, 80, 96, 112, 128, 144, 160, 192)),
    Knob(
        name="tile_m",
        values=(64, 128, 192),
        plain=128,
        doc="Rows in a tile, one for each head of each query; each 64 have a consumer warpgroup.",
    ),
    lib.KNOBS["kv_stages"].but(values=STAGES),
    Knob(
        name="q_stages",
        values=(1, 2),
        plain=1,
        doc="Slots for Q. With two, the next tile's queries load while this tile runs.",
    ),
    lib.KNOBS["early_launch"],
    *OF_SHARES,
    Knob(
        name="evict_first",
        values=lib.OFF_ON,
        plain=False,
        doc="Tell L2 that the keys of a request with one tile for each KV head are read only once.",
    ),
    Knob(
        name="l2_fetch_bytes",
        values=(0, 128, 256),
        plain=128,
        doc="The least that L2 fetches from memory when TMA misses; 0 fetches only what is asked.",
    ),
    Knob(
        name="short_boxes",
        values=lib.OFF_ON,
        plain=False,
        doc="Copy at most 32 rows at a time, so that less is read past the end of a request.",
    ),
    Knob(
        name="copy_lanes",
        values=(2, 4, 8),
        plain=8,
        doc="Lanes that copy a key together, where pages are too small for TMA.",
    ),
    *lib.shared(
        "pingpong", "rescale_threshold", "lazy_max", "adaptive_max", "early_exps", "half_diagonal"
    ),
    *lib.shared("chain_tiles", "keep_addresses", "late_turn", "paced_exps"),
    Knob(
        name="box_stores",
        values=lib.OFF_ON,
        plain=False,
        doc="Store O by TMA, where the heads of a group divide a warp's 16 rows or fill them.",
    ),
    *OF_MIXED,
    *OF_SPLIT_TILES,
    Knob(
        name="l2_group_mb",
        values=(4, 8, 16, 32, 64),
        plain=16,
        doc="MiB of K and V in the heads whose tiles run together.",
    ),
    Knob(
        name="lead_keys",
        values=(128, 256, 512, 1024),
        plain=256,
        doc="Keys of an item that are left to load when the next item is drawn. More hide its "
        "start, and fewer balance better.",
    ),
    *lib.shared("store_columns", "exp_emu_ratio", "exp_emu_degree"),
    lib.KNOBS["producer_registers"].but(plain=40),
    *lib.shared("code_shift", "bounded_waits"),
)

SPLITTING: Config = {
    "item_keys": 128,
    "merge_rows": 64,
    "share_keys": 0,
    "share_cost": 100,
    "share_sms": 100,
    "split_waves": 64,
    "split_prefix": 4,
    "split_keys": 1024,
    "split_percent": 6,
    "split_team": 4,
    "least_piece_keys": 512,
}

LIKELY: tuple[tuple[Config, ...], ...] = (
    ({"overlap": True},),
    (
        # Prefill wants the largest tile that fits, and decode a small one.
        {"tile_m": 192, "tile_n": 128, "producer_registers": 32},
        {"tile_m": 128, "tile_n": 128, "producer_registers": 40},
        {"tile_m": 128, "tile_n": 96, "producer_registers": 40},
        {"tile_m": 64, "tile_n": 64, "producer_registers": 40},
        {"tile_m": 64, "tile_n": 128, "producer_registers": 40},
    ),
    ({"early_launch": True},),
    ({"evict_first": True},),
    ({"head_team": 4},),
    (SPLITTING,),
    ({"short_boxes": True},),
    ({"lazy_max": True}, {"lazy_max": False}),
    ({"early_exps": 32}, {"early_exps": 8}),
    ({"pingpong": True},),
    ({"half_diagonal": True},),
    ({"keep_addresses": True},),
    ({"box_stores": True},),
    ({"q_stages": 2}, {"q_stages": 1}),
    ({"store_columns": 128}, {"store_columns": 64}),
    ({"chain_tiles": True},),
)
