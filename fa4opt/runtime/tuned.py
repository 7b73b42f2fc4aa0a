"""Tuned configs: the user's file first, then the one that ships."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import ConfigDict, ValidationError

from fa4opt.build.artifact import Artifact
from fa4opt.build.toolchain import is_other_supported
from fa4opt.core.cards import SM90
from fa4opt.core.errors import BadInput
from fa4opt.core.paths import bundled, tuned_file
from fa4opt.core.records import Record, Stored, first_problem
from fa4opt.kernel import Kernel, SpecFailed
from fa4opt.knobs import Config
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.families import family_of

Version = tuple[int, int, int] | None  # of a file, if it exists


class Tuned(Record):
    kernel: str
    device: str
    shape: str
    config: Config
    identity: str
    toolchain: str
    time: str
    arch: str | None = None
    sms: int = SM90.sms  # an identity depends on it; entries that lack it are from H100s and H200s
    rejected: str | None = None  # why it failed when it was checked again; it is then not used

    @property
    def slot(self) -> tuple[str, str, str]:
        return self.kernel, self.device, self.shape


class Store(Stored):
    noun = "file of tuned configs"

    entries: tuple[Tuned, ...]


class _AnyStore(Stored):
    """The same file with its entries unread, since a later release may have written some."""

    noun = Store.noun
    model_config = ConfigDict(extra="forbid")  # another program's file must not be rewritten

    entries: tuple[Any, ...]


def _version(path: Path) -> Version:
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _is_pipe_or_device(path: Path) -> bool:
    """These take what is saved, and keep nothing to read back."""
    return path.is_fifo() or path.is_char_device()


@lru_cache(maxsize=8)
def _read(path: Path, version: Version) -> tuple[Tuned, ...]:
    if not version or _is_pipe_or_device(path):
        return ()
    entries = []
    for number, entry in enumerate(_AnyStore.read(path).entries, 1):
        try:
            entries.append(Tuned.model_validate(entry))
        except ValidationError as error:
            problem = first_problem(error)
            warnings.warn(f"entry {number} of {path} is skipped: {problem}", stacklevel=1)
    return tuple(entries)


def entries_in(path: Path) -> tuple[Tuned, ...]:
    return _read(path, _version(path))


def shipped_file() -> Path:
    return bundled("experiments") / "tuned.json"


@cache
def _shipped() -> tuple[Tuned, ...]:
    return entries_in(shipped_file())


def _user_file() -> Path:
    return _file_under(*map(os.environ.get, ("FA4OPT_TUNED", "XDG_CONFIG_HOME", "HOME")))


@lru_cache(maxsize=1)
def _file_under(*environment: str | None) -> Path:
    """Working the path out takes longer than the rest of a lookup."""
    return tuned_file()


def stores() -> dict[str, tuple[Tuned, ...]]:
    """The user's entries, then the shipped ones."""
    return {"yours": entries_in(tuned_file()), "shipped": _shipped()}


def snapshot(path: Path) -> tuple[Tuned, ...]:
    """Write the entries that are in force into one file, and return them."""
    yours, shipped = stores().values()
    own = {(entry.kernel, entry.shape) for entry in yours}
    entries = (*yours, *(entry for entry in shipped if (entry.kernel, entry.shape) not in own))
    Store(entries=entries).write(path)
    return entries


@cache
def workloads_in(path: Path | None) -> frozenset[Workload]:
    """Those that a file has entries for. It is read once, so it must not change."""
    known = set()
    for entry in entries_in(path) if path else ():
        with suppress(BadInput):  # it may be of a family that is not known here
            known.add(parse_workload(entry.shape))
    return frozenset(known)


class _Candidate(NamedTuple):
    entry: Tuned
    workload: Workload
    config: Config  # with today's knobs


class _Index:
    """The usable entries of one kernel and one family."""

    def __init__(self, candidates: list[_Candidate]) -> None:
        from fa4opt.runtime.nearest import NearestIndex  # so that NumPy loads only when needed

        self._candidates = candidates
        self._nearest = NearestIndex([each.workload for each in candidates])

    def best_first(self, workload: Workload) -> Iterator[tuple[_Candidate, bool]]:
        """Each candidate, and whether it was tuned for this very workload."""
        same = self._nearest.same_as(workload)
        for position in same:
            yield self._candidates[position], True
        for position in self._nearest.nearest_first(workload):
            if position not in same:
                yield self._candidates[position], False


@lru_cache(maxsize=32)
def _index(
    kernel: Kernel, family: str, device: str | None, path: Path, version: Version
) -> _Index | None:
    fitting = [
        entry
        for entries in (_read(path, version), _shipped())
        for entry in sorted(entries, key=lambda entry: entry.device != device)
        if entry.kernel == kernel.reference and entry.arch in (None, kernel.arch)
    ]
    rejected = [(entry.shape, entry.config) for entry in fitting if entry.rejected]
    candidates = []
    for entry in fitting:
        with suppress(BadInput):  # its shape or its knobs are not known here
            kernel.require_declared(workload := parse_workload(entry.shape))
            if family_of(workload).name == family and (entry.shape, entry.config) not in rejected:
                candidates.append(_Candidate(entry, workload, kernel.read_stored(entry.config)))
    return _Index(candidates) if candidates else None


def choose(
    kernel: Kernel, workload: Workload, device: str | None = None, file: Path | None = None
) -> tuple[Config, Tuned | None]:
    """The config of the nearest tuned shape that can run this one, and its entry; else the
    kernel's default.

    Among equally near shapes the user's entry beats a shipped one, and this card's beats another's.
    `file` is read in place of the user's.
    """
    kernel.require_declared(workload)
    path = file or _user_file()
    index = _index(kernel, family_of(workload).name, device, path, _version(path))
    for candidate, is_own in index.best_first(workload) if index else ():
        if not (is_own or kernel.transfers(candidate.workload, workload)):
            continue
        try:
            return _fitted(kernel, dict(candidate.config), workload, is_own), candidate.entry
        except SpecFailed:
            raise
        except BadInput:
            continue
    return kernel.default(workload), None


def config_for(kernel: Kernel, workload: Workload, device: str | None = None) -> Config:
    return choose(kernel, workload, device)[0]


def usable_config(kernel: Kernel, entry: Tuned, workload: Workload) -> Config:
    """With today's knobs, and fitted to this workload if that is not the entry's own.

    Raises `BadInput` if the kernel does not take it for this workload."""
    return _fitted(kernel, kernel.read_stored(entry.config), workload, entry.shape == workload.key)


def _fitted(kernel: Kernel, config: Config, workload: Workload, is_own: bool) -> Config:
    if not is_own:
        config = kernel.fit(workload, config)
    kernel.check(workload, config)
    return config


def is_stale(
    entry: Tuned, kernel: Kernel, artifact: Artifact, workload: Workload, config: Config
) -> bool:
    """Whether a change to the kernel has made this shape's entry compile to another binary.

    Another version of the DSL gives other binaries anyway, so then they tell nothing.
    """
    if entry.shape != workload.key or is_other_supported(entry.toolchain):
        return False
    return artifact.identity(kernel.launch(workload, config, entry.sms)) != entry.identity


def save(entry: Tuned) -> None:
    """Replace the entry for the same kernel, card and shape. All others stay as they were."""
    if _is_pipe_or_device(path := tuned_file()):
        Store(entries=(entry,)).write(path)
        return
    path = path.resolve()  # so that every link to one file takes the same lock
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        stored = _AnyStore.read(path).entries if path.exists() else ()
        kept = [other for other in stored if _slot(other) != entry.slot]
        _AnyStore(entries=tuple(sorted([*kept, entry.model_dump()], key=_slot))).write(path)


def _slot(stored: Any) -> tuple[str, ...]:
    fields = stored if isinstance(stored, dict) else {}
    return tuple(str(fields.get(name)) for name in ("kernel", "device", "shape"))
