"""The kernel's knobs, their likely winners, and which knob answers which finding."""

from fa4opt.knobs import Config, Knob
from fa4opt.spec import Remedy

from ..lib import remedies
from ..lib.knobs import OFF_ON, shared

KNOBS = (
    *shared("overlap", "tile_n"),
    Knob(
        name="persistence",
        values=("off", "static", "dynamic"),
        plain="off",
        doc="One CTA a tile; or one an SM, which takes tiles in rotation or from a shared counter.",
    ),
    *shared("pingpong", "rescale_threshold", "lazy_max", "adaptive_max", "early_exps"),
    Knob(
        name="cluster",
        values=(1, 2),
        plain=1,
        gives_way=True,
        doc="CTAs that work on neighbouring tiles of one head, and share each load of K and V.",
    ),
    *shared("half_diagonal"),
    Knob(
        name="strips",
        values=OFF_ON,
        plain=False,
        doc="Let each warpgroup skip the blocks that its own 64 queries cannot see.",
    ),
    shared("chain_tiles")[0].but(needs={"overlap": (True,), "persistence": ("dynamic", "static")}),
    *shared("keep_addresses", "late_turn", "paced_exps"),
    Knob(
        name="tile_order",
        values=("linear", "lpt", "lpt_global", "paired"),
        plain="linear",
        doc="Head by head; longest first within an L2 group, or across all heads; long with short.",
    ),
    Knob(
        name="l2_group_mb",
        values=(4, 8, 16, 32),
        plain=16,
        doc="MiB of K and V in one group of heads under tile_order=lpt.",
        needs={"tile_order": ("lpt",)},
    ),
    Knob(
        name="tile_m",
        values=(128, 192),
        plain=128,
        doc="Queries in a tile; each 64 have a consumer warpgroup.",
    ),
    *shared(
        "kv_stages",
        "q_in_registers",
        "store_columns",
        "exp_emu_ratio",
        "exp_emu_degree",
        "producer_registers",
        "code_shift",
        "bounded_waits",
    ),
)

LIKELY: tuple[tuple[Config, ...], ...] = (
    ({"overlap": True},),
    ({"tile_n": 128},),
    ({"persistence": "dynamic"},),
    ({"lazy_max": True},),
    ({"tile_m": 192}, {"tile_m": 128}),
    ({"tile_order": "lpt"}, {"tile_order": "linear"}),
    ({"early_exps": 32}, {"early_exps": 8}),
    ({"pingpong": True}, {"pingpong": False}),
    ({"cluster": 2}, {"cluster": 1}),
    ({"half_diagonal": True},),
    ({"store_columns": 128},),
)

REMEDIES = (
    *remedies.MAIN_LOOP,
    Remedy(
        kind="stall",
        causes=("wait K", "wait V"),
        options=({"tile_order": "lpt"},),
        unless={"tile_order": ("linear", "paired")},
        why="tiles that run together share K and V in L2",
        recovers=0.5,
    ),
    Remedy(
        kind="pipe",
        causes=("tensor",),
        options=({"cluster": 2}, {"cluster": 2, "strips": True}),
        why="half as many reads of L2 leave more power for the clock",
    ),
    remedies.PERSIST,
    remedies.LONGEST_FIRST,
    Remedy(
        kind="imbalance",
        causes=("uneven tiles",),
        options=({"tile_order": "paired"},),
        unless={"persistence": ("off", "dynamic")},
        why="every CTA then gets pairs of equal length",
        recovers=0.85,
    ),
    remedies.SHORTEST_LAST,
    remedies.TAKE_MORE,
    Remedy(
        kind="pairing",
        options=({"tile_order": "paired"}, {"tile_order": "paired", "persistence": "static"}),
        why="each long tile shares its CTA with a short one",
        recovers=0.9,
    ),
    remedies.PERSIST.but(kind="boundary"),
    Remedy(
        kind="boundary",
        causes=("wait Q",),
        options=({"q_in_registers": True},),
        why="Q's slot is then free early for the next tile",
        recovers=0.1,
    ),
    remedies.STAGED_STORE,
    Remedy(
        kind="boundary",
        options=({"chain_tiles": True},),
        why="the tensor core then stays busy from one tile into the next",
        recovers=0.2,
    ),
    remedies.HALF_DIAGONAL,
)
