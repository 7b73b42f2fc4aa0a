"""What this machine has and lacks."""

import os
from collections.abc import Callable
from pathlib import Path

from fa4opt.binary.sass import nvdisasm
from fa4opt.build import toolchain
from fa4opt.core.environment import sign_of_gpu
from fa4opt.core.errors import Fa4optError, RunFailed
from fa4opt.core.paths import cache_folder, tuned_file
from fa4opt.core.records import Record, require_writable
from fa4opt.device.choice import open_runner
from fa4opt.device.tools import SANITIZER, find_tool
from fa4opt.kernel import Kernel
from fa4opt.runtime.tuned import Store


class Check(Record):
    name: str
    ok: bool
    detail: str
    needed_for: str


class Diagnosis(Record):
    checks: tuple[Check, ...]
    broken: bool  # a GPU seems to be present, and cannot be used


def doctor(*, kernel: str | None = None) -> Diagnosis:
    source = Kernel.here(kernel)
    probes: list[tuple[str, str, Callable[[], object]]] = [
        ("GPU", "measuring", lambda: _gpu(source)),
        ("compiler", "building", _compiler),
        ("linker", "building", toolchain.linker),
        ("runtime", "measuring", toolchain.runtime_library),
        ("nvdisasm", "trace, inspect", nvdisasm),
        ("upstream", "bench", lambda: _package("flash-attn-4", "upstream")),
        ("mcp", "mcp", lambda: _package("mcp", "mcp")),
        ("openai", "--endpoint", lambda: _package("openai", "llm")),
        ("ray", "search --ray", lambda: _package("ray", "ray")),
        ("ncu", "trace --counters", lambda: _tool("ncu")),
        ("memcheck", "try --patch", lambda: _tool(SANITIZER)),
        ("git", "--patch, verify", lambda: _tool("git", advice="")),
        ("cache", "building", _cache),
        ("tuned", "attention", _tuned),
    ]
    checks = []
    for name, needed_for, probe in probes:
        try:
            ok, detail = True, str(probe())
        except Fa4optError as error:
            ok, detail = False, str(error)
        checks.append(Check(name=name, ok=ok, detail=detail, needed_for=needed_for))
    return Diagnosis(checks=tuple(checks), broken=bool(sign_of_gpu()) and not checks[0].ok)


def _gpu(kernel: Kernel) -> str:
    if not sign_of_gpu():
        raise RunFailed("none; trace and search replay recordings")
    with open_runner(kernel) as runner:
        found = runner.environment
    return f"{found.device}, {found.sms} SMs, driver {found.driver}, torch {found.torch}"


def _compiler() -> str:
    toolchain.require_dsl()
    return f"{toolchain.TOOLCHAIN}, on {len(os.sched_getaffinity(0))} cores"


def _package(name: str, extra: str) -> str:
    if version := toolchain.installed_version(name):
        return f"{name} {version}"
    raise RunFailed(f"{name} is not installed; fa4opt's `{extra}` extra brings it")


def _tool(name: str, advice: str = "; it comes with the CUDA toolkit") -> str:
    if path := find_tool(name):
        return path
    raise RunFailed(f"{name} is not on PATH{advice}")


def _cache() -> Path:
    require_writable(cache_folder() / "entry")
    return cache_folder()


def _tuned() -> str:
    path = tuned_file()
    return f"{len(Store.read(path).entries) if path.exists() else 0} of your own in {path}"
