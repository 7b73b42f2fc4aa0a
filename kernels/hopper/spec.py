"""How fa4opt checks, builds, launches and labels this kernel."""

import math
from collections.abc import Callable
from dataclasses import asdict, fields
from functools import lru_cache
from typing import Any

from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import KernelInfo, KernelSpec, Labels, Launch
from fa4opt.workloads.dense import Shape

from . import constraints
from .knobs import KNOBS, LIKELY, REMEDIES
from .plan import BARRIERS, ELEMENT_BYTES, EMPTY_ROW, MAILBOX, RELAY, Plan, ceil_div

LOG2_E = math.log2(math.e)
PLAIN = plain_config(KNOBS)  # for the knobs that a stored config does not have
TALL_TILE_GAIN = 1.25  # 192 rows beat 128 by 17 to 26%, on an H100 at b4s8192h32d64
CAUSAL_CLUSTER_ROWS = 4096  # at 2,048 queries, clusters lost over 4% on an H100

LABELS = Labels(
    symbol="attention_forward",
    roles=("producer", "consumer"),
    mbarriers={offset: f"wait {name}" for name, offset in BARRIERS.items()}
    | {offset + EMPTY_ROW: f"wait {name} slot" for name, offset in BARRIERS.items()}
    | {RELAY: "wait ticket"},
    named_barrier="wait turn",
    products={"PV": "tnspB", "QK": ""},
    helpers=("ptx.py",),
    tile_wait="wait Q",
    tile_offset=MAILBOX,
)


def _plan(shape: Shape, config: Config) -> Plan:
    return _kept_plan(shape.dtype, shape.head_dim, shape.causal, shape.lse, *config.items())


@lru_cache(maxsize=4096)
def _kept_plan(
    dtype: str, head_dim: int, causal: bool, lse: bool, *knobs: tuple[str, Value]
) -> Plan:
    """A model that decodes asks for the same plan at every step."""
    given: dict[str, Any] = {"dtype": dtype, "head_dim": head_dim, "causal": causal, "lse": lse}
    given |= PLAIN | dict(knobs)
    return Plan(**{field.name: given[field.name] for field in fields(Plan)})


def _padded(length: int, step: int) -> int:
    return ceil_div(length, step) * step


def _tiles(shape: Shape, plan: Plan) -> int:
    rows = _padded(shape.seqlen_q, plan.cluster * plan.tile_m)
    return shape.batch * shape.heads * (rows // plan.tile_m)


def _group_heads(shape: Shape, megabytes: int) -> int:
    """Query heads whose K and V fit in `megabytes`, evened out so that no group is a stub."""
    kv_heads = shape.batch * shape.kv_heads
    fit = max(1, megabytes * 2**20 // (2 * shape.seqlen_k * shape.head_dim * ELEMENT_BYTES))
    return ceil_div(kv_heads, ceil_div(kv_heads, fit)) * (shape.heads // shape.kv_heads)


class Hopper(KernelSpec):
    info = KernelInfo(
        name="hopper",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
    )

    def check(self, workload: Shape, config: Config) -> None:
        plan = _plan(workload, config)
        constraints.check(workload, plan, _tiles(workload, plan))

    def canonical(self, workload: Shape, config: Config) -> Config:
        lazy = config["overlap"] and config.get("lazy_max")
        idle = {
            "tile_order": not workload.causal,
            "l2_group_mb": not workload.causal or config["tile_order"] != "lpt",
            "exp_emu_degree": not config["exp_emu_ratio"],
            "half_diagonal": not workload.causal,
            "chain_tiles": not config["overlap"] or config["persistence"] == "off",
            "lazy_max": not config["overlap"],
            "adaptive_max": not lazy,
            "early_exps": not lazy,
            "late_turn": not lazy or not config["pingpong"],
            "paced_exps": not lazy,
            "pv_wait": not config["overlap"] or lazy,
            "final_store_wait": not config["store_columns"],
        }
        return config | {knob.name: knob.plain for knob in KNOBS if idle.get(knob.name)}

    def fit(self, workload: Shape, config: Config) -> Config:
        rows, knobs = workload.seqlen_q, PLAIN | config
        tile_m, cluster = int(knobs["tile_m"]), int(knobs["cluster"])
        if _padded(rows, tile_m) > TALL_TILE_GAIN * _padded(rows, 128):
            config, tile_m = config | {"tile_m": 128}, 128
        unshared = workload.causal and (not knobs["strips"] or rows < CAUSAL_CLUSTER_ROWS)
        if unshared or ceil_div(rows, tile_m) % cluster:
            config = config | {"cluster": 1}  # an odd tile's partner would be all padding
        return config

    def code_parameters(self, workload: Shape, config: Config) -> dict[str, Value]:
        return asdict(_plan(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import compile_forward

        return compile_forward(Plan(**parameters), options)

    def code_shift(self, parameters: dict[str, Value]) -> int:
        return int(parameters["code_shift"])

    def launch(self, workload: Shape, config: Config, sms: int) -> Launch:
        plan = _plan(workload, config)
        tickets = ceil_div(_tiles(workload, plan), plan.ranks_per_ticket)
        resident = sms - sms % plan.cluster
        grouped = plan.tile_order == "lpt"
        group_heads = _group_heads(workload, int(config["l2_group_mb"])) if grouped else 1
        return Launch(
            grid=(tickets if plan.persistence == "off" else min(tickets, resident), 1, 1),
            block=(plan.threads, 1, 1),
            shared_bytes=plan.shared_bytes,
            arguments={"group_heads": group_heads},
        )

    def bind(self, function: Any, workload: Shape, config: Config, sms: int) -> Callable[..., None]:
        from .counter import tile_counter

        launch = self.launch(workload, config, sms)
        ctas, group_heads = launch.grid[0], launch.arguments["group_heads"]
        dynamic = config["persistence"] == "dynamic"

        def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> None:
            counter = tile_counter(q.get_device()) if dynamic else None
            function(q, k, v, out, lse, counter, scale * LOG2_E, ctas, group_heads)

        return run


SPEC = Hopper()
