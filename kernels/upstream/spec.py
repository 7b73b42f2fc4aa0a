"""How fa4opt checks, builds, launches and labels upstream's forward kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fa4opt.core.cards import ARCHS
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value
from fa4opt.spec import KernelInfo, KernelSpec, Labels, Launch
from fa4opt.workloads.attention import Attention

from ..lib.hardware import ceil_div
from . import package, sm90, sm100
from .adapter import Adapter
from .edits import edited_files
from .plan import TENSOR_MAP_WORDS, Plan, problem

LARGEST_BLOCK = 192  # keys


class Upstream(Adapter):
    folder, files = Path(__file__).parent, package.FILES

    def __init__(self, arch: str) -> None:
        self.arch, self.family = arch, sm90 if arch == "sm_90a" else sm100
        self.info = KernelInfo(
            name="upstream",
            archs=tuple(ARCHS),
            knobs=self.family.KNOBS,
            labels=self.family.LABELS,
            remedies=self.family.REMEDIES,
            caveat=self.family.CAVEAT,
            supports=self.family.SUPPORTS,
            backward="upstream_backward",
            advice=("remedies.py",),
            fallback=False,  # it needs a package that may not be installed
        )

    def for_arch(self, arch: str) -> KernelSpec:
        return _SPECS[arch]

    def default(self, workload: Attention) -> Config:
        """What `flash_attn_func` chooses."""
        forward = self._own_choice(workload.as_run(), None)
        order = "lpt_global" if forward.lpt_global else "lpt"
        own = self.family.knobs_of(forward) | {"tile_order": order, "pack_gqa": forward.pack_gqa}
        if workload.causal and forward.is_static_persistent:
            own["persistence"] = "off"  # the kernel ignores the flag under a causal mask
        return self.canonical(workload, self.info.plain | own)

    def check(self, workload: Attention, config: Config) -> None:
        edited_files(self._plan(workload, config))
        super().check(workload, config)

    def canonical(self, workload: Attention, config: Config) -> Config:
        by_head = config.get("two_cta") and config.get("persistence") == "dynamic"
        ragged = workload.as_run().ragged
        if ragged and config["tile_order"] == "lpt_global":  # its ragged scheduler has only "lpt"
            config = config | {"tile_order": "lpt"}
        ordered = workload.causal and (ragged or not workload.window)
        idle = {
            "tile_order": not ordered,
            "l2_group_mb": not ordered or config["tile_order"] != "lpt" or by_head,
            "pack_gqa": workload.heads == workload.kv_heads,
        }
        return config | {name: self.info.plain[name] for name in idle if idle[name]}

    def code_parameters(self, workload: Attention, config: Config) -> dict[str, Value]:
        return self._plan(workload, config).parameters()

    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        from .entries import compile_entry

        return compile_entry("forward", Plan.from_parameters(parameters), self.folder, options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return self.family.labels(Plan.from_parameters(parameters).config)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self._plan(workload, config)
        forward = plan.config
        packed, pair = plan.group if forward.pack_gqa else 1, 1 + forward.use_2cta_instrs
        rows = forward.tile_m * forward.q_stage * pair
        blocks = pair * ceil_div(workload.max_queries * packed, rows)
        heads, requests = workload.heads // packed, workload.request_count
        grid = blocks, heads, requests
        if plan.ragged:
            grid = (workload.total_queries * packed + requests * (rows - 1)) // rows * heads, 1, 1
        elif forward.is_static_persistent:
            grid = min(blocks * heads * requests, sms // pair * pair), 1, 1
        elif plan.causal and not forward.use_clc_scheduler:
            grid = blocks * heads * requests, 1, 1
        return Launch(
            grid=grid,
            block=(self.family.threads(forward), 1, 1),
            shared_bytes=self.family.shared_bytes(forward, problem(workload, self.arch)),
        )

    def bind(
        self, function: Any, workload: Attention, config: Config, sms: int
    ) -> Callable[..., None]:
        left = workload.window - 1

        def plain(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> None:
            function(q, k, v, out, lse, scale, sms)

        def windowed(*arguments: Any) -> None:
            function(*arguments, left, *[None] * 6)

        def ragged(*arguments: Any) -> None:
            q, (query_starts, key_starts, *tables) = arguments[0], arguments[6:]
            maps = None
            if key_starts is not None:
                # Each request may leave a tile partly empty, whether or not heads are packed.
                ctas = (len(q) // int(config["tile_m"]) + len(query_starts)) * workload.heads
                maps = q.new_empty((ctas, TENSOR_MAP_WORDS), dtype=torch.int64)
            function(*arguments[:6], left, query_starts, key_starts, *tables, maps)

        if workload.as_run().ragged:
            import torch

            return ragged
        return windowed if workload.window else plain

    def hard_cases(self, workload: Any, thorough: bool) -> Sequence[Any]:
        """Upstream compiles in the grouping of heads and the cap, so cases take the target's.

        Under a window it reads whole blocks of keys, so the pages of that block must not be freed.
        """

        def fitted(case: Any) -> Any:
            shape = case.workload
            kv_heads = max(shape.kv_heads, ceil_div(shape.heads, workload.group))
            heads = kv_heads * workload.group
            shape = replace(shape, heads=heads, kv_heads=kv_heads, softcap=workload.softcap)
            kept = {"kept_keys": LARGEST_BLOCK} if shape.window and shape.page_size else {}
            return replace(case, workload=shape, **kept)

        return [*map(fitted, workload.hard_cases(thorough))]

    def recipe(self, workload: Attention, config: Config) -> str:
        plan = self._plan(workload, config)
        function = "flash_attn_varlen_func" if plan.ragged else "flash_attn_func"
        keywords = ", ".join([*plan.keywords(workload.window), "config=config"])
        use = [
            f"from flash_attn.cute import {function}",
            f"out, lse = {function}(q, k, v, {keywords})",
        ]
        return self.write_recipe(workload, plan, use)

    def _own_choice(self, shape: Attention, pack_gqa: bool | None) -> Any:
        for size in (shape.head_dim, shape.head_dim_v):
            if size not in self.family.HEAD_DIMS:
                raise BadInput(
                    f"the upstream kernel's head sizes on {self.arch} are "
                    f"{self.family.HEAD_DIMS_TEXT}, not {size}"
                )
        return package.policy().select_fwd_config(problem(shape, self.arch, pack_gqa))

    def _plan(self, shape: Attention, config: Config) -> Plan:
        if foreign := sorted(config.keys() - self.info.plain.keys()):
            raise BadInput(f"the upstream kernel has no knob {foreign[0]} on {self.arch}")
        shape = shape.as_run()
        knobs: dict[str, Any] = self.canonical(shape, self.info.plain | config)
        base = self._own_choice(shape, knobs["pack_gqa"])
        try:
            forward = self.family.resolve(base, problem(shape, self.arch, base.pack_gqa), knobs)
        except BadInput:
            raise
        except ValueError as error:
            raise BadInput(f"upstream refuses this config for {shape.key}: {error}") from None
        return Plan.of(shape, forward, knobs)


_SPECS = {arch: Upstream(arch) for arch in ARCHS}
SPEC = _SPECS["sm_90a"]
