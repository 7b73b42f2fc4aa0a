"""What can be tuned in the latent kernel."""

from fa4opt.knobs import Knob

from ..lib import knobs as lib

STAGES = (2, 3, 4, 5)

KNOBS = (
    Knob(
        name="tile_m",
        values=(8, 16, 32, 64),
        plain=64,
        doc="Rows in a tile. Under 64, the products are transposed, so that none is padded.",
    ),
    Knob(name="tile_n", values=(32, 64), plain=64, doc="Keys in a block."),
    Knob(name="kv_stages", values=STAGES, plain=2, doc="Blocks that shared memory holds."),
    Knob(name="p_stages", values=(1, 2), plain=1, doc="Blocks of P that shared memory holds."),
    Knob(
        name="q_register_panels",
        values=(0, 1, 2, 3, 4, 5, 6, 7),
        plain=0,
        doc="Runs of 128 bytes of each query that stay in the scorer's registers.",
    ),
    Knob(
        name="pv_panels",
        values=(2, 3),
        plain=3,
        doc="Runs of 64 channels in the first of a consumer's two products, out of four.",
    ),
    Knob(
        name="late_post",
        values=lib.OFF_ON,
        plain=False,
        doc="Hand P over only after the next QK has started, so that PV runs during the softmax.",
        needs={"p_stages": (2,)},
    ),
    Knob(
        name="overlap",
        values=(0, 1, 2),
        plain=0,
        doc="In a tile of 64 rows, work out a block's weights during the next block's QK.",
    ),
    Knob(
        name="cluster",
        values=(1, 2),
        plain=1,
        doc="CTAs that share each block, so that it leaves L2 only once.",
    ),
    Knob(
        name="prefetch_blocks",
        values=(0, 1, 2, 3),
        plain=0,
        doc="Bring the block that lies this far ahead into L2.",
    ),
    Knob(
        name="producer_registers",
        values=(32, 40, 56, 72, 88, 112, 120, 128, 144),
        plain=120,
        doc="Registers a producer thread keeps; the scorer has what the consumers leave.",
    ),
    Knob(
        name="unit_cost",
        values=(0, 1, 2, 3, 4),
        plain=1,
        doc="What the schedule counts for a tile's start and end, in blocks.",
    ),
    Knob(
        name="busy_sms",
        values=(25, 50, 75, 100),
        plain=100,
        doc="The percentage of SMs that get a share. Fewer shares leave less to merge.",
    ),
    Knob(
        name="patience",
        values=(256,),
        also=(0,),
        plain=256,
        doc="How often a CTA looks for the other pieces of its tile before it leaves the merge.",
    ),
    Knob(
        name="evict_first",
        values=lib.OFF_ON,
        plain=False,
        doc="Tell L2 that the keys are read only once.",
    ),
    Knob(
        name="prefetch_queries",
        values=lib.OFF_ON,
        plain=False,
        doc="Bring the next request's Q into L2 near a tile's end.",
    ),
    Knob(
        name="l2_fetch_bytes",
        values=(0, 128, 256),
        plain=128,
        doc="The least that L2 fetches from memory on a miss; 0 fetches only what is asked.",
    ),
    *lib.shared("rescale_threshold", "early_launch", "code_shift", "bounded_waits"),
)
