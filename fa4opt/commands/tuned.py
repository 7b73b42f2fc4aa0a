"""`tuned`."""

from pathlib import Path

from fa4opt.commands import staleness
from fa4opt.commands.session import Request
from fa4opt.commands.watching import Watcher, watched_session
from fa4opt.core.paths import tuned_file
from fa4opt.core.records import Record
from fa4opt.kernel import Kernel, default_kernels
from fa4opt.workloads import parse_workload


class TunedConfigs(Record):
    path: Path  # of the user's own
    entries: tuple[staleness.Examined, ...]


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
        examined = staleness.examine(source, jobs)
        if recheck and (stale := [each.entry for each in examined if each.state == "stale"]):
            workloads = [parse_workload(entry.shape) for entry in stale]
            # A run holds one kernel.
            folder = out / source.info.name if out and source.folder != usual.folder else out
            request = Request(
                folder, workloads, source.reference, "plain", device="cuda", jobs=jobs
            )
            with watched_session(request, watcher) as session:
                staleness.recheck(session, stale)
            examined = staleness.examine(source, jobs)
        found += examined
    return TunedConfigs(path=tuned_file(), entries=tuple(found))
