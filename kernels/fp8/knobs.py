"""The kernel's knobs, and their likely winners. Most are the serving kernel's."""

from fa4opt.knobs import Config, Knob

from ..lib.knobs import shared
from ..serving import knobs as serving

_SHARED = {knob.name: knob for knob in serving.KNOBS if knob.name != "chain_tiles"}

KNOBS = (
    *(_SHARED | {"tile_n": _SHARED["tile_n"].but(values=(64, 96, 128, 160, 192, 256))}).values(),
    *shared("q_in_registers"),
    Knob(
        name="pv_type",
        values=("fp16", "fp8"),
        plain="fp16",
        changes_numerics=True,
        doc="Widen V and keep P in fp16; or transpose V and round P to e4m3, which errs by 2.7%.",
        needs={
            "lazy_max": (False,),
            "rescale_threshold": (2, 1, 0),
            "flush_blocks": (8, 1, 2, 4, 16),
        },
    ),
    Knob(
        name="flush_blocks",
        values=(0, 1, 2, 4, 8, 16, 32, 64),
        plain=0,
        changes_numerics=True,
        doc="With pv_type=fp8, the blocks between two flushes of O's accumulator; 0 never flushes.",
    ),
    Knob(
        name="converted_stages",
        values=(1, 2, 3, 4),
        plain=2,
        doc="Slots for V after it is widened or transposed.",
    ),
    Knob(
        name="converter_registers",
        values=(24, 32, 40, 56),
        plain=24,
        doc="Registers a converter thread keeps. With more, it has more loads under way.",
    ),
)

LIKELY: tuple[tuple[Config, ...], ...] = (
    ({"overlap": True},),
    (
        {"tile_m": 128, "tile_n": 128},
        {"tile_m": 128, "tile_n": 64},
        {"tile_m": 64, "tile_n": 128},
    ),
    *serving.LIKELY[2:-1],
    ({"q_in_registers": True}, {"q_in_registers": False}),
)
