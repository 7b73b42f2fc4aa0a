"""A run's folder: its fixed settings in `run.json`, and its ledger."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import LEDGER, MIX, SETTINGS, file_stem
from fa4opt.core.records import Source, Stored, require_writable
from fa4opt.kernel import Kernel
from fa4opt.ledger.classes import LoadClass
from fa4opt.ledger.entries import Entry, Ledger, each_entry, read_entries
from fa4opt.workloads.mix import Coverage
from fa4opt.workloads.saved_inputs import SavedInputs

Start = Literal["tuned", "plain"]


class Settings(Stored):
    """What must stay the same for a run's entries to be comparable."""

    noun = "run"

    kernel: str
    kernel_digest: str
    other_digests: dict[str, str] = {}  # of a load's other kernels, by name
    source: Source
    device: str
    toolchain: str
    start: Start
    seed: int  # for the proposers
    gate_seed: int
    inputs: tuple[SavedInputs, ...] = ()
    max_error: float | None = None  # as a share of the output's norm, beside the gate's own budget


class StoredMix(Stored):
    """The shapes that a search was asked for."""

    noun = "mix of shapes"

    weighted: bool  # they came from a model, so the budget follows their cost
    coverage: Coverage
    classes: tuple[LoadClass, ...] = ()
    arguments: tuple[str, ...] = ()  # that named the load on the command line
    own_kernels: bool = False  # each class has the kernel that the runtime calls for it

    @property
    def shapes(self) -> list[str]:
        """Those to search. An older run has no classes, and searches each of its shapes."""
        return [each.shape for each in self.classes or self.coverage.covered]

    def including(
        self, kept: "StoredMix | None", opened: Sequence[LoadClass], entries: Sequence[Entry]
    ) -> Self:
        """With the classes that were just opened, and those of an earlier load that were begun."""
        begun = {entry.shape for entry in entries}
        known = {each.shape: each for each in (*self.classes, *opened)}
        for each in kept.classes if kept else ():
            if each.shape in begun and each.shape not in known:
                known[each.shape] = each.but(share=0.0, weight=0.0)
            elif each.shape in begun and each.tuning != known[each.shape].tuning:
                raise BadInput(
                    f"this run has tuned {each.name} on other batches, so its results cannot be "
                    "continued. Choose a new --out."
                )
        unopened = not self.classes and {*self.shapes} - known.keys()  # in an older run
        return self if unopened else self.but(classes=tuple(known.values()))

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        return cls.read(folder / MIX) if (folder / MIX).exists() else None


def has_entries(folder: Path) -> bool:
    return (folder / LEDGER).is_file() and (folder / LEDGER).stat().st_size > 0


def read_settings(folder: Path) -> Settings | None:
    """None if no run has begun in the folder."""
    # A run that is starting writes its settings before its ledger, so look in the other order.
    if has_entries(folder) and not (folder / SETTINGS).exists():
        raise BadInput(
            f"{folder} has a ledger but no {SETTINGS}, which says how its entries were measured. "
            "Put that file back, or start a new run in another folder."
        )
    return Settings.read(folder / SETTINGS) if (folder / SETTINGS).exists() else None


def kernel_of(settings: Settings, entries: Sequence[Entry]) -> Kernel:
    """As it is on the run's GPU."""
    kernel = Kernel.named(settings.kernel)
    return kernel.for_arch(entries[0].environment.arch) if entries else kernel


def of_first_kernel(settings: Settings | None, entries: Iterable[Entry]) -> list[Entry]:
    """Ideas and patches are for one kernel, though a load may have needed others."""
    return [each for each in entries if not settings or each.kernel in (None, settings.kernel)]


def trace_path(folder: Path, shape: str, identity: str | None) -> Path:
    return folder / "traces" / f"{file_stem(shape)}-{identity}.fa4trace"


def kept_traces(folder: Path, entries: Sequence[Entry]) -> dict[int, Path]:
    """By the id of their entry."""
    paths = {entry.id: trace_path(folder, entry.shape, entry.identity) for entry in entries}
    return {number: path for number, path in paths.items() if path.exists()}


def require_settings(folder: Path) -> Settings:
    if not (settings := read_settings(folder)):
        cause = f"it has no {SETTINGS}" if folder.exists() else "it does not exist"
        raise BadInput(f"{folder} is not a run's folder: {cause}")
    return settings


def entries_in(folder: Path) -> Iterator[Entry]:
    return each_entry(folder / LEDGER) if has_entries(folder) else iter(())


def read_run(folder: Path) -> tuple[Settings, list[Entry]]:
    return require_settings(folder), read_entries(folder / LEDGER) if has_entries(folder) else []


class Run:
    """A run that is open for writing. There is one writer at a time."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        require_writable(folder / SETTINGS)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._lock = folder, FileLock(folder / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise BadInput(f"another fa4opt process is writing to {folder}") from None
        try:
            self.settings = self._adopt(settings)
            self.ledger = Ledger(folder / LEDGER)
        except BaseException:
            self._lock.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.close()
        self._lock.release()

    def _adopt(self, wanted: Settings) -> Settings:
        if not (stored := read_settings(self.folder)):
            wanted.write(self.folder / SETTINGS)
            return wanted
        fixed = {"kernel": "kernel", "source": "kind of measurement", "device": "GPU"}
        fixed |= {"toolchain": "toolchain", "start": "--from", "max_error": "--max-error"}
        if stored.source == "measured":
            fixed["kernel_digest"] = "kernel source"
        for field, what in fixed.items():
            if (was := getattr(stored, field)) != (now := getattr(wanted, field)):
                raise BadInput(
                    f"{self.folder} was started with another {what} ({was!s:.40}; now {now!s:.40})"
                    ", so its results cannot be continued. Choose a new --out."
                )
        if [each.content for each in stored.inputs] != [each.content for each in wanted.inputs]:
            raise BadInput(f"{self.folder} was started with other --inputs. Choose a new --out.")
        for name, digest in wanted.other_digests.items() if stored.source == "measured" else ():
            if stored.other_digests.get(name, digest) != digest:
                raise BadInput(
                    f"{self.folder} was started with another source of the {name} kernel, so its "
                    "results cannot be continued. Choose a new --out."
                )
        others = wanted.other_digests | stored.other_digests
        if (stored.inputs, stored.other_digests) != (wanted.inputs, others):  # files may have moved
            stored = stored.but(inputs=wanted.inputs, other_digests=others)
            stored.write(self.folder / SETTINGS)
        return stored
