"""How fa4opt checks, builds, launches and labels upstream's backward pass on Hopper."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value
from fa4opt.spec import MAIN, KernelInfo, Labels, Launch, StageSpec
from fa4opt.workloads.attention import Attention

from ..lib.hardware import ceil_div, round_up
from ..upstream import package, sm90
from ..upstream.adapter import Adapter
from ..upstream.plan import Plan, problem, supports
from .knobs import FIELDS, KNOBS, REMEDIES

ARCH = "sm_90a"
# What a patch may edit. Upstream's choice of config is read from the installed package.
BORROWED = (
    *("flash_bwd_sm90.py", "flash_bwd_preprocess.py", "flash_bwd_postprocess.py"),
    *("barrier.py", "bwd_accum_tile.py"),
    *(name for name in package.FILES if name != "config.py" and "flash_fwd" not in name),
)


def _own_choice(work: Attention) -> Any:
    """The `BwdConfig` that `flash_attn_func` would use."""
    for size in {work.head_dim, work.head_dim_v} - {*sm90.HEAD_DIMS}:
        raise BadInput(f"upstream's head sizes on {ARCH} are {sm90.HEAD_DIMS_TEXT}, not {size}")
    try:
        return package.policy().select_bwd_config(problem(work, ARCH))
    except ValueError as error:
        raise BadInput(f"upstream refuses {work.key}: {error}") from None


def _plan(work: Attention, config: Config) -> Plan:
    policy, stages = package.policy(), config["q_stages"]
    # These are the two splits that upstream makes itself.
    registers = (256, 224, 24) if config["lone_dq"] else (240, 240, 24)
    chosen = replace(
        _own_choice(work),
        **{field: config[knob] for knob, field in FIELDS.items()},
        num_stages_dO=stages if config["stage_do"] else 1,
        num_stages_PdS=stages if config["stage_ds"] else 1,
        registers=policy.Sm90BwdRegisters(*registers),
    )
    try:
        policy.validate_bwd_config(chosen, problem(work, ARCH))
    except ValueError as error:
        raise BadInput(f"upstream refuses this config for {work.key}: {error}") from None
    return Plan.of(work, chosen, {})


class Stage(StageSpec):
    def __init__(self, name: str) -> None:
        self.name = name

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return _plan(workload, config).for_backward_stage(self.name).parameters()

    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        from ..upstream.entries import compile_entry

        plan = Plan.from_parameters(parameters)
        return compile_entry(self.name, plan, UpstreamBackward.folder, options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        """One CTA for each tile of queries or of keys."""
        chosen, count = _plan(workload, config).config, workload.request_count
        tile, longest, total = chosen.tile_n, workload.max_keys, workload.total_keys
        if self.name in ("prepare", "round_dq"):
            tile, longest, total = chosen.tile_m, workload.max_queries, workload.total_queries
        heads = workload.kv_heads if self.name == "round_dkv" else workload.heads
        grid = ceil_div(longest, tile), heads, count
        if workload.ragged:
            grid = (total + count * (tile - 1)) // tile * heads, 1, 1
        sizes = [
            round_up(n, chosen.hdim_multiple_of) for n in (workload.head_dim, workload.head_dim_v)
        ]
        if self.name == MAIN:
            return Launch(
                grid=(math.prod(grid), 1, 1) if workload.deterministic else grid,
                block=(chosen.num_threads, 1, 1),
                shared_bytes=package.policy().sm90_bwd_smem_bytes(chosen, *sizes),
            )
        return Launch(
            grid=grid,
            block=(128 if self.name == "round_dq" and config["lone_dq"] else 256, 1, 1),
            shared_bytes=0 if self.name == "prepare" else 4 * tile * sizes[0],
        )


class UpstreamBackward(Stage, Adapter):
    arch, folder, files = ARCH, Path(__file__).parent, BORROWED
    other_stages = {name: Stage(name) for name in ("prepare", "round_dq", "round_dkv")}
    info = KernelInfo(
        name="upstream_backward",
        archs=(ARCH,),
        knobs=KNOBS,
        labels=Labels(symbol="FlashAttentionBackwardSm90", roles=("producer", "consumer")),
        remedies=REMEDIES,
        supports=supports("backward", "deterministic", backward=(True,)),
        advice=("remedies.py",),
        fallback=False,  # it needs a package that may not be installed
    )

    def default(self, workload: Attention) -> Config:
        """What `flash_attn_func` chooses."""
        own = _own_choice(workload)
        staged = {"stage_do": own.num_stages_dO > 1, "stage_ds": own.num_stages_PdS > 1}
        return self.info.plain | {knob: getattr(own, FIELDS[knob]) for knob in FIELDS} | staged

    def canonical(self, workload: Attention, config: Config) -> Config:
        if config["q_stages"] == 1:
            return config | {"stage_do": False, "stage_ds": False}
        return config

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        return "prepare", MAIN, "round_dq", *(["round_dkv"] if workload.group > 1 else [])

    def labels(self, parameters: dict[str, Value]) -> Labels:
        """A channel has a barrier for each full slot, and then one for each empty slot."""
        backward = Plan.from_parameters(parameters).config
        q, d_out = 8 * backward.num_stages_Q, 8 * backward.num_stages_dO
        waits = {0: "wait Q", q: "wait Q slot", 2 * q: "wait dO", 2 * q + d_out: "wait dO slot"}
        helpers = ("utils.py", "copy_utils.py", "sm90_utils.py", "pipeline.py", "barrier.py")
        return self.info.labels.but(mbarriers=waits, helpers=helpers)

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, **stages: Any
    ) -> Callable[..., None]:
        from .call import bind_stages

        return bind_stages(workload, _plan(workload, config), function, **stages)

    def hard_cases(self, workload: Any, thorough: bool) -> Sequence[Any]:
        """Upstream compiles in the grouping of heads, the cap, and whether LSE has a gradient.

        It loads whole blocks of packed queries, so it cannot have NaN in the rows that follow them.
        """

        def fitted(case: Any) -> Any:
            heads = case.workload.kv_heads * workload.group
            shape = replace(case.workload, heads=heads, softcap=workload.softcap)
            unfenced = shape.ragged and case.layout == "fenced"
            layout = "dense" if unfenced else case.layout
            return replace(case, workload=shape, d_lse=False, layout=layout, unused="finite")

        return [*map(fitted, workload.hard_cases(thorough))]

    def recipe(self, workload: Attention, config: Config) -> str:
        use = "# Pass this as `config` to flash_attn.cute.interface._flash_attn_bwd."
        return self.write_recipe(workload, _plan(workload, config), [use])


SPEC = UpstreamBackward(MAIN)
