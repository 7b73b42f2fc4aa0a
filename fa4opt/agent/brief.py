"""What an agent needs for its next idea, in under 2,000 tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from posixpath import split
from textwrap import shorten
from typing import TypeVar

from fa4opt.agent import readings
from fa4opt.agent.memory import Remembered, bearing_on, recall
from fa4opt.core.errors import BadInput, KernelFailed
from fa4opt.core.records import Record, Source
from fa4opt.judge.patches.sources import Sources
from fa4opt.judge.pool import Pool
from fa4opt.judge.recorded_load import pools_of
from fa4opt.judge.replay import recorded_pools
from fa4opt.knobs import Knob, changes, plain_config, spell, spell_config
from fa4opt.ledger.entries import SURROGATE, Entry
from fa4opt.ledger.history import Result, ShapeHistory, current_patches, histories_by_shape
from fa4opt.ledger.run import StoredMix, kernel_of, of_first_kernel, read_run, trace_path
from fa4opt.trace.file import load_header, load_trace
from fa4opt.trace.summary import Summary, summarize
from fa4opt.workloads.classes import short_name

# Text this dense in numbers and identifiers runs at 2.7 characters a GPT-2 token.
MAX_CHARACTERS = 5000
DETAILED_SHAPES = 2
FINDINGS = 3
MIN_HISTORY = 900  # characters that the rejected ideas are sure to get
COUNT_OF_REST = 30  # characters for the line that counts what is left out
MAX_KNOBS = 2300  # characters
MAX_MEMORY = 1200  # characters for the ideas of other runs

T = TypeVar("T")


class Brief(Record):
    source: Source
    run: str
    patches: tuple[str, ...]
    results: tuple[Result, ...]
    text: str
    remembered: tuple[Remembered, ...] = ()  # all that bear on the findings; `text` has the first


def make_brief(folder: Path, shapes: Sequence[str] = (), traced: bool = True) -> Brief:
    """`shapes` come first, and so get the detail. Unless `traced`, nothing from a trace is told."""
    settings, entries = read_run(folder)
    entries = of_first_kernel(settings, entries)
    by_shape = histories_by_shape(entries)
    if not by_shape or any(shape not in by_shape for shape in shapes):
        wanted, have = (
            " ".join(shapes) or "any shape",
            ", ".join(map(short_name, by_shape)) or "none yet",
        )
        raise BadInput(f"{folder} has no entries for {wanted}; its shapes: {have}")
    ordered = [by_shape[shape] for shape in dict.fromkeys([*shapes, *by_shape])]
    stack, kernel = current_patches(entries), kernel_of(settings, entries)
    lines = [f"Kernel {settings.kernel} on {settings.device}."]
    if replay := settings.source == "recorded":
        lines.append("RECORDED data: only the knob values below can be judged, and no patch.")
        pools = _pools(folder, settings.kernel, list(by_shape), entries)
        knobs = _in_common([pool.axes for pool in pools])
    else:
        with Sources(folder, kernel) as sources:
            try:
                knobs, paths = sources.kernel(stack).info.knobs, sources.tree(stack)
            except KernelFailed:
                lines.append("The accepted patches no longer apply; start a new run to go on.")
                knobs, paths = kernel.info.knobs, sources.tree(())
        for home, inside in groupby(sorted(map(split, paths)), itemgetter(0)):
            lines.append(f"Source, in {home}/: {' '.join(name for _, name in inside)}")
    whys = {entry.patch: entry.why for entry in entries if entry.verdict == "accepted"}
    accepted = [f"Accepted patch {name}: {_short(whys.get(name, ''), 80)}" for name in stack]
    lines += _within(400, accepted[::-1])
    lines += ["", "Knobs (* marks the plain value):"]
    details = []
    for number, history in enumerate(ordered):
        details += ["", _headline(history)]
        if number < DETAILED_SHAPES:
            details.append(_config(history, knobs, replay))
            details += _findings(folder, history, knobs, replay) if traced else ()
    room = MAX_CHARACTERS - MIN_HISTORY - COUNT_OF_REST - _size([*lines, *details])
    lines += _within(MAX_KNOBS, _knobs(knobs, min(MAX_KNOBS, room)))
    lines += _within(MAX_CHARACTERS - MIN_HISTORY - _size(lines), details)
    lines += ["", "Rejected (ideas first, newest first):"]
    own = {entry.why for entry in entries if not entry.searched}
    remembered = bearing_on(
        [each for each in recall(settings.kernel) if each.why not in own],
        [each for s in ordered[:DETAILED_SHAPES] for each in s.findings[:FINDINGS]],
    )
    room = MAX_CHARACTERS - _size(lines)
    spare = room - _size(_rejections(room // 2, ordered))
    recalled = _memory(min(spare, MAX_MEMORY), remembered)
    lines += _rejections(room - _size(recalled), ordered) or ["nothing yet"]
    lines += recalled
    return Brief(
        source=settings.source,
        run=str(folder),
        patches=stack,
        results=tuple(history.result() for history in ordered),
        text="\n".join(lines),
        remembered=tuple(remembered),
    )


def _pools(folder: Path, kernel: str, shapes: list[str], entries: list[Entry]) -> list[Pool]:
    mix = StoredMix.of(folder)
    classes = [each for each in mix.classes if each.shape in shapes] if mix else []
    if len(classes) == len(shapes):
        return pools_of(classes, entries)
    return recorded_pools(kernel, shapes, entries)


def _size(lines: Sequence[str]) -> int:
    return sum(len(line.encode()) + 1 for line in lines)


def _within(
    budget: int, items: Sequence[T], write: Callable[[T], str] = str, noun: str = "lines"
) -> list[str]:
    """A line for each item, for as many as fit. The rest are only counted."""
    used, lines = COUNT_OF_REST, list[str]()
    for line in map(write, items):
        if (used := used + _size([line])) > budget:
            return [*lines, f"({len(items) - len(lines)} more {noun} left out)"]
        lines.append(line)
    return lines


def _short(text: str, width: int) -> str:
    return shorten(text, width, placeholder="...") if " " in text[: width - 3] else text[:width]


def _knob(knob: Knob) -> str:
    values = "|".join(spell(value) + ("*" if value == knob.plain else "") for value in knob.values)
    return f"{knob.name}={values}"


def _knobs(knobs: Sequence[Knob], room: int) -> list[str]:
    """Every knob's values, and as many descriptions as there is room for."""
    lines = [*map(_knob, knobs)]
    room -= COUNT_OF_REST + _size(lines)
    for index, knob in enumerate(knobs):
        if (room := room - _size([doc := _short(knob.doc, 100)])) >= 0:
            lines[index] += f" {doc}"
    return lines


def _in_common(grids: Sequence[Sequence[Knob]]) -> Sequence[Knob]:
    """An idea is judged on every shape, so each one's pool must have its values."""
    recorded = [{(knob.name, value) for knob in grid for value in knob.values} for grid in grids]
    common = set.intersection(*recorded)
    cut = (k.but(values=[v for v in k.values if (k.name, v) in common]) for k in grids[0])
    return [knob for knob in cut if knob.values]


def _headline(history: ShapeHistory) -> str:
    result = history.result()
    name = short_name(result.shape)
    return (
        f"{name}: incumbent #{history.incumbent.id}, {result.ms:.4g} ms, {result.rate}, "
        f"{result.speedup:.3f}x the baseline; noise floor {result.noise_floor_pct:.2f}%."
    )


def _with_slopes(folder: Path, entry: Entry) -> Summary | None:
    """The entry's kept trace, if delays were measured on it."""
    path = trace_path(folder, entry.shape, entry.identity)
    with suppress(BadInput):
        if path.exists() and load_header(path).whatif:
            return summarize(load_trace(path))
    return None


def _config(history: ShapeHistory, knobs: Sequence[Knob], replay: bool) -> str:
    config = history.incumbent.config
    turned = changes(history.baseline.config if replay else config | plain_config(knobs), config)
    return f"Config: plain{', with ' if turned else ''}{spell_config(turned)}"


def _findings(
    folder: Path, history: ShapeHistory, knobs: Sequence[Knob], replay: bool
) -> Iterator[str]:
    best = history.incumbent
    delayed = _with_slopes(folder, best)
    findings = (delayed or history).findings[:FINDINGS]
    rivals = (e for e in history.trials if e.parent == best.id and e.patches == best.patches)
    judged = [best.config, *(entry.config for entry in rivals)]
    listed = {(knob.name, value) for knob in knobs for value in knob.values}
    for finding in findings:
        possible = (s for s in finding.suggestions if not replay or s.change.items() <= listed)
        untried = [each for each in possible if best.config | each.change not in judged]
        tries = " or ".join(
            spell_config(each.change)
            + (f" (expect {each.expected_pct:+.1f}%)" if each.expected_pct else "")
            for each in untried[:2]
        )
        advice = f" Try {tries}." if tries else ""
        yield readings.finding(finding) + advice
    if delayed and delayed.whatif:
        yield from readings.slopes_in_brief(delayed.whatif)
    elif not findings:
        yield "- It has no trace yet."


def _memory(budget: int, ideas: Sequence[Remembered]) -> list[str]:
    def line(idea: Remembered) -> str:
        # A reason usually gives the cause first and the change last, so its end is kept.
        change = "" if idea.patch_file else f"{spell_config(idea.set)} "
        return f"{idea.best}: {change}{_short(idea.why[::-1], 135)[::-1]}"

    heading = ["", "Judged in other runs, under like findings (at their best shape):"]
    lines = [*heading, *_within(budget - _size(heading), ideas, line, noun="ideas")]
    return lines if ideas and _size(lines) <= budget else []


def _rejections(budget: int, ordered: Sequence[ShapeHistory]) -> list[str]:
    configs = {e.id: e.config for s in ordered[:DETAILED_SHAPES] for e in s.entries}
    place = {s.baseline.shape: n for n, s in enumerate(ordered[:DETAILED_SHAPES], 1)}
    rejected = [e for s in ordered[:DETAILED_SHAPES] for e in s.trials if e.verdict == "rejected"]
    rejected.sort(key=lambda entry: (entry.searched, entry.proposer == SURROGATE, -entry.id))

    def line(entry: Entry) -> str:
        turned = spell_config(changes(configs.get(entry.parent or 0, {}), entry.config))
        what = " ".join(filter(None, [entry.patch and f"patch {entry.patch}", _short(turned, 120)]))
        how = f"{entry.timing.gain_pct:+.1f}%" if entry.timing else f"({_short(entry.detail, 160)})"
        where = f" on shape {place[entry.shape]}" if len(ordered) > 1 else ""
        why = f' "{_short(entry.why, 90)}"' if not entry.searched else ""
        return f"#{entry.id} {what}{where}: {entry.reason} {how}{why}"

    return _within(budget, rejected, line)
