"""Compiles a CUDA Tile kernel ahead of time, with no GPU, for a spec's `compile`."""

import io
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from fa4opt.build.device_code import DeviceCode, Signature, arch_in
from fa4opt.core.backends import TILE
from fa4opt.core.errors import RunFailed

_SCALARS = {"int32": "i32", "int64": "i64", "uint32": "u32", "uint64": "u64"}
_SCALARS |= {"float32": "fp32", "float64": "fp64"}


def require_tile() -> None:
    if not TILE.version():
        raise RunFailed("this kernel needs CUDA Tile. Run pip install 'cuda-tile[tileiras]'.")


def compile_tile(
    kernel: Any, options: str, symbol: str, parameters: Sequence[Any], **hints: Any
) -> DeviceCode:
    """Compile a `ct.kernel` for the architecture in the `options` that a spec is given.

    Each of `parameters` is an `ArrayConstraint`, a `ScalarConstraint` or a constant. `hints` are
    those of `ct.kernel`, such as `occupancy`. The loaded function takes the grid, `*array(tensor)`
    for each array, and each scalar.
    """
    compilation = import_module("cuda.tile.compilation")
    convention = compilation.CallingConvention.cutile_python_v1()
    described = compilation.KernelSignature(parameters, convention, symbol)
    passed = [kind for each in described.parameters for kind in _arguments(each, compilation)]
    cubin = io.BytesIO()
    compilation.export_kernel(
        kernel.replace_hints(**hints),
        [described],
        cubin,
        gpu_code=arch_in(options).removesuffix("a"),
        output_format="cubin",
    )
    # The driver takes the threads and the shared memory from the cubin of a tile kernel.
    signature = {"symbol": symbol, "arguments": passed, "threads": 1, "shared_bytes": 0}
    return DeviceCode(cubin.getvalue(), Signature.model_validate(signature))


def array(tensor: Any) -> tuple[Any, ...]:
    """The arguments that stand for one array."""
    return tensor, *tensor.shape, *tensor.stride()


def _arguments(parameter: Any, compilation: Any) -> list[str]:
    if isinstance(parameter, compilation.ConstantConstraint):
        return []
    if isinstance(parameter, compilation.ArrayConstraint):
        return ["pointer", *[_SCALARS[parameter.index_dtype.name]] * (2 * parameter.ndim)]
    if isinstance(parameter, compilation.ScalarConstraint) and parameter.dtype.name in _SCALARS:
        return [_SCALARS[parameter.dtype.name]]
    raise ValueError(
        f"fa4opt passes a tile kernel arrays, constants and scalars of {', '.join(_SCALARS)}; "
        f"it cannot pass {parameter}"
    )
