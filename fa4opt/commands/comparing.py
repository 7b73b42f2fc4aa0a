"""`diff --shape`: the incumbent against a change to it, both traced now."""

from collections.abc import Sequence
from pathlib import Path

from fa4opt.commands import showing
from fa4opt.commands.arguments import Say, config_of, ignore, load_family, workloads_of
from fa4opt.commands.patching import patched, patched_config
from fa4opt.commands.showing import Compared
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.device.choice import Device, open_runner, uses_gpu
from fa4opt.kernel import Kernel
from fa4opt.spec import MAIN
from fa4opt.trace.paired import ROUNDS, diff_of_rounds, record_rounds
from fa4opt.trace.probing import built_subject
from fa4opt.trace.recorded import find_recording
from fa4opt.trace.summary import summarize

FEWEST_ROUNDS = 4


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
    """A is the starting config, and B has the change. With no change, B is A again, which shows
    the noise. The gate is not run, so a change may be faster and wrong."""
    if rounds < FEWEST_ROUNDS:
        raise BadInput(f"an interval needs at least {FEWEST_ROUNDS} rounds")
    load_family(kernel)
    (workload,) = workloads_of([shape])
    source = Kernel.here(kernel, [workload])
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
            return showing.diff(a, b, stage=stage)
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
    return Compared(found, (mine[0], theirs[0]))
