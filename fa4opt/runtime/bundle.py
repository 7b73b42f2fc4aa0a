"""A bundle: a folder with the binaries and tuned configs that a host serves from.

It holds `bundle.json`, `tuned.json`, the DSL's runtime library, and cache entries in `variants/`.
"""

import ctypes
import hashlib
import platform
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from fa4opt import __version__
from fa4opt.build import toolchain
from fa4opt.build.artifact import MANIFEST, Artifact, Manifest
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.core.paths import bundle_folder
from fa4opt.core.records import Record, Stored, now, require_writable
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.runtime.binaries import Binaries
from fa4opt.runtime.choices import Choice
from fa4opt.spec import MAIN, bundled_kernels
from fa4opt.variants.program import read_program
from fa4opt.variants.store import name_of, program_named
from fa4opt.workloads import parse_workload

CONTENTS, TUNED, VARIANTS = "bundle.json", "tuned.json", "variants"
_AGAIN = "Run `fa4opt bundle` again"


class Variant(Record):
    kernel: str
    shape: str  # the first that reached it
    config: Config
    stages: dict[str, str]  # each stage's folder in `variants/`
    program: str = ""  # of its mask and score functions, if it has any


class Contents(Stored):
    noun = "bundle"

    fa4opt: str
    time: str
    arch: str
    toolchain: str
    machine: str
    cpu_flags: tuple[str, ...]  # the extensions that its host code may use
    kernels: dict[str, str]  # a digest of each one's source
    variants: tuple[Variant, ...]
    files: dict[str, str]  # the SHA-256 of every other file


class Bundle:
    """A bundle that is whole, and that this fa4opt and this processor can load."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tuned_file, self.runtime = folder / TUNED, folder / toolchain.RUNTIME
        self.contents = Contents.read(folder / CONTENTS)
        self._require_whole()
        self._require_processor()
        self._binaries = Binaries()
        kernels = {name: self._kernel(name) for name in self.contents.kernels}
        for variant in self.contents.variants:
            try:
                self._add(kernels[variant.kernel], variant)
            except (BadInput, KeyError):
                raise self._damaged(CONTENTS, "does not describe its binaries") from None

    def require_card(self, name: str, arch: str) -> None:
        if arch != self.contents.arch:
            raise RunFailed(
                f"the bundle {self.folder} is for {self.contents.arch}, "
                f"and this GPU is an {name} ({arch})"
            )

    def serving(self, wanted: Choice, exactly: bool) -> tuple[Config, Artifact]:
        """The config and binaries for a call. With `exactly`, no other config will do."""
        if artifact := self._binaries.find(wanted):
            return wanted.config, artifact
        if not exactly and (found := self._binaries.stand_in(wanted)):
            return found
        what = "this config of " if exactly else ""
        raise BadInput(
            f"the bundle {self.folder} has no binary for {what}{wanted.workload.key}, and nothing "
            f"is compiled while FA4OPT_BUNDLE is set. {_AGAIN}, with that shape too."
        )

    def _add(self, kernel: Kernel, variant: Variant) -> None:
        workload = parse_workload(variant.shape)
        if variant.program:
            name_of(read_program(variant.program))
        stages = {}
        for stage in kernel.stages(workload, variant.config):
            name = f"{VARIANTS}/{variant.stages[stage]}"
            manifest = Manifest.read(self.folder / name / MANIFEST)
            expected = kernel.for_stage(stage).code_parameters(workload, variant.config)
            if manifest.parameters != expected or f"{name}/{MANIFEST}" not in self.contents.files:
                raise BadInput(f"{name} was built for something else")
            stages[stage] = Artifact(folder=self.folder / name, manifest=manifest)
        artifact = stages.pop(MAIN).but(others=stages)
        self._binaries.add(Choice(kernel, workload, variant.config), artifact)

    def _require_whole(self) -> None:
        for name, digest in self.contents.files.items():
            try:
                found = _sha256(self.folder / name)
            except OSError as error:
                raise self._damaged(name, f"cannot be read ({error.strerror})") from None
            if found != digest:
                raise self._damaged(name, "is not the file that was built")

    def _require_processor(self) -> None:
        made = self.contents
        if made.machine != platform.machine():
            raise RunFailed(
                f"the bundle {self.folder} is for {made.machine} hosts, not {platform.machine()}"
            )
        if made.cpu_flags and (lacking := set(made.cpu_flags) - set(toolchain.cpu_flags())):
            raise RunFailed(
                f"the bundle {self.folder} was built by {made.toolchain} for a processor with "
                f"{', '.join(sorted(lacking)[:4])}, which this one lacks. {_AGAIN}, on a host like "
                f"this or with CuTe DSL {toolchain.DSL_VERSION}."
            )

    def _kernel(self, name: str) -> Kernel:
        """Its Python launches the binaries, so it must be the source that they were built from."""
        kernel = Kernel.named(name) if name in bundled_kernels() else None
        if not kernel or kernel.digest != self.contents.kernels[name]:
            raise BadInput(
                f"the bundle {self.folder} was built from another version of the {name} kernel, "
                f"by fa4opt {self.contents.fa4opt}. {_AGAIN} with this installation."
            )
        return kernel.for_arch(self.contents.arch)

    def _damaged(self, name: str, problem: str) -> BadInput:
        return BadInput(
            f"the bundle {self.folder} is damaged: {name} {problem}. Copy or build it again."
        )


def active_bundle() -> Bundle | None:
    """The one that `FA4OPT_BUNDLE` names. It is checked once in a process."""
    folder = bundle_folder()
    return _opened(folder) if folder else None


@cache
def _opened(folder: Path) -> Bundle:
    return Bundle(folder.resolve())  # a link that is later moved to a new bundle changes nothing


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` only once it is whole."""
    target = folder.resolve()
    require_writable(target / CONTENTS)
    _own_paths(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"{target.name[:40]}.draft-", dir=target.parent))
    draft, aside = scratch / "new", scratch / "old"
    try:
        draft.mkdir()
        yield draft
        replaces = _own_paths(target)  # a file may have been added during the build
    except BaseException:
        shutil.rmtree(scratch)
        raise
    try:
        if not replaces:
            draft.rename(target)
        elif not _exchange(draft, target):
            target.rename(aside)
            draft.rename(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)
        with suppress(BadInput, OSError):  # whatever is not surely ours stays
            for path in (*_own_paths(draft), *_own_paths(aside), *scratch.iterdir(), scratch):
                (path.rmdir if _is_folder(path) else path.unlink)()


def _own_paths(folder: Path) -> list[Path]:
    """All that a bundle's folder holds, the innermost first. Any other folder is refused."""
    paths = sorted(folder.rglob("*"), reverse=True)
    advice = "Give a new folder, an empty one, or an earlier bundle."
    try:
        has_contents = (folder / CONTENTS).is_file()
        listed = {CONTENTS, *Contents.read(folder / CONTENTS).files} if has_contents else set()
    except BadInput as error:
        raise BadInput(f"{str(error).removesuffix('.')}. {advice}") from None
    for path in paths:
        name = path.relative_to(folder)
        if str(name) not in listed and not (name.parts[0] == VARIANTS and _is_folder(path)):
            raise BadInput(f"{folder} holds {name}, which is no part of a bundle. {advice}")
    return paths


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the file system can. NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(one), here, bytes(other), exchange) == 0


def fill(draft: Path, arch: str, built: Sequence[tuple[Choice, Artifact]]) -> Contents:
    """Copy the binaries and the runtime library into a draft, and list all that it holds."""
    variants = []
    for (kernel, workload, config, _), artifact in built:
        for stage in artifact.stages.values():
            shutil.copytree(stage.folder, draft / VARIANTS / stage.folder.name, dirs_exist_ok=True)
        stages = {name: stage.folder.name for name, stage in artifact.stages.items()}
        made = Variant(kernel=kernel.reference, shape=workload.key, config=config, stages=stages)
        functions = getattr(workload, "variant", "")
        variants.append(made.but(program=program_named(functions).text) if functions else made)
    shutil.copyfile(toolchain.runtime_library(), draft / toolchain.RUNTIME)
    files = sorted(path for path in draft.rglob("*") if path.is_file())
    contents = Contents(
        fa4opt=__version__,
        time=now(),
        arch=arch,
        toolchain=toolchain.TOOLCHAIN,
        machine=platform.machine(),
        cpu_flags=toolchain.cpu_flags() if toolchain.host_cpu() else (),
        kernels={choice.kernel.reference: choice.kernel.digest for choice, _ in built},
        variants=tuple(variants),
        files={str(path.relative_to(draft)): _sha256(path) for path in files},
    )
    contents.write(draft / CONTENTS)
    return contents


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
