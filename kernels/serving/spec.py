"""How fa4opt checks, builds, launches and labels this kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fa4opt.knobs import Config
from fa4opt.spec import DENSE_FIELDS, KernelInfo, Labels, Launch, Support
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.ragged import Batch

from ..lib.hardware import WARP_ROWS
from ..lib.knobs import RETIRED
from ..lib.planned import ADVICE, HELPERS, PlannedKernel, idle_in_main_loop, launch_of, plan_of
from . import constraints, defaults
from .knobs import KNOBS, LIKELY, OF_MIXED, OF_SHARES, OF_SPLIT_TILES
from .plan import FEATURES, SHORT_BOX_ROWS, Plan
from .policy import Policy
from .remedies import REMEDIES

LEAST_BOX_ROWS = 8  # the swizzle's period

LABELS = Labels(
    symbol="attention_serving",
    roles=("producer", "consumer"),
    warps={0: "scheduler", 1: "Q loader", 2: "K loader", 3: "V loader"},
    mbarriers=Plan.wait_names(),
    named_barrier="wait turn",
    barrier_sizes={128: "wait warpgroup"},
    tile_wait="wait Q",
    tile_offset=None,
    products={"PV": "tnspB", "QK": ""},
    helpers=HELPERS,
)


class Serving(PlannedKernel[Plan]):
    info = KernelInfo(
        name="serving",
        archs=("sm_90a",),
        knobs=KNOBS,
        retired=RETIRED,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        advice=ADVICE,
        supports=(
            Support(family="ragged", fields=("requests", *DENSE_FIELDS, *FEATURES)),
            Support(family="dense", fields=(*DENSE_FIELDS, *FEATURES)),
        ),
    )

    def settings(self, workload: Attention, config: Config) -> dict[str, Any]:
        """Every knob, and the fields of a plan that follow from them."""
        given: dict[str, Any] = self.info.plain | config
        longest_box = SHORT_BOX_ROWS if given["short_boxes"] else 0
        box_rows = math.gcd(workload.page_size, given["tile_n"], longest_box)
        group = max(1, workload.group)
        chains = given.get("chain_tiles", False) and given["overlap"]
        boxed = given["store_columns"] != 0 and 0 in (WARP_ROWS % group, group % WARP_ROWS)
        return given | {
            "group": group,
            "box_stores": given["box_stores"] and boxed,
            "chain_tiles": chains and not workload.batch_invariant,
            "box_rows": box_rows if box_rows >= LEAST_BOX_ROWS else 0,
            "tiled": workload.max_queries > MAX_DECODE_QUERIES or workload.batch_invariant,
            "pingpong": given["pingpong"] and given["tile_m"] > 64,
        }

    def plan(self, workload: Attention, config: Config) -> Plan:
        return plan_of(Plan, workload, self.settings(workload, config))

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        return constraints.problems(self.plan(workload, config), self.info.name, self.info.knobs)

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        return defaults.kind_of(tuned_for) == defaults.kind_of(workload)

    def is_default_for(self, workload: Attention) -> bool:
        return defaults.beats_dense(workload)

    def idle_knobs(self, plan: Plan) -> dict[str, object]:
        return idle_in_main_loop(plan) | {
            "pingpong": plan.consumers == 1,
            "box_stores": not plan.box_stores,
            "chain_tiles": not plan.chain_tiles,
            "copy_lanes": plan.box_rows,
            "evict_first": not plan.box_rows,
            **dict.fromkeys(("l2_group_mb", "lead_keys"), not plan.tiled),
            **{knob.name: not plan.splits for knob in OF_SHARES},
            **{knob.name: not (plan.tiled and plan.splits) for knob in OF_MIXED},
            **{knob.name: not plan.splits_tiles for knob in OF_SPLIT_TILES},
        }

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Serving

        return Serving(Plan(**parameters)).compile(options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self.plan(workload, config)
        key_bytes = (plan.head_dim + plan.head_dim_v) * plan.element_bytes("K")
        policy = Policy.of(self.settings(workload, config), workload.kv_heads, key_bytes, sms)
        return launch_of(plan, sms, **policy._asdict())

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        from fa4opt.runtime.packing import dense_launch

        from .call import bind_call

        launch = self.launch(workload, config, sms)
        run = bind_call(function, self.plan(workload, config), workload, launch)
        return run if isinstance(workload, Batch) else dense_launch(run)

    def hard_cases(self, workload: Attention, thorough: bool) -> Sequence[Any]:
        batch = workload.as_batch()
        return [*batch.hard_cases(thorough), *batch.padding_cases()]


SPEC = Serving()
