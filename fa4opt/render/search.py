"""Ledger entries and a search's results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, get_args

from rich.table import Table
from rich.text import Text

from fa4opt.core.errors import FailureReason
from fa4opt.device.survey import BASELINE, TUNED, Survey
from fa4opt.knobs import Config, changes, spell, spell_config
from fa4opt.ledger.entries import FINDINGS, LIKELY, SEED, Credit, Entry, spell_rate
from fa4opt.ledger.history import Result
from fa4opt.ledger.report import Report
from fa4opt.render.summary import draw_summary
from fa4opt.render.text import (
    Lines,
    device_line,
    duration,
    energy,
    gain,
    heading,
    indented,
    recorded_banner,
    text,
    verbatim,
    warning,
)
from fa4opt.workloads.attention import is_fp8
from fa4opt.workloads.classes import short_name

if TYPE_CHECKING:
    from fa4opt.agent.idea_judge import Answer
    from fa4opt.commands.searching import Searched

_STYLES = {"baseline": "bold", "accepted": "bold green", "rejected": "dim"}
_EXPLAINED = (*get_args(FailureReason), "same_binary")
STOPS = {
    "trials": "out of trials",
    "time": "out of time",
    "converged": "converged",
    "exhausted": "every config was tried",
}

Configs = Mapping[int, Config]  # by entry id


def entry_row(entry: Entry, configs: Configs, brief: bool) -> Table:
    """`brief` keeps a search's own trials to one line."""
    turned = spell_config(changes(configs.get(entry.parent or 0, entry.config), entry.config))
    what = " ".join(filter(None, [entry.patch and f"patch {entry.patch}", turned]))
    verdict, change = str(entry.reason), f"{entry.timing.gain_pct:+.1f}%" if entry.timing else ""
    if entry.verdict != "rejected":
        verdict = "confirmed" if entry.stage == "final" else entry.verdict
    notes = [entry.detail] if entry.reason in _EXPLAINED else []
    if entry.parent is None and entry.timing:
        tflops, tb_per_s = entry.rates(entry.timing.ms)
        speed = spell_rate(tflops, tb_per_s)
        speed = f"{duration(entry.timing.ms)}, {speed}" if tb_per_s else speed
        change, what = "", f"{entry.why}: {speed}, noise {entry.noise_floor_pct:.2f}%"
    elif entry.stage == "final":
        what, notes = f"{entry.why}, against the baseline", [entry.detail]
    elif entry.proposer in (SEED, LIKELY, FINDINGS) and not brief:
        notes.insert(0, entry.why)
    elif not entry.searched:
        notes = [f'"{entry.why}"{_predicted(" Predicted {}.", entry)}', entry.detail]
    if entry.error is not None and is_fp8(entry.shape):
        what = f"error {entry.error:.2%}  {what or 'no knob changed'}"
    style = _STYLES[entry.verdict]
    first = text(what or "no knob changed", style)
    if brief and entry.searched:
        first.no_wrap, first.overflow = True, "ellipsis"
    grid = Table.grid(padding=(0, 1), expand=True)
    grid.add_column(width=4, justify="right")
    grid.add_column(width=13)
    grid.add_column(width=7, justify="right")
    grid.add_column(ratio=1, overflow="fold")
    grid.add_row(text(f"#{entry.id}", "dim"), text(verdict, style), text(change, style), first)
    for note in filter(None, notes):
        grid.add_row("", "", "", text(note, "dim"))
    return grid


def _predicted(form: str, entry: Entry) -> str:
    percent = entry.predicted_gain_pct
    return "" if percent is None else form.format(f"{percent:+g}%")


def disturbances(entry: Entry) -> dict[str, str]:
    """Warnings about how it was measured, by kind."""
    card, found = entry.card or "the GPU", {}
    if entry.shared_gpu:
        found["shared"] = f"Another process is using {card}; timings will be noisy."
    if entry.drifted:
        found["drift"] = f"The time of #{entry.parent} on {card} drifted by {entry.drift_pct:+}%."
    return found


def draw_log(report: Report, shown: Sequence[Entry], configs: Configs) -> Lines:
    lines: Lines = [device_line(report.device, report.source), *draw_summary(report)]
    by_shape: dict[str, list[Entry]] = {}
    for entry in shown:
        by_shape.setdefault(entry.shape, []).append(entry)
    for shape, own in by_shape.items():
        lines += ["", heading(report.title(shape), "gains are over the incumbent of the time")]
        lines += (entry_row(entry, configs, brief=False) for entry in own)
    return [*lines, *draw_report(report)]


def draw_searched(found: "Searched") -> Lines:
    """What `search` and `agent` end with."""
    lines: Lines = ["", recorded_banner(found.device)] if found.source == "recorded" else []
    lines += draw_report(found)
    for shape, recipe in found.recipes.items():
        lines += ["", heading(found.title(shape), "without fa4opt"), verbatim(recipe)]
    if found.not_begun:
        classes = f"{found.not_begun} of the {found.not_begun + len(found.results)} classes"
        lines += ["", warning(f"The time ran out before {classes} began.")]
    lines += ["", *draw_summary(found)]
    return [*lines, text(f"`fa4opt log {found.run}` shows every verdict.", "dim")]


def draw_report(report: Report) -> Lines:
    lines: Lines = []
    for result in report.results:
        speed = f"{duration(result.ms)}, {result.rate}"
        if result.error is not None and is_fp8(result.shape):
            speed += f", error {result.error:.2%}"
        lines += ["", heading(f"{report.title(result.shape)}: {speed}")]
        survey = report.surveys.get(result.shape)
        lines += map(indented, _result(result) + (_survey(survey) if survey else []))
    if len(report.results) > 1 and (total := report.overall):
        saved = ""
        if (share := total.energy_saved) is not None:
            saved = f", {abs(share):.1%} {'less' if share >= 0 else 'more'} energy"
        lines += [
            "",
            heading(f"On the batches that were searched: {total.speedup:.3f}x the baseline{saved}"),
        ]
    return lines


def _survey(survey: Survey) -> list[Text]:
    lines = [text(f"over {peer} {gain(timing)}") for peer, timing in survey.against.items()]
    if TUNED in survey.joules and BASELINE in survey.joules:
        before, after = (energy(survey.joules[name]) for name in (BASELINE, TUNED))
        lines.append(text(f"energy of a call: {before} → {after}"))
    return lines + [warning(f"{peer} is still faster here.") for peer in survey.faster_peers]


def _credits(result: Result) -> Iterator[Text]:
    for credit in ranked_credits(result):
        worth = f"is worth {gain(credit.worth)}" if credit.worth else f"is kept: {credit.note}"
        yield text(f"  {credit.knob}={spell(credit.value)} {worth}")
    if idle := {credit.knob: credit.value for credit in result.credits if not credit.kept}:
        yield text(f"  reset, since it earned nothing: {spell_config(idle)}", "dim")


def ranked_credits(result: Result) -> list[Credit]:
    kept = [credit for credit in result.credits if credit.kept]
    return sorted(kept, key=lambda credit: -credit.worth.gain_pct if credit.worth else 0)


def outcome(result: Result) -> str:
    if result.interval:
        low, high = result.interval
        return f"{result.speedup:.3f}x the baseline (95% interval {low:.3f} to {high:.3f})"
    if result.changes or result.patches:
        return f"about {result.speedup:.3f}x the baseline, not yet confirmed on fresh samples"
    return "nothing beat the baseline"


def _result(result: Result) -> list[Text]:
    lines = [text(outcome(result), "bold green" if result.interval else "")]
    if result.sustained:
        lines.append(text(f"under sustained load {gain(result.sustained)}"))
    if is_fp8(result.shape) and result.baseline_error not in (None, result.error):
        lines.append(text(f"the baseline's error was {result.baseline_error:.2%}"))
    if result.changes:
        lines += [text(f"best: {spell_config(result.changes)}"), *_credits(result)]
    if result.patches:
        lines.append(text(f"patches: {' '.join(result.patches)}"))
    reasons = ", ".join(f"{count} {reason}" for reason, count in result.rejections.items())
    rejected = f"; rejected: {reasons}" if reasons else ""
    lines.append(text(f"{result.trials} trials, {result.accepted} accepted{rejected}"))
    if result.stopped:
        lines.append(text(f"stopped: {STOPS[result.stopped]}", "dim"))
    return lines + [warning(each) for each in (result.note, *result.warnings) if each]


def draw_answer(answer: "Answer") -> Lines:
    lines: Lines = []
    for each in (answer, *answer.other_shapes):
        verdict = f"{each.verdict}: {each.reason}" if each.reason else "the new incumbent"
        style, notes = _STYLES[each.verdict].replace("dim", "bold"), []
        lines.append(text(f"#{each.id} {short_name(each.shape)} ") + text(verdict, style))
        if each.timing:
            predicted = _predicted("; predicted {}", each)
            notes.append(f"gain {gain(each.timing)} over #{each.parent}{predicted}")
        if each.aligned:
            notes.append(f"across code alignments {gain(each.aligned)}")
        notes += filter(None, [each.detail])
        for moved in each.findings_moved:
            bounds = (moved.before_pct, moved.after_pct)
            before, after = ("none" if bound is None else f"{bound:.1f}%" for bound in bounds)
            notes.append(f"{moved.kind} ({moved.cause}): {before} → {after}")
        lines += (indented(text(note)) for note in notes)
    return lines
