"""Compiles CUDA C++ with NVRTC, with no GPU, for a spec's `compile`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fa4opt.build.device_code import DeviceCode, Signature, arch_in, macro_flags
from fa4opt.core.backends import CUDA
from fa4opt.core.errors import RunFailed


def compile_cuda(
    source: Path, options: str, signature: Signature, defines: Mapping[str, object] | None = None
) -> DeviceCode:
    """Compile a `.cu` file for the architecture in the `options` that a spec is given.

    Its kernel must be `extern "C"`, and be named `signature.symbol`. Headers are looked for beside
    the file. Each of `defines` becomes a macro; True and False become 1 and 0.
    """
    if not CUDA.version():
        raise RunFailed("this kernel needs NVRTC. Run pip install nvidia-cuda-nvrtc.")
    flags = [f"--gpu-architecture={arch_in(options)}", "--generate-line-info", f"-I{source.parent}"]
    flags += macro_flags(defines)
    program = _nvrtc("CreateProgram", source.read_bytes(), bytes(source), 0, [], [])
    try:
        _nvrtc("CompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return DeviceCode(_fetch("CUBIN", program), signature)
    except ValueError as error:
        log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        raise ValueError(log or str(error)) from None
    finally:
        _nvrtc("DestroyProgram", program)


def _fetch(what: str, program: Any) -> bytes:
    buffer = bytearray(_nvrtc(f"Get{what}Size", program))
    _nvrtc(f"Get{what}", program, buffer)
    return bytes(buffer)


def _nvrtc(name: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, f"nvrtc{name}")(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ValueError(f"nvrtc{name} failed with {status.name}")
    return results[0] if results else None
