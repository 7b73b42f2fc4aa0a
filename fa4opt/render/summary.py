"""What a run means for its load, in a screenful."""

from fa4opt.ledger.report import Report
from fa4opt.ledger.summary import ClassResult
from fa4opt.render.text import Lines, heading, table, text, verbatim

LISTED = 20  # classes
COLUMNS = ("class", "share", "speed-up", "worst", "floor", "peers", "in use")
LEGEND = {
    "worst": "the part of the class that gains least",
    "floor": "its time over the least that an H100 could take",
    "peers": "its speed-up over the fastest",
}


def reference(report: Report) -> str:
    return "the recording's baseline" if report.source == "recorded" else "what was in use"


def cells(each: ClassResult) -> list[str]:
    timed = each.counts or each.speedup != 1
    speedup = f"{each.speedup:.3f}x" if each.counts else f"({each.speedup:.3f}x)"
    return [
        each.name,
        f"{each.share:.1%}",
        speedup if timed else "-",
        f"{each.worst:.2f}x" if timed else "-",
        f"{each.over_floor:.2f}x" if each.over_floor else "-",
        f"{each.over_peer:.2f}x" if each.over_peer else "-",
        each.in_use or "-",
    ]


def saving(report: Report) -> list[str]:
    """Sentences on what was saved and where, and on why the rest was not."""
    places: dict[str, list[ClassResult]] = {}
    for each in report.classes:
        if each.saved or each.note:
            fate = f"Saved in {each.saved_in}" if each.saved else f"Not saved ({each.note})"
            places.setdefault(fate, []).append(each)
    return [
        f"{fate}: {own[0].name if len(own) == 1 else f'{len(own)} classes'}."
        for fate, own in sorted(places.items(), key=lambda pair: not pair[1][0].saved)
    ]


def draw_summary(report: Report) -> Lines:
    if not report.results:
        return []
    rows = [COLUMNS, *map(cells, report.classes[:LISTED])]
    filled = [n for n in range(len(COLUMNS)) if any(row[n] != "-" for row in rows[1:])]
    header, *shown = ([row[n] for n in filled] for row in rows)
    align = "".join("wrrrrrl"[n] for n in filled)
    title = (
        f"The load's attention is {report.load_speedup:.3f}x as fast as with {reference(report)}"
    )
    lines: Lines = [heading(title), table(header, shown, align)]
    if (more := len(report.classes) - LISTED) > 0:
        lines.append(text(f"and {more:,} smaller classes, which --json lists", "dim"))
    lines += [text(f"{name}: {means}", "dim") for name, means in LEGEND.items() if name in header]
    lines += map(text, saving(report))
    for purpose, command in report.next.items():
        lines += [text(f"{purpose}:"), verbatim(f"   {command}")]
    return lines
