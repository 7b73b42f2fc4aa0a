"""The race test: a patched kernel is gated again with random delays and bounded waits."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from fa4opt.binary.jitter import jittered
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.device.messages import Variant
from fa4opt.device.runner import GpuRunner
from fa4opt.knobs import Config
from fa4opt.trace.probing import read_binary
from fa4opt.workloads import Workload
from fa4opt.workloads.gate import judge_cases

LAUNCHES = 4  # on the target, beyond the gate's; each has other delays
UNDER_DELAYS = "under random delays at its waits and releases"


class Raced(NamedTuple):
    note: str
    failure: KernelFailed | None = None


def race_test(runner: GpuRunner, workload: Workload, config: Config) -> Raced:
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as folder:
        try:
            variant = with_jitter(runner, workload, config, Path(folder))
        except BadInput as error:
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
            return Raced("", KernelFailed("crashed", f"{UNDER_DELAYS}, {cause}: {failure}"))
    if wrong:
        return Raced("", KernelFailed("incorrect", f"it has a race: {UNDER_DELAYS}, {wrong}"))
    return Raced("random delays showed no race")


def with_jitter(runner: GpuRunner, workload: Workload, config: Config, folder: Path) -> Variant:
    """Each stage that waits for anything gets delays."""
    runner.kernel.require_binary("to put delays in")
    variant = runner.variant(workload, config)
    for name, stage in runner.builder.build(runner.kernel, workload, config).stages.items():
        binary = read_binary(stage, runner.kernel)
        if binary.caveat:  # a failure might then be the splicer's
            raise BadInput(binary.caveat)
        if binary.waits:
            (path := folder / f"{name}.cubin").write_bytes(jittered(binary).data)
            variant = variant.with_cubin(name, path)
    return variant
