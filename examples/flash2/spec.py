"""FlashAttention-2, built by nvcc from its source distribution, for `--kernel examples/flash2`."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fa4opt.build.device_code import DeviceCode, Signature
from fa4opt.build.nvcc import compile_nvcc
from fa4opt.core.errors import BadInput
from fa4opt.knobs import Config, Knob, Value
from fa4opt.spec import DENSE_FIELDS, Borrowed, KernelInfo, KernelSpec, Launch, Support
from fa4opt.workloads.dense import Shape

from . import package

FLAGS = ("-O3", "-std=c++17", "--expt-relaxed-constexpr", "--use_fast_math")
ELEMENTS = {"bf16": "bfloat16_t", "fp16": "half_t"}
LARGEST_TILE, WARP_ROWS, GRID_LIMIT = 128, 16, 65535
# What FlashAttention-2 chooses on an H100, by head size.
OWN_CHOICE: dict[int, Config] = {
    64: {"tile_m": 128, "tile_n": 128},
    128: {"tile_m": 128, "tile_n": 64},
    256: {"tile_m": 64, "tile_n": 64},
}
KNOBS = (
    Knob(name="tile_m", values=(64, 128), plain=64, doc="Queries in a tile."),
    Knob(name="tile_n", values=(32, 64, 128), plain=64, doc="Keys in a block."),
    Knob(name="warps", values=(4, 8), plain=4, doc="Warps in a CTA."),
    Knob(
        name="q_place",
        values=("shared", "registers", "lent"),
        plain="shared",
        doc="Where Q stays. With `lent` it is in registers, and K and V reuse its shared memory.",
    ),
    Knob(
        name="longest_first",
        values=(False, True),
        plain=False,
        doc="Under a causal mask, start a head's longest tile first. FlashAttention-2 never does.",
    ),
)


class Arguments(ctypes.Structure):
    _fields_ = (
        ("pointers", ctypes.c_void_p * 5),
        ("strides", ctypes.c_int64 * 12),
        ("sizes", ctypes.c_int32 * 8),
        ("scales", ctypes.c_float * 2),
    )


def has_whole_tiles(shape: Shape) -> bool:
    """FlashAttention-2 has a faster binary for such shapes, which checks no bounds."""
    lengths = shape.seqlen_q, shape.seqlen_k
    return shape.head_dim <= 128 and all(length % LARGEST_TILE == 0 for length in lengths)


def shared_bytes(head_dim: int, config: dict[str, Any]) -> int:
    rows = config["tile_m"], 2 * config["tile_n"]
    return (max(rows) if config["q_place"] == "lent" else sum(rows)) * head_dim * 2


class FlashAttention2(KernelSpec):
    info = KernelInfo(
        name="flash2",
        archs=("sm_90a",),
        knobs=KNOBS,
        # Its LSE is +inf for a row with no keys, where the gate asks for -inf.
        supports=(Support(family="dense", fields=tuple(f for f in DENSE_FIELDS if f != "lse")),),
    )

    def borrowed(self) -> Borrowed:
        return Borrowed(home=package.HOME, files=tuple(map(package.header, package.HEADERS)))

    def default(self, workload: Shape) -> Config:
        return self.info.plain | OWN_CHOICE.get(workload.head_dim, {})

    def check(self, workload: Shape, config: dict[str, Any]) -> None:
        if workload.head_dim not in OWN_CHOICE:
            raise BadInput(f"this kernel takes head sizes 64, 128 and 256, not {workload.head_dim}")
        if max(workload.batch, workload.heads) > GRID_LIMIT:
            raise BadInput(f"this kernel takes a batch and heads of at most {GRID_LIMIT}")
        if config["tile_m"] < WARP_ROWS * config["warps"]:
            raise BadInput(f"each warp needs {WARP_ROWS} rows. Try tile_m=128 or warps=4.")

    def canonical(self, workload: Shape, config: Config) -> Config:
        return config if workload.causal else config | {"longest_first": False}

    def code_parameters(self, workload: Shape, config: Config) -> dict[str, Value]:
        fixed = {name: workload.fields()[name] for name in ("dtype", "head_dim", "causal")}
        whole = has_whole_tiles(workload)
        return config | fixed | {"whole_tiles": whole, "flash_attn": package.version()}

    def compile(self, parameters: dict[str, Any], options: str) -> DeviceCode:
        shared = shared_bytes(parameters["head_dim"], parameters)
        names = ("head_dim", "causal", "whole_tiles", "tile_m", "tile_n", "warps", "longest_first")
        defines = {name.upper(): parameters[name] for name in names} | {
            "ELEMENT": ELEMENTS[parameters["dtype"]],
            "Q_IN_REGISTERS": parameters["q_place"] != "shared",
            "Q_LENDS_MEMORY": parameters["q_place"] == "lent",
            "SHARED_BYTES": shared,
        }
        signature = Signature(
            symbol="flash2_attention",
            arguments=("struct",),
            threads=32 * parameters["warps"],
            shared_bytes=shared,
        )
        folders = [f"-I{package.root() / each}" for each in (package.HOME, "csrc/cutlass/include")]
        source = Path(__file__).with_name("attention.cu")
        return compile_nvcc(source, options, signature, defines, [*FLAGS, *folders])

    def launch(self, workload: Shape, config: dict[str, Any], sms: int) -> Launch:
        return Launch(
            grid=(math.ceil(workload.seqlen_q / config["tile_m"]), workload.batch, workload.heads),
            block=(32 * config["warps"], 1, 1),
            shared_bytes=shared_bytes(workload.head_dim, config),
        )

    def bind(self, function: Any, workload: Shape, config: Config, sms: int) -> Callable[..., None]:
        import torch

        grid = self.launch(workload, config, sms).grid
        heads = workload.heads, workload.kv_heads, workload.heads // workload.kv_heads
        lengths = workload.seqlen_q, workload.seqlen_k
        sizes = workload.batch, *heads, *lengths, workload.head_dim, workload.total_queries

        def run(q: Any, k: Any, v: Any, out: Any, lse: None, scale: float) -> None:
            unused_lse = q.new_empty(q.shape[:3], dtype=torch.float32)  # it always writes one
            pointers = tuple(each.data_ptr() for each in (q, k, v, out, unused_lse))
            strides = tuple(stride for each in (q, k, v, out) for stride in each.stride()[:3])
            function(grid, Arguments(pointers, strides, sizes, (scale, scale * math.log2(math.e))))

        return run

    def hard_cases(self, workload: Shape, thorough: bool) -> Sequence[Any]:
        """A binary for whole tiles never serves other lengths, so its cases are rounded up."""
        cases = workload.hard_cases(thorough)
        if not has_whole_tiles(workload):
            return cases
        rounded: dict[Any, Any] = {}
        for case in cases:
            queries, keys = (
                n + -n % LARGEST_TILE for n in (case.workload.seqlen_q, case.workload.seqlen_k)
            )
            shape = replace(case.workload, seqlen_q=queries, seqlen_k=keys)
            named = replace(case, name=f"{case.name}, in whole tiles", workload=shape)
            rounded.setdefault(replace(named, name=""), named)
        return list(rounded.values())


SPEC = FlashAttention2()
