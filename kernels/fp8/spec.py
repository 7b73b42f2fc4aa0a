"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Iterator
from typing import Any

from fa4opt.knobs import Config
from fa4opt.spec import Labels
from fa4opt.workloads.attention import Attention

from ..lib.planned import plan_of
from ..serving import spec as serving
from . import defaults
from .knobs import KNOBS, LIKELY
from .plan import E4M3_LARGEST, E4M3_TOP_EXPONENT, Plan

LABELS = serving.LABELS.but(
    symbol="attention_fp8", roles=("converter", "producer", "consumer"), mbarriers=Plan.wait_names()
)


class Fp8(serving.Serving):
    info = serving.Serving.info.but(
        name="fp8",
        knobs=KNOBS,
        labels=LABELS,
        likely=LIKELY,
        supports=tuple(
            each.but(fields=(*each.fields, "wide_queries"), values={"dtype": ("fp8",)})
            for each in serving.Serving.info.supports
        ),
    )

    def plan(self, workload: Attention, config: Config) -> Plan:
        given = self.settings(workload, config)
        # The flushed part of O waits in the staging buffer, which TMA might still be reading.
        idle = {"box_stores": False} if given["pv_type"] == "fp8" else {"flush_blocks": 0}
        return plan_of(Plan, workload, given | idle | {"dtype": given["pv_type"]})

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        plan = self.plan(workload, config)
        if plan.narrow and plan.batch_invariant:
            yield "batch-invariant mode fixes pv_type. Try pv_type=fp16."
        if plan.narrow and plan.lazy:
            yield (
                "lazy_max=on needs room for weights far above a row's maximum, and e4m3 has none. "
                "Try lazy_max=off."
            )
        if plan.weight_offset < 0:
            yield (
                f"with rescale_threshold={plan.rescale_threshold}, P reaches "
                f"{2**plan.rescale_threshold}, and e4m3 ends at {E4M3_LARGEST}. "
                f"Try rescale_threshold={E4M3_TOP_EXPONENT // 4}, or pv_type=fp16."
            )
        yield from super().problems(workload, config)

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def is_default_for(self, workload: Attention) -> bool:
        return workload.dtype == "fp8"

    def idle_knobs(self, plan: Any) -> dict[str, object]:
        return super().idle_knobs(plan) | {"flush_blocks": not plan.narrow}

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Fp8

        return Fp8(Plan(**parameters)).compile(options)

    def labels(self, parameters: dict[str, Any]) -> Labels:
        plan = Plan(**parameters)
        # Only the transposed operand tells an fp16 PV from QK. In e4m3, nothing does.
        return LABELS.but(roles=plan.roles, products={} if plan.narrow else LABELS.products)


SPEC = Fp8()
