"""The smaller commands' views."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from fa4opt.commands.benchmarking import Bench, Row
from fa4opt.commands.doctor import Diagnosis
from fa4opt.core.paths import tuned_file
from fa4opt.knobs import Knob, spell, spell_config
from fa4opt.render.text import Lines, heading, indented, table, text, warning
from fa4opt.workloads.mix import Coverage, Mix
from fa4opt.workloads.requests import starts_with_requests

if TYPE_CHECKING:
    from fa4opt.commands.tuned import Examined, Explained

LISTED = 20  # classes, or unsupported calls


def draw_bench(bench: Bench) -> Lines:
    """Rates suit dense attention. Other work is shown in microseconds, beside its floor."""
    in_us = any(starts_with_requests(row.shape) for row in bench.rows) or all(
        row.memory_bound for row in bench.rows
    )
    names = list(dict.fromkeys(name for row in bench.rows for name in row.tflops))

    def cells(row: Row) -> list[str]:
        values = [(row.us if in_us else row.tflops).get(name) for name in names]
        values = [row.floor_us, *values] if in_us else values
        return [
            row.name or row.shape,
            *("-" if value is None else f"{value:.{1 if in_us else 0}f}" for value in values),
            f"{row.against_fastest.speedup:.3f}x" if row.against_fastest else "-",
        ]

    header = (*(("us", "floor") if in_us else ("TFLOPS",)), *names, "of best peer")
    lines: Lines = [
        heading(f"{bench.device}, {bench.regime} timing", ", ".join(bench.peers.values())),
        table(header, [cells(row) for row in bench.rows], "l" + "r" * (len(header) - 1)),
    ]
    if bench.geomean_speedup and len(bench.rows) > 1:
        lines.append(text(f"geometric mean {bench.geomean_speedup:.3f}x the fastest peer", "bold"))
    lines += _fp8_errors([row for row in bench.rows if row.nonzero_mean_error], names)
    skipped = dict.fromkeys(
        f"No {peer}: {why}" for row in bench.rows for peer, why in row.skipped.items()
    )
    return [*lines, *map(warning, skipped), text(f"L2 is {bench.l2_policy}.", "dim")]


def _fp8_errors(rows: list[Row], names: list[str]) -> Lines:
    def cell(row: Row, name: str) -> str:
        if name not in row.nonzero_mean_error:
            return "-"
        return f"{row.error[name]:.2%} / {row.nonzero_mean_error[name]:.2%}"

    cells = [[row.name or row.shape, *(cell(row, name) for name in names)] for row in rows]
    title = heading("Error", "on the timed inputs / with V of non-zero mean")
    return [title, table(("", *names), cells, "l" + "r" * len(names))] if rows else []


def draw_shapes(mix: Mix, coverage: Coverage) -> Lines:
    shares, lines = {each.shape: each.share for each in coverage.covered}, Lines()
    classes = list(mix.sampled_classes().items())
    for title, batches in classes[:LISTED]:
        share = sum(shares.get(each.key, 0) for each in batches)
        calls = f"{sum(mix.calls[each] for each in batches):,} calls"
        lines.append(heading(title, f"{calls}, {share:.1%} of the {coverage.basis}"))
        lines.append(indented(text(f"such as {batches[len(batches) // 2].description}")))
    if more := len(classes[LISTED:]):
        lines.append(text(f"and {more:,} smaller classes, which --json lists", "dim"))
    for workload in (each for each in mix.workloads if each not in mix.sampled):
        notes = [f"{mix.calls[workload]:,} calls"] if mix.calls[workload] > 1 else []
        if len(mix.calls) > 1 and workload.key in shares:
            notes.append(f"{shares[workload.key]:.1%} of the {coverage.basis}")
        if workload in mix.estimated:
            notes.append("estimated lengths")
        name = mix.names.get(workload)
        lines.append(heading(name or workload.key, ", ".join(notes)))
        details = [workload.key, workload.description] if name else [workload.description]
        lines += [indented(text(each)) for each in details]
    worth_saying = coverage.unsupported or coverage.notes
    return [*lines, *(draw_coverage(coverage) if worth_saying else ())]


def draw_coverage(coverage: Coverage) -> Lines:
    count, left_out = len(coverage.covered), coverage.unsupported
    noun = "shape" if count == 1 else "shapes"
    lines: Lines = [
        heading(
            f"{count:,} {noun}: {coverage.share:.1%} of the attention time",
            f"by {coverage.basis}",
        )
    ]
    rows = [
        (f"{each.share:.1%}", f"{each.calls:,}", f"{each.title}: {each.reason}")
        for each in left_out[:LISTED]
    ]
    if rows:
        lines.append(table(("share", "calls", "not supported"), rows, "rrw"))
    if len(left_out) > LISTED:
        lines.append(text(f"and {len(left_out) - LISTED:,} more, which --json lists", "dim"))
    return [*lines, *map(warning, coverage.notes)]


def draw_tuned(found: Sequence["Examined"]) -> Lines:
    styles = {"current": "green", "stale": "bold yellow"}
    lines: Lines = []
    for (store, device), group in groupby(found, lambda each: (each.store, each.entry.device)):
        rows = [
            (text(each.state, styles.get(each.state, "bold red")), each.entry.title, each.detail)
            for each in group
        ]
        lines += [heading(device, store), indented(table(("", "", ""), rows, "llw"))]
    if any(each.state == "stale" for each in found):
        lines.append(text("On a GPU, `fa4opt tuned --recheck` judges the stale ones again."))
    return [*lines, text(f"Yours are kept in {tuned_file()}", "dim")]


def draw_explained(found: "Explained") -> Lines:
    entry, lines = found.entry, Lines()
    lines.append(heading(found.name, f"the {found.kernel} kernel"))
    lines.append(indented(text(spell_config(found.changes) or "the plain config")))
    if not entry:
        lines.append(text("It comes from the kernel's own rule: no tuned config serves this call."))
        return lines
    store = "the shipped table" if found.origin == "shipped" else f"your {found.path}"
    tuned_for = "this very call" if found.is_own else f"{entry.title}, the nearest that suits it"
    tuned_for = "this class" if found.is_own and entry.for_class else tuned_for
    lines.append(text(f"It comes from {store}, and was tuned for {tuned_for}."))
    said = f"It was gated and timed on an {entry.device}, on {entry.time[:10]}"
    if measured := entry.measured:
        said += f", in the run {measured.run}: {measured.speedup:.3f}x what was in use"
        if measured.batches:
            said += f" on {measured.batches} unseen batches, and at worst {measured.worst:.3f}x"
    return [*lines, text(f"{said}.")]


def draw_knobs(knobs: Sequence[Knob]) -> Lines:
    lines: Lines = []
    for knob in knobs:
        values = " ".join(
            spell(value) + ("*" if value == knob.plain else "") for value in knob.values
        )
        also = f"(also {' '.join(map(spell, knob.also))})" if knob.also else ""
        numerics = "Changes the numerics." if knob.changes_numerics else ""
        lines += [
            heading(f"{knob.name} = {values}", also),
            indented(text(f"{knob.doc} {numerics}".strip())),
        ]
    return [
        *lines,
        text("* is the plain value. A search does not try the values after 'also'.", "dim"),
    ]


def draw_diagnosis(diagnosis: Diagnosis) -> Lines:
    rows = [
        (
            text("ok", "green") if c.ok else text("--", "yellow"),
            c.name,
            c.detail if c.ok else f"{c.detail} (for {c.needed_for})",
        )
        for c in diagnosis.checks
    ]
    return [table(("", "", ""), rows, "llw")]
