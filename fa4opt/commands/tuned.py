"""`tuned`. A config is stale when it no longer compiles to the binary that was measured."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from pydantic import Field

from fa4opt.build.builder import Builder, default_jobs
from fa4opt.build.toolchain import TOOLCHAIN
from fa4opt.commands.arguments import load_family
from fa4opt.commands.session import Request, open_session
from fa4opt.commands.watching import Watcher
from fa4opt.core.environment import local_card
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.paths import tuned_file
from fa4opt.core.records import Record, now
from fa4opt.judge.lab import Proposal
from fa4opt.judge.session import Session
from fa4opt.kernel import Kernel, default_kernels
from fa4opt.knobs import Config, changes
from fa4opt.runtime import tuned as stored
from fa4opt.runtime.bundle import active_bundle
from fa4opt.runtime.tuned import Tuned
from fa4opt.workloads import parse_workload
from fa4opt.workloads.classes import class_name, class_of


class Examined(Record):
    store: str
    entry: Tuned
    state: Literal["current", "stale", "rejected", "unusable"]
    detail: str = ""


class TunedConfigs(Record):
    path: Path  # of the user's own
    entries: tuple[Examined, ...]


def tuned(
    *,
    recheck: bool = False,
    out: Path | None = None,
    kernel: str | None = None,
    jobs: int | None = None,
    watcher: Watcher | None = None,
) -> TunedConfigs:
    """List the tuned configs. `recheck` first judges the stale ones again, in the run `out`."""
    usual = Kernel.here(kernel)
    found = []
    for source in [usual] if kernel else default_kernels(usual.arch):
        examined = examine(source, jobs)
        if recheck and (stale := [each.entry for each in examined if each.state == "stale"]):
            workloads = [parse_workload(entry.shape) for entry in stale]
            # A run holds one kernel.
            folder = out / source.info.name if out and source.folder != usual.folder else out
            request = Request(
                folder, workloads, source.reference, "plain", device="cuda", jobs=jobs
            )
            with open_session(request, watcher) as session:
                judge_again(session, stale)
            examined = examine(source, jobs)
        found += examined
    return TunedConfigs(path=tuned_file(), entries=tuple(found))


class Explained(Record):
    shape: str
    name: str  # of its class
    kernel: str
    config: Config
    changes: Config = Field(exclude=True)  # from the plain config
    origin: Literal["yours", "bundle", "shipped", "rule"]
    is_own: bool  # the entry is for this very class, and not for one near it
    entry: Tuned | None
    path: Path | None  # of the entry's file


def explain(shape: str, kernel: str | None = None) -> Explained:
    """The config that a call gets, and where it comes from. Needs no GPU, and compiles nothing."""
    load_family(kernel)
    workload, device = parse_workload(shape), local_card()[0]
    source = Kernel.here(kernel, [workload])
    source.require_supported(workload)
    bundled = bundle.tuned_file if (bundle := active_bundle()) else None
    config, entry = stored.choose(source, workload, device, bundled)
    paths = {"bundle": bundled} if bundled else {"yours": tuned_file()}
    paths["shipped"] = stored.shipped_file()
    origin = next((name for name in paths if entry in stored.entries_in(paths[name])), "rule")
    return Explained(
        shape=workload.key,
        name=class_name(workload),
        kernel=source.reference,
        config=config,
        changes=changes(source.info.plain, config),
        origin=origin,
        is_own=bool(entry and class_of(parse_workload(entry.shape)) == class_of(workload)),
        entry=entry,
        path=paths.get(origin),
    )


def examine(kernel: Kernel, jobs: int | None = None) -> list[Examined]:
    """The kernel's entries, less the shipped ones that the user's replace. Needs no GPU."""
    entries: dict[tuple[str, str, str], tuple[str, Tuned]] = {}
    for store, held in stored.stores().items():
        for entry in held:
            if entry.kernel == kernel.reference:
                entries.setdefault(entry.slot, (store, entry))
    archs = {entry.arch or kernel.arch for _, entry in entries.values()}
    with ThreadPoolExecutor(jobs or default_jobs()) as threads, ExitStack() as stack:
        builders = {arch: stack.enter_context(Builder(arch, jobs)) for arch in archs}

        def one(pair: tuple[str, Tuned]) -> Examined:
            return _examine(kernel, builders[pair[1].arch or kernel.arch], *pair)

        return list(threads.map(one, entries.values()))


def _examine(kernel: Kernel, builder: Builder, store: str, entry: Tuned) -> Examined:
    found = Examined(store=store, entry=entry, state="current")
    kernel = kernel.for_arch(builder.arch)
    try:
        workload = parse_workload(entry.shape)
        config = stored.usable_config(kernel, entry, workload)
        if (entry.kernel_digest, entry.toolchain) == (kernel.digest, TOOLCHAIN):
            return found
        artifact = builder.build(kernel, workload, config)
    except (BadInput, KernelFailed) as error:
        return found.but(state="unusable", detail=str(error))
    if artifact.identity(kernel.launch(workload, config, entry.sms)) == entry.identity:
        return found.but(state="rejected", detail=entry.rejected) if entry.rejected else found
    why = "the kernel changed" if entry.toolchain == TOOLCHAIN else f"tuned with {entry.toolchain}"
    if spills := artifact.manifest.spill_bytes:
        why += f"; it spills {spills} bytes"
    return found.but(state="stale", detail=why)


def judge_again(session: Session, stale: Sequence[Tuned]) -> None:
    """Judge each against the plain config. It is stored with its new binary if it is right and
    faster, and marked as rejected if not."""
    labs = {lab.workload.key: lab for lab in session.labs}
    for entry in stale:
        lab = labs[entry.shape]
        if entry.device != lab.environment.device:
            session.warn(f"{entry.title} was tuned on an {entry.device}; check it on one of those.")
            continue
        config = session.sources.original.for_arch(lab.environment.arch).read_stored(entry.config)
        judge = session.judge(lab)
        proposal = Proposal(config=config, proposer="recheck", why="stale")
        verdict = judge.write_entry(proposal, judge.vet(proposal))
        said = f"{verdict.reason} {verdict.detail}".strip()
        problem = None if verdict.reason == "faster" else said
        card = lab.environment
        measured = {"toolchain": card.toolchain, "sms": card.sms, "kernel_digest": None}
        identity = verdict.identity or entry.identity
        stored.save(entry.but(identity=identity, rejected=problem, time=now(), **measured))
