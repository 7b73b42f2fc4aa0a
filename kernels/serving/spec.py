"""How fa4opt checks, builds, launches and labels this kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value, plain_config
from fa4opt.spec import DENSE_FIELDS, KernelInfo, KernelSpec, Labels, Launch, Support
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

from . import constraints, defaults
from .knobs import KNOBS, LIKELY
from .plan import BARRIERS, DECODE_QUERIES, EMPTY_ROW, SHORT_BOX_ROWS, Plan
from .remedies import REMEDIES

PLAIN = plain_config(KNOBS)
LEAST_BOX_ROWS = 8  # the swizzle's period
FEATURES = ("head_dim_v", "window", "softcap", "sinks", "page_size", "batch_invariant")

LABELS = Labels(
    symbol="attention_serving",
    roles=("producer", "consumer"),
    warps={0: "scheduler", 1: "Q loader", 2: "K loader", 3: "V loader"},
    mbarriers={offset: f"wait {name}" for name, offset in BARRIERS.items()}
    | {offset + EMPTY_ROW: f"wait {name} slot" for name, offset in BARRIERS.items()},
    named_barrier="wait turn",
    barrier_sizes={128: "wait warpgroup"},
    tile_wait="wait Q",
    tile_offset=None,
    products={"PV": "tnspB", "QK": ""},
    helpers=("ptx.py", "instructions.py", "tma.py"),
)


def plan_fields(kind: type[Plan], workload: Attention, config: Config) -> dict[str, Any]:
    """The fields of a plan, from a config that has every knob."""
    given: dict[str, Any] = dict(config)
    longest_box = SHORT_BOX_ROWS if given["short_boxes"] else 0
    box_rows = math.gcd(workload.page_size, given["tile_n"], longest_box)
    given |= {
        "group": max(1, workload.group),
        "paged": workload.page_size > 0,
        "box_rows": box_rows if box_rows >= LEAST_BOX_ROWS else 0,
        "prefill": workload.max_queries > DECODE_QUERIES,
        "windowed": workload.window > 0,
        "capped": workload.softcap > 0,
        "pingpong": given["pingpong"] and given["tile_m"] > 64,
    }
    names = (field.name for field in fields(kind))
    return {name: given[name] if name in given else getattr(workload, name) for name in names}


class Serving(KernelSpec):
    info = KernelInfo(
        name="serving",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=LABELS,
        remedies=REMEDIES,
        likely=LIKELY,
        siblings=("hopper",),
        supports=(
            Support(family="ragged", fields=("requests", *DENSE_FIELDS, *FEATURES)),
            Support(family="dense", fields=(*DENSE_FIELDS, *FEATURES)),
        ),
    )

    def plan(self, workload: Attention, config: Config) -> Plan:
        return Plan(**plan_fields(Plan, workload, PLAIN | config | {"q_in_registers": False}))

    def candidates(self, workload: Attention) -> Iterator[Config]:
        return defaults.candidates(workload)

    def default(self, workload: Attention) -> Config:
        plain = self.info.plain
        for config in self.candidates(workload):
            with suppress(BadInput):
                self.check(workload, plain | config)
                return self.canonical(workload, plain | config)
        return plain

    def transfers(self, tuned_for: Attention, workload: Attention) -> bool:
        return defaults.kind_of(tuned_for) == defaults.kind_of(workload)

    def is_default_for(self, workload: Attention) -> bool:
        return workload.max_queries <= DECODE_QUERIES

    def check(self, workload: Attention, config: Config) -> None:
        constraints.check(self.plan(workload, config))

    def canonical(self, workload: Attention, config: Config) -> Config:
        plan = self.plan(workload, config)
        idle = {
            "pingpong": plan.consumers == 1,
            "exp_emu_degree": not plan.exp_emu_ratio,
            "lazy_max": not plan.overlap,
            "adaptive_max": not plan.lazy,
            "early_exps": not plan.lazy,
            "pv_wait": not plan.overlap or plan.lazy,
            "evict_first": not plan.box_rows,
        } | dict.fromkeys(
            ("share_keys", "share_cost", "share_sms", "l2_group_mb"), not plan.prefill
        )
        return config | {name: PLAIN[name] for name, is_idle in idle.items() if is_idle}

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return asdict(self.plan(workload, config))

    def compile(self, parameters: dict[str, Any], options: str) -> Any:
        from .kernel import compile_serving

        return compile_serving(Plan(**parameters), options)

    def code_shift(self, parameters: dict[str, Value]) -> int:
        return int(parameters["code_shift"])

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan, given = self.plan(workload, config), PLAIN | config
        return Launch(
            grid=(sms, 1, 1),
            block=(plan.threads, 1, 1),
            shared_bytes=plan.shared_bytes,
            arguments={
                "team": math.gcd(int(given["head_team"]), workload.kv_heads) if sms >= 8 else 1,
                "share_keys": int(given["share_keys"]),
                "share_ctas": sms * int(given["share_sms"]) // 100,
                "share_percent": int(given["share_cost"]),
                "l2_bytes": int(given["l2_group_mb"]) * 2**20,
            },
        )

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        run = self.bind_ragged(function, workload, config, sms)
        if isinstance(workload, Batch):
            return run

        from fa4opt.runtime.packing import dense_launch

        return dense_launch(run)

    def bind_ragged(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        from .call import bind_call

        launch = self.launch(workload, config, sms)
        return bind_call(function, self.plan(workload, config), workload, launch)

    def hard_cases(self, workload: Attention, thorough: bool) -> Sequence[Any]:
        return workload.as_batch().hard_cases(thorough)


SPEC = Serving()
