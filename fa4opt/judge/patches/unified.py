"""Applies and writes unified diffs of a kernel's files, whole or not at all."""

import difflib
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from posixpath import basename, commonprefix, dirname, normpath

from fa4opt.core import children
from fa4opt.core.errors import KernelFailed, RunFailed
from fa4opt.core.paths import require_room
from fa4opt.judge.patches.reader import Change, read_diff
from fa4opt.spec import is_source

NO_FILE = "/dev/null"

Files = dict[str, str]  # by name in the kernel's folder, such as `spec.py` or `../lib/ptx.py`

_DATE = re.compile(r"\t.*| \d{4}-\d\d-\d\d[ T]\d\d:\d\d.*")
_ABSENT = re.compile(rf"^{NO_FILE}|\s(1970-01-01|1969-12-31) \d\d:\d\d:00")  # as `diff -N` has it
_PREFIX = re.compile(r"^(\./)?([abciow12]/)?(\./)?")  # a/ and b/, and those of diff.mnemonicPrefix
_CHATTER = re.compile(r"^(Checking|Hunk) .*\n|error: ", re.MULTILINE)
_NEW_NAME = re.compile(r"(\.\./)?(\w[\w.-]{0,99}/){0,9}\w[\w.-]{0,99}", re.ASCII)


def path_of(name: str, home: str) -> str:
    """A file's path in the repository. `home` is the kernel's folder, like `kernels/hopper`."""
    return normpath(f"{home}/{name}")


def write_files(files: Files, folder: Path) -> None:
    for name, text in files.items():
        (path := Path(path_of(name, str(folder)))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def apply_patch(files: Files, patch: str, *homes: str, check_counts: bool = True) -> Files:
    """Raises `BadInput` for a damaged patch, and `KernelFailed` for one that does not fit.

    `homes` are the folders that a diff may put before the names of the kernel's own files.
    """
    changes = read_diff(patch, files.values() if check_counts else None)

    def applied(near: int) -> Files:
        parts = (line for each in changes for line in _for_git(each, files, homes, near))
        return _git_apply(files, "\n".join(parts) + "\n", homes[0])

    result = applied(near=1)
    unnumbered = any(hunk.line is None for change in changes for hunk in change.hunks)
    if unnumbered and applied(near=10**9) != result:
        raise KernelFailed("invalid", "a hunk fits in several places; give it more context")
    return result


def _git_apply(files: Files, patch: str, home: str) -> Files:
    with tempfile.TemporaryDirectory(prefix="fa4opt-") as scratch:
        # Every file ends in a newline, so that no patch need say which does not.
        ended = {name: text and text.removesuffix("\n") + "\n" for name, text in files.items()}
        write_files(ended, folder := Path(scratch, home))
        # Neither the user's settings nor a repository around the folder may have a say.
        alone = {"PATH": os.environ.get("PATH", ""), "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": scratch}
        options = "--recount --unidiff-zero --allow-overlap --whitespace=nowarn --verbose -p0"
        command, text = ["git", "apply", *options.split()], patch.encode(errors="replace")
        try:
            done = children.run(command, alone, cwd=scratch, input=text)
        except FileNotFoundError:
            raise RunFailed("applying a patch needs git, which was not found") from None
        if done.returncode:
            require_room()  # neither a full disk nor a signal is a verdict on the patch
            if done.returncode < 0:
                raise RunFailed(f"git apply was ended by signal {-done.returncode}")
            said = _CHATTER.sub("", done.stderr.decode(errors="replace"))
            raise KernelFailed("invalid", f"the patch does not apply: {said[-700:].strip()}")
        paths = filter(Path.is_file, sorted(Path(scratch).rglob("*")))
        after = {os.path.relpath(path, folder): path.read_bytes().decode() for path in paths}
    return {name: files[name] if text == ended.get(name) else text for name, text in after.items()}


def _for_git(change: Change, files: Files, homes: Sequence[str], near: int) -> Iterator[str]:
    """The change, with the repository's paths. A hunk with no number is sought from line `near`."""
    creates = "new file" in change.notes or _ABSENT.search(change.old)
    deletes = "deleted file" in change.notes or _ABSENT.search(change.new)
    paths = [_DATE.sub("", each).strip(' "') for each in (change.old, change.new)]
    if "rename to" in change.notes:
        old, new = (_target([path], files, homes) for path in paths)
    else:
        old = new = _target([path for path in paths if path != NO_FILE], files, homes)
    if old != new:
        yield f"diff --git {old} {new}\nrename from {old}\nrename to {new}"
    elif creates or deletes:
        yield f"diff --git {old} {new}\n{'new' if creates else 'deleted'} file mode 100644"
    else:
        yield f"diff --git {old} {new}\nold mode 100644\nnew mode 100644"
    if change.hunks:
        yield f"--- {NO_FILE if creates else old}\n+++ {NO_FILE if deletes else new}"
    growth = 0
    for hunk in change.hunks:
        before, after = len(hunk.side("-")), len(hunk.side("+"))
        # Git looks near the new line number, but it is the old one that a writer gets right.
        line = near if hunk.line is None else max(1, hunk.line + growth + (not before))
        yield from (f"@@ -1 +{line} @@", *hunk.body)
        growth += after - before


def _target(paths: Sequence[str], files: Files, homes: Sequence[str]) -> str:
    """The one file that these paths stand for. Where they differ, one is a copy of the other, or
    both are in copies of the folder."""
    folders = {"", *map(dirname, files)}

    def names(path: str) -> Iterator[str]:
        bare = _PREFIX.sub("", path)
        sibling = "../" + f"/{bare}".rpartition("/kernels/")[2].lstrip("/")
        # A new folder must be named through the kernel's, or any path would pass for one.
        yield from (name for name in (bare, path, sibling) if dirname(name) in folders)
        inside = (f"/{path}".partition(f"/{home}/")[2] for home in homes)
        yield from (name for name in inside if name and ".." not in name)

    found = [name for path in paths for name in names(path)]
    ending = "/".join(commonprefix([path.split("/")[::-1] for path in paths])[::-1])
    if len(set(paths)) > 1 and ".." not in ending:
        found.append(ending)
    # x.py comes before x_old.py.
    known = sorted(filter(files.__contains__, found), key=lambda name: len(basename(name)))
    name = next(iter(known or filter(is_source, filter(_NEW_NAME.fullmatch, found))), None)
    ours = (path for path in paths if _PREFIX.sub("", path).startswith(("fa4opt/", "kernels/")))
    if not name or not all(any(names(path)) for path in ours):
        allowed = sorted({path_of(each, homes[0]) for each in folders if each[:3] in ("", "../")})
        problem = f"a patch may touch only {' and '.join(allowed)}, and only source there"
        raise KernelFailed("tampered", f"{problem}, not {paths[-1][:200] if paths else NO_FILE}")
    return path_of(name, homes[0])


def write_diff(before: Files, after: Files, home: str) -> str:
    """A diff that `git apply` takes at the repository's root."""

    hunks, empty_files = list[str](), list[str]()
    for name in sorted(before | after):
        a, b = (f"{side}/{path_of(name, home)}" for side in "ab")
        old, new = (io.StringIO(files.get(name, "")).readlines() for files in (before, after))
        sides = (a if name in before else NO_FILE, b if name in after else NO_FILE)
        for line in difflib.unified_diff(old, new, *sides):
            hunks.append(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n")
        if NO_FILE in sides and not (old or new):  # no hunk can make or delete an empty file
            what, index = (
                ("new", "0000000..e69de29") if name in after else ("deleted", "e69de29..0000000")
            )
            empty_files.append(f"diff --git {a} {b}\n{what} file mode 100644\nindex {index}\n")
    return "".join(hunks + empty_files)
