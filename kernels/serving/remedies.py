"""Which knob answers which finding. The main loop's answers hold too."""

from fa4opt.spec import Remedy

from ..lib.remedies import (
    EARLY_LAUNCH,
    HALF_DIAGONAL,
    MAIN_LOOP,
    READ_ONCE,
    SLOW_RESCALES,
    STAGED_STORE,
    deeper_rings,
)
from .knobs import KNOBS, STAGES

_NAMES = {knob.name for knob in KNOBS}

_SHARED = tuple(
    remedy
    for remedy in (*MAIN_LOOP, STAGED_STORE, HALF_DIAGONAL)
    if _NAMES.issuperset([*remedy.unless, *(name for each in remedy.options for name in each)])
)
_TEAMS = Remedy(
    kind="bandwidth",
    options=({"head_team": 4},),
    unless={"head_team": (8,)},
    why="neighbouring CTAs then read the same pages of memory",
)
_NARROWER = Remedy(
    kind="splits",
    causes=("uneven shares",),
    options=({"tile_n": 64},),
    unless={"tile_n": (32,)},
    why="shares are whole blocks, so smaller blocks divide more evenly",
)

REMEDIES = (
    *_SHARED,
    *deeper_rings(STAGES, {"q_stages": 1}),
    _TEAMS,
    READ_ONCE,
    Remedy(
        kind="bandwidth",
        causes=("slow consumer",),
        options=({"overlap": True},),
        why="PV then runs during the next block's softmax",
    ),
    Remedy(
        kind="bandwidth",
        options=({"tile_n": 128}, {"tile_n": 128, "kv_stages": 3}, {"tile_n": 128, "kv_stages": 2}),
        unless={"tile_n": (128, 144, 160, 192)},
        why="an iteration's fixed costs spread over more keys",
    ),
    SLOW_RESCALES,
    Remedy(
        kind="splits",
        causes=("uneven shares",),
        options=({"head_team": 1},),
        why="shares are then cut for each CTA, and not for each team",
    ),
    _NARROWER,
    _NARROWER.but(options=({"tile_n": 32},), unless={"tile_n": (80, 96, 112, 128, 144, 160, 192)}),
    EARLY_LAUNCH,
    EARLY_LAUNCH.but(kind="ramp"),
    Remedy(
        kind="merge",
        causes=("split keys",),
        options=({"share_keys": 4096},),
        unless={"share_keys": (0, 8192)},
        why="longer shares leave fewer pieces to merge",
    ),
    Remedy(
        kind="merge",
        causes=("last store",),
        options=({"store_columns": 128},),
        unless={"store_columns": (256,)},
        why="O then leaves in whole rows",
    ),
    Remedy(
        kind="standby",
        options=({"share_sms": 50},),
        why="fewer SMs then wait for memory at once, and the others compute",
    ),
    Remedy(
        kind="standby",
        options=({"kv_stages": 3}, {"kv_stages": 3, "q_stages": 1, "store_columns": 0}),
        unless={"kv_stages": (3, 4, 5, 6, 8)},
        why="more bytes are then on their way at once",
    ),
    _TEAMS.but(kind="standby"),
    READ_ONCE.but(kind="standby"),
    Remedy(
        kind="imbalance",
        options=({"share_keys": 1024},),
        unless={"share_keys": (512,)},
        why="shorter shares of the decode work fill the gaps at the end",
    ),
    Remedy(
        kind="boundary",
        causes=("wait Q",),
        options=({"q_stages": 2},),
        why="the next tile's queries then load while this one runs",
    ),
)
