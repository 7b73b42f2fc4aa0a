"""`--patch` outside a run: a patched copy of a kernel that lasts as long as one command."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fa4opt.commands.arguments import config_of
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.judge.patches.sources import Sources, read_patch
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.workloads import Workload


@contextmanager
def patched(kernel: Kernel, patch: Path | None) -> Iterator[Kernel]:
    """With no patch, the kernel itself."""
    if not patch:
        yield kernel
        return
    text = read_patch(patch)
    with TemporaryDirectory(prefix="fa4opt-") as folder, Sources(Path(folder), kernel) as sources:
        try:
            copy = sources.kernel((sources.store(text),))
            _ = copy.info  # a spec that cannot be loaded is refused here
        except KernelFailed as failure:
            raise BadInput(f"{patch} cannot be used: {failure}") from None
        yield copy


def patched_config(
    original: Kernel,
    copy: Kernel,
    workload: Workload,
    start: str | None,
    settings: Sequence[str],
    device: str | None = None,
) -> Config:
    """Tuned configs belong to the original, while `settings` may name a knob that is new."""
    if not copy.patched:
        return config_of(copy, workload, start, settings, device)
    config = copy.complete(config_of(original, workload, start, (), device))
    config = copy.overridden(workload, config, copy.read_settings(list(settings)))
    copy.check(workload, config)
    return config
