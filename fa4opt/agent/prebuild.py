"""Builds ideas ahead of time, on a machine that need have no GPU."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from fa4opt.agent.change import Change, change_between, newly_unpaired
from fa4opt.agent.idea import Idea
from fa4opt.agent.idea_judge import stack_for
from fa4opt.agent.memory import Remembered, recall, repeats
from fa4opt.agent.onto import on_incumbent
from fa4opt.binary.protocol import Unpaired
from fa4opt.build.artifact import Artifact
from fa4opt.build.builder import Builder
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.paths import require_room
from fa4opt.core.records import Record
from fa4opt.judge.patches.sources import Sources, Stack
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, read_config
from fa4opt.ledger.history import current_patches, histories_by_shape
from fa4opt.ledger.run import Start, entries_in, of_first_kernel, read_settings
from fa4opt.runtime import tuned
from fa4opt.workloads import Workload, parse_workload


class Built(Record):
    why: str
    shape: str
    code_sha256: str | None = None
    spill_bytes: int | None = None
    reason: str | None = None  # what the judge would reject it for
    detail: str = ""
    cubin: Path | None = None
    change: Change | None = None  # from the incumbent's binary, if both can be read
    barriers: tuple[Unpaired, ...] | None = None  # their faults; None if they were not checked
    repeats: tuple[Remembered, ...] = ()  # earlier ideas that are much like this one


class _Build(NamedTuple):
    made: Future[Artifact]
    sources: Mapping[str, bytes]


def prebuild(
    folder: Path,
    kernel: Kernel,
    workloads: Sequence[Workload],
    start: Start | None,
    ideas: Sequence[Idea],
    jobs: int | None,
) -> list[Built]:
    """Each idea is built on top of today's incumbents, and held against their binaries. Nothing is
    written to the ledger."""
    kernel.require_binary("to build")
    stored = read_settings(folder)
    entries = of_first_kernel(stored, entries_in(folder))
    histories, start = histories_by_shape(entries), start or (stored.start if stored else "tuned")
    configs = {parse_workload(key): each.incumbent.config for key, each in histories.items()}
    for new in (each for each in workloads if each not in configs):
        configs[new] = kernel.info.plain if start == "plain" else tuned.config_for(kernel, new)
    with Sources(folder, kernel) as sources, Builder(kernel.arch, jobs) as builder:
        accepted, memory = current_patches(entries), recall(kernel.reference)

        def submit(stack: Stack, settings: Config, workload: Workload) -> _Build:
            try:
                source = sources.kernel(stack)
                turned = read_config(source.info.knobs, settings)
                config = source.complete(configs[workload]) | turned
                return _Build(builder.submit(source, workload, config), source.sources)
            except (BadInput, KernelFailed) as error:
                failed: Future[Artifact] = Future()
                failed.set_exception(error)
                return _Build(failed, {})

        incumbents = {each: submit(accepted, {}, each) for each in (*workloads, *configs)}
        builds = []
        for idea in (on_incumbent(each, entries, sources) for each in ideas):
            stack, _ = stack_for(idea, accepted, sources)
            earlier = tuple(repeats(idea, memory, [each.key for each in configs]))
            for workload, incumbent in incumbents.items():
                built = Built(why=idea.why, shape=workload.key, repeats=earlier)
                builds.append((built, submit(stack, idea.set, workload), incumbent))
        return [_report(*each) for each in builds]


def _report(built: Built, build: _Build, incumbent: _Build) -> Built:
    try:
        made = build.made.result()
    except (BadInput, KernelFailed) as error:
        if isinstance(error, KernelFailed) and error.reason == "compile_error":
            require_room()  # a full disk is no verdict on the idea
        return built.but(reason=getattr(error, "reason", "invalid"), detail=str(error))
    code, spills = made.manifest.code_sha256, made.manifest.spill_bytes
    built = built.but(code_sha256=code, spill_bytes=spills, cubin=made.cubin)
    try:
        built = built.but(barriers=newly_unpaired(incumbent.made.result(), made))
        return built.but(
            change=change_between(incumbent.made.result(), made, incumbent.sources, build.sources)
        )
    except (BadInput, KernelFailed) as error:
        return built.but(detail=f"it cannot be compared with the incumbent: {error}")
