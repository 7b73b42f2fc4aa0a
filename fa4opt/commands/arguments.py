"""Turns the arguments that several commands share into kernels, workloads and configs."""

from collections.abc import Callable, Sequence

from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime.tuned import config_for
from fa4opt.workloads import Workload
from fa4opt.workloads.lists import read_mix
from fa4opt.workloads.mix import Coverage, Mix, require_covered

Say = Callable[[str], None]  # is told what a command is busy with


def ignore(_: object) -> None:
    """The default for a callback that reports progress."""


def load_family(kernel: str | None) -> None:
    """Call this before reading shapes, since they may be of the named kernel's own family."""
    if kernel:
        Kernel.named(kernel)


def workloads_of(shapes: Sequence[str]) -> list[Workload]:
    return read_mix(shapes).workloads


def coverage_by_any(name: str | None, mix: Mix, file: object) -> Coverage:
    """Which calls the named kernel takes, or with no name each call's own default. It is bad input
    if there are none."""
    coverage = mix.coverage(lambda each: Kernel.here(name, [each]).require_supported(each))
    require_covered(coverage, file)
    return coverage


def config_of(
    kernel: Kernel,
    workload: Workload,
    start: str | None,
    settings: Sequence[str] | None,
    device: str | None = None,
) -> Config:
    """The starting config with `--set` on top, once the kernel has agreed to run it."""
    turned = kernel.read_settings(list(settings or []))
    config = kernel.info.plain if start == "plain" else config_for(kernel, workload, device)
    config = kernel.overridden(workload, config, turned)
    kernel.check(workload, config)
    return config
