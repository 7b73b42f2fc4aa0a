"""The compile process. It imports the DSL once and then builds one variant a call."""

import hashlib
import inspect
import os
import platform
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from fa4opt.binary.cubin import Cubin
from fa4opt.binary.sass import disassemble
from fa4opt.build import toolchain
from fa4opt.build.artifact import CUBIN, ENTRY_POINT, LIBRARY, MANIFEST, SIGNATURE, Manifest
from fa4opt.build.cache import file_digests
from fa4opt.build.device_code import DeviceCode
from fa4opt.core.errors import RunFailed
from fa4opt.core.remote import serve
from fa4opt.knobs import Value
from fa4opt.spec import load_spec

# The cache is copied between machines, so host code must not use the build machine's extensions.
PORTABLE_CPU = {"x86_64": "x86-64"}.get(platform.machine(), "generic")


class Compiler:
    def build(
        self,
        kernel: str,
        parameters: dict[str, Value],
        arch: str,
        folder: str,
        stage: str,
        uses_dsl: bool,
    ) -> None:
        if uses_dsl:
            _import_ffi_alone()
            _require_cuda_flavour()
            from fa4opt.build.call_lines import keeping_calls  # it imports the DSL
        os.chdir(folder)  # the DSL splits its options at spaces, so they carry no paths
        options = f"--enable-tvm-ffi --gpu-arch {arch} --keep-cubin --dump-dir ."
        spec = load_spec(Path(kernel), arch).for_stage(stage)
        with keeping_calls() if uses_dsl else nullcontext():
            compiled = spec.compile(parameters, options)
        if isinstance(compiled, DeviceCode):
            cubin = _keep(Cubin(compiled.cubin), spec.code_shift(parameters))
            compiled.signature.write(Path(SIGNATURE))
            host_sha256 = hashlib.sha256(Path(SIGNATURE).read_bytes()).hexdigest()
        else:
            cubin, host_sha256 = _export(compiled, spec.code_shift(parameters))
        Manifest(
            arch=arch,
            toolchain=toolchain.TOOLCHAIN,
            parameters=parameters,
            code_sha256=cubin.code_sha256,
            host_sha256=host_sha256,
            registers=cubin.registers,
            spill_bytes=cubin.frame_bytes,
            labels=spec.labels(parameters),
            stage=stage,
            files=file_digests(Path()),
        ).write(Path(MANIFEST))


def _export(compiled: Any, shift: int) -> tuple[Cubin, str]:
    """Write the library and cubin of what the DSL compiled. Returns the host code's digest too."""
    if not hasattr(compiled, "export_to_c"):
        raise TypeError(
            "a spec's compile() must return the result of cute.compile or a DeviceCode, "
            f"not {type(compiled).__name__}"
        )
    host = Path("host.o")
    can_choose = "host_cpu" in inspect.signature(compiled.export_to_c).parameters  # since DSL 4.9
    compiled.export_to_c(
        str(host), ENTRY_POINT, **({"host_cpu": PORTABLE_CPU} if can_choose else {})
    )
    (dumped,) = Path().glob("*.cubin")
    cubin = _keep(Cubin.read(dumped.replace(CUBIN)), shift)
    _link(host, edited=bool(shift))
    digest = _host_digest(host)
    host.unlink()
    return cubin, digest


def _keep(cubin: Cubin, shift: int) -> Cubin:
    if shift:
        from fa4opt.binary.rewrite import shifted  # it imports networkx, which few builds need

        cubin = shifted(cubin, disassemble(cubin), shift)
    Path(CUBIN).write_bytes(cubin.data)
    return cubin


def _import_ffi_alone() -> None:
    """The DSL imports tvm_ffi, which imports PyTorch if it can, to pass its tensors at a launch.
    Nothing is launched here, and that import takes nearly as long as a build."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_module("tvm_ffi")
        finally:
            del sys.modules["torch"]


def _require_cuda_flavour() -> None:
    import cutlass

    if cutlass.CUDA_VERSION.major != toolchain.CUDA_MAJOR:
        raise RunFailed(
            f"the DSL chose CUDA {cutlass.CUDA_VERSION.major} to suit this driver, and fa4opt "
            f"needs CUDA {toolchain.CUDA_MAJOR}. Update the driver to 580 or later."
        )


def _link(host: Path, edited: bool) -> None:
    """With `edited`, the library loads the cubin's file in place of the code in `host`."""
    hook = Path(__file__).with_name("hook.c")
    # -Bsymbolic keeps each loaded copy to its own code and state.
    flags = ["-O1", "-Wl,-Bsymbolic", "-Wl,--wrap=_cudaLibraryLoadData"]
    flags += [f'-DEDITED_CUBIN="{CUBIN}"'] if edited else []
    toolchain.link([*flags, str(host), str(hook), "-o", LIBRARY])


def _host_digest(host: Path) -> str:
    """Of the host's instructions and vector constants, leaving out the embedded cubin."""
    digest = hashlib.sha256()
    with host.open("rb") as file:
        for section in ELFFile(file).iter_sections():
            if section["sh_flags"] & (SH_FLAGS.SHF_EXECINSTR | SH_FLAGS.SHF_MERGE):
                digest.update(section.data())
    return digest.hexdigest()


if __name__ == "__main__":
    serve(Compiler(), lazy_collection=True)
