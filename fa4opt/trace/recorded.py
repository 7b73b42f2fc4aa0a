"""The real traces that ship with fa4opt, for machines with no GPU."""

from contextlib import suppress
from pathlib import Path

from fa4opt.core.errors import BadInput, Fa4optError
from fa4opt.core.paths import bundled
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config, spell_config
from fa4opt.spec import bundled_kernels
from fa4opt.trace.file import SUFFIX, load_header, load_trace
from fa4opt.trace.model import Level, Trace
from fa4opt.workloads import Workload, parse_workload


def open_trace(path: Path) -> Trace:
    """Load a trace for showing: marked as a recording if it is one of ours, and without any
    advice that the installed kernel would refuse."""
    trace = load_trace(path)
    header = trace.header
    if path.resolve().is_relative_to(bundled("traces").resolve()):
        trace = trace.with_header(source="recorded")
    # A file must not choose what code is loaded, so a kernel's name is never taken for a path.
    if header.kernel not in bundled_kernels():
        return trace
    with suppress(Fa4optError):  # a config that is not known here keeps its advice
        kernel = Kernel.named(header.kernel).for_arch(header.environment.arch)
        workload = parse_workload(header.shape)
        remedies = reversed(kernel.info.remedies)  # of two that give one reason, the first counts
        recovers = {(each.kind, each.why): each.recovers for each in remedies}
        usable = [
            each.but(recovers=each.recovers or recovers.get((each.kind, each.why)))
            for each in header.advice
            if each.change.keys().isdisjoint(kernel.info.retired)
            if kernel.allows(workload, kernel.read_stored(header.config | each.change))
        ]
        return trace.with_header(advice=tuple(usable))
    return trace


def find_recording(
    kernel: str,
    workload: Workload,
    plain: bool,
    settings: Config,
    level: Level,
    whatif: bool = False,
) -> Path:
    """The recording of exactly this: the plain or the tuned config, with `settings` on top."""
    paths = sorted(bundled("traces").glob(f"{'whatif/' if whatif else ''}*{SUFFIX}"))
    headers = {path: load_header(path) for path in paths}
    same = {p: h for p, h in headers.items() if (h.kernel, h.shape) == (kernel, workload.key)}
    start = "plain" if plain else "tuned"
    base = next((h.config for p, h in same.items() if p.stem.endswith(f"-{start}")), None)
    for path, header in same.items():
        if base and header.config == base | settings and header.level == level:
            return path
    asked = f"{workload.key} --from {start} {spell_config(settings)}".strip()
    if not any(header.kernel == kernel for header in headers.values()):
        asked = f"--kernel {kernel}"
    flags = (f"{h.shape}{' --from plain' if 'plain' in p.stem else ''}" for p, h in headers.items())
    raise BadInput(
        f"with no GPU, only recorded traces can be shown, and {asked}"
        f"{' --level grid' if level == 'grid' else ''} was not recorded. The recordings are: "
        + "; ".join(f"--shape {each}" for each in flags)
    )
