"""Finds the files and hunks of a diff amid other text, and refuses one that would lose a change.

`git apply` passes in silence over whatever it does not take for part of a hunk.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.spec import is_source

MAX_BYTES = 256 * 1024

_FILE = re.compile(
    r"^(?=diff --git \S+ \S+$|--- .+\n\+\+\+ .)"
    r"(?:diff --git (?P<a>\S+) (?P<b>\S+)\n)?"
    r"(?P<notes>(?:(?:old|new|deleted|index|rename|\w*similarity) .*\n)*)"
    r"(?:--- (?P<old>.+)\n\+\+\+ (?P<new>.+)\n)?"
    # The rest reaches to the next file, or to the next commit, whose message may hold anything.
    r"(?P<rest>(?:(?!diff --git \S+ \S+$|--- .+\n\+\+\+ .+\n@@|(?:From|commit) \w{40}).*\n)*)",
    re.MULTILINE,
)
_HUNK = re.compile(
    r"@@(?: -(?P<line>\d{1,9})(?:,(?P<old>\d{1,9}))?"
    r"(?P<counted> \+\d+(?:,(?P<new>\d{1,9}))?)?)?.*\n"
    r"(?P<body>(?:(?!-- ?\n\d+\.\d)(?:[ +\\-].*)?\n)*)"  # but for format-patch's signature
    r"(?P<prose>(?:(?!@@).*\n)*)"
)
_NEXT_PART = re.compile("@@|diff |--- |Index: |Only in ")
_CHANGE = re.compile(r"^(?![-+] \S|-{2,} ?$)[-+@]", re.MULTILINE)  # and no bullet or rule
_NOT_TEXT = re.compile(
    r"^(copy from |GIT binary patch|(new file|new|old) mode (?!100644|100755)"
    r"|Binary files (?!.*__pycache__).* differ$).*",
    re.MULTILINE,
)
# Git gives no hunk for an empty file, a plain rename or a change of mode.
_NEEDS_NO_HUNK = re.compile("e69de29|similarity index 100%|new mode")


class Hunk(NamedTuple):
    line: int | None  # in the file
    body: list[str]

    def side(self, sign: str) -> list[str]:
        return [line[1:] for line in self.body if line[0] in (" ", sign)]


class Change(NamedTuple):
    old: str  # as it was written, with any date
    new: str
    notes: str  # git's own headers
    hunks: list[Hunk]


def read_diff(patch: str, texts: Collection[str] | None) -> list[Change]:
    """Given the `texts` of the files that it is for, it must also be as long as it says."""
    if len(patch.encode(errors="replace")) > MAX_BYTES:
        raise BadInput(f"the patch is over the limit of {MAX_BYTES // 1024} KiB")
    text = re.sub(r"\x1b\[[0-9;]*m", "", patch.removeprefix("\ufeff").replace("\r\n", "\n")) + "\n"
    if found := _NOT_TEXT.search(text):
        raise KernelFailed("invalid", f"a patch may only edit text, and has {found[0][:60]!r}")
    for only in re.finditer(r"(?m)^Only in \S+: (?!\.|__pycache__)(\S+)$", text):
        if is_source(only[1]) or "." not in only[1]:
            raise _refusal(only, only.start(), "leaves a file out; make it with diff -ruN")
    if not (files := list(_FILE.finditer(text))):
        raise BadInput(
            "the patch is not a unified diff: it needs ---, +++ and @@ lines for each file. "
            "`diff -u` and `git diff` make one"
        )
    if early := re.search(r"(?m)^@@", text[: files[0].start()]):
        raise _refusal(files[0], early.start(), "starts a hunk, and no lines name its file")
    return [_change(file, texts) for file in files]


def _change(file: re.Match[str], texts: Collection[str] | None) -> Change:
    hunks = []
    if file["old"] and file["rest"].startswith("@@"):
        hunks = [_hunk(each, texts) for each in _HUNK.finditer(file.string, *file.span("rest"))]
    elif file["old"] or not _NEEDS_NO_HUNK.search(file["notes"]) or _CHANGE.search(file["rest"]):
        raise _refusal(file, file.start(), "starts a file, and no ---, +++ and @@ lines follow")
    return Change(file["old"] or file["a"], file["new"] or file["b"], file["notes"], hunks)


def _hunk(found: re.Match[str], texts: Collection[str] | None) -> Hunk:
    if _CHANGE.search(found["prose"]):
        problem = "does not start with a space, + or -, so a later change is outside any hunk"
        raise _refusal(found, found.start("prose"), problem)
    lines = [line or " " for line in found["body"].rstrip("\n").split("\n") if line[:1] != "\\"]
    hunk = Hunk(int(found["line"]) if found["line"] else None, lines)
    if texts is not None and not _NEXT_PART.match(found.string, found.start("prose")):
        before, after = hunk.side("-"), hunk.side("+")
        old, new = int(found["old"] or 1) - len(before), int(found["new"] or 1) - len(after)
        short = found["counted"] and min(old, new) >= 0 and old + new > 0
        # Editors trim blank context from the end of a patch, and that loses nothing.
        more = re.escape("".join(f"{line}\n" for line in before)) + f"\n{{0,{old - 1}}}."
        trimmed = short and old == new and not any(re.search(more, text) for text in texts)
        if before == after or (short and not trimmed):
            problem = "starts a hunk that is cut off. If it is whole, give it a bare @@ as header"
            raise _refusal(found, found.start(), problem)
    return hunk


def _refusal(found: re.Match[str], place: int, problem: str) -> BadInput:
    number, line = found.string.count("\n", 0, place) + 1, found.string[place:].partition("\n")[0]
    return BadInput(f"line {number} of the patch, {line[:60]!r}, {problem}")
