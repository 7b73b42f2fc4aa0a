"""Ideas and their verdicts, kept beyond the run that judged them.

The shipped ones are read from the ledgers in `experiments/runs`. The user's are a folder with one
file for each idea, so that runs never contend for it and a team can merge theirs.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

from pydantic import Field

from fa4opt.agent.idea import Idea
from fa4opt.core.errors import BadInput
from fa4opt.core.paths import bundled, ideas_folder
from fa4opt.core.records import Record, Stored, replacing
from fa4opt.judge.patches.sources import patch_path, read_patch
from fa4opt.knobs import Config, changes, spell, spell_config
from fa4opt.ledger.entries import Entry, warn_once
from fa4opt.ledger.run import read_run
from fa4opt.trace.findings import Finding

TOP_FINDINGS = 3
MAX_REPEATS = 3
SAME_LINES = 0.6  # the share of two patches' changed lines that they must have in common
SAME_WORDS = 0.5  # the share of the shorter reason's words that the other must have
FEWEST_WORDS = 3
# These say that an idea was written wrongly or could not be judged, and nothing about its worth.
_NO_VERDICT = ("invalid", "compile_error", "tampered")
_FILLER = re.compile(
    r"\b(a|an|and|are|as|at|be|by|for|from|in|into|is|it|its|not|of|on|only|or|so|than|that|the"
    r"|then|this|to|which|with)\b|'s"
)


class Verdict(Record):
    shape: str
    accepted: bool
    reason: str
    gain_pct: float | None

    def __str__(self) -> str:
        gain = "" if self.gain_pct is None else f" {self.gain_pct:+.1f}%"
        return ("accepted" if self.accepted else self.reason) + gain


class Remembered(Stored):
    noun = "remembered idea"

    kernel: str
    device: str
    time: str
    why: str
    set: Config = {}
    patch_file: Path | None = None  # as stored, it is relative to this record's folder
    findings: tuple[tuple[str, str], ...] = ()  # the kinds and causes that topped the list then
    verdicts: tuple[Verdict, ...] = Field(min_length=1)

    @property
    def accepted(self) -> bool:
        return any(each.accepted for each in self.verdicts)

    @property
    def best(self) -> Verdict:
        """At the shape where it did best."""
        return max(
            self.verdicts, key=lambda v: (v.accepted, v.gain_pct is not None, v.gain_pct or 0)
        )

    @property
    def reminder(self) -> str:
        shapes = "; ".join(f"{each} at {each.shape}" for each in self.verdicts)
        change = f"Its patch is {self.patch_file}" if self.patch_file else spell_config(self.set)
        return f'A like idea was judged before ({shapes}): "{self.why}" {change}'


def remember(kernel: str, folder: Path, judged: Sequence[Entry], parents: Iterable[Entry]) -> None:
    """Keep one idea, given its entries in the run at `folder`. A replay is no new evidence."""
    if not (idea := _summary(kernel, folder, judged, parents)):
        return
    name = hashlib.sha256(idea.model_dump_json().encode()).hexdigest()[:16]
    if idea.patch_file:
        with replacing(kept := ideas_folder() / idea.patch_file.name) as draft:
            draft.write_bytes(idea.patch_file.read_bytes())
        idea = idea.but(patch_file=Path(kept.name))
    idea.write(ideas_folder() / f"{name}.json")


def recall(kernel: str) -> list[Remembered]:
    """The newest first."""
    known = {(each.time, each.why): each for each in (*_users(), *_shipped())}
    ideas = (each for each in known.values() if each.kernel == kernel)
    return sorted(ideas, key=lambda each: each.time, reverse=True)


def bearing_on(ideas: Sequence[Remembered], findings: Sequence[Finding]) -> list[Remembered]:
    """Those that were proposed under one of these findings, or that speak of one. Rejected ideas
    come first, since an accepted one is likely to be in the source by now. With no findings,
    none can be ruled out."""

    def weight(idea: Remembered) -> float:
        words = _words(idea.why)
        return sum(
            each.bound_pct
            * (((each.kind, each.cause) in idea.findings) + (_words(each.cause) <= words))
            for each in findings
        )

    weighed = [(idea, weight(idea)) for idea in ideas]
    weighed.sort(key=lambda pair: (pair[0].accepted, -pair[1]))
    return [idea for idea, bears in weighed if bears > 0 or not findings]


def repeats(idea: Idea, ideas: Sequence[Remembered], shapes: Sequence[str]) -> list[Remembered]:
    """Earlier patches with much the same lines or reason, the likest first. For an idea with no
    patch, the same knob values, if they were rejected at one of these shapes."""
    if not idea.patch:
        turned = {name: spell(value).lower() for name, value in idea.set.items()}
        return [
            old
            for old in ideas
            if turned
            and not old.patch_file
            and turned == {name: spell(value) for name, value in old.set.items()}
            and any(each.shape in shapes and not each.accepted for each in old.verdicts)
        ][:MAX_REPEATS]
    lines, words = _changed_lines(idea.patch), _words(idea.why)

    def likeness(old: Remembered, patch_file: Path) -> float:
        """1 is the least that counts."""
        their_lines, their_words = set[str](), _words(old.why)
        with suppress(BadInput):  # if its patch was deleted, its reason can still be compared
            their_lines = _changed_lines(read_patch(patch_file))
        by_lines = len(lines & their_lines) / max(1, len(lines | their_lines))
        shared = len(words & their_words)
        by_words = shared / min(len(words), len(their_words)) if shared >= FEWEST_WORDS else 0
        return max(by_lines / SAME_LINES, by_words / SAME_WORDS)

    alike = [(old, likeness(old, old.patch_file)) for old in ideas if old.patch_file]
    alike.sort(key=lambda pair: -pair[1])
    return [old for old, like in alike if like >= 1][:MAX_REPEATS]


def _summary(
    kernel: str, folder: Path, judged: Sequence[Entry], entries: Iterable[Entry]
) -> Remembered | None:
    by_id: dict[int | None, Entry] = {entry.id: entry for entry in entries}
    counted = (e for e in judged if e.source == "measured" and e.reason not in (None, *_NO_VERDICT))
    pairs = [(entry, by_id[entry.parent]) for entry in counted if entry.parent in by_id]
    if not pairs:
        return None
    first, before = pairs[0]
    findings = (each for _, parent in pairs for each in parent.findings[:TOP_FINDINGS])
    return Remembered(
        kernel=kernel,
        device=first.environment.device,
        time=first.time,
        why=first.why,
        set=changes(before.config, first.config),
        patch_file=patch_path(folder, first.patch) if first.patch else None,
        findings=tuple(dict.fromkeys((each.kind, each.cause) for each in findings)),
        verdicts=tuple(
            Verdict(
                shape=entry.shape,
                accepted=entry.verdict == "accepted",
                reason=str(entry.reason),
                gain_pct=entry.timing and entry.timing.gain_pct,
            )
            for entry, _ in pairs
        ),
    )


@cache
def _shipped() -> list[Remembered]:
    found = []
    for patches in sorted(bundled("experiments").glob("runs/*/patches")):
        settings, entries = read_run(patches.parent)
        ideas = (entry for entry in entries if entry.stage == "trial" and not entry.searched)
        for _, judged in groupby(ideas, lambda entry: (entry.why, entry.patch)):
            found.append(_summary(settings.kernel, patches.parent, list(judged), entries))
    return [each for each in found if each]


def _users() -> Iterator[Remembered]:
    for path in ideas_folder().glob("*.json"):
        try:
            idea = Remembered.read(path)
        except BadInput as error:
            warn_once(f"{error}; it is left out")
        else:
            yield idea.but(patch_file=idea.patch_file and path.with_name(idea.patch_file.name))


def _changed_lines(patch: str) -> set[str]:
    """Without spaces and comments, and without lines too short to say anything."""
    changed = (line for line in patch.splitlines() if re.match(r"[+-](?![+-]{2} )", line))
    bare = (re.sub(r"\s+|#.*", "", line) for line in changed)
    return {line for line in bare if len(line) > len("+),")}


def _words(text: str) -> set[str]:
    words = re.findall(r"\w+", _FILLER.sub("", text.lower()))
    return {re.sub(r"(?<=\w{3})(ing|ed|es|e|s)$", "", word) for word in words}
