"""How fa4opt checks, builds, launches and labels upstream's forward kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Value
from fa4opt.spec import Borrowed, KernelInfo, KernelSpec, Labels, Launch
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.dense import Shape
from fa4opt.workloads.ragged import Batch

from . import package, sm90, sm100
from .edits import edited_files
from .knobs import OWN_THRESHOLD
from .plan import CAPABILITY, NOMINAL_SMS, TENSOR_MAP_WORDS, Plan, ceil_div, problem
from .recipe import write_recipe

GRID_LIMITS = (2**31 - 1, 65535, 65535)
LARGEST_BLOCK = 192  # keys


def _as_run(workload: Attention) -> Attention:
    runs_as_batch = isinstance(workload, Shape) and workload.runs_as_batch
    return workload.as_batch() if runs_as_batch else workload


class Upstream(KernelSpec):
    def __init__(self, arch: str) -> None:
        self.arch, self.family = arch, sm90 if arch == "sm_90a" else sm100
        self.info = KernelInfo(
            name="upstream",
            archs=tuple(CAPABILITY),
            knobs=self.family.KNOBS,
            labels=self.family.LABELS,
            remedies=self.family.REMEDIES,
            caveat=self.family.CAVEAT,
            supports=self.family.SUPPORTS,
            backward="upstream_backward",
            fallback=False,  # it needs a package that may not be installed
        )

    def for_arch(self, arch: str) -> KernelSpec:
        return _SPECS[arch]

    def borrowed(self) -> Borrowed:
        return Borrowed(home=package.HOME, files=tuple(map(package.source, package.FILES)))

    def default(self, workload: Attention) -> Config:
        """What `flash_attn_func` chooses."""
        forward = self._own_choice(_as_run(workload), None)
        order = "lpt_global" if forward.lpt_global else "lpt"
        own = self.family.knobs_of(forward) | {"tile_order": order, "pack_gqa": forward.pack_gqa}
        if workload.causal and forward.is_static_persistent:
            own["persistence"] = "off"  # the kernel ignores the flag under a causal mask
        return self.canonical(workload, self.info.plain | own)

    def check(self, workload: Attention, config: Config) -> None:
        edited_files(self._plan(workload, config))
        grid = self.launch(workload, config, NOMINAL_SMS[self.arch]).grid
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise BadInput(f"{workload.key} needs a grid of {grid}; CUDA allows {GRID_LIMITS}")

    def canonical(self, workload: Attention, config: Config) -> Config:
        by_head = config.get("two_cta") and config.get("persistence") == "dynamic"
        ragged = isinstance(_as_run(workload), Batch)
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
        from .forward import compile_forward

        return compile_forward(Plan.from_parameters(parameters), options)

    def labels(self, parameters: dict[str, Value]) -> Labels:
        return self.family.labels(Plan.from_parameters(parameters).forward)

    def launch(self, workload: Attention, config: Config, sms: int) -> Launch:
        plan = self._plan(workload, config)
        forward = plan.forward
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

        if isinstance(_as_run(workload), Batch):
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
        return write_recipe(
            self._plan(workload, config), workload.window, f"{workload.key} on {self.arch}"
        )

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
        shape = _as_run(shape)
        knobs: dict[str, Any] = self.canonical(shape, self.info.plain | config)
        base = self._own_choice(shape, knobs["pack_gqa"])
        try:
            forward = self.family.resolve(base, problem(shape, self.arch, base.pack_gqa), knobs)
        except BadInput:
            raise
        except ValueError as error:
            raise BadInput(f"upstream refuses this config for {shape.key}: {error}") from None
        return Plan(
            forward=forward,
            dtype=shape.dtype,
            head_dim=shape.head_dim,
            group=shape.heads // shape.kv_heads,
            causal=shape.causal and not shape.window,
            lse=shape.lse,
            tile_order=knobs["tile_order"],
            l2_group_mb=knobs["l2_group_mb"],
            rescale_threshold=knobs.get("rescale_threshold", OWN_THRESHOLD),
            head_dim_v=shape.head_dim_v if shape.head_dim_v != shape.head_dim else 0,
            local=bool(shape.window),
            softcap=float(shape.softcap),
            sinks=shape.sinks,
            ragged=isinstance(shape, Batch),
            paged=bool(shape.page_size),
            whole_pages=shape.page_size == forward.tile_n,
        )


_SPECS = {arch: Upstream(arch) for arch in CAPABILITY}
SPEC = _SPECS["sm_90a"]
