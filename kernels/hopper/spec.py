"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import KernelInfo, Labels, Launch
from fa4opt.workloads.dense import Shape

from ..lib.hardware import ELEMENT_BYTES, LOG2_E, ceil_div, round_up
from ..lib.knobs import RETIRED
from ..lib.planned import ADVICE, HELPERS, PlannedKernel, idle_in_main_loop, launch_of, plan_of
from . import constraints
from .knobs import KNOBS, LIKELY, REMEDIES
from .plan import MAILBOX, RELAY, Plan

PLAIN = plain_config(KNOBS)  # for the knobs that a stored config does not have
MAX_TILES = 2**30  # ranks are 32-bit, with room to step past the end
TALL_TILE_GAIN = 1.25  # 192 rows beat 128 by 17 to 26%, on an H100 at b4s8192h32d64
CAUSAL_CLUSTER_ROWS = 4096  # at 2,048 queries, clusters lost over 4% on an H100

LABELS = Labels(
    symbol="attention_forward",
    roles=("producer", "consumer"),
    mbarriers=Plan.wait_names() | {RELAY: "wait ticket"},
    named_barrier="wait turn",
    products={"PV": "tnspB", "QK": ""},
    helpers=HELPERS,
    tile_wait="wait Q",
    tile_offset=MAILBOX,
)


@lru_cache(maxsize=4096)
def _kept_plan(
    dtype: str, head_dim: int, causal: bool, lse: bool, *knobs: tuple[str, Value]
) -> tuple[Plan, tuple[str, ...]]:
    """With its problems. A model that decodes asks for the same plan at every step."""
    shape = Shape(1, 1, 1, dtype=dtype, head_dim=head_dim, causal=causal, lse=lse)
    plan = plan_of(Plan, shape, PLAIN | dict(knobs) | ({} if causal else {"half_diagonal": False}))
    return plan, tuple(constraints.problems(plan))


def _planned(shape: Shape, config: Config) -> tuple[Plan, tuple[str, ...]]:
    return _kept_plan(shape.dtype, shape.head_dim, shape.causal, shape.lse, *config.items())


def _tiles(shape: Shape, plan: Plan) -> int:
    rows = round_up(shape.seqlen_q, plan.cluster * plan.tile_m)
    return shape.batch * shape.heads * (rows // plan.tile_m)


def _group_heads(shape: Shape, megabytes: int) -> int:
    """Query heads whose K and V fit in `megabytes`, evened out so that no group is a stub."""
    kv_heads = shape.batch * shape.kv_heads
    fit = max(1, megabytes * 2**20 // (2 * shape.seqlen_k * shape.head_dim * ELEMENT_BYTES))
    return ceil_div(kv_heads, ceil_div(kv_heads, fit)) * (shape.heads // shape.kv_heads)


class Hopper(PlannedKernel[Plan]):
    info = KernelInfo(
        name="hopper",
        archs=("sm_90a",),
        knobs=KNOBS,
        retired=RETIRED,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        advice=ADVICE,
    )

    def plan(self, workload: Shape, config: Config) -> Plan:
        return _planned(workload, config)[0]

    def problems(self, workload: Shape, config: Config) -> Iterator[str]:
        plan, problems = _planned(workload, config)
        yield from problems
        if (tiles := _tiles(workload, plan)) > MAX_TILES:
            yield f"{workload.key} makes {tiles} tiles; the hopper kernel takes {MAX_TILES}"

    def idle_knobs(self, plan: Plan) -> dict[str, object]:
        return idle_in_main_loop(plan) | {
            "tile_order": not plan.causal,
            "l2_group_mb": not plan.causal or plan.tile_order != "lpt",
            "half_diagonal": not plan.causal,
            "chain_tiles": not plan.chained,
        }

    def fit(self, workload: Shape, config: Config) -> Config:
        rows, knobs = workload.seqlen_q, PLAIN | config
        tile_m, cluster = int(knobs["tile_m"]), int(knobs["cluster"])
        if round_up(rows, tile_m) > TALL_TILE_GAIN * round_up(rows, 128):
            config, tile_m = config | {"tile_m": 128}, 128
        unshared = workload.causal and (not knobs["strips"] or rows < CAUSAL_CLUSTER_ROWS)
        if unshared or ceil_div(rows, tile_m) % cluster:
            config = config | {"cluster": 1}  # an odd tile's partner would be all padding
        return config

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Forward

        return Forward(Plan(**parameters)).compile(options)

    def launch(self, workload: Shape, config: Config, sms: int) -> Launch:
        plan = self.plan(workload, config)
        ctas = ceil_div(_tiles(workload, plan), plan.ranks_per_ticket)
        if plan.persistence != "off":
            ctas = min(ctas, sms - sms % plan.cluster)
        grouped = plan.tile_order == "lpt"
        group_heads = _group_heads(workload, int(config["l2_group_mb"])) if grouped else 1
        return launch_of(plan, ctas, group_heads=group_heads)

    def bind(self, function: Any, workload: Shape, config: Config, sms: int) -> Callable[..., None]:
        from ..lib.counters import COUNTERS

        launch = self.launch(workload, config, sms)
        ctas, group_heads = launch.grid[0], launch.arguments["group_heads"]
        dynamic = config["persistence"] == "dynamic"

        def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> None:
            counter = COUNTERS.get(q.get_device()) if dynamic else None
            function(q, k, v, out, lse, counter, scale * LOG2_E, ctas, group_heads)

        return run


SPEC = Hopper()
