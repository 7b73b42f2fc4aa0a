"""A run's patches, and the copies of the kernel that they make."""

import ast
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fa4opt.core.children import Closing
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.folders import COPIES_MARK, siblings_of
from fa4opt.core.paths import PATCHES
from fa4opt.core.records import read_text, replacing
from fa4opt.judge.patches.proxy import PatchedKernel
from fa4opt.judge.patches.reader import MAX_BYTES
from fa4opt.judge.patches.unified import Files, apply_patch, path_of, write_diff
from fa4opt.kernel import Kernel
from fa4opt.spec import SPEC_FILE, digest_of, source_files

Stack = tuple[str, ...]  # names of patches, in the order that they apply

_DEVICE_CODE = re.compile(r"^(import|from) (cutlass|triton|cuda\.tile)\b", re.MULTILINE)


def read_patch(path: Path) -> str:
    if not str(path).isprintable():
        raise BadInput(f"{str(path)!r} is not the name of a patch's file")
    if not (text := read_text(path, "patch", MAX_BYTES)).strip():
        raise BadInput(f"the patch {path} is empty")
    return text


def patch_path(run_folder: Path, name: str) -> Path:
    if not re.fullmatch("[0-9a-f]{10}", name):
        raise BadInput(f"{name!r} is not the name of a patch")
    return run_folder / PATCHES / f"{name}.patch"


class Sources(Closing):
    """A patch may edit the kernel's own files, those that it borrows, and those that it imports."""

    def __init__(self, run_folder: Path, original: Kernel) -> None:
        self.folder, self.original = run_folder.absolute(), original
        self._open: dict[Stack, PatchedKernel] = {}

    @cached_property
    def home(self) -> str:
        """The kernel's folder as diffs name it, which is never that of a kernel that it imports."""
        name = self.original.info.name
        taken = any(each.startswith(f"../{name}/") for each in self.original.sources)
        return f"kernels/own-{name}" if taken else f"kernels/{name}"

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
            self._apply(self.files(onto), patch, check_counts=True)
        _keep(patch_path(self.folder, name), data)
        return name

    def files(self, stack: Sequence[str] = ()) -> Files:
        files = {
            name: data.decode(errors="replace").replace("\r\n", "\n")
            for name, data in self.original.sources.items()
        }
        for name in stack:  # a stored patch was judged as it stands, even if its counts are wrong
            files = self._apply(files, read_patch(patch_path(self.folder, name)), False)
        return files

    def _apply(self, files: Files, patch: str, check_counts: bool) -> Files:
        homes = filter(None, (self.home, self.original.borrowed.home, self.original.folder.name))
        return apply_patch(files, patch, *homes, check_counts=check_counts)

    def tree(self, stack: Sequence[str]) -> dict[str, str]:
        """The same files, by their paths in the repository."""
        return {path_of(name, self.home): text for name, text in self.files(stack).items()}

    def text(self, file: str, stack: Sequence[str] = ()) -> str:
        """One file of the source, and never any other file on the disk."""
        tree = self.tree(stack)
        for path in (file, path_of(file, self.home), f"kernels/{file}"):
            if path in tree:
                return tree[path]
        raise BadInput(f"the kernel has no file {file[:100]!r}; it has {' '.join(tree)}")

    def diff(self, stack: Sequence[str], since: Sequence[str] = ()) -> str:
        """Borrowed files go by their path in the package that they came from."""
        borrowed, sides = self.original.borrowed, (self.files(since), self.files(stack))
        theirs = [
            {path.name: side.pop(path.name) for path in borrowed.files if path.name in side}
            for side in sides
        ]
        return write_diff(*sides, self.home) + write_diff(theirs[0], theirs[1], borrowed.home)

    def kernel(self, stack: Stack) -> Kernel:
        if not stack:
            return self.original
        if not self.original.info.compiled:
            problem = "a Python function takes no patch; edit it, or add a knob"
            raise KernelFailed("invalid", problem)
        if stack not in self._open:
            self.close()  # each holds a process, which starts again if it is needed
            files, before = self.files(stack), self.files()
            host = _host_digest(files, before)
            change = "" if host == _host_digest(before, before) else host
            self._open[stack] = PatchedKernel(self._copy(files), change, self.original.arch)
        return self._open[stack]

    def _copy(self, files: Files) -> Path:
        """The kernel's folder in a copy of all of `kernels/`, so that a patch can import more."""
        original, siblings = self.original, siblings_of(self.original.folder)
        own = original.folder.name if original.folder.parent == siblings else "kernel"
        tree = {
            os.path.relpath(path, siblings): path.read_bytes() for path in source_files(siblings)
        }
        for name in original.sources:
            tree.pop(path_of(name, own), None)
        tree |= {path_of(name, own): text.encode() for name, text in files.items()}
        root = self.folder / "sources" / digest_of(tree)[:10]
        for path, data in ({COPIES_MARK: b""} | tree).items():
            _keep(root / path, data)
        return root / own


def _keep(path: Path, data: bytes) -> None:
    """A file that is already right is left alone, since another process may be building from it."""
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as draft:
            draft.write_bytes(data)


def _host_digest(files: Files, before: Files) -> str:
    """Of the Python that may run at launch, which no binary shows. Comments do not count."""
    digest = hashlib.sha256()
    for name, text in sorted(files.items()):
        if not name.endswith(".py"):
            continue
        try:
            tree = ast.dump(ast.parse(text, name))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise KernelFailed("compile_error", f"{type(error).__name__}: {error}") from None
        # Importing a compiler does not turn a host file into device code.
        if name == SPEC_FILE or not all(map(_DEVICE_CODE.search, (text, before.get(name, text)))):
            digest.update(f"{name} {tree}".encode())
    return digest.hexdigest()[:8]
