"""The compilers that a kernel may be written for: their source files, and their versions."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from fa4opt.core.children import run

DSL_PACKAGE = "nvidia-cutlass-dsl-libs-cu13"
SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".hpp", ".inl", ".inc", ".c", ".cc", ".cpp", ".ptx")


@dataclass(frozen=True)
class Backend:
    module: str  # a kernel uses this backend if its Python imports this module
    version: Callable[[], str | None]  # of all that decides its output; None if it is not installed


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _triton_version() -> str | None:
    """Triton's own, and that of each assembler that it ships or is pointed to."""
    if not (found := find_spec("triton")) or not found.origin:
        return None
    shipped = sorted(Path(found.origin).parent.glob("backends/nvidia/bin/ptxas*"))
    chosen = [os.environ.get(f"TRITON_PTXAS{card}_PATH", "") for card in ("", "_BLACKWELL")]
    assemblers = [_says_its_version(str(path)) if path else "" for path in (*shipped, *chosen)]
    return " | ".join([str(installed_version("triton")), *assemblers])


@cache
def _says_its_version(program: str) -> str:
    try:
        return run([program, "--version"], errors="replace").stdout
    except OSError:
        return "missing"  # compiling will say so


def nvcc_path() -> str | None:
    """The one in CUDA_HOME, or else the one on PATH."""
    home = os.environ.get("CUDA_HOME")
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def _nvcc_version() -> str | None:
    """With the flags that nvcc takes from the environment."""
    if not (nvcc := nvcc_path()):
        return None
    added = (os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
    return " | ".join([_says_its_version(nvcc), *added])


def _tile_version() -> str | None:
    """CUDA Tile's own, and those of the compilers that it may call: pip's, or a toolkit's."""
    if not (own := installed_version("cuda-tile")):
        return None
    packages = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "tileiras")
    program = _says_its_version(shutil.which("tileiras") or str(toolkit))
    return " | ".join([own, *map(str, map(installed_version, packages)), program])


CUTE = Backend("cutlass", partial(installed_version, DSL_PACKAGE))
TRITON = Backend("triton", _triton_version)
CUDA = Backend("fa4opt.build.cuda", partial(installed_version, "nvidia-cuda-nvrtc"))
NVCC = Backend("fa4opt.build.nvcc", _nvcc_version)
TILE = Backend("cuda.tile", _tile_version)
BACKENDS = (CUTE, TRITON, CUDA, NVCC, TILE)


def backends_of(sources: Mapping[str, bytes]) -> tuple[Backend, ...]:
    """The backends that these files, by name, are written for."""
    python = b"\n".join(text for name, text in sources.items() if name.endswith(".py"))

    def imports(module: str) -> bool:
        package, _, last = map(re.escape, module.rpartition("."))
        forms = rf"(import|from) {re.escape(module)}\b|from {package} import .*\b{last}\b"
        return bool(re.search(rf"^[ \t]*({forms})".encode(), python, re.MULTILINE))

    return tuple(backend for backend in BACKENDS if imports(backend.module))
