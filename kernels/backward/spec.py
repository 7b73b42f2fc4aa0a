"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import DENSE_FIELDS, MAIN, KernelInfo, Labels, Launch, Support
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

from ..lib.hardware import WARP_THREADS
from ..lib.limits import fits_shared
from ..lib.planned import ADVICE, HELPERS, PlannedKernel, PlannedStage, launch_of, plan_of
from . import constraints, defaults
from .knobs import KNOBS, LIKELY, REMEDIES
from .plan import FEATURES, PREPARE_THREADS, TEAM_KNOBS, Chunks, Plan, Preparation

PLAIN = plain_config(KNOBS)
ARGUMENTS = (*TEAM_KNOBS, "least_tiles", "subgroup_queries", "split_last_wave", "relay_queries")
VALUES: dict[str, tuple[Value, ...]] = {"dtype": ("bf16", "fp16"), "backward": (True,)}

LABELS = Labels(
    symbol="attention_backward",
    roles=("producer", "consumer"),
    warps={0: "loader", 1: "adder", 2: "adder", 3: "finisher"},
    mbarriers=Plan.wait_names() | {Plan.barriers["dQ"] + Plan.empty_row: "wait adder"},
    named_barrier="wait turn",
    tile_wait="wait tile",
    tile_offset=None,
    products={"dQ": "tnspA", "dV, dK": "tnspB", "S, dP": ""},
    helpers=HELPERS,
)


def _settings(workload: Attention, config: Config) -> Config:
    given = PLAIN | config
    staged = given["stage_sums"] and given["finish_early"]
    packed = isinstance(workload, Batch)
    last_wave = given["split_last_wave"] and not (packed or workload.causal)
    return given | {
        "packed": packed,
        "split_last_wave": last_wave,
        "makes_dk": True,
        "stage_sums": staged,
        "discard_sums": given["discard_sums"] and given["finish_early"],
        "in_parts": bool(last_wave or given["least_tiles"] or given["subgroup_queries"]),
    }


def _arguments(workload: Attention, config: Config) -> dict[str, int]:
    given = _settings(workload, config)
    return {name: int(given[name]) for name in ARGUMENTS}


class Tiles(PlannedStage[Plan]):
    """A persistent launch over the tiles."""

    def plan(self, workload: Attention, config: Config) -> Plan:
        return plan_of(Plan, workload, _settings(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import Backward

        return Backward(Plan(**parameters)).compile(options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return LABELS

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        return launch_of(self.plan(workload, config), sms, **_arguments(workload, config))


class OnlyDv(Tiles):
    def plan(self, workload: Attention, config: Config) -> Plan:
        """It takes the longest rings that fit."""
        idle = ("ds_stages", "dp_first", "early_waits", "stage_dq", "finish_early")
        plan = super().plan(workload, config | {name: PLAIN[name] for name in idle})
        plan = replace(plan, makes_dk=False, deterministic=plan.deterministic and plan.in_parts)
        rings = (replace(plan, q_stages=stages, do_stages=stages) for stages in (3, 2))
        return next(filter(fits_shared, rings), plan)


class Maps(PlannedStage[Chunks]):
    def plan(self, workload: Attention, config: Config) -> Chunks:
        return plan_of(Chunks, workload, _settings(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .maps import RequestMaps

        return RequestMaps(Chunks(**parameters)).compile(options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        grid = (workload.request_count, 1, 1)
        return Launch(grid=grid, block=(WARP_THREADS, 1, 1), shared_bytes=0)


class Prepare(PlannedStage[Preparation]):
    def plan(self, workload: Attention, config: Config) -> Preparation:
        return plan_of(Preparation, workload, _settings(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .prepare import Prepare

        return Prepare(Preparation(**parameters)).compile(options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return Labels(symbol="prepare_backward")

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self.plan(workload, config)
        rows = workload.total_queries if plan.packed else workload.max_queries
        chunks = workload.heads * plan.head_chunks(workload.request_count, rows)
        return Launch(grid=(chunks, 1, 1), block=(PREPARE_THREADS, 1, 1), shared_bytes=0)


class Backward(Tiles, PlannedKernel[Plan]):
    info = KernelInfo(
        name="backward",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        advice=ADVICE,
        supports=(
            Support(family="dense", fields=(*DENSE_FIELDS, *FEATURES), values=VALUES),
            Support(family="ragged", fields=("requests", *DENSE_FIELDS, *FEATURES), values=VALUES),
        ),
    )
    other_stages = {"maps": Maps(), "prepare": Prepare(), "dv": OnlyDv()}

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def problems(self, workload: Attention, config: Config) -> Iterator[str]:
        yield from constraints.problems(plan := self.plan(workload, config))
        if plan.dv_apart:
            yield from constraints.problems(OnlyDv().plan(workload, config))

    def idle_knobs(self, plan: Plan) -> dict[str, object]:
        return {
            "stage_sums": not plan.stage_sums,
            "early_statistics": plan.fold_statistics,
            "discard_sums": not plan.discard_sums,
            "relay_queries": not plan.in_parts,
            "subgroup_queries": not plan.grouped,
            "split_last_wave": plan.packed or plan.causal,
        }

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        return defaults.are_alike(tuned_for, workload)

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        plan = self.plan(workload, config)
        wanted = {"maps": plan.packed, "prepare": True, "dv": plan.dv_apart, MAIN: True}
        return tuple(name for name, is_wanted in wanted.items() if is_wanted)

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, **others: Any
    ) -> Callable[..., None]:
        from .call import bind_call

        launch = self.launch(workload, config, sms)
        return bind_call(function, self.plan(workload, config), workload, launch, **others)


SPEC = Backward()
