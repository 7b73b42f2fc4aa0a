"""Which knob answers which finding."""

from fa4opt.spec import Remedy

from ..lib.remedies import EARLY_LAUNCH, READ_ONCE, SLOW_RESCALES, deeper_rings
from .knobs import STAGES

REMEDIES = (
    *deeper_rings(STAGES),
    Remedy(
        kind="bandwidth",
        causes=("too few loads",),
        options=({"prefetch_blocks": 2},),
        unless={"prefetch_blocks": (3,)},
        why="a block is then in L2 by the time that a slot is free for it",
    ),
    SLOW_RESCALES,
    READ_ONCE,
    Remedy(
        kind="merge",
        causes=("split keys",),
        options=({"busy_sms": 50},),
        unless={"busy_sms": (25,)},
        why="longer shares leave fewer pieces to merge",
    ),
    EARLY_LAUNCH,
    EARLY_LAUNCH.but(kind="ramp"),
)
