"""Looks variants up in the cache, and compiles the missing ones in parallel."""

import json
import os
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from pathlib import Path
from queue import LifoQueue

from fa4opt.build.artifact import FUNCTION, MANIFEST, Artifact, Manifest, cache_key, compilers_key
from fa4opt.build.cache import file_digests, publishing, read_entry
from fa4opt.build.toolchain import TOOLCHAIN, require_dsl
from fa4opt.core.backends import CUTE
from fa4opt.core.children import Closing
from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.folders import siblings_of
from fa4opt.core.paths import cache_folder, require_room
from fa4opt.core.remote import Remote, RemoteError
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, Value
from fa4opt.spec import MAIN
from fa4opt.workloads import Workload

COMPILE_TIMEOUT = 300
MAX_JOBS = 32  # each holds about 1 GB
ERROR_CHARACTERS = 700


def default_jobs() -> int:
    """One core stays free for the GPU worker, whose timings must not wait for a CPU."""
    cores = len(os.sched_getaffinity(0))
    return min(MAX_JOBS, cores if cores <= 2 else cores - 1)


class Builder(Closing):
    def __init__(self, arch: str, jobs: int | None = None) -> None:
        self.arch, self.jobs = arch, jobs or default_jobs()
        settings = {"CUTE_DSL_ARCH": arch, "CUTE_DSL_LINEINFO": "1", "CUDA_VISIBLE_DEVICES": ""}
        self._compilers = [Remote("fa4opt.build.compiler", settings) for _ in range(self.jobs)]
        self._idle: LifoQueue[Remote] = LifoQueue()  # last in, so that warm ones are used first
        for compiler in self._compilers:
            self._idle.put(compiler)
        self._threads = ThreadPoolExecutor(self.jobs)
        self._builds: dict[str, Future[Artifact]] = {}
        self.compile_seconds = 0.0  # that the last compile took
        self._adding = threading.Lock()  # each GPU of a search has a thread

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while running := [build for build in list(self._builds.values()) if not build.done()]:
            self._stop_compilers()
            wait(running, timeout=0.05)
        self._stop_compilers()

    def build(self, kernel: Kernel, workload: Workload, config: Config) -> Artifact:
        return self.submit(kernel, workload, config).result()

    def prefetch(self, kernel: Kernel, workload: Workload, configs: list[Config]) -> None:
        """Start on the first of `configs`, but queue nothing that a needed build would wait for."""
        for config in configs:
            if sum(not build.done() for build in list(self._builds.values())) >= self.jobs:
                return
            if kernel.allows(workload, config):
                self.submit(kernel, workload, config)

    def has_built(self, kernel: Kernel, workload: Workload, config: Config) -> bool:
        """Whether `build` would return or fail at once, as after an earlier run's compile."""
        kernel = kernel.for_arch(self.arch)
        entries = _entries(kernel, workload, tuple(config.items()), cache_folder())  # type: ignore[arg-type]
        return all(
            build.done() if (build := self._builds.get(key)) else folder.exists()
            for key, folder in entries
        )

    def submit(self, kernel: Kernel, workload: Workload, config: Config) -> Future[Artifact]:
        """Start on every stage of the call at once."""
        kernel.require_arch(self.arch)
        kernel = kernel.for_arch(self.arch)
        kernel.check(workload, config)
        builds = {
            stage: self._submit_stage(kernel.for_stage(stage), workload, config)
            for stage in kernel.stages(workload, config)
        }
        return _joined(builds) if len(builds) > 1 else builds[MAIN]

    def _submit_stage(self, kernel: Kernel, workload: Workload, config: Config) -> Future[Artifact]:
        parameters = kernel.code_parameters(workload, config)
        key = cache_key(kernel.digest, parameters, self.arch, kernel.stage)
        with self._adding:
            if key not in self._builds:
                folder = _entry_folder(kernel, key)
                if artifact := read_entry(folder):
                    self._builds[key] = Future()
                    self._builds[key].set_result(artifact)
                else:
                    self._builds[key] = self._threads.submit(
                        self._compile, kernel, parameters, folder
                    )
        return self._builds[key]

    def _compile(self, kernel: Kernel, parameters: dict[str, Value], folder: Path) -> Artifact:
        if not kernel.info.compiled:
            return _function_entry(kernel, parameters, self.arch, folder)
        uses_dsl = CUTE in kernel.backends or not kernel.backends
        if uses_dsl:
            require_dsl()
        compiler, start = self._idle.get(), time.monotonic()
        try:
            request = {"kernel": kernel.folder, "parameters": parameters, "arch": self.arch}
            request |= {"stage": kernel.stage, "uses_dsl": uses_dsl}
            with publishing(folder) as draft:
                compiler.call("build", COMPILE_TIMEOUT, folder=draft, **request)
            self.compile_seconds = time.monotonic() - start
        except RemoteError as error:
            require_room()  # a full disk says nothing about the kernel
            raise KernelFailed("compile_error", _shorten(str(error), kernel.folder)) from None
        finally:
            if kernel.patched:
                compiler.close()  # what a patch did to the process must not reach another build
            self._idle.put(compiler)
        if not (artifact := read_entry(folder)):
            raise RunFailed(f"{folder} was built, but cannot be read back whole")
        return artifact

    def _stop_compilers(self) -> None:
        for compiler in self._compilers:
            compiler.close()


@lru_cache(maxsize=8192)
def _entries(
    kernel: Kernel, workload: Workload, settings: tuple[tuple[str, Value], ...], cache: Path
) -> list[tuple[str, Path]]:
    """Each stage's key and folder in `cache`. A search asks for hundreds at every trial."""
    config, keys = dict(settings), []
    for stage in kernel.stages(workload, config):
        parameters = kernel.for_stage(stage).code_parameters(workload, config)
        keys.append(cache_key(kernel.digest, parameters, kernel.arch, stage))
    return [(key, _entry_folder(kernel, key)) for key in keys]


def cached_artifact(kernel: Kernel, workload: Workload, config: Config) -> Artifact | None:
    """The variant, if the cache has all its stages."""
    stages = {}
    for stage in kernel.stages(workload, config):
        parameters = kernel.for_stage(stage).code_parameters(workload, config)
        key = cache_key(kernel.digest, parameters, kernel.arch, stage)
        if not (artifact := read_entry(_entry_folder(kernel, key))):
            return None
        stages[stage] = artifact
    return stages.pop(MAIN).but(others=stages)


def _function_entry(
    kernel: Kernel, parameters: dict[str, Value], arch: str, folder: Path
) -> Artifact:
    """A function's knobs and its source stand for its code."""
    with publishing(folder) as draft:
        (draft / FUNCTION).write_text(json.dumps([parameters, kernel.digest], sort_keys=True))
        files = file_digests(draft)
        manifest = Manifest(
            arch=arch,
            toolchain=TOOLCHAIN,
            parameters=parameters,
            code_sha256=files[FUNCTION],
            host_sha256="",
            registers=0,
            spill_bytes=0,
            files=files,
        )
        manifest.write(draft / MANIFEST)
    return Artifact(folder=folder, manifest=manifest)


def _entry_folder(kernel: Kernel, key: str) -> Path:
    """A machine that lacks the kernel's compiler takes an entry that any version of it built."""
    name = f"{kernel.info.name}-{key}"
    if (ending := compilers_key(kernel.backends)) is not None:
        return cache_folder() / f"{name}{ending}"
    copied = filter(read_entry, sorted(cache_folder().glob(f"{name}-*")))
    return next(copied, cache_folder() / name)


def _joined(builds: dict[str, Future[Artifact]]) -> Future[Artifact]:
    """The main stage's artifact with the others in it, once all are built."""
    whole: Future[Artifact] = Future()
    finishing = threading.Lock()

    def finish(_: object) -> None:
        if all(build.done() for build in builds.values()) and finishing.acquire(blocking=False):
            try:
                built = {stage: build.result() for stage, build in builds.items()}
            except BaseException as error:
                whole.set_exception(error)
            else:
                whole.set_result(built.pop(MAIN).but(others=built))

    whole.set_running_or_notify_cancel()
    for build in builds.values():
        build.add_done_callback(finish)
    return whole


def _shorten(message: str, source: Path) -> str:
    plain = re.sub(r"\x1b\[[0-9;]*m", "", message).replace(f"{source}/", "")
    plain = plain.replace(f"{siblings_of(source)}/", "")
    return plain if len(plain) <= ERROR_CHARACTERS else plain[:ERROR_CHARACTERS] + "..."
