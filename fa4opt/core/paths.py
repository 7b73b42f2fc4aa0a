"""Where things are kept."""

import errno
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from platformdirs import user_cache_path, user_config_path

PACKAGE = Path(__file__).resolve().parents[1]
MAX_STEM = 160  # characters; file systems allow names of 255
LEAST_ROOM = 16 * 2**20  # bytes; a compile needs a few MiB

SETTINGS, LEDGER, MIX, PATCHES = "run.json", "ledger.jsonl", "mix.json", "patches"  # of a run
MANIFEST = "artifact.json"  # of a build, in the cache or in a bundle


def bundled(folder: str) -> Path:
    """A top-level folder such as `kernels`: inside an installed wheel, else in the checkout."""
    inside = PACKAGE / "_bundled"
    return (inside if inside.is_dir() else PACKAGE.parent) / folder


def file_stem(key: str) -> str:
    """A workload's key, shortened if it is too long for a file's name, as a batch's can be."""
    if len(key) <= MAX_STEM:
        return key
    return f"{key[: MAX_STEM - 17]}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def _chosen(variable: str) -> Path | None:
    """The path that the user put in an environment variable."""
    return Path(text).expanduser().absolute() if (text := os.environ.get(variable)) else None


def cache_folder() -> Path:
    return _chosen("FA4OPT_CACHE") or user_cache_path("fa4opt")


def tuned_file() -> Path:
    return _chosen("FA4OPT_TUNED") or user_config_path("fa4opt") / "tuned.json"


def bundle_folder() -> Path | None:
    return _chosen("FA4OPT_BUNDLE")


def ideas_folder() -> Path:
    return _chosen("FA4OPT_IDEAS") or user_config_path("fa4opt") / "ideas"


def record_file() -> Path | None:
    return _chosen("FA4OPT_RECORD")


def pools_folder() -> Path:
    return _chosen("FA4OPT_POOLS") or bundled("experiments") / "pools"


def require_room() -> None:
    """Raise if a disk that compilers and workers write to is full."""
    for folder in (cache_folder(), Path(tempfile.gettempdir())):
        if folder.exists() and shutil.disk_usage(folder).free < LEAST_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
