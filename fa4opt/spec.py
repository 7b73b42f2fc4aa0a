"""What a kernel tells fa4opt about itself, and how its folder is loaded."""

import hashlib
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import Field

from fa4opt.core.backends import SOURCE_SUFFIXES
from fa4opt.core.cards import ARCHS
from fa4opt.core.errors import BadInput
from fa4opt.core.folders import COPIES_MARK, import_from, siblings_of
from fa4opt.core.paths import bundled
from fa4opt.core.records import Record
from fa4opt.knobs import Config, Knob, Value, plain_config
from fa4opt.workloads import families

MAIN = "main"  # the stage that every call has
DENSE_FIELDS = (
    *("batch", "seqlen_q", "seqlen_k", "heads", "kv_heads", "head_dim"),
    *("causal", "dtype", "lse"),
)
DEFAULT_KERNEL = "hopper"
SPEC_FILE = "spec.py"
_NOT_SOURCE = (COPIES_MARK, "run.json", "pyvenv.cfg", "conda-meta")
_RELATIVE_IMPORT = re.compile(r"(?m)^\s*from +(\.+)([\w.]*) +import *(\([^)]*\)|(?:.*\\\n)*.*)")


class Launch(Record):
    """Everything about a launch that is not in the binary."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: dict[str, int] = {}  # run-time values that knobs decide
    others: dict[str, "Launch"] = {}  # the call's other stages; fa4opt fills this in


class Labels(Record):
    """Names for what a trace finds in the binary."""

    symbol: str = ""  # text in the kernel's symbol, by which `inspect` knows it
    roles: tuple[str, ...] = ()  # in rising order of registers
    warps: dict[int, str] = {}  # by number, where the warps of one role run different code
    mbarriers: dict[int, str] = {}  # by the literal offset in the wait's address
    named_barrier: str = "wait barrier"
    barrier_sizes: dict[int, str] = {}  # other names for named barriers, by their count of threads
    products: dict[str, str] = {}  # name -> text in its tensor instructions; the first match wins
    helpers: tuple[str, ...] = ()  # files whose lines say nothing about what the code is doing
    tile_wait: str | None = None  # a tile starts after this wait
    # Where dynamic shared memory then holds the tile's id, which is negative if there is no tile.
    # With None, every pass of the wait starts a tile, and tiles are numbered as they start.
    tile_offset: int | None = 0


class Remedy(Record):
    """Which knob answers which finding. Earlier remedies are suggested first."""

    kind: str
    causes: tuple[str, ...] = ()  # with none, it answers every finding of its kind
    options: tuple[Config, ...]  # the first that is allowed is suggested
    unless: dict[str, tuple[Value, ...]] = {}  # not for a config that has any of these values
    why: str
    recovers: float | None = None  # how much of the finding's time it usually wins back, up to 1


class Support(Record):
    """A family that a kernel takes. A workload must leave all other fields at their defaults."""

    family: str
    fields: tuple[str, ...]
    values: dict[str, tuple[Value, ...]] = {"dtype": ("bf16", "fp16")}  # where not all will do


PLAIN_DENSE = Support(family="dense", fields=DENSE_FIELDS)


class KernelInfo(Record):
    name: str = Field(pattern=r"^[\w-]{1,40}$")  # it names folders
    archs: tuple[str, ...] = Field(min_length=1)
    knobs: tuple[Knob, ...]
    labels: Labels = Labels()
    remedies: tuple[Remedy, ...] = ()
    # What usually wins, whatever the workload, from the most important down. A search starts with
    # the first allowed option of every entry together, and then tries the other options.
    likely: tuple[tuple[Config, ...], ...] = ()
    caveat: str = ""  # shown with whatever is built
    supports: tuple[Support, ...] = Field((PLAIN_DENSE,), min_length=1)
    retired: tuple[str, ...] = ()  # knobs that it once had, which stored configs may name
    # Files, by name, that only choose and refuse configs. An edit of these discards no build.
    advice: tuple[str, ...] = ()
    fallback: bool = True  # if bundled, it is the default for workloads that the usual one refuses
    backward: str = ""  # a bundled kernel that its name stands for where all workloads are `-bwd`
    compiled: bool = True  # False for a plain Python function, which has no binary of its own

    @property
    def plain(self) -> Config:
        return plain_config(self.knobs)


class Borrowed(Record):
    """Source of another package that a kernel is compiled from, and that patches may edit.

    A patched copy of the kernel's folder holds these files too, under the same names.
    """

    home: str = ""  # their folder, as a diff of that package names it
    files: tuple[Path, ...] = ()


class StageSpec(ABC):
    """One launch of a call. It has a cubin and a cache entry of its own."""

    @abstractmethod
    def code_parameters(self, workload: Any, config: Config) -> dict[str, Value]:
        """All that the compiled code depends on."""

    @abstractmethod
    def compile(self, parameters: dict[str, Value], options: str) -> Any:
        """The result of `cute.compile` with these options, or a `DeviceCode` from another
        compiler. This must need no GPU."""

    def labels(self, parameters: dict[str, Value]) -> Labels:
        """Names for this variant's binary."""
        return Labels()

    def code_shift(self, parameters: dict[str, Value]) -> int:
        """Idle instructions to put ahead of the compiled code, to change its alignment."""
        return 0

    @abstractmethod
    def launch(self, workload: Any, config: Config, sms: int) -> Launch:
        """How the stage is launched on a GPU with `sms` SMs."""


class KernelSpec(StageSpec):
    """A kernel's folder has a `spec.py` whose `SPEC` is one of these. It loads with no DSL.

    It is also the spec of the main stage.
    """

    info: KernelInfo
    other_stages: Mapping[str, StageSpec] = {}  # by names that can be keyword arguments

    def for_arch(self, arch: str) -> "KernelSpec":
        """The spec for one of `info.archs`, where they differ. `SPEC` is that of the first.

        `bind` and `hard_cases` are asked of `SPEC` itself, so they must suit every architecture.
        """
        return self

    def borrowed(self) -> Borrowed:
        return Borrowed()

    def kept_stages(self, workload: Any) -> tuple[str, ...]:
        """Those that only the first call launches. A trace leaves them out."""
        return ()

    def default(self, workload: Any) -> Config:
        """What to run where nothing has been tuned."""
        return self.info.plain

    @abstractmethod
    def check(self, workload: Any, config: Config) -> None:
        """Raise `BadInput`, with the arithmetic and a way out, if this cannot run."""

    def canonical(self, workload: Any, config: Config) -> Config:
        """Reset the knobs that cannot help here, so that a search does not spend trials on them."""
        return config

    def transfers(self, tuned_for: Any, workload: Any) -> bool:
        """Whether a config that was tuned for another workload is a better guess than `default`."""
        return True

    def fit(self, workload: Any, config: Config) -> Config:
        """A config that was tuned for another shape, less what is known to harm this one."""
        return config

    def labels(self, parameters: dict[str, Value]) -> Labels:
        """Names for this variant's binary, where `info.labels` cannot hold for all of them."""
        return self.info.labels

    def is_default_for(self, workload: Any) -> bool:
        """Whether this bundled kernel is a better default here than the usual one."""
        return False

    def stages(self, workload: Any, config: Config) -> tuple[str, ...]:
        """The launches of one call, in order: `MAIN`, and any of `other_stages`."""
        return (MAIN,)

    def for_stage(self, name: str) -> StageSpec:
        return self if name == MAIN else self.other_stages[name]

    @abstractmethod
    def bind(self, function: Any, workload: Any, config: Config, sms: int) -> Callable[..., None]:
        """Wrap the loaded function in one that takes the workload's arguments.

        The loaded functions of the call's other stages come as keyword arguments. The result
        launches every stage, and owns any scratch memory that passes between them.
        """

    def hard_cases(self, workload: Any, thorough: bool) -> Sequence[Any]:
        """The gate's inputs, each in a form that the binary for `workload` can run."""
        return workload.hard_cases(thorough)

    def recipe(self, workload: Any, config: Config) -> str | None:
        """Code that runs this variant without fa4opt, if there is such a thing."""
        return None


def default_kernel(arch: str | None) -> str:
    """The name of the kernel to use on this architecture when none is asked for."""
    return "upstream" if arch in ARCHS and ARCHS[arch].blackwell else DEFAULT_KERNEL


def bundled_kernels() -> list[str]:
    return sorted(path.parent.name for path in bundled("kernels").glob(f"*/{SPEC_FILE}"))


def kernel_folder(name: str) -> Path:
    """The folder of a bundled kernel, or of the path to a folder or to its `spec.py`."""
    if name in (known := bundled_kernels()):
        return bundled("kernels") / name
    path = os.path.expanduser(name)  # noqa: PTH111 (never raises)
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise BadInput(
            f"unknown kernel {name!r}: there is no such path, and the kernels are: "
            f"{', '.join(known)}"
        )
    found = Path(path)
    if not found.is_dir() and found.name != SPEC_FILE:
        raise BadInput(f"{name} is not a kernel; give a folder that has a {SPEC_FILE}")
    folder = (found if found.is_dir() else found.parent).resolve()
    if not (folder / SPEC_FILE).is_file():
        raise BadInput(f"{name} is not a kernel's folder: it has no {SPEC_FILE}")
    return folder


def is_source(name: str) -> bool:
    """Whether a file of this name counts as a kernel's source, for any backend."""
    return name.endswith(SOURCE_SUFFIXES) and not Path(name).name.startswith(".")


def source_files(folder: Path) -> list[Path]:
    """The source in a kernel's folder, leaving out the runs and environments kept in it."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = (name for name in folders if _holds_source(Path(parent, name)))
        found += [Path(parent, name) for name in files if is_source(name)]
    return sorted(found)


def _holds_source(folder: Path) -> bool:
    return folder.name[0] != "." and not any((folder / mark).exists() for mark in _NOT_SOURCE)


def read_sources(folder: Path, borrowed: Iterable[Path] = ()) -> dict[str, bytes]:
    """A kernel's files by name, with those that it imports from beside it as `../lib/ptx.py`.

    Nothing is imported, since the files may be a patch's.
    """
    sources = {str(path.relative_to(folder)): path.read_bytes() for path in source_files(folder)}
    siblings, names = siblings_of(folder), list(sources)
    for name in names:  # the list grows
        for wanted in _imported_files(name, sources[name]):
            path = siblings / wanted.removeprefix("../")
            if wanted.startswith("../") and wanted not in sources and path.is_file():
                sources[wanted] = path.read_bytes()
                names.append(wanted)
    return sources | {path.name: path.read_bytes() for path in borrowed}


def _imported_files(name: str, text: bytes) -> Iterator[str]:
    """The files that a module's relative imports may stand for. Not all of them exist."""
    for dots, module, names in _RELATIVE_IMPORT.findall(text.decode(errors="replace")):
        package = posixpath.join(posixpath.dirname(name), *[".."] * (len(dots) - 1))
        for imported in re.findall(r"\w+|\*", names):
            for parts in accumulate([*filter(None, module.split(".")), imported], posixpath.join):
                path = posixpath.normpath(posixpath.join(package, parts))
                yield from (f"{path}.py", f"{path}/__init__.py")


def digest_of(sources: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, text in sources.items():
        digest.update(f"{name}\0{len(text)}\0".encode() + text)
    return digest.hexdigest()


def load_spec(folder: Path, arch: str | None = None) -> KernelSpec:
    spec = _import_spec(folder)
    return spec.for_arch(arch) if arch else spec


@cache
def _import_spec(folder: Path) -> KernelSpec:
    spec = getattr(import_from(folder, Path(SPEC_FILE).stem), "SPEC", None)
    if not isinstance(spec, KernelSpec) or not isinstance(getattr(spec, "info", None), KernelInfo):
        raise TypeError("SPEC must be an instance of a KernelSpec whose info is a KernelInfo")
    own_family = any(not families.find_family(each.family) for each in spec.info.supports)
    # A family holds the truth and the budgets, so a patched copy may never supply one.
    is_copy = (folder.parent / COPIES_MARK).exists()
    if own_family and not is_copy and (folder / families.FAMILY_FILE).is_file():
        families.register_folder(folder)
    return spec
