"""How fa4opt checks, builds, launches and labels this kernel."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import (
    DENSE_FIELDS,
    MAIN,
    KernelInfo,
    KernelSpec,
    Labels,
    Launch,
    StageSpec,
    Support,
)
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

from . import constraints, defaults
from .knobs import KNOBS, LIKELY, REMEDIES
from .plan import BARRIERS, EMPTY_ROW, PREPARE_THREADS, TEAM_KNOBS, Plan, Preparation

Kind = TypeVar("Kind", Plan, Preparation)

PLAIN = plain_config(KNOBS)
FIELDS = (*DENSE_FIELDS, "head_dim_v", "window", "softcap", "sinks", "backward", "deterministic")
VALUES: dict[str, tuple[Value, ...]] = {"dtype": ("bf16", "fp16"), "backward": (True,)}

LABELS = Labels(
    symbol="attention_backward",
    roles=("producer", "consumer"),
    warps={0: "loader", 1: "adder", 2: "adder", 3: "finisher"},
    mbarriers={offset: f"wait {name}" for name, offset in BARRIERS.items()}
    | {offset + EMPTY_ROW: f"wait {name} slot" for name, offset in BARRIERS.items()}
    | {BARRIERS["dQ"] + EMPTY_ROW: "wait adder"},
    named_barrier="wait turn",
    tile_wait="wait tile",
    tile_offset=None,
    products={"dQ": "tnspA", "dV, dK": "tnspB", "S, dP": ""},
    helpers=("ptx.py", "instructions.py", "tma.py"),
)


def _given(workload: Attention, config: Config) -> dict[str, Any]:
    given: dict[str, Any] = PLAIN | config
    return given | {
        "packed": isinstance(workload, Batch),
        "grouped": workload.group > 1,
        "windowed": workload.window > 0,
        "capped": workload.softcap > 0,
        "makes_dv": not given["dv_apart"],
        "makes_dk": True,
        "stage_sums": given["stage_sums"] and given["finish_early"],
    }


def _filled(kind: type[Kind], workload: Attention, config: Config) -> Kind:
    given, names = _given(workload, config), (field.name for field in fields(kind))
    return kind(
        **{name: given[name] if name in given else getattr(workload, name) for name in names}
    )


def _plan(workload: Attention, config: Config) -> Plan:
    return _filled(Plan, workload, config)


def _dv_plan(workload: Attention, config: Config) -> Plan:
    """The launch that makes only dV. It takes the longest rings that fit."""
    idle = ("ds_stages", "dp_first", "early_waits", "stage_dq", "finish_early")
    plan = _plan(workload, config | {name: PLAIN[name] for name in idle})
    plan = replace(plan, makes_dv=True, makes_dk=False, deterministic=False)
    rings = (replace(plan, q_stages=stages, do_stages=stages) for stages in (3, 2))
    return next(filter(constraints.fits_shared, rings), plan)


class Tiles(StageSpec):
    """A persistent launch over the tiles."""

    plan = staticmethod(_plan)

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return asdict(self.plan(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import compile_backward

        return compile_backward(Plan(**parameters), options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return LABELS

    def code_shift(self, parameters: dict[str, Value]) -> int:
        return int(parameters["code_shift"])

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self.plan(workload, config)
        return Launch(
            grid=(sms, 1, 1),
            block=(plan.threads, 1, 1),
            shared_bytes=plan.shared_bytes,
            arguments={name: int((PLAIN | config)[name]) for name in TEAM_KNOBS},
        )


class OnlyDv(Tiles):
    plan = staticmethod(_dv_plan)


class Prepare(StageSpec):
    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return asdict(_filled(Preparation, workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .prepare import compile_prepare

        return compile_prepare(Preparation(**parameters), options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return Labels(symbol="prepare_backward")

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = _filled(Preparation, workload, config)
        rows = workload.total_queries if plan.packed else workload.max_queries
        chunks = workload.heads * plan.head_chunks(workload.request_count, rows)
        return Launch(grid=(chunks, 1, 1), block=(PREPARE_THREADS, 1, 1), shared_bytes=0)


class Backward(Tiles, KernelSpec):
    info = KernelInfo(
        name="backward",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        siblings=("hopper", "serving"),
        supports=(
            Support(family="dense", fields=FIELDS, values=VALUES),
            Support(family="ragged", fields=("requests", *FIELDS), values=VALUES),
        ),
    )
    other_stages = {"prepare": Prepare(), "dv": OnlyDv()}

    def default(self, workload: Attention) -> Config:
        for config in defaults.candidates(workload):
            with suppress(BadInput):
                self.check(workload, PLAIN | config)
                return PLAIN | config
        return PLAIN

    def check(self, workload: Attention, config: Config) -> None:
        constraints.check(_plan(workload, config))
        if (PLAIN | config)["dv_apart"]:
            constraints.check(_dv_plan(workload, config))

    def canonical(self, workload: Attention, config: Config) -> Config:
        plan = _plan(workload, config)
        return config | {"stage_sums": plan.stage_sums}

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        return ("prepare", "dv", MAIN) if (PLAIN | config)["dv_apart"] else ("prepare", MAIN)

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, **others: Any
    ) -> Callable[..., None]:
        from .call import bind_call

        passes = [others["dv"], function] if "dv" in others else [function]
        launch = self.launch(workload, config, sms)
        return bind_call(others["prepare"], passes, _plan(workload, config), workload, launch)


SPEC = Backward()
