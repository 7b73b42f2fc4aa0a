"""Tuned configs: the user's file first, then the one that ships."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
from fa4opt.runtime.by_class import ClassIndex
from fa4opt.workloads import Workload, parse_workload
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.classes import CallClass
from fa4opt.workloads.families import family_of
from fa4opt.workloads.ragged import Batch

if TYPE_CHECKING:
    from fa4opt.runtime.nearest import NearestIndex

Version = tuple[int, int, int] | None  # of a file, if it exists


class Measured(Record):
    """Against the config that was in use, on batches that the search never timed."""

    speedup: float
    worst: float  # of the parts of the class
    batches: int
    run: str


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
    for_class: str | None = None  # the class of ragged calls that `shape` is typical of
    lends: bool = False  # it also serves the classes that are like its own
    measured: Measured | None = None
    kernel_digest: str | None = None  # while the source is this one, so is the binary

    @property
    def title(self) -> str:
        return self.for_class or self.shape

    @property
    def slot(self) -> tuple[str, str, str]:
        return self.kernel, self.device, self.title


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
    own = {(entry.kernel, entry.title) for entry in yours}
    entries = (*yours, *(entry for entry in shipped if (entry.kernel, entry.title) not in own))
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
    """The usable entries of one kernel.

    An entry for a class serves only that class, on which it was confirmed, unless it lends its
    config as the shipped ones do. An entry for one shape serves the nearest shapes.
    """

    def __init__(self, kernel: Kernel, entries: Sequence[Tuned]) -> None:
        self._classes: ClassIndex[_Candidate] = ClassIndex()
        self._shapes: dict[str, list[_Candidate]] = {}  # by family
        self._nearest: dict[str, NearestIndex] = {}
        rejected = [(e.shape, e.config) for e in entries if e.rejected]
        for entry in entries:
            if (entry.shape, entry.config) not in rejected:
                with suppress(BadInput):  # its shape or its knobs are not known here
                    self._add(kernel, entry)

    def _add(self, kernel: Kernel, entry: Tuned) -> None:
        kernel.require_declared(workload := parse_workload(entry.shape))
        candidate = _Candidate(entry, workload, kernel.read_stored(entry.config))
        if isinstance(workload, Batch):
            self._classes.add(CallClass.of(workload), candidate, entry.lends)
        if not entry.for_class:
            self._shapes.setdefault(family_of(workload).name, []).append(candidate)

    def best_first(self, workload: Workload) -> Iterator[tuple[_Candidate, bool]]:
        """Each candidate, and whether it was tuned for this very workload or its class."""
        call = None
        if self._classes and isinstance(workload, Attention):
            # A ragged kernel runs a dense forward pass as the same requests.
            call = CallClass.of(workload) if workload.ragged or not workload.backward else None
        is_batch = isinstance(workload, Batch)
        own = [(each, True) for each in self._classes.own(call)] if call else []
        if is_batch:
            yield from own
        yield from self._by_shape(workload)
        if call:
            yield from () if is_batch else own
            yield from ((each, False) for each in self._classes.nearest_first(call))

    def _by_shape(self, workload: Workload) -> Iterator[tuple[_Candidate, bool]]:
        if not (candidates := self._shapes.get(family := family_of(workload).name)):
            return
        if not (nearest := self._nearest.get(family)):
            from fa4opt.runtime.nearest import NearestIndex  # so that NumPy loads only when needed

            nearest = self._nearest[family] = NearestIndex([each.workload for each in candidates])
        same = nearest.same_as(workload)
        for position in same:
            yield candidates[position], True
        for position in nearest.nearest_first(workload):
            if position not in same:
                yield candidates[position], False


@lru_cache(maxsize=32)
def _index(kernel: Kernel, device: str | None, path: Path, version: Version) -> _Index:
    def fitting(entries: Sequence[Tuned]) -> list[Tuned]:
        own = (e for e in entries if e.kernel == kernel.reference and e.arch in (None, kernel.arch))
        return sorted(own, key=lambda entry: (entry.device != device, not entry.for_class))

    return _Index(kernel, fitting(_read(path, version)) + fitting(_shipped()))


def choose(
    kernel: Kernel, workload: Workload, device: str | None = None, file: Path | None = None
) -> tuple[Config, Tuned | None]:
    """The config of this call's class, or of the nearest tuned one that can run it, and its entry;
    else the kernel's default.

    Among equally near ones the user's entry beats a shipped one, and this card's beats another's.
    `file` is read in place of the user's.
    """
    kernel.require_declared(workload)
    path = file or _user_file()
    for candidate, is_own in _index(kernel, device, path, _version(path)).best_first(workload):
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
    """Replace the entry for the same kernel, card and class or shape. All others stay."""
    if _is_pipe_or_device(path := tuned_file()):
        Store(entries=(entry,)).write(path)
        return
    path = path.resolve()  # so that every link to one file takes the same lock
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        stored = _AnyStore.read(path).entries if path.exists() else ()
        kept = [other for other in stored if _slot(other) != entry.slot]
        _AnyStore(
            entries=tuple(sorted([*kept, entry.model_dump(exclude_none=True)], key=_slot))
        ).write(path)


def _slot(stored: Any) -> tuple[str, ...]:
    fields = stored if isinstance(stored, dict) else {}
    title = fields.get("for_class") or fields.get("shape")
    return str(fields.get("kernel")), str(fields.get("device")), str(title)
