"""Traces in a few lines of plain text, for an agent."""

from collections.abc import Iterator

from fa4opt.trace import source
from fa4opt.trace.findings import Finding
from fa4opt.trace.model import Trace
from fa4opt.trace.sensitivity import Sensitivity, WhatIf
from fa4opt.trace.summary import Summary

FINDINGS, SOURCE_LINES, BRIEF_PHASES = 4, 30, 3


def finding(each: Finding) -> str:
    likely = "" if each.expected_pct is None else f" (expect {each.expected_pct:+.1f}%)"
    place = f" See {each.source}: {each.source.text}" if each.source else ""
    return f"- {each.kind}, up to {each.worth_pct:+.1f}%{likely}: {each.evidence}{place}"


def steps(summary: Summary) -> Iterator[str]:
    yield from summary.warnings
    for lane in (each for each in summary.roles if each.iterations):
        parts = ", ".join(f"{step.name} {step.cycles:.0f}" for step in lane.steps)
        yield f"{lane.name}, {lane.iteration_cycles:.0f} cycles an iteration: {parts}"
    yield from map(finding, summary.findings[:FINDINGS])


def slopes(whatif: WhatIf) -> Iterator[str]:
    yield "A slope of 1: a cycle added there is a cycle added to the launch. 0: nothing to gain."
    for site in whatif.sites:
        place = "in the main loop" if site.in_loop else "outside the main loop"
        yield f"- {_phase(site)}, {place}, {site.cycles:.0f} cycles: {site.describe()}"
    yield from whatif.warnings()


def slopes_in_brief(whatif: WhatIf) -> Iterator[str]:
    """The phases that are worth the most, and the longest of those that are worth nothing."""
    steep = sorted((s for s in whatif.sites if s.matters), key=whatif.worth_pct, reverse=True)
    flat = sorted(
        (s for s in whatif.sites if s.is_known and not s.matters), key=lambda site: -site.share
    )
    if steep:
        told = (f"{_phase(s)} (slope {s.slope_text}, {s.cycles:.0f} cycles)" for s in steep)
        yield f"Delays show that the launch waits for: {'; '.join([*told][:BRIEF_PHASES])}."
    if flat:
        yield f"Nothing to gain in: {'; '.join(map(_phase, flat[:BRIEF_PHASES]))}."


def source_lines(trace: Trace, summary: Summary) -> Iterator[str]:
    yield from source.source_notes(trace)
    yield "Cycles (an iteration's in the loop, else a tile's), instructions, and the line:"
    lines = source.source_lines(trace, summary.roles)
    for part, most in (("loop", SOURCE_LINES), ("outside", SOURCE_LINES // 3)):
        own = [line for line in lines if line.part == part]
        longest = sorted(own, key=lambda line: -line.cycles)[:most]
        for line in (each for each in own if each in longest):
            place = f"{line.file}:{line.line}" if line.file else ""
            counts = f"{line.cycles:.0f} {len(line.instructions)}"
            yield f"{line.role}, {part}: {counts} {place} {line.text}"


def _phase(site: Sensitivity) -> str:
    return f"{site.role}'s {site.name} after {site.after}" + (
        f" at {site.source}" if site.source else ""
    )
