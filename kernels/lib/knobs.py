"""The knobs of the shared code. A kernel lists those that it offers among its own."""

from fa4opt.knobs import Knob

OFF_ON = (False, True)
RETIRED = ("pv_wait", "final_store_wait")  # stored configs may name them

_KNOBS = (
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
        name="half_diagonal",
        values=OFF_ON,
        plain=False,
        doc="Compute only half of a first block whose other half a warpgroup cannot see.",
    ),
    Knob(
        name="chain_tiles",
        values=OFF_ON,
        plain=False,
        gives_way=True,
        doc="Issue a tile's last PV with the next tile's first QK.",
        needs={"overlap": (True,)},
    ),
    Knob(
        name="keep_addresses",
        values=OFF_ON,
        plain=False,
        doc="Hold shared-memory addresses in registers, and do not work them out in every step.",
    ),
    Knob(
        name="late_turn",
        values=OFF_ON,
        plain=False,
        doc="With lazy_max and pingpong, keep the turn until the early exponentials are done.",
        needs={"lazy_max": (True,), "pingpong": (True,)},
    ),
    Knob(
        name="paced_exps",
        values=(0, 4, 8),
        plain=0,
        doc="With lazy_max, deal the other work out among groups of this many exponentials.",
        needs={"lazy_max": (True,)},
    ),
    Knob(name="kv_stages", values=(1, 2, 3, 4), plain=2, doc="Slots for K, and as many for V."),
    Knob(
        name="q_in_registers",
        values=OFF_ON,
        plain=False,
        doc="Hold Q in registers, which spares shared-memory reads and frees its slot at once.",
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
    Knob(
        name="early_launch",
        values=OFF_ON,
        plain=False,
        doc="Start up while the previous kernel ends, and let the next one do so too.",
    ),
)
KNOBS = {knob.name: knob for knob in _KNOBS}


def shared(*names: str) -> list[Knob]:
    return [KNOBS[name] for name in names]
