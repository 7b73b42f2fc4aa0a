"""The kernel's knobs, their likely winners, and which knob answers which finding."""

from itertools import pairwise

from fa4opt.knobs import Config, Knob
from fa4opt.spec import Remedy

from ..lib import knobs as lib
from ..lib.knobs import OFF_ON
from ..lib.remedies import EARLY_LAUNCH

HEIGHTS = (32, 48, 64, 80, 96, 112, 128)

KNOBS = (
    Knob(
        name="tile_m",
        values=HEIGHTS,
        plain=32,
        doc="Queries in a chunk, which is what a tile of 128 keys takes in one step.",
    ),
    lib.KNOBS["pingpong"],
    Knob(
        name="k_stages",
        values=(1, 2),
        plain=1,
        doc="Slots for K. With two, the next tile's keys load while this tile ends.",
    ),
    Knob(
        name="q_stages",
        values=(1, 2, 3, 4),
        plain=2,
        doc="Slots for Q and its statistics.",
    ),
    Knob(
        name="do_stages",
        values=(1, 2, 3, 4),
        plain=1,
        doc="Slots for dO.",
    ),
    Knob(
        name="ds_stages",
        values=(1, 2),
        plain=1,
        doc="Slots for dS, which the consumers share for dQ.",
    ),
    Knob(
        name="stage_dq",
        values=OFF_ON,
        plain=False,
        doc="Add dQ to its sums by TMA from shared memory, and not by atomics from registers.",
    ),
    Knob(
        name="finish_early",
        values=OFF_ON,
        plain=False,
        doc="Let a spare warp turn complete sums into dQ while the tiles still run.",
    ),
    Knob(
        name="stage_sums",
        values=OFF_ON,
        plain=False,
        doc="Let that warp fetch the sums by TMA, which keeps far more bytes on their way.",
        needs={"finish_early": (True,)},
    ),
    Knob(
        name="discard_sums",
        values=OFF_ON,
        plain=False,
        doc="Let that warp tell L2 that the sums it has read need not be written to memory.",
        needs={"finish_early": (True,)},
    ),
    Knob(
        name="evict_first",
        values=OFF_ON,
        plain=False,
        doc="Tell L2 that the gradients need not stay.",
    ),
    Knob(
        name="team_tiles",
        values=(16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024),
        plain=128,
        doc="Tiles in the heads that run together. More balance better, and fewer fit L2 better.",
    ),
    Knob(
        name="last_tiles",
        values=(0, 128, 192, 256, 384, 512, 768, 1024),
        plain=0,
        doc="Tiles in the last team of heads, if it is larger. Its long tiles then start sooner.",
    ),
    Knob(
        name="least_tiles",
        values=(0, 128, 256, 384, 512, 1024, 2048),
        plain=0,
        doc="In a call with fewer tiles than this, share out each tile's heads and queries.",
    ),
    Knob(
        name="subgroup_queries",
        values=(0, 4096, 8192, 16384, 32768, 65536),
        plain=0,
        doc="Divide a KV head's query heads until they have at most this many queries, so that "
        "those and their sums stay in L2; 0 does not.",
    ),
    Knob(
        name="split_last_wave",
        values=OFF_ON,
        plain=False,
        doc="In a dense call with no mask, share out only the tiles of the last wave instead.",
    ),
    Knob(
        name="relay_queries",
        values=(16, 64, 96, 128, 192, 256),
        plain=128,
        doc="What passing on a split tile's sums is taken to cost, in queries. Less splits more.",
    ),
    Knob(
        name="dp_first",
        values=OFF_ON,
        plain=False,
        doc="Issue dP before S, which gives Q longer to arrive.",
    ),
    Knob(
        name="fold_statistics",
        values=OFF_ON,
        plain=False,
        doc="Let the tensor core take LSE from S and delta from dP, so that no thread reads them.",
    ),
    Knob(
        name="early_statistics",
        values=(0, 16, 32, 64),
        plain=0,
        doc="Queries whose statistics are read before the product that they go with is done.",
    ),
    Knob(
        name="early_waits",
        values=("none", "ds", "dq", "both"),
        plain="none",
        doc="For which of dS and dQ to wait for room while the products before it still run.",
    ),
    Knob(
        name="prefetch_steps",
        values=(0, 1, 2, 4),
        plain=0,
        doc="How many steps ahead a head's first tile brings Q and dO into L2.",
    ),
    Knob(
        name="dv_apart",
        values=OFF_ON,
        plain=True,
        doc="Make dV in a launch of its own. That works out S twice, but needs fewer registers.",
    ),
    lib.KNOBS["early_launch"],
    lib.KNOBS["producer_registers"].but(values=(24, 40), plain=24),
    lib.KNOBS["code_shift"],
    lib.KNOBS["bounded_waits"],
)

LIKELY: tuple[tuple[Config, ...], ...] = (
    ({"dv_apart": False},),
    ({"tile_m": 128}, {"tile_m": 80}, {"tile_m": 64}, {"tile_m": 48}),
    ({"do_stages": 2},),
    ({"stage_dq": True},),
    ({"pingpong": True},),
    ({"finish_early": True},),
    ({"stage_sums": True},),
    ({"fold_statistics": True}, {"early_statistics": 32}),
    ({"early_launch": True},),
    ({"split_last_wave": True},),
    ({"discard_sums": True, "evict_first": True},),
)

_LATE_QUERIES = ("wait Q", "wait dO")
_LATE_CONSUMER = ("tensor idle", "wait dS", "wait dS slot")
_TALLER = tuple(
    Remedy(
        kind=kind,
        options=({"tile_m": taller},),
        unless={"tile_m": tuple(each for each in HEIGHTS if each != height)},
        why="a step then reads K and V once for more queries",
        recovers=0.12 if kind == "stall" else None,  # tile_m=80 gains 2.6 to 4% on an H100
    )
    for kind in ("pipe", "stall")
    for height, taller in pairwise(HEIGHTS)
)

REMEDIES = (
    Remedy(
        kind="pipe",
        options=({"dv_apart": False},),
        why="S is then worked out once, and not in two launches",
    ),
    Remedy(
        kind="stall",
        causes=_LATE_QUERIES,
        options=({"do_stages": 2},),
        unless={"do_stages": (3, 4)},
        why="with one slot, loads and products take turns",
    ),
    Remedy(
        kind="stall",
        causes=(*_LATE_QUERIES, "wait adder"),
        options=({"team_tiles": 64},),
        unless={"team_tiles": (16, 32, 48)},
        why="the queries and sums that running tiles share then fit in L2",
    ),
    Remedy(
        kind="stall",
        causes=_LATE_QUERIES,
        options=({"prefetch_steps": 2},),
        unless={"prefetch_steps": (4,)},
        why="the tile that reads a chunk first then finds it in L2",
    ),
    Remedy(
        kind="stall",
        causes=_LATE_CONSUMER,
        options=({"pingpong": True},),
        why="one consumer's products then run while the other works out P and dS",
    ),
    Remedy(
        kind="stall",
        causes=(*_LATE_CONSUMER, "wait adder"),
        options=({"stage_dq": True},),
        why="TMA then adds dQ to its sums, and the consumers go on",
    ),
    Remedy(
        kind="stall",
        causes=_LATE_CONSUMER,
        options=({"fold_statistics": True}, {"fold_statistics": True, "stage_sums": False}),
        why="the consumers then read no statistics, and subtract nothing from dP",
    ),
    *_TALLER,
    Remedy(
        kind="boundary",
        causes=("wait K",),
        options=({"k_stages": 2},),
        why="the next tile's keys then load while this tile ends",
    ),
    Remedy(
        kind="imbalance",
        options=({"last_tiles": 256},),
        unless={"last_tiles": (384, 512, 768, 1024)},
        why="the last heads' long tiles then start sooner",
    ),
    Remedy(
        kind="imbalance",
        options=({"least_tiles": 512},),
        unless={"least_tiles": (1024, 2048)},
        why="the long tiles are then shared out among several SMs",
    ),
    EARLY_LAUNCH,
)
