"""CUDA C++ with TMA descriptors and clusters, for `fa4opt --kernel examples/cuda`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fa4opt.build.device_code import DeviceCode, Signature, Tile
from fa4opt.build.nvcc import compile_nvcc
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Knob, Value
from fa4opt.spec import KernelInfo, KernelSpec, Launch, Support

THREADS, TILE_COLUMNS = 128, 128
GRID_LIMIT = 65535  # in y and in z


class Scale(KernelSpec):
    info = KernelInfo(
        name="scale",
        archs=("sm_90a",),
        knobs=(
            Knob(name="cluster", values=(1, 2, 4), plain=1, doc="CTAs that share one load."),
            Knob(name="tile_rows", values=(8, 32, 64), plain=8, doc="Rows in a tile."),
        ),
        supports=(Support(family="scaled", fields=("sizes",)),),
    )

    def check(self, workload: Any, config: Config) -> None:
        if workload.sizes[2] % 4:
            raise BadInput("TMA needs rows of whole 16 bytes, so give a multiple of 4 columns")
        if max(self.launch(workload, config, 0).grid[1:]) > GRID_LIMIT:
            raise BadInput(f"a grid holds at most {GRID_LIMIT} tiles down or across the matrix")

    def code_parameters(self, workload: Any, config: Config) -> dict[str, Value]:
        return {name.upper(): value for name, value in config.items()}

    def compile(self, parameters: dict[str, Any], options: str) -> DeviceCode:
        box = parameters["TILE_ROWS"], TILE_COLUMNS
        signature = Signature(
            symbol="scale",
            arguments=("tensor_map", "tensor_map", "pointer", "i32"),
            tiles=(Tile(box=box), Tile(box=(1, *box))),
            threads=THREADS,
            shared_bytes=0,
            cluster=(parameters["CLUSTER"], 1, 1),
        )
        defines = parameters | {"TILE_COLUMNS": TILE_COLUMNS}
        return compile_nvcc(Path(__file__).with_name("scale.cu"), options, signature, defines)

    def launch(self, workload: Any, config: dict[str, Any], sms: int) -> Launch:
        steps = config["cluster"], config["tile_rows"], TILE_COLUMNS
        clusters, down, across = (
            math.ceil(n / step) for n, step in zip(workload.sizes, steps, strict=True)
        )
        grid = clusters * config["cluster"], down, across
        return Launch(grid=grid, block=(THREADS, 1, 1), shared_bytes=0)

    def bind(self, function: Any, workload: Any, config: Config, sms: int) -> Callable[..., None]:
        grid = self.launch(workload, config, sms).grid
        return lambda matrix, factors, out: function(grid, matrix, out, factors, len(factors))


SPEC = Scale()
