"""Reads and publishes entries of the build cache, which many processes and machines may share."""

import errno
import hashlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from fa4opt.build.artifact import LOADED, MANIFEST, Artifact, Manifest
from fa4opt.core.errors import BadInput, RunFailed

# An NFS client remembers for up to a minute that a name was missing.
LATE_SECONDS = 65
POLL_SECONDS = 0.1
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)


def file_digests(folder: Path) -> dict[str, str]:
    """Of the files that are loaded from an entry."""
    paths = (folder / name for name in LOADED)
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in paths if p.exists()}


def read_entry(folder: Path) -> Artifact | None:
    """The entry, or None if it is missing or its files are not those that were built."""
    try:
        stats = [(path.name, path.stat()) for path in sorted(folder.iterdir())]
        return _verified(folder, *((n, s.st_ino, s.st_size, s.st_ctime_ns) for n, s in stats))
    except (OSError, BadInput):
        return None


@lru_cache(maxsize=1024)
def _verified(folder: Path, *state: object) -> Artifact:
    """A model asks for the same entry at every new shape, so unchanged files are read only once."""
    manifest = Manifest.read(folder / MANIFEST)
    if not manifest.files or manifest.files != file_digests(folder):
        raise BadInput(f"the files in {folder} are not those that its manifest lists")
    return Artifact(folder=folder, manifest=manifest)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield a draft of a cache entry, which appears whole or not at all.

    It takes the place of a damaged entry. If another process publishes first, that entry stays.
    """
    with _naming_the_cache(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
        patience = 0 if folder.exists() else LATE_SECONDS
    try:
        yield draft
        with _naming_the_cache(folder):
            draft.chmod(0o755)
            if not _rename(draft, folder) and not _becomes_whole(folder, patience):
                _replace_damaged(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _rename(draft: Path, folder: Path) -> bool:
    """Returns whether the name was free."""
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in _TAKEN:
            raise
        return False
    return True


def _becomes_whole(folder: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not read_entry(folder):
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _replace_damaged(draft: Path, folder: Path) -> None:
    """The lock keeps a second process from removing the entry that the first has just repaired."""
    with (
        FileLock(folder.with_name(f".{folder.name}.lock")),
        tempfile.TemporaryDirectory(
            prefix=".damaged-", dir=folder.parent, ignore_cleanup_errors=True
        ) as bin_,
    ):
        if not read_entry(folder):
            with suppress(FileNotFoundError):
                folder.rename(Path(bin_, folder.name))
            if not _rename(draft, folder):
                _becomes_whole(folder, LATE_SECONDS)


@contextmanager
def _naming_the_cache(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"cannot write to the build cache {folder.parent}: {error.strerror}. "
            "Set FA4OPT_CACHE to a folder that you can write to and that has room."
        ) from None
