"""The kernel's knobs, and their likely winners."""

from fa4opt.knobs import Config, Knob

from ..lib import knobs as lib

STAGES = (1, 2, 3, 4, 5, 6, 8)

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
    Knob(
        name="head_team",
        values=(1, 2, 4, 8),
        plain=1,
        doc="KV heads whose shares neighbouring CTAs read side by side, from the same pages.",
    ),
    Knob(
        name="evict_first",
        values=lib.OFF_ON,
        plain=False,
        doc="Tell L2 that the keys of a request with few queries are read only once.",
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
    *lib.shared(
        "pingpong", "rescale_threshold", "lazy_max", "adaptive_max", "early_exps", "half_diagonal"
    ),
    Knob(
        name="share_keys",
        values=(512, 1024, 2048, 4096, 8192),
        plain=2048,
        doc="In a mixed batch, the keys in one share of the decode work.",
    ),
    Knob(
        name="share_cost",
        values=(25, 50, 70, 100, 150),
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
    Knob(
        name="l2_group_mb",
        values=(4, 8, 16, 32),
        plain=16,
        doc="MiB of K and V in the heads whose tiles run together.",
    ),
    *lib.shared("store_columns", "exp_emu_ratio", "exp_emu_degree"),
    lib.KNOBS["producer_registers"].but(plain=40),
    *lib.shared("code_shift", "bounded_waits"),
)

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
    ({"short_boxes": True},),
    ({"lazy_max": True}, {"lazy_max": False}),
    ({"early_exps": 32}, {"early_exps": 8}),
    ({"pingpong": True},),
    ({"half_diagonal": True},),
    ({"q_stages": 2}, {"q_stages": 1}),
    ({"store_columns": 128}, {"store_columns": 64}),
)
