"""A Triton kernel for `fa4opt --kernel examples/triton`; see docs/guides/own-kernel.md."""

import math
from collections.abc import Callable
from typing import Any

from fa4opt.build.toolchain import installed_version
from fa4opt.build.triton import compile_triton
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.knobs import Config, Knob, Value
from fa4opt.spec import KernelInfo, KernelSpec, Labels, Launch
from fa4opt.workloads.dense import Shape

SHARED_KIB = 227
OPERANDS = ("q", "k", "v", "out")
STRIDES = [f"{name}_{axis}" for name in OPERANDS for axis in ("batch", "row", "head")]


class TritonAttention(KernelSpec):
    info = KernelInfo(
        name="triton",
        archs=("sm_90a",),
        knobs=(
            Knob(name="tile_m", values=(64, 128), plain=64, doc="Queries in a tile."),
            Knob(name="tile_n", values=(32, 64, 128), plain=64, doc="Keys in a block."),
            Knob(name="warps", values=(4, 8), plain=4, doc="Warps in a CTA."),
            Knob(
                name="kv_stages", values=(1, 2, 3, 4), plain=2, doc="Blocks of K and V in flight."
            ),
        ),
        labels=Labels(symbol="triton_attention", products={"PV": "tnspB", "QK": ""}),
    )

    def check(self, workload: Shape, config: dict[str, Any]) -> None:
        if workload.head_dim not in (64, 128, 256):
            raise BadInput(f"this kernel takes head sizes 64, 128 and 256, not {workload.head_dim}")
        rows = config["tile_m"] + 2 * config["kv_stages"] * config["tile_n"]
        if (needed := rows * workload.head_dim * 2 // 1024) > SHARED_KIB:
            raise BadInput(
                f"Q, K and V need {needed} KiB of shared memory; sm_90a has {SHARED_KIB}. "
                "Lower kv_stages or tile_n."
            )

    def code_parameters(self, workload: Shape, config: Config) -> dict[str, Value]:
        if not (version := installed_version("triton")):
            raise RunFailed("this kernel needs Triton. Run pip install triton.")
        fixed = {name: workload.fields()[name] for name in ("dtype", "head_dim", "causal", "lse")}
        return config | fixed | {"triton": version}

    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        from .kernel import triton_attention

        return compile_triton(
            triton_attention,
            options,
            types=dict.fromkeys(OPERANDS, f"*{parameters['dtype']}")
            | dict.fromkeys([*STRIDES, "lse_batch", "lse_head"], "i64")
            | dict.fromkeys(["seqlen_q", "seqlen_k", "heads", "group"], "i32")
            | {"lse": "*fp32", "scale_log2": "fp32"},
            constants=self.constants(parameters),
            multiples=dict.fromkeys(OPERANDS, 16) | dict.fromkeys(STRIDES, 8),
            num_warps=parameters["warps"],
            num_stages=parameters["kv_stages"],
        )

    def constants(self, parameters: dict[str, Value]) -> dict[str, Value]:
        names = ("head_dim", "causal", "lse", "tile_m", "tile_n")
        return {name.upper(): parameters[name] for name in names}

    def launch(self, workload: Shape, config: dict[str, Any], sms: int) -> Launch:
        tiles = workload.batch * workload.heads * math.ceil(workload.seqlen_q / config["tile_m"])
        # Triton decides the shared memory, so it is part of the build.
        return Launch(grid=(tiles, 1, 1), block=(32 * config["warps"], 1, 1), shared_bytes=0)

    def bind(self, function: Any, workload: Shape, config: Config, sms: int) -> Callable[..., None]:
        grid, group = self.launch(workload, config, sms).grid, workload.heads // workload.kv_heads
        sizes = workload.seqlen_q, workload.seqlen_k, workload.heads, group

        def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float) -> None:
            strides = [stride for each in (q, k, v, out) for stride in each.stride()[:3]]
            strides += (0, 0) if lse is None else lse.stride()[:2]
            function(grid, q, k, v, out, lse, *strides, *sizes, scale * math.log2(math.e))

        return run


SPEC = TritonAttention()
