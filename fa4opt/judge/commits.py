"""A kernel and its tuned configs as they were at a git commit."""

import io
import os
import tarfile
from pathlib import Path
from typing import NamedTuple

from fa4opt.core import children
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.folders import COPIES_MARK
from fa4opt.kernel import Kernel
from fa4opt.runtime import tuned
from fa4opt.spec import SPEC_FILE, bundled_kernels, is_source


class Earlier(NamedTuple):
    kernel: Kernel
    tuned_file: Path  # what `tuned.choose` reads for it


def commit_named(kernel: Kernel, name: str) -> str:
    untracked = BadInput(
        f"git does not track the kernel in {kernel.folder}, so it has no earlier version. "
        "Install fa4opt from a clone with `pip install -e`, or give --kernel"
    )
    unknown = BadInput(f"git has no commit named {name!r}. A shallow clone must fetch it first")
    _git(kernel.folder, untracked, "ls-files", "--error-unmatch", SPEC_FILE)
    words = ("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    return _git(kernel.folder, unknown, *words).decode().strip()


def kernel_at(kernel: Kernel, commit: str, scratch: Path) -> Earlier | None:
    """A copy in the folder `scratch`, or None if the commit has no such kernel."""
    copy, entries = scratch / "kernels" / kernel.folder.name, tuned.stores()["yours"]
    if kernel.reference in bundled_kernels():
        shipped = tuned.shipped_file()
        _extract(kernel.folder.parent, commit, copy.parent)
        _extract(shipped.parent, commit, scratch, only=shipped.name)
        (copy.parent / COPIES_MARK).touch()
        entries += tuned.entries_in(scratch / shipped.name)
    else:
        _extract(kernel.folder, commit, copy)
    if not (copy / SPEC_FILE).exists():
        return None
    own = (each.but(kernel=str(copy)) for each in entries if each.kernel == kernel.reference)
    tuned.Store(entries=tuple(own)).write(scratch / "in-force.json")
    return Earlier(Kernel(copy), scratch / "in-force.json")


def _extract(folder: Path, commit: str, into: Path, only: str = "") -> None:
    """The source that a folder had at the commit, or `only` one of its files. None may be missed,
    or the kernel would pass for a new one."""
    failure = RunFailed(f"git cannot read {folder} as it was at {commit[:12]}")
    listed = os.fsdecode(_git(folder, failure, "ls-tree", "-rz", "--name-only", commit))
    names = [name for name in listed.split("\0") if (name == only if only else is_source(name))]
    into.mkdir(parents=True, exist_ok=True)
    if names:
        packed = _git(folder, failure, "archive", "--format=tar", commit, "--", *names)
        try:
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                archive.extractall(into, filter="data")
        except tarfile.TarError as error:
            raise RunFailed(f"{failure}: {error}") from None
    if missing := [name for name in names if not (into / name).exists()]:
        raise RunFailed(
            f"{failure}: its archive lacks {missing[0]}, as export-ignore would make it"
        )


def _git(folder: Path, failure: Exception, *words: str) -> bytes:
    """What git prints. If it fails, `failure` is raised with its complaint."""
    try:
        done = children.run(["git", "-C", folder, "--literal-pathspecs", *words])
    except FileNotFoundError:
        raise RunFailed("comparing with a commit needs git, which was not found") from None
    if done.returncode:
        raise type(failure)(f"{failure} ({done.stderr.decode(errors='replace').strip()[-300:]})")
    return done.stdout
