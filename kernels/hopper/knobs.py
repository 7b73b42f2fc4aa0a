"""The kernel's knobs, their likely winners, and which knob answers which finding."""

from fa4opt.knobs import Config, Knob
from fa4opt.spec import Remedy

OFF_ON = (False, True)

KNOBS = (
    Knob(
        name="overlap",
        values=OFF_ON,
        plain=False,
        doc="Start a block's softmax while the warpgroup's previous PV product still runs.",
    ),
    Knob(
        name="tile_n",
        values=(64, 80, 96, 112, 128, 144, 160, 176, 192),
        plain=64,
        doc="Keys in a block.",
    ),
    Knob(
        name="persistence",
        values=("off", "static", "dynamic"),
        plain="off",
        doc="One CTA a tile; or one an SM, which takes tiles in rotation or from a shared counter.",
    ),
    Knob(
        name="pingpong",
        values=OFF_ON,
        plain=False,
        doc="Make the consumer warpgroups take turns at the tensor core.",
    ),
    Knob(
        name="rescale_threshold",
        values=(0, 2, 4, 8, 12),
        also=(1, 3, 5, 6, 7, 9, 10, 11),
        plain=0,
        changes_numerics=True,
        doc="Rescale O only when a row's maximum rises by more than this many log2 units.",
        limit="P reaches 2^threshold, which would overflow fp16 at 16.",
    ),
    Knob(
        name="lazy_max",
        values=OFF_ON,
        plain=False,
        changes_numerics=True,
        gives_way=True,
        doc="With overlap, look for a block's maximum only if its sum passes 2^rescale_threshold.",
        needs={
            "overlap": (True,),
            "rescale_threshold": (12, 8, 11, 10, 9, 7, 6),
            "adaptive_max": (True,),
        },
    ),
    Knob(
        name="adaptive_max",
        values=(False,),  # a search on random inputs would see no gain, and might turn it off
        also=(True,),
        plain=False,
        changes_numerics=True,
        doc="With lazy_max, stay fast on scores that keep rising, and do no block twice.",
    ),
    Knob(
        name="early_exps",
        values=(0, 8, 16, 24, 32, 40),
        plain=0,
        gives_way=True,
        doc="With lazy_max, the exponentials that a thread does while the previous PV still runs.",
        needs={"lazy_max": (True,)},
    ),
    Knob(
        name="cluster",
        values=(1, 2),
        plain=1,
        gives_way=True,
        doc="CTAs that work on neighbouring tiles of one head, and share each load of K and V.",
    ),
    Knob(
        name="half_diagonal",
        values=OFF_ON,
        plain=False,
        doc="Compute only half of a first block whose other half a warpgroup cannot see.",
    ),
    Knob(
        name="strips",
        values=OFF_ON,
        plain=False,
        doc="Let each warpgroup skip the blocks that its own 64 queries cannot see.",
    ),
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
    Knob(name="kv_stages", values=(1, 2, 3, 4), plain=2, doc="Slots for K, and as many for V."),
    Knob(
        name="q_in_registers",
        values=OFF_ON,
        plain=False,
        doc="Hold Q in registers, which spares shared-memory reads and frees its slot at once.",
    ),
    Knob(
        name="pv_wait",
        values=("before_exp", "after_exp"),
        plain="before_exp",
        doc="With overlap but no lazy_max, wait for PV before the exponentials or after them.",
        needs={"overlap": (True,)},
    ),
    Knob(
        name="store_columns",
        values=(0, 64, 128, 256),
        plain=64,
        doc="Columns of O staged in shared memory at a time; 0 stores straight from registers.",
    ),
    Knob(
        name="exp_emu_ratio",
        values=(0.0, 0.0625, 0.125, 0.25, 0.5),
        plain=0.0,
        changes_numerics=True,
        doc="Share of the exponentials done by a polynomial on the FMA pipe.",
    ),
    Knob(
        name="exp_emu_degree",
        values=(2, 3, 4),
        plain=3,
        changes_numerics=True,
        doc="Degree of that polynomial.",
    ),
    Knob(
        name="producer_registers",
        values=(24, 32, 40, 56),
        plain=32,
        doc="Registers a producer thread keeps; the consumers share the rest.",
    ),
    Knob(
        name="final_store_wait",
        values=("written", "read"),
        plain="written",
        doc="Before exit, wait until the last store is written, or only until TMA has read it.",
    ),
    Knob(
        name="code_shift",
        values=(0, 1, 2, 3, 4, 5, 6, 7),
        plain=0,
        polish=True,
        doc="Move the compiled code by this many 16-byte instructions within a cache line.",
    ),
    Knob(
        name="bounded_waits",
        values=(False,),
        also=(True,),
        plain=False,
        doc="For debugging a pipeline: a wait that spins too long traps, instead of hanging.",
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

# `recovers` is rounded from the recorded pools and from planted faults, on an H100.
_TENSOR_IDLE = ("tensor idle",)
_PERSIST = Remedy(
    kind="waves",
    options=({"persistence": "dynamic"},),
    unless={"persistence": ("static", "dynamic")},
    why="the next tile loads while this one ends",
    recovers=0.5,
)
_LESS_EMULATION = Remedy(
    kind="pipe",
    causes=("FMA", "ALU", "issue"),
    options=({"exp_emu_ratio": 0.0},),
    why="emulation takes eight instructions, not one",
    recovers=0.48,
)
_FEWER_RESCALES = Remedy(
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
_WIDER = Remedy(
    kind="pipe",
    options=({"tile_n": 128}, {"tile_n": 96}, {"tile_n": 80, "store_columns": 0}),
    unless={"tile_n": (128, 144, 160, 176, 192)},
    why="an iteration's fixed costs spread over more keys",
    recovers=0.3,
)

REMEDIES = (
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
    Remedy(
        kind="stall",
        causes=("wait K", "wait V"),
        options=({"tile_order": "lpt"},),
        unless={"tile_order": ("linear", "paired")},
        why="tiles that run together share K and V in L2",
        recovers=0.5,
    ),
    Remedy(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=({"overlap": True},),
        why="PV then runs during the next block's softmax",
        recovers=0.4,
    ),
    _LESS_EMULATION.but(kind="stall", causes=_TENSOR_IDLE),
    _WIDER.but(kind="stall", causes=_TENSOR_IDLE),
    _FEWER_MAXIMA.but(kind="stall", causes=_TENSOR_IDLE),
    _FEWER_RESCALES.but(kind="stall", causes=_TENSOR_IDLE),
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
    Remedy(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=({"tile_m": 192},),
        why="a third warpgroup fills the tensor core's gaps",
        recovers=0.2,
    ),
    _WIDER.but(
        kind="stall",
        causes=_TENSOR_IDLE,
        options=({"tile_n": 160},),
        unless={"tile_n": (64, 80, 96, 112, 176, 192)},
        recovers=0.22,
    ),
    _LESS_EMULATION,
    _FEWER_MAXIMA,
    _FEWER_RESCALES,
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
    _WIDER,
    Remedy(
        kind="pipe",
        causes=("tensor",),
        options=({"cluster": 2},),
        why="half as many reads of L2 leave more power for the clock",
    ),
    _PERSIST,
    Remedy(
        kind="imbalance",
        causes=("uneven tiles",),
        options=({"tile_order": "lpt"},),
        unless={"tile_order": ("lpt_global",), "persistence": ("static",)},
        why="long tiles start first, and short ones fill the end",
    ),
    Remedy(
        kind="imbalance",
        causes=("uneven tiles",),
        options=({"tile_order": "paired"},),
        unless={"persistence": ("off", "dynamic")},
        why="every CTA then gets pairs of equal length",
        recovers=0.85,
    ),
    Remedy(
        kind="imbalance",
        causes=("uneven tiles",),
        options=({"tile_order": "lpt_global"},),
        unless={"tile_order": ("linear",)},
        why="only the shortest tiles are left for the end",
    ),
    Remedy(
        kind="imbalance",
        options=({"persistence": "dynamic"},),
        unless={"persistence": ("off",)},
        why="a CTA that is done early takes more tiles",
    ),
    Remedy(
        kind="pairing",
        options=({"tile_order": "paired"}, {"tile_order": "paired", "persistence": "static"}),
        why="each long tile shares its CTA with a short one",
        recovers=0.9,
    ),
    _PERSIST.but(kind="boundary"),
    Remedy(
        kind="boundary",
        causes=("wait Q",),
        options=({"q_in_registers": True},),
        why="Q's slot is then free early for the next tile",
        recovers=0.1,
    ),
    Remedy(
        kind="boundary",
        causes=("store", "wait store"),
        options=({"store_columns": 128}, {"store_columns": 64}),
        unless={"store_columns": (128, 256)},
        why="TMA then writes O out while the next tile starts",
        recovers=0.43,
    ),
    Remedy(
        kind="boundary",
        options=({"half_diagonal": True},),
        why="a tile's first block then skips keys that it would mask",
        recovers=0.13,
    ),
    Remedy(
        kind="boundary",
        causes=("wait store",),
        options=({"final_store_wait": "read"},),
        unless={"store_columns": (0,)},
        why="nothing needs the last store to finish",
    ),
)
