"""What upstream's backward can vary on Hopper, and which knob answers which finding."""

from fa4opt.knobs import Knob
from fa4opt.spec import Remedy

from ..lib.knobs import OFF_ON


def _swap(product: str, name: str) -> Knob:
    doc = f"Compute {product} transposed, which puts its other side on WGMMA's 64-row axis."
    return Knob(name=name, values=OFF_ON, plain=False, doc=doc)


def _split(product: str, rows: str, name: str) -> Knob:
    doc = f"Warpgroups that share the {rows} of {product}. With 1 they share its columns."
    return Knob(name=name, values=(1, 2), plain=1, doc=doc)


KNOBS = (
    Knob(name="tile_n", values=(48, 64, 80, 96, 128), plain=64, doc="Keys that a CTA keeps."),
    Knob(name="tile_m", values=(64, 80, 96, 128), plain=64, doc="Queries in a block."),
    Knob(name="q_stages", values=(1, 2, 3), plain=1, doc="Slots for blocks of Q."),
    Knob(name="stage_do", values=OFF_ON, plain=False, doc="Give dO as many slots as Q, not one."),
    Knob(name="stage_ds", values=OFF_ON, plain=False, doc="Give P and dS as many slots as Q."),
    _swap("S and dP", "swap_scores"),
    _swap("dK and dV", "swap_dkv"),
    _swap("dQ", "swap_dq"),
    _split("S and dP", "queries", "split_scores"),
    _split("dK and dV", "keys", "split_dkv"),
    _split("dQ", "queries", "split_dq"),
    Knob(name="lone_dq", values=OFF_ON, plain=False, doc="One warpgroup computes all of dQ."),
)

# The knobs that are fields of upstream's `BwdConfig` as they are.
FIELDS = {
    "tile_n": "tile_n",
    "tile_m": "tile_m",
    "q_stages": "num_stages_Q",
    "swap_scores": "SdP_swapAB",
    "swap_dkv": "dKV_swapAB",
    "swap_dq": "dQ_swapAB",
    "split_scores": "AtomLayoutMSdP",
    "split_dkv": "AtomLayoutNdKV",
    "split_dq": "AtomLayoutMdQ",
    "lone_dq": "dQ_single_wg",
}

REMEDIES = (
    Remedy(
        kind="stall",
        causes=("wait Q",),
        options=({"q_stages": 2},),
        unless={"q_stages": (3,)},
        why="the next block of Q then loads during this one",
    ),
    Remedy(
        kind="stall",
        causes=("wait dO",),
        options=({"stage_do": True},),
        why="the next block of dO then loads during this one",
    ),
    Remedy(
        kind="pipe",
        causes=("shared memory",),
        options=({"tile_n": 128, "swap_scores": True, "swap_dkv": False, "split_dkv": 2},),
        why="dK and dV then read P and dS from registers",
    ),
    Remedy(
        kind="pipe",
        options=({"tile_m": 128}, {"tile_m": 80, "swap_dq": True}),
        unless={"tile_m": (80, 96, 128)},
        why="an iteration's fixed costs spread over more queries",
    ),
)
