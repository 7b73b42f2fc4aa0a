"""How fa4opt checks, builds, launches and labels this kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fa4opt.knobs import Config
from fa4opt.spec import DENSE_FIELDS, KernelInfo, Labels, Launch, Support
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.ragged import Batch

from ..lib.knobs import RETIRED
from ..lib.planned import ADVICE, HELPERS, PlannedKernel, idle_in_main_loop, launch_of, plan_of
from . import constraints, defaults
from .knobs import KNOBS, LIKELY
from .plan import FEATURES, SHORT_BOX_ROWS, Plan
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
        return given | {
            "group": max(1, workload.group),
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
        return workload.max_queries <= MAX_DECODE_QUERIES

    def idle_knobs(self, plan: Plan) -> dict[str, object]:
        of_mixed = ("share_keys", "share_cost", "share_sms")
        return idle_in_main_loop(plan) | {
            "pingpong": plan.consumers == 1,
            "evict_first": not plan.box_rows,
            "l2_group_mb": not plan.tiled,
            "head_team": not plan.splits,
            **dict.fromkeys(of_mixed, not (plan.tiled and plan.splits)),
        }

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Serving

        return Serving(Plan(**parameters)).compile(options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        given = self.settings(workload, config)
        return launch_of(
            self.plan(workload, config),
            sms,
            team=math.gcd(given["head_team"], workload.kv_heads) if sms >= 8 else 1,
            share_keys=given["share_keys"],
            share_ctas=sms * given["share_sms"] // 100,
            share_percent=given["share_cost"],
            l2_bytes=given["l2_group_mb"] * 2**20,
        )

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
