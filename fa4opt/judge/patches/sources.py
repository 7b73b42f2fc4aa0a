"""A run's patches, and the copies of the kernel that they make."""

import ast
import hashlib
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.records import read_bytes, replacing
from fa4opt.judge.patches.proxy import PatchedKernel
from fa4opt.judge.patches.unified import MAX_BYTES, Files, apply_patch, write_diff
from fa4opt.kernel import Kernel
from fa4opt.spec import COPIES_MARK, source_files

Stack = tuple[str, ...]  # names of patches, in the order that they apply

_NAME = re.compile("[0-9a-f]{10}")
_DEVICE_CODE = re.compile(r"^(import|from) (cutlass|triton|cuda\.tile)\b", re.MULTILINE)


class Sources:
    def __init__(self, run_folder: Path, original: Kernel) -> None:
        self.folder, self.original = run_folder.absolute(), original
        self.home = f"kernels/{original.info.name}"
        self._open: dict[Stack, PatchedKernel] = {}

    @property
    def _homes(self) -> list[str]:
        homes = (self.home, self.original.borrowed.home, self.original.folder.name)
        return [home for home in homes if home]

    def close(self) -> None:
        for kernel in self._open.values():
            kernel.close()

    def store(self, patch: str, onto: Sequence[str] = ()) -> str:
        """Keep a patch that is to follow the patches `onto`, and return its name.

        A damaged patch raises. One that is whole is kept, even if it will be rejected.
        """
        data = patch.encode(errors="replace")
        name = hashlib.sha256(data).hexdigest()[:10]
        with suppress(KernelFailed):  # the judge will say why it does not fit
            apply_patch(self.files(onto), patch, *self._homes)
        with replacing(self.path(name)) as draft:
            draft.write_bytes(data)
        return name

    def path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise BadInput(f"{name!r} is not the name of a patch")
        return self.folder / "patches" / f"{name}.patch"

    def files(self, stack: Sequence[str] = ()) -> Files:
        files = {path.name: path.read_text("utf-8") for path in self.original.borrowed.files}
        files |= _read_files(self.original.folder)
        for name in stack:
            patch = read_bytes(self.path(name), "patch", MAX_BYTES).decode(errors="replace")
            # A stored patch was judged as it stands, even if its counts are wrong.
            files = apply_patch(files, patch, *self._homes, check_counts=False)
        return files

    def text(self, file: str, stack: Sequence[str] = ()) -> str:
        """One file of the source, and never any other file on the disk."""
        files = self.files(stack)
        if (name := file.removeprefix(f"{self.home}/")) not in files:
            raise BadInput(f"the kernel has no file {file[:100]!r}; it has {' '.join(files)}")
        return files[name]

    def diff(self, stack: Sequence[str]) -> str:
        """Borrowed files go by their path in the package that they came from."""
        borrowed = self.original.borrowed
        theirs, sides = {path.name for path in borrowed.files}, (self.files(), self.files(stack))

        def part(home: str, is_theirs: bool) -> str:
            before, after = (
                {name: text for name, text in files.items() if (name in theirs) == is_theirs}
                for files in sides
            )
            return write_diff(before, after, home)

        return part(self.home, False) + part(borrowed.home, True)

    def kernel(self, stack: Stack) -> Kernel:
        if not stack:
            return self.original
        if not self.original.info.compiled:
            raise KernelFailed(
                "invalid", "a Python function takes no patch; edit it, or add a knob"
            )
        if stack not in self._open:
            self.close()  # each holds a process, which starts again if it is needed
            files = self.files(stack)
            name = hashlib.sha256(" ".join(stack).encode()).hexdigest()[:10]
            folder = write_files(files, self.folder / "sources" / name)
            (folder.parent / COPIES_MARK).touch()
            host = _host_digest(files)
            self._open[stack] = PatchedKernel(
                folder, "" if host == _host_digest(self.files()) else host, self.original.arch
            )
        return self._open[stack]


def write_files(files: Files, folder: Path) -> Path:
    """A copy that is already right is left alone, since another process may be building from it."""
    if _read_files(folder) == files:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, text in files.items():
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")
    return folder


def _read_files(folder: Path) -> Files:
    paths = source_files(folder)
    return {str(path.relative_to(folder)): path.read_text("utf-8", "replace") for path in paths}


def _host_digest(files: Files) -> str:
    """Of the Python that may run at launch, which no binary shows. Comments do not count."""
    digest = hashlib.sha256()
    for name, text in sorted(files.items()):
        if not name.endswith(".py"):
            continue
        try:
            tree = ast.dump(ast.parse(text, name))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise KernelFailed("compile_error", f"{type(error).__name__}: {error}") from None
        if not _DEVICE_CODE.search(text):
            digest.update(f"{name} {tree}".encode())
    return digest.hexdigest()[:8]
