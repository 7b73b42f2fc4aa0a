"""What `build` and `try --build-only` compiled."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fa4opt.knobs import spell_config
from fa4opt.render.line_changes import draw_line_changes
from fa4opt.render.text import Lines, heading, indented, table, text, verbatim, warning

if TYPE_CHECKING:
    from fa4opt.agent.change import Change
    from fa4opt.agent.prebuild import Built
    from fa4opt.binary.protocol import Unpaired
    from fa4opt.commands.building import BuiltVariant

SHOWN_DIFF_LINES = 24
_DIFF_STYLES = {"+": "green", "-": "red"}


def draw_builds(builds: Sequence["BuiltVariant"]) -> Lines:
    lines: Lines = []
    for each in builds:
        lines += ["", heading(f"{each.kernel} {each.shape} for {each.arch}")]
        if each.caveat:
            lines.append(warning(each.caveat))
        lines += [
            text(spell_config(each.changes) or "the plain config", "dim"),
            text(
                f"{each.registers} registers at launch, {each.spill_bytes} bytes of spills, "
                f"code {each.code_sha256[:16]}"
            ),
        ]
        lines += _faults(each.barriers)
        for stage, cubin in each.cubins.items():
            lines.append(verbatim(f"{stage}: {cubin}" if len(each.cubins) > 1 else cubin))
        if each.recipe:
            lines.append(verbatim(f"\n{each.recipe}"))
    return lines[1:]


def draw_built_ideas(builds: Sequence["Built"]) -> Lines:
    reminders = dict.fromkeys(old.reminder for each in builds for old in each.repeats)
    lines: Lines = [*map(warning, reminders)]
    for each in builds:
        state = each.reason or ("built, but it may hang or race" if each.barriers else "built")
        lines.append(text(f"{each.shape} {state}: {each.why}"))
        notes = _faults(each.barriers) + ([text(each.detail, "dim")] if each.detail else [])
        if each.cubin:
            made = f"code {(each.code_sha256 or '')[:16]}, {each.spill_bytes} bytes of spills"
            checked = "; its waits and releases pair up" if each.barriers == () else ""
            notes.append(text(made + checked, "dim"))
        lines += map(indented, notes + (_change(each.change) if each.change else []))
        if each.cubin:
            lines.append(verbatim(each.cubin))
    return lines


def _faults(faults: Sequence["Unpaired"] | None) -> Lines:
    return [warning(f"{each.fault}: {each.detail}") for each in faults or ()]


def _change(change: "Change") -> Lines:
    if change.same_code:
        return [text("Its instructions are the incumbent's.")]
    rows = [
        (f.name, f"{f.before:,.0f}", f"{f.after:,.0f}", f"{f.after - f.before:+,.0f}")
        for f in change.figures
        if f.before != f.after
    ]
    lines: Lines = [table(("", "incumbent", "idea", "change"), rows, "lrrr")] if rows else []
    if change.opcodes:
        counts = ", ".join(f"{more:+} {name}" for name, more in change.opcodes.items())
        lines.append(text(f"In the main loop: {counts}"))
    lines += draw_line_changes(change.lines, "in the binary")
    diff = change.loop_diff.splitlines()
    lines += (text(line, _DIFF_STYLES.get(line[0], "dim")) for line in diff[:SHOWN_DIFF_LINES])
    if len(diff) > SHOWN_DIFF_LINES:
        lines.append(text(f"({len(diff) - SHOWN_DIFF_LINES} more lines; --json has them)", "dim"))
    return lines if diff else [*lines, text("The main loop is unchanged.")]
