"""A CUDA Tile kernel for `fa4opt --kernel examples/tile`; see docs/guides/own-kernel.md."""

import math
from collections.abc import Callable
from typing import Any

from fa4opt.build.device_code import DeviceCode
from fa4opt.build.tile import array, compile_tile, require_tile
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Knob, Value
from fa4opt.spec import DENSE_FIELDS, KernelInfo, KernelSpec, Labels, Launch, Support
from fa4opt.workloads.dense import Shape

SYMBOL, GRID_LIMIT = "tile_attention", 65535


class TileAttention(KernelSpec):
    info = KernelInfo(
        name="tile",
        archs=("sm_90a",),
        knobs=(
            Knob(name="tile_m", values=(64, 128), plain=64, doc="Queries in a tile."),
            Knob(name="tile_n", values=(64, 128), plain=64, doc="Keys in a block."),
            Knob(name="occupancy", values=(1, 2), plain=1, doc="Blocks that should fit on an SM."),
            Knob(name="index_bits", values=(32, 64), plain=64, doc="Only 32 allows TMA."),
        ),
        labels=Labels(symbol=SYMBOL, products={"PV": "tnspB", "QK": ""}),
        supports=(Support(family="dense", fields=tuple(f for f in DENSE_FIELDS if f != "lse")),),
    )

    def check(self, workload: Shape, config: Config) -> None:
        if workload.head_dim not in (64, 128):
            raise BadInput(f"this kernel takes head sizes 64 and 128, not {workload.head_dim}")
        if max(workload.batch, workload.heads) > GRID_LIMIT:
            raise BadInput(f"this kernel takes a batch and heads of at most {GRID_LIMIT}")

    def code_parameters(self, workload: Shape, config: Config) -> dict[str, Value]:
        return config | {name: workload.fields()[name] for name in ("dtype", "head_dim", "causal")}

    def compile(self, parameters: dict[str, Any], options: str) -> DeviceCode:
        require_tile()
        import cuda.tile as ct
        from cuda.tile.compilation import ArrayConstraint, ScalarConstraint

        from .kernel import tile_attention

        tensor = ArrayConstraint(
            {"bf16": ct.bfloat16, "fp16": ct.float16}[parameters["dtype"]],
            ndim=4,
            index_dtype={32: ct.int32, 64: ct.int64}[parameters["index_bits"]],
            stride_lower_bound_incl=0,
            alias_groups=(),
            may_alias_internally=False,
            stride_constant=(None, None, None, 1),
            stride_divisible_by=(8, 8, 8, 1),
            shape_divisible_by=(1, 1, 1, parameters["head_dim"]),
            base_addr_divisible_by=16,
        )
        constants = [parameters[name] for name in ("head_dim", "causal", "tile_m", "tile_n")]
        given = [*[tensor] * 4, ScalarConstraint(ct.float32), *constants]
        return compile_tile(
            tile_attention, options, SYMBOL, given, occupancy=parameters["occupancy"]
        )

    def launch(self, workload: Shape, config: dict[str, Any], sms: int) -> Launch:
        grid = math.ceil(workload.seqlen_q / config["tile_m"]), workload.heads, workload.batch
        return Launch(grid=grid, block=(1, 1, 1), shared_bytes=0)  # the compiler chooses these two

    def bind(self, function: Any, workload: Shape, config: Config, sms: int) -> Callable[..., None]:
        tiles, heads, _ = self.launch(workload, config, sms).grid

        def launch(tensors: list[Any], scale: float) -> None:
            arrays = (part for tensor in tensors for part in array(tensor))
            function((tiles, heads, len(tensors[0])), *arrays, scale * math.log2(math.e))

        def run(q: Any, k: Any, v: Any, out: Any, lse: None, scale: float) -> None:
            tensors = [q, k, v, out]
            if max(len(each) * each.stride(0) for each in tensors) < 2 ** (
                config["index_bits"] - 1
            ):
                return launch(tensors, scale)
            for batch in range(workload.batch):  # an offset would not fit an index
                launch([each[batch].unsqueeze(0) for each in tensors], scale)

        return run


SPEC = TileAttention()
