"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fa4opt.knobs import Config, Value
from fa4opt.spec import DENSE_FIELDS, KernelInfo, Labels, Launch, Support
from fa4opt.workloads.attention import Attention

from ..lib.hardware import WARPGROUP_ROWS, ceil_div
from ..lib.planned import ADVICE, HELPERS, PlannedKernel, launch_of, plan_of
from . import constraints, defaults
from .knobs import KNOBS
from .plan import FEATURES, MAX_CTAS, Plan
from .remedies import REMEDIES

MAX_TEAM = 16
_VALUES: dict[str, tuple[Value, ...]] = {"latent": (True,), "dtype": ("bf16", "fp16", "fp8")}

LABELS = Labels(
    symbol="attention_latent",
    roles=("producer", "scorer", "consumer"),
    mbarriers=Plan.wait_names(),
    barrier_sizes={128: "wait scorer", 256: "wait merge"},
    tile_wait="wait item",
    tile_offset=None,
    products={"PV": "tnsp", "QK": ""},
    helpers=HELPERS,
)


def team_of(workload: Attention, tile_m: int) -> int:
    """The CTAs that take a request's tiles at the same time, so that they find its keys in L2."""
    return min(MAX_TEAM, ceil_div(defaults.rows_of(workload), tile_m))


class Latent(PlannedKernel[Plan]):
    info = KernelInfo(
        name="latent",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        advice=ADVICE,
        supports=(
            Support(family="ragged", fields=("requests", *DENSE_FIELDS, *FEATURES), values=_VALUES),
            Support(family="dense", fields=(*DENSE_FIELDS, *FEATURES), values=_VALUES),
        ),
    )

    def plan(self, workload: Attention, config: Config) -> Plan:
        given: dict[str, Any] = self.info.plain | config
        fp8, chosen = workload.dtype == "fp8", workload.top_k > 0
        given |= {"fp8": fp8, "chosen": chosen, "pingpong": False, "boxed": False}
        given |= {"rotary": workload.head_dim > workload.head_dim_v}
        given |= {"extra": workload.extra_keys > 0}
        as_stored = not (plan_of(Plan, workload, given).widened or workload.row_scales)
        given["boxed"] = as_stored and not (chosen or workload.page_size % given["tile_n"])
        paired = given["boxed"] and team_of(workload, given["tile_m"]) % 2 == 0
        given |= {} if paired else {"cluster": 1}
        given |= {} if given["tile_m"] == WARPGROUP_ROWS else {"q_register_panels": 0, "overlap": 0}
        given |= {"late_post": False} if given["overlap"] else {}
        return plan_of(Plan, workload, given)

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        return constraints.problems(self.plan(workload, config))

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        return defaults.tile_rows(tuned_for) == defaults.tile_rows(workload)

    def idle_knobs(self, plan: Plan) -> dict[str, object]:
        return {
            "cluster": plan.cluster == 1,
            "pv_panels": plan.narrow or plan.packed,
            "q_register_panels": plan.narrow,
            "evict_first": plan.widened,
            "l2_fetch_bytes": plan.widened,
        }

    def labels(self, parameters: dict[str, Any]) -> Labels:
        return LABELS.but(roles=Plan(**parameters).roles)

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Latent

        return Latent(Plan(**parameters)).compile(options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        given: dict[str, Any] = self.info.plain | config
        team = team_of(workload, given["tile_m"])
        shares = max(1, min(sms, MAX_CTAS) * given["busy_sms"] // 100 // team)
        chosen = {name: given[name] for name in ("unit_cost", "patience")}
        plan = self.plan(workload, config)
        return launch_of(plan, team * shares, team=team, shares=shares, **chosen)

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        from .call import bind_call

        launch = self.launch(workload, config, sms)
        return bind_call(function, self.plan(workload, config), workload, launch)

    def hard_cases(self, workload: Attention, thorough: bool) -> Sequence[Any]:
        return workload.as_batch().hard_cases(thorough)


SPEC = Latent()
