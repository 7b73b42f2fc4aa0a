"""What upstream can vary on each architecture, and which knob answers which finding."""

from fa4opt.knobs import Knob
from fa4opt.spec import Remedy

from ..lib import remedies
from ..lib.knobs import KNOBS, OFF_ON, shared

# What upstream's source says, where its config has no field.
OWN_THRESHOLD, OWN_L2_GROUP_MB = 8, 50

_OF_BOTH = (
    Knob(
        name="tile_order",
        values=("linear", "lpt", "lpt_global"),
        plain="linear",
        doc="Causal tiles head by head; or longest first, within an L2 group or across all heads.",
    ),
    Knob(
        name="l2_group_mb",
        values=(8, 16, 32, OWN_L2_GROUP_MB),
        plain=OWN_L2_GROUP_MB,
        doc="MiB of K and V in one group of heads under tile_order=lpt.",
    ),
    Knob(
        name="pack_gqa",
        values=OFF_ON,
        plain=False,
        doc="Fill a tile with the query heads that share a KV head.",
    ),
)

HOPPER_KNOBS = (
    *shared("overlap", "tile_n"),
    Knob(
        name="tile_m",
        values=(64, 128, 192),
        plain=128,
        doc="Queries in a tile; each 64 have a consumer warpgroup.",
    ),
    Knob(
        name="p_in_registers",
        values=OFF_ON,
        plain=True,
        doc="Feed P to the PV product from registers, and not through shared memory.",
    ),
    *_OF_BOTH,
    *shared("producer_registers"),
)

BLACKWELL_KNOBS = (
    KNOBS["exp_emu_ratio"].but(values=(0.0, 0.0625, 0.125, 0.1875, 0.25, 0.5)),
    *shared("rescale_threshold"),
    Knob(
        name="persistence",
        values=("off", "static", "dynamic"),
        plain="off",
        doc="One CTA a tile; or one an SM, which takes tiles in rotation or by cluster launch "
        "control.",
    ),
    Knob(
        name="two_cta",
        values=OFF_ON,
        plain=False,
        doc="Let a pair of CTAs share each product, so that each loads half of K and V.",
    ),
    *_OF_BOTH,
    Knob(
        name="softmax_registers",
        values=(168, 176, 184, 192, 200, 256),
        also=(160, 208, 216, 224, 232, 240, 248),
        plain=192,
        doc="Registers a softmax thread keeps.",
    ),
    Knob(
        name="correction_registers",
        values=(64, 72, 80, 96, 160),
        also=(48, 56, 88, 104, 112, 120, 128),
        plain=64,
        doc="Registers a correction thread keeps; load, MMA and epilogue get what is left.",
    ),
)


def _unmeasured(*listed: Remedy) -> tuple[Remedy, ...]:
    """How much a remedy wins back in our own kernels says nothing of upstream's."""
    return tuple(each.but(recovers=None) for each in listed)


_ORDERS = remedies.LONGEST_FIRST.but(unless={"tile_order": ("lpt_global",)}), remedies.SHORTEST_LAST
_PERSIST = remedies.PERSIST.but(unless={"persistence": ("static",)})

HOPPER_REMEDIES = _unmeasured(
    remedies.OVERLAP,
    remedies.THIRD_WARPGROUP,
    Remedy(
        kind="pipe",
        causes=("shared memory",),
        options=({"p_in_registers": True},),
        why="PV then reads only V from shared memory",
    ),
    remedies.WIDER.but(options=({"tile_n": 128}, {"tile_n": 96}, {"tile_n": 80})),
    *_ORDERS,
)

BLACKWELL_REMEDIES = _unmeasured(
    Remedy(
        kind="pipe",
        causes=("exp2",),
        options=({"exp_emu_ratio": 0.125},),
        unless={"exp_emu_ratio": (0.1875, 0.25, 0.5)},
        why="it moves some exponentials to the FMA pipe",
    ),
    Remedy(
        kind="pipe",
        causes=("FMA", "ALU", "issue"),
        options=({"exp_emu_ratio": 0.0},),
        why="emulation takes several instructions, not one",
    ),
    Remedy(
        kind="pipe",
        causes=("shared memory",),
        options=({"two_cta": True},),
        why="each CTA then reads half of K and V",
    ),
    Remedy(
        kind="stall",
        causes=("wait KV",),
        options=({"two_cta": True},),
        why="each CTA then loads half of K and V",
    ),
    remedies.FEWER_RESCALES.but(kind="stall", causes=()),
    _PERSIST,
    _PERSIST.but(kind="boundary"),
    *_ORDERS,
    remedies.TAKE_MORE,
)
