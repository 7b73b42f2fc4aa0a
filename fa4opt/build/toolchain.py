"""The pinned compiler, and the files of it that are needed to load and read what it built."""

import os
import platform
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fa4opt.core.backends import CUTE, DSL_PACKAGE
from fa4opt.core.backends import installed_version as installed_version  # specs import it from here
from fa4opt.core.children import run
from fa4opt.core.errors import RunFailed

DSL_VERSION = "4.9.0"  # the shipped identities are those that this version compiles
DSL_VERSIONS = (DSL_VERSION, "4.8.0")  # vLLM and SGLang pin the older one
CUDA_MAJOR = 13
INSTALL_DSL = f"pip install 'nvidia-cutlass-dsl[cu{CUDA_MAJOR}]=={DSL_VERSION}'"
RUNTIME = "libcute_dsl_runtime.so"


def toolchain_name(dsl_version: str | None) -> str:
    """A machine that cannot compile takes its builds from one that has the preferred version."""
    known = dsl_version if dsl_version in DSL_VERSIONS else DSL_VERSION
    return f"nvidia-cutlass-dsl {known} cu{CUDA_MAJOR} {platform.machine()}"


TOOLCHAIN = toolchain_name(CUTE.version())


def is_other_supported(toolchain: str) -> bool:
    """Whether this names another supported toolchain, which makes other binaries of one source."""
    named = (f"nvidia-cutlass-dsl {version} " for version in DSL_VERSIONS)
    return toolchain != TOOLCHAIN and toolchain.startswith(tuple(named))


@cache
def host_cpu() -> str:
    """The extensions that compiled host code may rely on. DSL 4.8 uses all that this CPU has."""
    return _cpu_line() if CUTE.version() == "4.8.0" else ""


def cpu_flags() -> tuple[str, ...]:
    return tuple(_cpu_line().partition(":")[2].split())


def _cpu_line() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def require_dsl() -> None:
    found = installed_version(DSL_PACKAGE)
    if found not in DSL_VERSIONS:
        raise RunFailed(
            f"compiling needs CuTe DSL {' or '.join(DSL_VERSIONS)} (found: {found or 'none'}). "
            f"Run {INSTALL_DSL}, or build on another machine and copy its FA4OPT_CACHE here."
        )


def linker() -> str:
    for name in (os.environ.get("CC"), "gcc", "cc"):
        if name and (path := shutil.which(name)):
            return path
    raise RunFailed("linking a kernel needs a C compiler, and none was found. Install gcc.")


def link(arguments: Sequence[str]) -> None:
    """Make a shared library of C sources and objects."""
    done = run([linker(), "-shared", "-fPIC", *arguments], errors="replace")
    if done.returncode:
        raise RunFailed(f"linking failed: {done.stderr.strip()}")


def find_library(name: str, package: str, advice: str, elsewhere: Sequence[str] = ()) -> Path:
    """In a package's folder, else on LD_LIBRARY_PATH, else `elsewhere`."""
    folders = [Path(entry, package) for entry in sys.path]
    folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    for folder in (*folders, *map(Path, elsewhere)):
        if (folder / name).is_file():
            return folder / name
    raise RunFailed(f"{name} was not found. {advice}")


def runtime_library() -> Path:
    """The one file of the DSL that a host needs in order to run kernels that are already built."""
    advice = f"Run {INSTALL_DSL}, or put it on LD_LIBRARY_PATH."
    return find_library(RUNTIME, f"nvidia_cutlass_dsl/cu{CUDA_MAJOR}/lib", advice)
