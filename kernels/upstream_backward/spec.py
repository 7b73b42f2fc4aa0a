"""How fa4opt checks, builds, launches and labels upstream's backward pass on Hopper."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.judge.patches.unified import write_diff
from fa4opt.knobs import Config, Value
from fa4opt.spec import (
    DENSE_FIELDS,
    MAIN,
    Borrowed,
    KernelInfo,
    KernelSpec,
    Labels,
    Launch,
    StageSpec,
    Support,
)
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.ragged import Batch

from ..upstream import package
from ..upstream.plan import ceil_div
from ..upstream.spec import GRID_LIMITS
from .knobs import KNOBS, REMEDIES
from .plan import Plan, knobs_of, own_choice

# What a patch may edit. Upstream's choice of config is read from the installed package.
BORROWED = (
    *("flash_bwd_sm90.py", "flash_bwd_preprocess.py", "flash_bwd_postprocess.py"),
    *("barrier.py", "bwd_accum_tile.py"),
    *(name for name in package.FILES if name != "config.py" and "flash_fwd" not in name),
)
_FIELDS = (*DENSE_FIELDS, "head_dim_v", "window", "softcap", "sinks", "backward", "deterministic")
_VALUES: dict[str, tuple[Value, ...]] = {"dtype": ("bf16", "fp16"), "backward": (True,)}
# The fields that only the main stage's code depends on, each at some fixed value.
_OF_MAIN_ONLY: dict[str, Any] = {"group": 1, "softcap": 0.0}
_OF_MAIN_ONLY |= dict.fromkeys(("causal", "local", "deterministic"), False)


def _grid(work: Attention, plan: Plan, of_queries: bool, heads: int) -> tuple[int, int, int]:
    """One CTA for each tile of queries or of keys."""
    tile = plan.backward.tile_m if of_queries else plan.backward.tile_n
    if plan.packed:
        rows = work.total_queries if of_queries else work.total_keys
        return (rows + work.request_count * (tile - 1)) // tile * heads, 1, 1
    rows = work.max_queries if of_queries else work.max_keys
    return ceil_div(rows, tile), heads, work.request_count


def _compile(name: str, parameters: dict[str, Value], options: str) -> Any:
    from .stages import compile_stage

    return compile_stage(name, Plan.from_parameters(parameters), BORROWED, options)


class SideStage(StageSpec):
    def __init__(self, name: str) -> None:
        self.name = name

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return replace(Plan.of(workload, config), **_OF_MAIN_ONLY).parameters()

    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        return _compile(self.name, parameters, options)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan, of_queries = Plan.of(workload, config), self.name != "round_dkv"
        tile = plan.backward.tile_m if of_queries else plan.backward.tile_n
        return Launch(
            grid=_grid(
                workload, plan, of_queries, workload.heads if of_queries else workload.kv_heads
            ),
            block=(128 if self.name == "round_dq" and config["lone_dq"] else 256, 1, 1),
            shared_bytes=0 if self.name == "prepare" else 4 * tile * plan.padded(plan.head_dim),
        )


class UpstreamBackward(KernelSpec):
    info = KernelInfo(
        name="upstream_backward",
        archs=("sm_90a",),
        knobs=KNOBS,
        labels=Labels(symbol="FlashAttentionBackwardSm90", roles=("producer", "consumer")),
        remedies=REMEDIES,
        supports=(
            Support(family="dense", fields=_FIELDS, values=_VALUES),
            Support(family="ragged", fields=("requests", *_FIELDS), values=_VALUES),
        ),
        siblings=("upstream",),
        fallback=False,  # it needs a package that may not be installed
    )

    def __init__(self) -> None:
        self.other_stages = {name: SideStage(name) for name in ("prepare", "round_dq", "round_dkv")}

    def borrowed(self) -> Borrowed:
        folder = package.installed()[1]
        return Borrowed(home=package.HOME, files=tuple(_own_or(folder, name) for name in BORROWED))

    def default(self, workload: Attention) -> Config:
        """What `flash_attn_func` chooses."""
        return self.info.plain | knobs_of(own_choice(workload))

    def check(self, workload: Attention, config: Config) -> None:
        grid = self.launch(workload, config, 0).grid
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise BadInput(f"{workload.key} needs a grid of {grid}; CUDA allows {GRID_LIMITS}")

    def canonical(self, workload: Attention, config: Config) -> Config:
        if config["q_stages"] == 1:
            return config | {"stage_do": False, "stage_ds": False}
        return config

    def stages(self, workload: Attention, config: Config) -> tuple[str, ...]:
        return "prepare", MAIN, "round_dq", *(["round_dkv"] if workload.group > 1 else [])

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return replace(Plan.of(workload, config), sinks=False, d_lse=False).parameters()

    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        return _compile(MAIN, parameters, options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        """A channel has a barrier for each full slot, and then one for each empty slot."""
        backward = Plan.from_parameters(parameters).backward
        q, d_out = 8 * backward.num_stages_Q, 8 * backward.num_stages_dO
        waits = {0: "wait Q", q: "wait Q slot", 2 * q: "wait dO", 2 * q + d_out: "wait dO slot"}
        helpers = ("utils.py", "copy_utils.py", "sm90_utils.py", "pipeline.py", "barrier.py")
        return self.info.labels.but(mbarriers=waits, helpers=helpers)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = Plan.of(workload, config)
        grid = _grid(workload, plan, False, workload.heads)
        sizes = map(plan.padded, (plan.head_dim, plan.head_dim_v))
        return Launch(
            grid=(grid[0] * grid[1] * grid[2], 1, 1) if plan.deterministic else grid,
            block=(plan.backward.num_threads, 1, 1),
            shared_bytes=package.policy().sm90_bwd_smem_bytes(plan.backward, *sizes),
        )

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int, **stages: Any
    ) -> Callable[..., None]:
        from .call import bind_stages

        return bind_stages(workload, Plan.of(workload, config), function, **stages)

    def hard_cases(self, workload: Any, thorough: bool) -> Sequence[Any]:
        """Upstream compiles in the grouping of heads, the cap, and whether LSE has a gradient.

        It loads whole blocks of packed queries, so it cannot have NaN in the rows that follow them.
        """

        def fitted(case: Any) -> Any:
            heads = case.workload.kv_heads * workload.group
            shape = replace(case.workload, heads=heads, softcap=workload.softcap)
            unfenced = isinstance(shape, Batch) and case.layout == "fenced"
            layout = "dense" if unfenced else case.layout
            return replace(case, workload=shape, d_lse=False, layout=layout, unused="finite")

        return [*map(fitted, workload.hard_cases(thorough))]

    def recipe(self, workload: Attention, config: Config) -> str:
        backward = Plan.of(workload, config).backward
        settings = [
            f"    {each.name}={getattr(backward, each.name)!r}," for each in fields(backward)
        ]
        lines = [
            f"# {workload.key}, with {package.DISTRIBUTION} {package.installed()[0]}",
            "from flash_attn.cute.config import BwdConfig, Sm90BwdRegisters",
            "",
            "# Pass this as `config` to flash_attn.cute.interface._flash_attn_bwd.",
            *("config = BwdConfig(", *settings, ")"),
        ]
        folder = package.installed()[1]
        before = {name: (folder / name).read_text() for name in BORROWED}
        after = {name: _own_or(folder, name).read_text() for name in BORROWED}
        if diff := write_diff(before, after, package.HOME):
            lines += ["", "# It also needs this patch: run `patch -p1` beside your flash_attn/."]
        return "\n".join(lines) + "\n" + diff


def _own_or(installed: Path, name: str) -> Path:
    """A patched copy of this kernel has upstream's files beside this one."""
    own = Path(__file__).with_name(name)
    return own if own.exists() else installed / name


SPEC = UpstreamBackward()
