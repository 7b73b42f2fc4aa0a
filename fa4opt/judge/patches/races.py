"""The race test: a patched kernel is gated again with random delays and bounded waits."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from fa4opt.binary.jitter import jittered
from fa4opt.core.errors import BadInput, KernelFailed, RunFailed
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.knobs import Config
from fa4opt.trace.probing import read_binary
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import judge_cases

LAUNCHES = 4  # on the target, beyond the gate's; each has other delays


class Raced(NamedTuple):
    note: str
    failure: KernelFailed | None = None


def new_race(
    before: tuple[GpuRunner, Config], after: tuple[GpuRunner, Config], workload: Workload
) -> Raced:
    """The incumbent runs, so a test that it fails too says nothing about the patch."""
    raced = race_test(after[0], workload, after[1])
    if not raced.failure or raced.failure.reason == "tampered":
        return raced
    if raced.failure.reason == "incorrect":  # it ends, so it can be run as it is
        try:
            if wrong := after[0].gate(workload, after[1], thorough=False).failure:
                return Raced("", KernelFailed("incorrect", wrong))
        except KernelFailed as plainly:
            return Raced("", plainly)
    after[0].gpu.renew()
    if failure := race_test(before[0], workload, before[1]).failure:
        return Raced(f"the race test does not count, since the incumbent fails it too: {failure}")
    return raced


def race_test(runner: GpuRunner, workload: Workload, config: Config, pauses: bool = True) -> Raced:
    how = "under random delays at its waits and releases" if pauses else "with bounded waits"
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        try:
            variant = _with_jitter(runner, workload, config, Path(folder), pauses)
        except (BadInput, RunFailed) as error:
            return Raced(f"there was no race test: {error}")
        gpu, plain = runner.gpu, runner.variant(workload, config)
        try:
            wrong = judge_cases(gpu.gate(variant, workload, thorough=False)).failure
            if not wrong and not all(gpu.same_outputs([variant] * LAUNCHES, plain, workload)):
                wrong = "its output on the target changes"
        except KernelFailed as failure:
            if failure.reason != "crashed":
                return Raced("", failure)
            cause = "it faulted, or gave up on a wait that was never answered"
            return Raced("", KernelFailed("crashed", f"{how}, {cause}: {failure}"))
    if wrong:
        return Raced("", KernelFailed("incorrect", f"{how}, {wrong}"))
    return Raced("random delays showed no race")


def _with_jitter(
    runner: GpuRunner, workload: Workload, config: Config, folder: Path, pauses: bool
) -> Variant:
    """Each stage that waits for anything gets delays."""
    runner.kernel.require_binary("to put delays in")
    variant = runner.variant(workload, config)
    for name, stage in runner.builder.build(runner.kernel, workload, config).stages.items():
        binary = read_binary(stage, runner.kernel)
        if binary.caveat:  # a failure might then be the splicer's
            raise BadInput(binary.caveat)
        if binary.waits:
            (path := folder / f"{name}.cubin").write_bytes(jittered(binary, pauses).data)
            variant = variant.with_cubin(name, path)
    return variant
