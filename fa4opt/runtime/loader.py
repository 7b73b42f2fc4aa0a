"""Loads a built library. This needs the DSL's runtime file and tvm_ffi, but no compiler."""

import ctypes
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from cuda.bindings import driver

from fa4opt.build.artifact import CUBIN, ENTRY_POINT, FUNCTION, SIGNATURE, Artifact
from fa4opt.build.device_code import Signature, Tile
from fa4opt.build.toolchain import runtime_library
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime.bundle import active_bundle
from fa4opt.runtime.tensor_maps import as_parameter, encoding_arguments
from fa4opt.spec import load_spec
from fa4opt.workloads import Workload

_serial = count()
_in_use: list[Any] = []  # the driver reads a cubin long after it is handed over
_C_TYPES: dict[str, Any] = {
    "pointer": ctypes.c_void_p,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


def load_function(library: Path, cubin: Path | None = None) -> Any:
    """Load a private copy, which has its own device code: `cubin`, if that is given."""
    if library.name == FUNCTION:
        return None  # its spec holds all that runs
    if library.name == SIGNATURE:
        return BareKernel(Signature.read(library), (cubin or library.with_name(CUBIN)).read_bytes())
    _load_runtime()
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        private = str(shutil.copyfile(library, Path(folder, f"kernel-{next(_serial)}.so")))
        handle = ctypes.CDLL(private)
        if cubin:
            image = ctypes.create_string_buffer(cubin.read_bytes())
            handle.fa4opt_set_cubin(image)
            _in_use.append(image)
        module = tvm_ffi.load_module(private)
    _in_use.append(module)
    return module[ENTRY_POINT]


def bind_artifact(
    kernel: Kernel, artifact: Artifact, workload: Workload, config: Config, sms: int
) -> Callable[..., None]:
    """A function that makes the whole call. Each stage's library is loaded once in a process."""
    others = {name: _shared_function(each.library) for name, each in artifact.others.items()}
    main = _shared_function(artifact.library)
    return load_spec(kernel.folder).bind(main, workload, config, sms, **others)


@cache
def _shared_function(library: Path) -> Any:
    return load_function(library)


@cache
def _load_runtime() -> None:
    bundle = active_bundle()
    runtime = bundle.runtime if bundle else runtime_library()
    for path in (tvm_ffi.libinfo.find_libtvm_ffi(), runtime):
        ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)


class BareKernel:
    """Device code with no host side. Call it with the grid and then the kernel's arguments.

    A pointer is a tensor or None, a tensor map is the tensor that it describes, and a struct is a
    `ctypes.Structure`. The grid counts CTAs, whatever the size of a cluster. The launch goes to
    torch's current stream.
    """

    def __init__(self, signature: Signature, image: bytes) -> None:
        self._signature, self._image = signature, image
        self._functions: dict[int, Any] = {}  # by device

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        signature = self._signature
        if len(arguments) != len(signature.arguments):
            raise TypeError(
                f"{signature.symbol} takes a grid and {len(signature.arguments)} arguments, "
                f"not {len(arguments)}"
            )
        stream = torch.cuda.current_stream()
        if stream.device_index not in self._functions:
            self._functions[stream.device_index] = load_kernel(
                self._image, signature.symbol, signature.shared_bytes
            )
        function, tiles, values = self._functions[stream.device_index], iter(signature.tiles), []
        for index, (kind, given) in enumerate(zip(signature.arguments, arguments, strict=True)):
            if kind == "tensor_map":
                values.append(_tensor_map(given, next(tiles)))
            elif kind == "struct":
                values.append(_struct(function, index, given))
            else:
                values.append(_c_value(kind, given))
        values += (ctypes.c_void_p() for _ in range(signature.null_pointers))
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        launch_kernel(
            function,
            grid,
            (signature.threads, 1, 1),
            signature.shared_bytes,
            signature.cluster,
            ctypes.addressof(table),
        )


def launch_kernel(
    function: Any,
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    cluster: Sequence[int] | None,
    table: int,
) -> None:
    """Launch on torch's current stream. `table` is the address of the arguments' addresses."""
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    if not cluster:
        driver_call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, table, 0)
        return
    if any(size % step for size, step in zip(grid, cluster, strict=True)):
        raise ValueError(f"a grid of {grid} is not made of whole clusters of {cluster}")
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sizes = attribute.value.clusterDim
    sizes.x, sizes.y, sizes.z = cluster
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    driver_call("cuLaunchKernelEx", config, function, table, 0)


def _tensor_map(tensor: torch.Tensor, tile: Tile) -> Any:
    return as_parameter(driver_call("cuTensorMapEncodeTiled", *encoding_arguments(tensor, tile)))


def _struct(function: Any, index: int, given: Any) -> Any:
    """The driver copies as many bytes as the kernel takes, whatever it is pointed to."""
    status, _, size = driver.cuFuncGetParamInfo(function, index)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuFuncGetParamInfo failed with {status.name}")
    if ctypes.sizeof(given) != size:
        raise TypeError(
            f"argument {index} of the kernel has {size} bytes, and {type(given).__name__} has "
            f"{ctypes.sizeof(given)}"
        )
    return given


def load_kernel(image: bytes, symbol: str, shared_bytes: int) -> Any:
    torch.cuda.synchronize()  # makes the device's context current in this thread
    _in_use.append(image)
    module = driver_call("cuModuleLoadData", image)
    function = driver_call("cuModuleGetFunction", module, symbol.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver_call("cuFuncSetAttribute", function, limit, shared_bytes)
    return function


def _c_value(kind: str, given: Any) -> Any:
    value = _C_TYPES[kind](given.data_ptr() if isinstance(given, torch.Tensor) else given)
    if kind[0] in "iu" and value.value != given:
        raise OverflowError(f"{given} does not fit an {kind} argument")
    return value


def driver_call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None
