"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator
from typing import Any

from fa4opt.knobs import Config, plain_config
from fa4opt.spec import KernelInfo, Labels
from fa4opt.workloads.attention import Attention

from ..serving import spec as serving
from ..serving.plan import EMPTY_ROW
from ..serving.remedies import REMEDIES
from . import constraints, defaults
from .knobs import KNOBS, LIKELY
from .plan import CONVERTED_BARRIERS, Plan

PLAIN = plain_config(KNOBS)

LABELS = serving.LABELS.but(
    symbol="attention_fp8",
    roles=("converter", "producer", "consumer"),
    mbarriers=serving.LABELS.mbarriers
    | {CONVERTED_BARRIERS: "wait converted", CONVERTED_BARRIERS + EMPTY_ROW: "wait converted slot"},
)


class Fp8(serving.Serving):
    info = KernelInfo(
        name="fp8",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        siblings=("hopper", "serving"),
        supports=tuple(
            each.but(fields=(*each.fields, "wide_queries"), values={"dtype": ("fp8",)})
            for each in serving.Serving.info.supports
        ),
    )

    def plan(self, workload: Attention, config: Config) -> Plan:
        given = PLAIN | config
        given["dtype"] = given["pv_type"]
        if given["pv_type"] != "fp8":
            given["flush_blocks"] = 0
        return Plan(**serving.plan_fields(Plan, workload, given))

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def is_default_for(self, workload: Attention) -> bool:
        return workload.dtype == "fp8"

    def check(self, workload: Attention, config: Config) -> None:
        constraints.check(self.plan(workload, config))

    def canonical(self, workload: Attention, config: Config) -> Config:
        plan = self.plan(workload, config)
        used = {"flush_blocks": plan.flush_blocks, "paced_exps": plan.pace}
        return super().canonical(workload, config) | used

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import compile_fp8

        return compile_fp8(Plan(**parameters), options)

    def labels(self, parameters: dict[str, Any]) -> Labels:
        plan = Plan(**parameters)
        smaller = plan.converter_registers < plan.producer_registers
        helpers = ("converter", "producer") if smaller else ("producer", "converter")
        # Only the transposed operand tells an fp16 PV from QK. In e4m3, nothing does.
        products = {} if plan.narrow else LABELS.products
        return LABELS.but(roles=(*helpers, "consumer"), products=products)

    def bind_ragged(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        from .call import with_descales

        return with_descales(super().bind_ragged(function, workload, config, sms))


SPEC = Fp8()
