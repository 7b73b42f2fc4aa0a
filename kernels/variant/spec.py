"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator
from typing import Any

from fa4opt.knobs import Config, Knob, Value
from fa4opt.spec import MAIN, Labels, Launch
from fa4opt.variants.program import SCORE, TRUE, Program
from fa4opt.variants.store import functions_name, program_named
from fa4opt.workloads.attention import Attention

from ..lib.hardware import WARP_THREADS, ceil_div
from ..lib.planned import HELPERS, PlannedStage, plan_of
from ..serving import spec as serving
from . import defaults
from .plan import SURVEY_WARPS, WARP_BLOCKS, Plan, SurveyPlan

EMITTERS = (*HELPERS, "emitter.py")
SORTED_WAVES = Knob(
    name="sorted_waves",
    values=(0, 1, 1.5, 2, 4, 1000),
    plain=2,
    doc="Under a mask, the last tiles go out longest first. They have as much work as this many "
    "of the longest tile for each SM.",
)


def variant_problems(workload: Attention) -> Iterator[str]:
    if not workload.variant:
        yield "this kernel is for a mask or score function. Give one with --variant."
    elif workload.softcap and program_named(workload.variant).score is not SCORE:
        yield "a soft cap cannot be given beside a score function. Put it into that function."


def is_masked(workload: Attention) -> bool:
    return bool(workload.variant) and program_named(workload.variant).visible is not TRUE


def program_text(workload: Attention) -> str:
    return program_named(workload.variant).text if workload.variant else ""


class Survey(PlannedStage[SurveyPlan]):
    def __init__(self, blocks: Callable[[Attention, Config], Config]) -> None:
        """`blocks` gives the fields of a plan that say what a block is."""
        self._blocks = blocks

    def plan(self, workload: Attention, config: Config) -> SurveyPlan:
        given = self._blocks(workload, config) | {"program": program_text(workload)}
        return plan_of(SurveyPlan, workload, given)

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .survey import Survey

        return Survey(SurveyPlan(**parameters)).compile(options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return Labels(symbol="survey_survey")

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self.plan(workload, config)
        own, other = (workload.max_queries, workload.max_keys)[:: -1 if plan.of_keys else 1]
        ctas = workload.request_count * ceil_div(own, plan.sizes[0])
        ctas *= ceil_div(other, plan.sizes[1] * SURVEY_WARPS * WARP_BLOCKS)
        ctas *= workload.kv_heads if plan.by_head else 1
        return Launch(grid=(ctas, 1, 1), block=(SURVEY_WARPS * WARP_THREADS, 1, 1), shared_bytes=0)


def _reads_nothing(workload: Attention) -> bool:
    """Only then can corners show that half a block is hidden."""
    return "read" not in program_named(workload.variant).mask.inputs


def kept_stages(workload: Attention) -> tuple[str, ...]:
    return () if workload.as_run().ragged else ("survey",)


def _blocks(workload: Attention, config: Config) -> Config:
    plan = SPEC.plan(workload, config)
    return {"queries": plan.tile_queries, "keys": plan.tile_n, "of_keys": False}


class Variant(serving.Serving):
    info = serving.Serving.info.but(
        name="variant",
        knobs=(*serving.Serving.info.knobs, SORTED_WAVES),
        labels=serving.LABELS.but(symbol="attention_variant", helpers=EMITTERS),
        supports=tuple(
            each.but(fields=(*each.fields, "variant")) for each in serving.Serving.info.supports
        ),
    )
    other_stages = {"survey": Survey(_blocks)}

    def plan(self, workload: Attention, config: Config) -> Plan:
        """A decoding step has no lists: it is bound by memory, and its keys must be cut up."""
        given = self.settings(workload, config)
        listed = given["tiled"] and is_masked(workload)
        given["half_diagonal"] &= not listed or _reads_nothing(workload)
        return plan_of(
            Plan, workload, given | {"program": program_text(workload), "listed": listed}
        )

    def candidates(self, workload: Attention) -> Iterator[Config]:
        program = program_named(workload.variant) if workload.variant else Program()
        return defaults.candidates(workload, program)

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        yield from variant_problems(workload)
        yield from super().problems(workload, config)

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        same = functions_name(tuned_for.variant) == functions_name(workload.variant)
        return same and super().transfers(tuned_for, workload)

    def is_default_for(self, workload: Attention) -> bool:
        return bool(workload.variant)

    def idle_knobs(self, plan: Any) -> dict[str, object]:
        idle = {"l2_group_mb": True, "half_diagonal": not plan.half_diagonal} if plan.listed else {}
        return super().idle_knobs(plan) | idle | {"sorted_waves": not plan.listed}

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        return ("survey", MAIN) if self.plan(workload, config).listed else (MAIN,)

    def kept_stages(self, workload: Attention) -> tuple[str, ...]:
        return kept_stages(workload)

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Variant

        return Variant(Plan(**parameters)).compile(options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        usual, waves = super().launch(workload, config, sms), (self.info.plain | config)
        tiles = round(sms * float(waves["sorted_waves"]))
        return usual.but(arguments=usual.arguments | {"sorted_tiles": tiles})

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, survey: Any = None
    ) -> Callable[..., None]:
        from .call import bind_call

        plan, launch = self.plan(workload, config), self.launch(workload, config, sms)
        of_survey = self.other_stages["survey"].plan(workload, config)
        return bind_call(function, plan, workload, launch, survey, of_survey)


SPEC = Variant()
