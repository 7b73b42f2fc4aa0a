"""The commands that record traces: `trace`, of a kernel or a program, and `diff --shape`."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from pydantic import Field, InstanceOf

from fa4opt.commands.arguments import Say, config_of, ignore, load_family, workloads_of
from fa4opt.commands.patching import patched, patched_config
from fa4opt.commands.showing import Compared, Shown, diff
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.outputs import TRACE, require_outputs
from fa4opt.core.records import Record
from fa4opt.device.choice import Device, open_runner, uses_gpu
from fa4opt.device.tools import launching
from fa4opt.kernel import Kernel
from fa4opt.spec import MAIN
from fa4opt.trace.capture import Choice, Untraced, trace_program
from fa4opt.trace.counters import read_counters
from fa4opt.trace.diff import with_lines
from fa4opt.trace.file import SUFFIX, save_trace
from fa4opt.trace.model import Counters, Trace
from fa4opt.trace.paired import ROUNDS, diff_of_rounds, record_rounds
from fa4opt.trace.probing import built_subject, reading_ahead
from fa4opt.trace.record import DEFAULT, Options, record_trace
from fa4opt.trace.recorded import find_recording, open_trace
from fa4opt.trace.summary import Summary, summarize
from fa4opt.workloads import Workload

PEER_KERNELS = {"cudnn": "sdpa|fmha|flash"}  # what their attention kernels are called
FEWEST_ROUNDS = 4


class TracedLaunches(Record):
    kernels: tuple[Summary, ...]
    untraced: tuple[Untraced, ...]
    traces: tuple[InstanceOf[Trace], ...] = Field(exclude=True)  # one for each of `kernels`

    @property
    def excuses(self) -> list[str]:
        return [f"{e.name} ran untouched, and has no trace: {e.reason}" for e in self.untraced]


def trace(
    shape: str,
    *,
    settings: Sequence[str] = (),
    output: Path | None = None,
    start: str | None = None,
    options: Options = DEFAULT,
    counters: bool = False,
    kernel: str | None = None,
    device: Device = "auto",
    say: Say = ignore,
    patch: Path | None = None,
) -> Shown:
    """Trace one config on the GPU. With no GPU, find the recording of exactly that config."""
    workload, source = _read(shape, kernel)
    if not patch:
        config_of(source, workload, start, settings)  # refuses bad input before the GPU is started
    require_outputs(output, kind=TRACE, inputs=[patch] if patch else [])
    if uses_gpu(device):
        require_outputs(path := output or _dated(workload.key), kind=TRACE)
        with patched(source, patch) as copy:
            likely = patched_config(source, copy, workload, start, settings)
            say("starting the GPU")
            with reading_ahead(copy, workload, likely) as wait, open_runner(copy, device) as runner:
                card, original = runner.environment.device, source.for_arch(runner.kernel.arch)
                config = patched_config(original, runner.kernel, workload, start, settings, card)
                if runner.builder.has_built(runner.kernel, workload, config):
                    runner.gpu.launch(runner.variant(workload, config), workload, 1)  # warms it up
                wait()
                made = record_trace(runner, workload, config, options, say)
                if counters:
                    say("reading counters")
                    read = read_counters(runner.variant(workload, config), workload)
                    made = made.with_header(counters=read)
        save_trace(made, path)
    elif patch:
        raise RunFailed("tracing a patch needs a GPU; `build --patch` compiles it without one")
    elif options.probes:
        raise RunFailed("--probe needs a GPU; `show --source` estimates the cycles of each line")
    else:
        turned = source.read_settings(list(settings))
        asked = (start == "plain", turned, options.level, bool(options.whatif))
        path = find_recording(source.reference, workload, *asked)
        made = open_trace(path)
        if counters and not made.header.counters:
            made = made.with_header(counters=Counters(missing="none were recorded"))
        if output:
            save_trace(made, path := output)
    return Shown(summarize(made, path), made)


def trace_launches(
    command: Sequence[str] = (),
    *,
    peer: str | None = None,
    shape: str | None = None,
    choice: Choice | None = None,
    output: Path | None = None,
    options: Options = DEFAULT,
    device: Device = "auto",
    say: Say = ignore,
    counters: bool = False,
) -> TracedLaunches:
    """Trace the kernels that `command` launches, or the one that `peer` launches for `shape`."""
    choice = choice or Choice()
    if peer and not shape:
        raise BadInput(f"--kernel {peer} needs --shape")
    try:
        re.compile(choice.pattern)
    except re.error as error:
        raise BadInput(f"{choice.pattern!r} is not a regular expression: {error}") from None
    workload = workloads_of([shape])[0] if shape else None
    if not uses_gpu(device):
        raise RunFailed("tracing a program's or a peer's kernels needs a GPU; none is recorded")
    if peer and workload:
        command = launching("peer", peer, workload.key)
        choice = replace(choice, pattern=choice.pattern or PEER_KERNELS[peer], limit=1)
    for earlier in range(choice.limit):
        require_outputs(_numbered(output or _dated("trace"), earlier), kind=TRACE)
    traces: list[Trace] = []
    summaries, untraced = [], []
    for each in trace_program(command, choice, options, workload, peer, say, counters):
        if isinstance(each, Untraced):
            untraced.append(each)
        else:
            name = re.sub(r"[^\w-]", "_", each.header.kernel, flags=re.ASCII)[:40]
            save_trace(each, path := _numbered(output, len(traces)) if output else _dated(name))
            traces.append(each)
            summaries.append(summarize(each, path))
    found = TracedLaunches(kernels=tuple(summaries), untraced=tuple(untraced), traces=tuple(traces))
    if not traces:
        raise RunFailed("\n".join(found.excuses))
    return found


def diff_change(
    shape: str,
    *,
    settings: Sequence[str] = (),
    patch: Path | None = None,
    start: str | None = None,
    rounds: int = ROUNDS,
    stage: str | None = None,
    kernel: str | None = None,
    device: Device = "auto",
    say: Say = ignore,
) -> Compared:
    """Trace the starting config as A, and with the change as B. With no change, B is A again, which
    shows the noise. The gate is not run, so a change may be faster and wrong."""
    if rounds < FEWEST_ROUNDS:
        raise BadInput(f"an interval needs at least {FEWEST_ROUNDS} rounds")
    workload, source = _read(shape, kernel)
    with patched(source, patch) as changed:
        before = config_of(source, workload, start, ())
        patched_config(source, changed, workload, start, settings)  # refused before the GPU starts
        if (stage or MAIN) not in (stages := source.stages(workload, before)):
            raise BadInput(f"the call has no stage {stage!r}; it has {', '.join(stages)}")
        if not uses_gpu(device):
            if patch:
                raise BadInput("with no GPU, only recordings can be shown, and none has a patch")
            if not settings:
                raise RunFailed("a kernel's noise against itself can only be measured on a GPU")
            a, b = (
                find_recording(source.reference, workload, start == "plain", turned, "roles")
                for turned in ({}, source.read_settings(list(settings)))
            )
            return diff(a, b, stage=stage)
        with open_runner(source, device) as runner:
            other, card = runner.with_kernel(changed), runner.environment.device
            before = config_of(runner.kernel, workload, start, (), card)
            after = patched_config(runner.kernel, other.kernel, workload, start, settings, card)
            say("building")
            sides = ((runner, before), (other, after))
            for each, config in sides:
                each.builder.submit(each.kernel, workload, config)
            x, y = (built_subject(each, workload, config, stage or MAIN) for each, config in sides)
            mine, theirs, timing = record_rounds(x, y, rounds, say)
    say("comparing")
    found = diff_of_rounds([*map(summarize, mine)], [*map(summarize, theirs)], timing)
    if x.identity == y.identity:
        same = "A and B are the same binary and launch, so any difference is noise."
        found = found.but(warnings=(same, *found.warnings))
    return Compared(with_lines(found, mine[0], theirs[0]), (mine[0], theirs[0]))


def _read(shape: str, kernel: str | None) -> tuple[Workload, Kernel]:
    load_family(kernel)
    (workload,) = workloads_of([shape])
    return workload, Kernel.here(kernel, [workload])


def _dated(name: str) -> Path:
    """A name that no file has yet."""
    first = Path(f"{name[:100]}-{time.strftime('%Y%m%d-%H%M%S')}{SUFFIX}")
    return next(path for n in count() if not (path := _numbered(first, n)).exists())


def _numbered(first: Path, earlier: int) -> Path:
    return first.with_stem(f"{first.stem}-{earlier + 1}") if earlier else first
