"""What a run means for its load: each class's speed-up, what was saved, and what to do next."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fa4opt.core.errors import BadInput
from fa4opt.core.records import Record
from fa4opt.device.survey import Survey
from fa4opt.kernel import Kernel
from fa4opt.knobs import Config
from fa4opt.ledger.classes import Confirmation, LoadClass
from fa4opt.ledger.history import Result
from fa4opt.ledger.run import Settings, StoredMix
from fa4opt.runtime import tuned
from fa4opt.spec import bundled_kernels
from fa4opt.workloads import parse_workload
from fa4opt.workloads.suites import name_of

InUse = Literal["this run", "yours", "shipped", "rule"]


class ClassResult(Record):
    name: str
    kernel: str
    shape: str  # a typical batch
    share: float  # of the load's time before the run; estimated, where the class has not begun
    speedup: float = 1  # of its winner over what was in use; on unseen batches, if it has any
    worst: float = 1  # the same for the part of the class that gains least
    saved: bool = False
    saved_in: Path | None = None
    counts: bool = False  # the winner held up, and so counts in the load's speed-up
    note: str | None = None  # why nothing was saved
    in_use: InUse | None = None  # now, on this machine
    over_floor: float | None = None  # its time after the run, over the least that an H100 takes
    fastest_peer: str | None = None
    over_peer: float | None = None  # its winner's speed-up over that peer, on the typical batch


def summarize(
    folder: Path,
    settings: Settings,
    mix: StoredMix | None,
    results: Sequence[Result],
    surveys: Mapping[str, Survey],
) -> list[ClassResult]:
    """The costliest first."""
    reached = {each.shape: each for each in results}
    rows, times = [], {}
    for each in (classes := _classes(settings, mix, results)):
        name = name_of(each.shape) if len(each.tuning) == 1 else None
        row = ClassResult(name=name or each.name, kernel=each.kernel, shape=each.shape, share=0)
        found = Confirmation.of(folder, each.shape)
        if result := reached.get(each.shape):
            row = _with_result(row, result, found, settings)
            gained = found.gain if found and settings.start == "plain" else result.speedup
            times[each.shape] = each.weight * (before := result.ms * gained)
            after = result.ms if row.counts else before
            row = row.but(over_floor=each.floor_us and round(1000 * after / each.floor_us, 3))
        else:
            row = row.but(note="not begun")
        if (survey := surveys.get(each.shape)) and survey.against:
            peer = min(survey.against, key=survey.ms.__getitem__)
            row = row.but(fastest_peer=peer, over_peer=round(survey.against[peer].speedup, 4))
        if settings.source == "measured":
            own = [found.config] if found and found.saved_in else []
            own += [result.config] if result and result.interval else []
            row = row.but(in_use=_in_use(each, settings.device, own))
        rows.append(row)
    begun = sum(each.share for each in classes if each.shape in times)
    scale = sum(times.values()) / begun if begun else 1
    times = {each.shape: times.get(each.shape, each.share * scale) for each in classes}
    rows = [row.but(share=times[row.shape] / (sum(times.values()) or 1)) for row in rows]
    return sorted(rows, key=lambda row: -row.share)


def load_speedup(classes: Sequence[ClassResult]) -> float:
    after = sum(each.share / (each.speedup if each.counts else 1) for each in classes)
    return round(sum(each.share for each in classes) / after, 5) if after else 1.0


def next_commands(
    folder: Path, settings: Settings, mix: StoredMix | None, classes: Sequence[ClassResult]
) -> dict[str, str]:
    """Each command, after what it is for."""
    run, load, commands = str(folder), mix.arguments if mix else (), {}
    if settings.source == "recorded":
        if load:
            commands["Tune it on a GPU"] = ["search", *load, "--time", "1h"]
    elif any(each.saved for each in classes) and load:
        commands["Bundle the load for serving"] = ["bundle", *load, "--out", "bundle"]
    if any(each.note == _PATCHED for each in classes):
        commands["Take the patches home"] = ["log", run, "--patch", "winner.patch"]
    if any(each.note in ("not begun", _UNFINISHED) and each.share > 0.01 for each in classes):
        commands["Finish the search"] = ["search", "--out", run, "--time", "1h"]
    elif not commands:
        commands["See what limits it now"] = ["brief", run]
    return {purpose: shlex.join(["fa4opt", *words]) for purpose, words in commands.items()}


_PATCHED, _UNFINISHED = "its winner is a patched kernel", "its winner is not confirmed yet"


def _with_result(
    row: ClassResult, result: Result, found: Confirmation | None, settings: Settings
) -> ClassResult:
    replay = "a replay saves nothing" if settings.source == "recorded" else None
    if found and not result.patches:
        return row.but(
            speedup=round(found.gain, 5),
            worst=round(found.earlier * min(found.parts, default=1), 5),
            saved=bool(found.saved_in),
            saved_in=found.saved_in,
            counts=not found.refusal,
            note=found.refusal or replay,
        )
    if result.interval:
        speeds = dict.fromkeys(("speedup", "worst"), result.speedup)
        return row.but(**speeds, counts=True, note=_PATCHED if result.patches else replay)
    return row.but(note=_UNFINISHED if result.changes or result.patches else "nothing beat it")


def _classes(
    settings: Settings, mix: StoredMix | None, results: Sequence[Result]
) -> list[LoadClass]:
    """In an older run, each shape is a class. Its family's code may not be at hand."""
    classes = {each.shape: each for each in mix.classes} if mix else {}
    rows = {each.shape: each for each in mix.coverage.covered} if mix else {}
    for shape in (*(mix.shapes if mix else ()), *(each.shape for each in results)):
        if shape not in classes:
            calls, share = (rows[shape].calls, rows[shape].share) if shape in rows else (1, 0)
            known = {"shape": shape, "share": share, "calls": calls, "weight": calls}
            classes[shape] = LoadClass(
                name=shape, kernel=settings.kernel, tuning={shape: 1}, **known
            )
    return list(classes.values())


def _in_use(tuned_class: LoadClass, device: str, own: Sequence[Config]) -> InUse | None:
    """A log runs no code of a user's kernel, and outlives a damaged file of tuned configs."""
    with suppress(BadInput):
        slot, stores = (tuned_class.kernel, device, tuned_class.name), tuned.stores()
        entry = next((e for e in stores["yours"] if e.slot == slot and not e.rejected), None)
        if tuned_class.kernel in bundled_kernels() and not entry:
            kernel, workload = Kernel.named(tuned_class.kernel), parse_workload(tuned_class.shape)
            entry = tuned.choose(kernel, workload, device)[1]
        if entry and entry.slot == slot and entry.config in own:
            return "this run"
        return "yours" if entry in stores["yours"] else "shipped" if entry else "rule"
    return None
