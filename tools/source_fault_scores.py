"""Scores the traces that source_faults.py recorded, and those of the faults planted by knobs."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fa4opt.commands.showing import diff
from fa4opt.core.paths import bundled
from fa4opt.kernel import Kernel
from fa4opt.trace.file import SUFFIX, load_trace
from fa4opt.trace.line_diff import by_place
from fa4opt.trace.probing import advise
from fa4opt.trace.summary import summarize
from fa4opt.workloads import parse_workload
from tools.source_fault_list import FAULTS

LEAST_PCT = 2  # a fault that costs less is listed, and not scored
TOP, NEAR_LINES, FACTOR = 3, 5, 1.5
Row = dict[str, Any]


def rank_of(places: Iterable[Any], lines: dict[str, list[int]]) -> int | None:
    """Of the first that is near a line of the fault."""
    for rank, place in enumerate(places, 1):
        numbers = (
            n
            for file in lines
            if place and f"/{file}".endswith(f"/{place.file}")
            for n in lines[file]
        )
        if any(abs(number - place.line) <= NEAR_LINES for number in numbers):
            return rank
    return None


def source_row(name: str, folder: Path) -> Row:
    """The prediction is the first that a finding at the line makes, from the faulty trace alone."""
    fault, facts = FAULTS[name], json.loads((folder / f"{name}.json").read_bytes())
    found, traces = diff(folder / f"{fault.shape}{SUFFIX}", folder / f"{name}{SUFFIX}")
    findings, changes = found.b.findings[:TOP], [each[0] for each in by_place(found.lines)[:TOP]]
    rank = rank_of((each.source for each in findings), facts["lines"])
    gains = (e.expected_pct for e in findings if rank_of([e.source], facts["lines"]))
    told = {"kind", "cause", "bound_pct", "expected_pct", "source"}
    return {
        "fault": name,
        "group": name.partition("-")[0],
        "held_out": fault.held_out,
        "shape": found.b.shape,
        "device": traces[1].header.environment.device,
        "lines": facts["lines"],
        "same_output": facts["same_output"],
        "measured_pct": facts["timing"]["gain_pct"],
        "interval_pct": (facts["timing"]["low_pct"], facts["timing"]["high_pct"]),
        "predicted_pct": next(filter(None, gains), None),
        "finding_rank": rank,
        "diff_rank": rank_of(changes, facts["lines"]),
        "findings": [each.model_dump(include=told) for each in findings],
        "diff": [
            each.model_dump(include={"file", "line", "edited", "instructions"}) for each in changes
        ],
    }


def knob_rows() -> list[Row]:
    """Each recording gets the advice of today's spec, as a new trace of its config would."""
    rows, kernel = [], Kernel.named("hopper")
    for row in json.loads((bundled("experiments") / "faults.json").read_bytes())["faults"]:
        trace = load_trace(bundled("traces") / "faults" / f"{row['fault']}{SUFFIX}")
        config = kernel.read_stored(trace.header.config)
        advice = tuple(advise(kernel, parse_workload(row["shape"]), config))
        suggestions = summarize(trace.with_header(advice=advice)).findings[0].suggestions
        timed = (each.expected_pct for each in suggestions if each.change == row["change"])
        rows.append(
            {
                "fault": row["fault"],
                "shape": row["shape"],
                "device": trace.header.environment.device,
                "measured_pct": row["timing"]["gain_pct"],
                "predicted_pct": next(timed, None),
            }
        )
    return rows


def is_close(row: Row) -> bool:
    return bool(1 / FACTOR <= (row["predicted_pct"] or 0) / row["measured_pct"] <= FACTOR)


def counts(rows: Sequence[Row]) -> Row:
    return {
        "faults": len(rows),
        "named_by_a_finding": sum(bool(row["finding_rank"]) for row in rows),
        "named_by_diff": sum(bool(row["diff_rank"]) for row in rows),
        "gain_within_factor": sum(map(is_close, rows)),
    }


def report(folder: Path) -> Row:
    """Its subfolders count too. Each needs the sound kernels' traces beside its faults'."""
    found = {path.stem: path.parent for path in sorted(folder.rglob("*.json"))}
    rows = [source_row(name, found[name]) for name in FAULTS if name in found]
    scored, knobs = [row for row in rows if row["measured_pct"] >= LEAST_PCT], knob_rows()
    groups = {g: [r for r in scored if r["group"] == g] for g in ("dense", "serving", "backward")}
    groups |= {"held out": [row for row in scored if row["held_out"]], "all": scored}
    by_knobs = {"faults": len(knobs), "gain_within_factor": sum(map(is_close, knobs))}
    return {
        "summary": {name: counts(each) for name, each in groups.items()} | {"knobs": by_knobs},
        "faults": scored,
        "knob_faults": knobs,
        "too_cheap": {row["fault"]: row["measured_pct"] for row in rows if row not in scored},
        "not_recorded": [name for name in FAULTS if name not in found],
    }
