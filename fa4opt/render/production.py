"""What `bundle`, `cache`, `verify` and `diff RUN RUN` found."""

import re
from collections.abc import Sequence
from shlex import quote
from typing import TYPE_CHECKING

from fa4opt.knobs import spell_config
from fa4opt.render.text import (
    Lines,
    duration,
    gain,
    heading,
    indented,
    printable,
    recorded_banner,
    table,
    text,
    verbatim,
    warning,
)
from fa4opt.workloads.classes import short_name

if TYPE_CHECKING:
    from fa4opt.commands.bundling import Bundled
    from fa4opt.commands.caching import Cache, CacheEntry
    from fa4opt.commands.nights import Nights
    from fa4opt.commands.verifying import Verified

_STYLES = {"wrong": "bold red", "slower": "bold red", "faster": "bold green"}


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def draw_bundle(made: "Bundled") -> Lines:
    rows = [(each.kernel, short_name(each.shape)) for each in made.variants]
    return [
        heading(f"{len(rows)} variants for {made.arch}", _megabytes(made.bytes)),
        table(("kernel", "first reached by"), rows, "lw"),
        *(
            warning(f"the tuned config for {name} is stale. Run `fa4opt tuned --recheck`.")
            for name in map(short_name, made.stale)
        ),
        "",
        text("To serve from it:"),
        verbatim(f"export FA4OPT_BUNDLE={quote(str(made.folder.absolute()))}"),
    ]


def draw_cache(found: "Cache") -> Lines:
    groups: dict[tuple[str, str], list[CacheEntry]] = {}
    for entry in found.entries:
        groups.setdefault((entry.kernel, entry.state), []).append(entry)
    rows = [
        (*group, len(entries), _size(entries), f"{entries[-1].built:%Y-%m-%d}")
        for group, entries in sorted(groups.items())
    ]
    lines: Lines = [heading(str(found.folder), f"{_megabytes(found.bytes)} in all")]
    headers = ("kernel", "state", "entries", "size", "last built")
    lines.append(table(headers, rows, "llrrl") if rows else text("It has no entries."))
    if found.removed:
        lines.append(text(f"Entries removed: {len(found.removed)} ({_size(found.removed)})."))
    return lines


def _size(entries: Sequence["CacheEntry"]) -> str:
    return _megabytes(sum(entry.bytes for entry in entries))


def _outcome(found: "Verified") -> str:
    verb = "passed" if found.passed else "failed"
    return f"Verification {verb} against {found.commit[:12]}, on an {found.environment.device}"


def draw_verified(found: "Verified") -> Lines:
    lines: Lines = []
    for each in found.results:
        verdict = text(f"{each.verdict:7}", _STYLES.get(each.verdict, ""))
        lines.append(verdict + text(each.name or each.shape))
        timing = each.timing and f"{duration(each.timing.ms)}, {gain(each.timing)}"
        lines += [indented(text(part, "dim"), 7) for part in (timing, each.detail) if part]
    return [*lines, "", heading(_outcome(found))]


def verified_markdown(found: "Verified") -> str:
    def cell(value: object) -> str:
        """A compiler's message may hold anything, so no mark in it is left as markup."""
        return re.sub(r"[\\`*_\[\]<>|&~@#!$]", r"\\\g<0>", " ".join(printable(value).split()))

    rows = [("Shape", "Verdict", "Time", "Gain (95% interval)", "Detail"), ("---",) * 5]
    for each in found.results:
        times = (duration(each.timing.ms), gain(each.timing)) if each.timing else ("", "")
        rows.append((each.name or each.shape, each.verdict, *times, each.detail))
    lines = [f"| {' | '.join(map(cell, row))} |" for row in rows]
    lines += [""] if found.unsupported else []
    lines += [f"- Not verified: {cell(s.title)}, as {cell(s.reason)}" for s in found.unsupported]
    return "\n".join([f"### {cell(_outcome(found))}", "", *lines, ""])


def draw_nights(found: "Nights") -> Lines:
    lines: Lines = []
    for name, run in zip("AB", found.runs, strict=True):
        lines.append(heading(f"{name}: {run.folder}", f"{run.kernel}, on an {run.device}"))
        lines += [recorded_banner(run.device)] if run.source == "recorded" else []
    for each in found.results:
        name = short_name(each.shape)
        lines += ["", text(f"{each.verdict}  ", _STYLES.get(each.verdict, "")) + text(name)]
        times = " to ".join(duration(ms) for ms in (each.a_ms, each.b_ms) if ms)
        change = "" if each.gain_pct is None else f", {each.gain_pct:+.1f}%"
        same = "the same binary" if each.same_binary else ""
        parts = (times + change, spell_config(each.changes), same)
        lines += [indented(text(part, "dim")) for part in parts if part]
    return [*lines, "", *map(warning, found.notes)]
