"""Which of the shared knobs answers which finding. Earlier remedies are suggested first."""

from collections.abc import Iterator
from itertools import pairwise

from fa4opt.knobs import Config
from fa4opt.spec import Remedy

# `recovers` is rounded from the recorded pools and from planted faults, on an H100.
_TENSOR_IDLE = ("tensor idle",)
_LESS_EMULATION = Remedy(
    kind="pipe",
    causes=("FMA", "ALU", "issue"),
    options=({"exp_emu_ratio": 0.0},),
    why="emulation takes eight instructions, not one",
    recovers=0.48,
)
FEWER_RESCALES = Remedy(
    kind="pipe",
    causes=("FMA", "ALU", "issue"),
    options=({"rescale_threshold": 8},),
    unless={"rescale_threshold": tuple(range(1, 13))},
    why="most blocks then skip the rescale of O",
    recovers=0.1,
)
_FEWER_MAXIMA = Remedy(
    kind="pipe",
    options=({"lazy_max": True}, {"lazy_max": True, "rescale_threshold": 8}),
    unless={"overlap": (False,)},
    why="most blocks then skip the search for a maximum",
    recovers=0.1,
)
WIDER = Remedy(
    kind="pipe",
    options=({"tile_n": 128}, {"tile_n": 96}, {"tile_n": 80, "store_columns": 0}),
    unless={"tile_n": (128, 144, 160, 176, 192)},
    why="an iteration's fixed costs spread over more keys",
    recovers=0.3,
)
OVERLAP = Remedy(
    kind="stall",
    causes=_TENSOR_IDLE,
    options=({"overlap": True},),
    why="PV then runs during the next block's softmax",
    recovers=0.4,
)
THIRD_WARPGROUP = Remedy(
    kind="stall",
    causes=_TENSOR_IDLE,
    options=({"tile_m": 192},),
    why="a third warpgroup fills the tensor core's gaps",
    recovers=0.2,
)

MAIN_LOOP = (
    Remedy(
        kind="stall",
        causes=("wait K", "wait V"),
        options=({"kv_stages": 2},),
        unless={"kv_stages": (2, 3, 4)},
        why="with one slot, loads and products take turns",
        recovers=0.4,
    ),
    _LESS_EMULATION.but(
        kind="stall",
        causes=("wait K", "wait V"),
        why="emulation leaves the producer few turns to issue",
    ),
    Remedy(
        kind="stall",
        causes=("wait K", "wait V"),
        options=({"kv_stages": 3},),
        unless={"kv_stages": (1, 3, 4)},
        why="a deeper ring rides out slow loads",
    ),
    OVERLAP,
    _LESS_EMULATION.but(kind="stall", causes=_TENSOR_IDLE),
    WIDER.but(kind="stall", causes=_TENSOR_IDLE),
    _FEWER_MAXIMA.but(kind="stall", causes=_TENSOR_IDLE),
    FEWER_RESCALES.but(kind="stall", causes=_TENSOR_IDLE),
    Remedy(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=tuple(
            {"early_exps": count, "q_in_registers": False, "pingpong": True} for count in (32, 8)
        ),
        unless={"lazy_max": (False,), "early_exps": (8, 16, 24, 32, 40)},
        why="exponentials then fill the wait for PV",
        recovers=0.35,
    ),
    Remedy(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=({"pingpong": True},),
        unless={"overlap": (True,)},
        why="one's softmax then hides in the other's products",
        recovers=0.12,
    ),
    THIRD_WARPGROUP,
    WIDER.but(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=({"tile_n": 160},),
        unless={"tile_n": (64, 80, 96, 112, 176, 192)},
        recovers=0.22,
    ),
    _LESS_EMULATION,
    _FEWER_MAXIMA,
    FEWER_RESCALES,
    Remedy(
        kind="pipe",
        causes=("exp2",),
        options=({"exp_emu_ratio": 0.0625},),
        unless={"exp_emu_ratio": (0.125, 0.25, 0.5)},
        why="it moves some exponentials to the FMA pipe",
    ),
    Remedy(
        kind="pipe",
        causes=("shared memory", "tensor"),
        options=({"q_in_registers": True},),
        why="QK then reads only K from shared memory",
    ),
    WIDER,
)
STAGED_STORE = Remedy(
    kind="boundary",
    causes=("store", "wait store"),
    options=({"store_columns": 128}, {"store_columns": 64}),
    unless={"store_columns": (128, 256)},
    why="TMA then writes O out while the next tile starts",
    recovers=0.43,
)
HALF_DIAGONAL = Remedy(
    kind="boundary",
    options=({"half_diagonal": True},),
    why="a tile's first block then skips keys that it would mask",
    recovers=0.13,
)
EARLY_LAUNCH = Remedy(
    kind="launch",
    options=({"early_launch": True},),
    why="a launch then sets itself up while the one before it ends",
)
PERSIST = Remedy(
    kind="waves",
    options=({"persistence": "dynamic"},),
    unless={"persistence": ("static", "dynamic")},
    why="the next tile loads while this one ends",
    recovers=0.5,
)
LONGEST_FIRST = Remedy(
    kind="imbalance",
    causes=("uneven tiles",),
    options=({"tile_order": "lpt"},),
    unless={"tile_order": ("lpt_global",), "persistence": ("static",)},
    why="long tiles start first, and short ones fill the end",
)
SHORTEST_LAST = Remedy(
    kind="imbalance",
    causes=("uneven tiles",),
    options=({"tile_order": "lpt_global"},),
    unless={"tile_order": ("linear",)},
    why="only the shortest tiles are left for the end",
)
TAKE_MORE = Remedy(
    kind="imbalance",
    options=({"persistence": "dynamic"},),
    unless={"persistence": ("off",)},
    why="a CTA that is done early takes more tiles",
)

# For launches that are bound by memory.
READ_ONCE = Remedy(
    kind="bandwidth",
    options=({"evict_first": True},),
    why="keys that are read once then push nothing else out of L2",
)
SLOW_RESCALES = FEWER_RESCALES.but(kind="bandwidth", causes=("slow consumer",), recovers=None)


def deeper_rings(depths: tuple[int, ...], *savings: Config) -> Iterator[Remedy]:
    """From each of the values of `kv_stages` to the next, alone or with one of the savings."""
    for stages, more in pairwise(depths):
        yield Remedy(
            kind="bandwidth",
            causes=("too few loads",),
            options=tuple({"kv_stages": more} | each for each in ({}, *savings)),
            unless={"kv_stages": tuple(n for n in depths if n != stages)},
            why="more bytes are then on their way at once",
        )
