"""`cache`."""

import re
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache as kept
from pathlib import Path
from typing import Literal

from fa4opt.build.artifact import CUBIN, LIBRARY, LOADED, MANIFEST, SIGNATURE, Manifest, cache_key
from fa4opt.build.cache import read_entry
from fa4opt.build.toolchain import TOOLCHAIN
from fa4opt.core.errors import BadInput, Fa4optError, NewerFormat
from fa4opt.core.paths import cache_folder
from fa4opt.core.records import Record
from fa4opt.kernel import Kernel
from fa4opt.spec import bundled_kernels

ABANDONED_SECONDS = 24 * 3600  # no compile takes this long
_ENTRY = re.compile(r"([\w-]{1,40}?)-([0-9a-f]{24})(?:-[0-9a-f]{8})?")
_DRAFT = re.compile(r"\.(draft|damaged)-\w{8}")

State = Literal["current", "outdated", "other", "damaged"]


class CacheEntry(Record):
    name: str
    kernel: str
    state: State  # "other" is of another toolchain or a user's kernel, and cannot be judged here
    bytes: int
    built: datetime


class Cache(Record):
    folder: Path
    entries: tuple[CacheEntry, ...]  # that remain, the oldest first
    bytes: int
    removed: tuple[CacheEntry, ...]


def cache(*, prune: bool = False, max_mb: int | None = None) -> Cache:
    """List the build cache. `prune` removes what is damaged or outdated, and then the oldest
    entries until `max_mb` remain. Nothing else in the folder is touched."""
    if max_mb is not None and not prune:
        raise BadInput("--max-mb says how far to trim, so it needs --prune")
    folder = cache_folder()
    found = []
    for path in folder.iterdir() if folder.exists() else ():
        with suppress(FileNotFoundError):  # another process has just moved it
            if entry := _describe(path):
                found.append(entry)
    found.sort(key=lambda entry: entry.built)
    removed = _unwanted(found, max_mb) if prune else []
    for entry in removed:
        with suppress(FileNotFoundError):
            shutil.rmtree(folder / entry.name)
    gone = {entry.name for entry in removed}
    left = tuple(entry for entry in found if entry.name not in gone)
    size = sum(entry.bytes for entry in left)
    return Cache(folder=folder, entries=left, bytes=size, removed=tuple(removed))


def _unwanted(entries: list[CacheEntry], max_mb: int | None) -> list[CacheEntry]:
    unwanted = [each for each in entries if each.state in ("damaged", "outdated")]
    usable = [each for each in entries if each.state in ("current", "other")]
    size = sum(each.bytes for each in usable)
    for entry in usable:
        if max_mb is not None and size > max_mb * 10**6:
            unwanted.append(entry)
            size -= entry.bytes
    return unwanted


def _describe(path: Path) -> CacheEntry | None:
    """None for what may be the user's. A name alone does not tell."""
    named = _ENTRY.fullmatch(path.name)
    if not (named or _DRAFT.fullmatch(path.name)) or not path.is_dir() or path.is_symlink():
        return None
    built, files = path.stat().st_mtime, [each for each in path.rglob("*") if not each.is_dir()]
    if named:
        state = _state(path, named[1], named[2])
    else:
        abandoned = time.time() - built > ABANDONED_SECONDS
        state = "damaged" if abandoned and all(map(_is_compiled, files)) else None
    return state and CacheEntry(
        name=path.name,
        kernel=named[1] if named else "",
        state=state,
        bytes=sum(file.lstat().st_size for file in files),
        built=datetime.fromtimestamp(int(built), UTC),
    )


def _is_compiled(file: Path) -> bool:
    return file.name in (*LOADED, MANIFEST, "host.o") or file.match("cutlass*.cubin")


def _state(path: Path, kernel: str, key: str) -> State | None:
    names = {each.name for each in path.iterdir()}
    if names - {*LOADED, MANIFEST} or not all(each.is_file() for each in path.iterdir()):
        return None
    try:
        made = Manifest.read(path / MANIFEST)
    except NewerFormat:
        return "other" if CUBIN in names else None
    except BadInput:
        return "damaged" if CUBIN in names and names & {LIBRARY, SIGNATURE} else None
    if not read_entry(path):
        return "damaged" if made.files else "outdated"
    if made.toolchain != TOOLCHAIN or not (digest := _source_digest(kernel, made.arch)):
        return "other"
    is_current = cache_key(digest, made.parameters, made.arch, made.stage) == key
    return "current" if is_current else "outdated"


@kept
def _source_digest(name: str, arch: str) -> str | None:
    with suppress(Fa4optError):  # the package that it adapts may not be installed
        return Kernel.named(name).for_arch(arch).digest if name in bundled_kernels() else None
    return None
