"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fa4opt.knobs import Config, Value
from fa4opt.spec import Labels
from fa4opt.variants.store import functions_name
from fa4opt.workloads.attention import Attention

from ..backward import spec as backward
from ..backward.plan import TILE_KEYS
from ..variant.spec import EMITTERS, Survey, is_masked, kept_stages, program_text, variant_problems
from .plan import Plan, weighty_slope

LEAST_TILES = 384
LABELS = backward.LABELS.but(symbol="attention_variant_backward", helpers=EMITTERS)


class WithFunctions(backward.Tiles):
    def plan(self, workload: Attention, config: Config) -> Plan:
        return Plan(**vars(super().plan(workload, config)), program=program_text(workload))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import VariantBackward

        return VariantBackward(Plan(**parameters)).compile(options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return LABELS


class OnlyDv(WithFunctions, backward.OnlyDv):
    pass


def _blocks(workload: Attention, config: Config) -> Config:
    return {"queries": SPEC.plan(workload, config).tile_m, "keys": TILE_KEYS, "of_keys": True}


def _like_builtin(workload: Attention) -> Attention:
    """A mask wants the chunks of a causal one, and a slope takes the registers of a soft cap."""
    sloped = workload.variant and weighty_slope(program_text(workload))
    causal = workload.causal or is_masked(workload)
    return replace(workload, causal=causal, softcap=1.0 if sloped else workload.softcap)


class VariantBackward(WithFunctions, backward.Backward):
    info = backward.Backward.info.but(
        name="variant_backward",
        labels=LABELS,
        supports=tuple(
            each.but(fields=(*each.fields, "variant")) for each in backward.Backward.info.supports
        ),
    )
    other_stages = backward.Backward.other_stages | {"dv": OnlyDv(), "survey": Survey(_blocks)}

    def candidates(self, workload: Attention) -> Iterator[Config]:
        """Chunks of 80 queries would straddle the edges of most masks. The code for parts is 2 to
        4% faster on an H200 at causal, documents and window, even where it splits no tile."""
        for each in super().candidates(_like_builtin(workload)):
            if not is_masked(workload):
                yield each
            elif each["tile_m"] != 80:
                yield each | {"least_tiles": each.get("least_tiles") or LEAST_TILES}

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        yield from variant_problems(workload)
        if config.get("fold_statistics") and self.plan(workload, config).score:
            yield "LSE cannot be taken from the scores before score_mod. Try fold_statistics=off."
        yield from backward.SPEC.problems(_like_builtin(workload), config)

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        same = functions_name(tuned_for.variant) == functions_name(workload.variant)
        return same and super().transfers(tuned_for, workload)

    def is_default_for(self, workload: Attention) -> bool:
        return bool(workload.variant)

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        usual = super().stages(workload, config)
        return ("survey", *usual) if is_masked(workload) else usual

    def kept_stages(self, workload: Attention) -> tuple[str, ...]:
        return kept_stages(workload)

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, **others: Any
    ) -> Callable[..., None]:
        from .call import bind_call

        plan, launch = self.plan(workload, config), self.launch(workload, config, sms)
        of_survey = Survey(_blocks).plan(workload, config)
        return bind_call(function, plan, workload, launch, of_survey, **others)


SPEC = VariantBackward()
