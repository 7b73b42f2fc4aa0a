"""Compiles CUDA C++ with nvcc, with no GPU, for a spec's `compile`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fa4opt.build.device_code import DeviceCode, Signature, arch_in, macro_flags
from fa4opt.core.backends import nvcc_path
from fa4opt.core.children import run
from fa4opt.core.errors import RunFailed


def compile_nvcc(
    source: Path,
    options: str,
    signature: Signature,
    defines: Mapping[str, object] | None = None,
    flags: Sequence[str] = (),
) -> DeviceCode:
    """Compile a `.cu` file for the architecture in the `options` that a spec is given.

    It must hold one kernel, which is `extern "C"` and named `signature.symbol`. Each of `defines`
    becomes a macro; True and False become 1 and 0. Headers are looked for beside the file, and then
    in the folders that `flags` name with -I, so a patched copy of a header is the one that is used.
    """
    if not (nvcc := nvcc_path()):
        raise RunFailed("this kernel needs nvcc. Put it on PATH, or set CUDA_HOME.")
    arch = arch_in(options)
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        cubin = Path(folder, "kernel.cubin")
        command = [nvcc, "-cubin", f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"]
        command += ["-lineinfo", f"-I{source.parent}", *macro_flags(defines), *flags]
        done = run([*command, source, "-o", cubin], errors="replace")
        if done.returncode:
            raise ValueError(_from_first_error(done.stderr + done.stdout))
        return DeviceCode(cubin.read_bytes(), signature)


def _from_first_error(log: str) -> str:
    """A verdict keeps only the start of a message, which warnings would otherwise fill."""
    lines = log.strip().splitlines()
    first = next((index for index, line in enumerate(lines) if "error" in line), 0)
    return "\n".join(lines[first:])
