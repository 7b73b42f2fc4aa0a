"""Which knob answers which finding."""

from itertools import pairwise

from fa4opt.spec import Remedy

from ..lib.remedies import EARLY_LAUNCH
from .knobs import STAGES

REMEDIES = (
    *(
        Remedy(
            kind="bandwidth",
            causes=("too few loads",),
            options=({"kv_stages": more},),
            unless={"kv_stages": tuple(n for n in STAGES if n != stages)},
            why="more bytes are then on their way at once",
        )
        for stages, more in pairwise(STAGES)
    ),
    Remedy(
        kind="bandwidth",
        causes=("too few loads",),
        options=({"prefetch_blocks": 2},),
        unless={"prefetch_blocks": (3,)},
        why="a block is then in L2 by the time that a slot is free for it",
    ),
    Remedy(
        kind="bandwidth",
        causes=("slow consumer",),
        options=({"rescale_threshold": 8},),
        unless={"rescale_threshold": tuple(range(1, 13))},
        why="most blocks then skip the rescale of O",
    ),
    Remedy(
        kind="bandwidth",
        options=({"evict_first": True},),
        why="keys that are read once then push nothing else out of L2",
    ),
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
