"""A run's report as one HTML file, which loads nothing and runs no script."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from rich.console import Console
from rich.terminal_theme import TerminalTheme

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import bundled, file_stem
from fa4opt.core.records import now, replacing
from fa4opt.knobs import changes, spell, spell_config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory
from fa4opt.ledger.report import Report
from fa4opt.ledger.run import trace_path
from fa4opt.render import charts, summary
from fa4opt.render.diff import draw_diff
from fa4opt.render.search import outcome, ranked_credits
from fa4opt.render.text import Lines, duration, energy, gain, printable
from fa4opt.render.trace import View, draw_trace
from fa4opt.trace.diff import diff
from fa4opt.trace.file import SUFFIX, load_header
from fa4opt.trace.model import Trace
from fa4opt.trace.recorded import open_trace
from fa4opt.trace.summary import summarize
from fa4opt.workloads.attention import is_fp8

COLUMNS = 110
DETAILED_SHAPES = 40  # the rest have only their row in the table
# Colours on which both black labels and a pale page can be read.
_HUES = [(0, 0, 0), (224, 96, 88), (64, 166, 96), (222, 170, 50), (104, 156, 232), (190, 130, 220)]
_THEME = TerminalTheme((246, 248, 250), (28, 33, 40), [*_HUES, (70, 184, 196), (190, 196, 204)])


def write_page(
    report: Report, entries: Sequence[Entry], histories: Mapping[str, ShapeHistory], path: Path
) -> None:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "energy": energy, "gain": gain, "spell": spell}
    templates.filters |= {"config": spell_config, "credits": ranked_credits, "outcome": outcome}
    templates.tests["fp8"] = is_fp8
    shares = {each.shape: each.share for each in report.classes}
    results = sorted(report.results, key=lambda each: -shares[each.shape])
    sections = [
        {
            "result": result,
            "progress": charts.progress(history),
            "lineage": [(b, changes(a.config, b.config)) for a, b in pairwise(history.chain)],
            "timelines": _timelines(report, history),
        }
        for result in results[:DETAILED_SHAPES]
        for history in [histories[result.shape]]
    ]
    rejections = sum((Counter(result.rejections) for result in results), Counter[str]())
    page = templates.get_template("page.html").render(
        report=report,
        results=results,
        anchors={each.shape: file_stem(each.shape) for each in results[:DETAILED_SHAPES]},
        sections=sections,
        rejections=rejections.most_common(),
        peers=list(dict.fromkeys(p for each in report.surveys.values() for p in each.against)),
        entries=len(entries),
        written=now(),
        chart=charts,
        summary=summary,
    )
    with replacing(path) as draft:
        draft.write_text(printable(page), encoding="utf-8")


def _timelines(report: Report, history: ShapeHistory) -> tuple[str, Markup] | None:
    """What they show, and the screen of `diff`; or of `show` where only one side has a trace."""
    before, after = (_trace_of(report, entry) for entry in (history.baseline, history.winner))
    screen = Console(record=True, width=COLUMNS, file=io.StringIO(), markup=False, highlight=False)
    lines: Lines
    if before and after and history.winner.identity != history.baseline.identity:
        what = "Before (A) and after (B)"
        lines = draw_diff(COLUMNS, (before, after), diff(summarize(before), summarize(after)), None)
    elif only := before or after:
        what = "The baseline" if before else "The winner"
        what += "" if before and after else "; the other has no trace"
        lines = draw_trace(View(screen), only, summarize(only), [])
    else:
        return None
    for line in lines:
        screen.print(line)
    return what, Markup(screen.export_html(theme=_THEME, inline_styles=True, code_format="{code}"))


def _trace_of(report: Report, entry: Entry) -> Trace | None:
    """A replay has no traces of its own, but the same binary may have one among the recordings."""
    paths = [trace_path(report.run, entry.shape, entry.identity)]
    if report.source == "recorded":
        paths += sorted(bundled("traces").glob(f"*{SUFFIX}"))
    for path in paths:
        with suppress(BadInput):
            header = load_header(path)
            if (header.shape, header.identity) == (entry.shape, entry.identity):
                return open_trace(path)
    return None
