"""The two inferred rows of a timeline: the tensor core, and the critical path."""

from collections import Counter

import numpy as np
from rich.text import Text

from fa4opt.render.text import Lines, printable, text
from fa4opt.render.timeline import Window, labelled, runs
from fa4opt.trace.critical_path import MEMORY, TENSOR, critical_path
from fa4opt.trace.model import Trace
from fa4opt.trace.summary import Summary
from fa4opt.trace.tables import holding
from fa4opt.trace.tracks import tensor_track

_SHADES = " ░▒▓"  # the darker a column, the more of it is busy
_COLOURS = {MEMORY: "green", TENSOR: "cyan"}


def inferred_rows(trace: Trace, summary: Summary, window: Window) -> Lines:
    if trace.header.level == "grid":
        return []
    rows: Lines = []
    if tensor := tensor_track(trace.on_sm(window.sm), summary.roles):
        shades = np.round(tensor.busy(window.edges) * (len(_SHADES) - 1)).astype(int)
        rows.append(labelled("≈ tensor", text("".join(_SHADES[shade] for shade in shades), "cyan")))
    if path := _path_row(trace, window):
        rows.append(labelled("≈ critical", path))
    return rows


def _path_row(trace: Trace, window: Window) -> Text | None:
    """Of the CTA that fills the most of the window."""
    ctas = trace.sampled_ctas()
    ctas = ctas[trace.ctas["sm"][ctas] == window.sm]
    last = np.minimum(trace.ctas["end_ns"][ctas], window.start_ns + window.length_ns)
    cta = int(ctas[(last - np.maximum(trace.ctas["start_ns"][ctas], window.start_ns)).argmax()])
    if not (path := critical_path(trace, cta)):
        return None
    start, end = trace.to_ns(np.array(cta), np.array([(s.start, s.end) for s in path]).T)
    holders = (path[at].lane if at >= 0 else "" for at in holding(start, end, window.middles))
    row = Text()
    for holder, length in runs(holders):
        words = printable(holder).split()
        names = (" ".join(words), "".join(word[0] for word in words), "")
        name = next(name for name in names if len(name) < length)
        cells = f"├{name}".ljust(length, "─") if holder else " " * length
        row.append(cells, _COLOURS.get(holder, "red"))
    return row


def path_line(summary: Summary) -> Lines:
    """Who holds the path, and in which phase mostly."""
    shares: Counter[str] = Counter()
    phases: dict[str, str] = {}
    for each in summary.critical_path:
        shares[each.who] += each.share  # type: ignore[assignment]
        phases.setdefault(each.who, each.phase)
    parts = [f"{who} {n:.0%} ({phases[who]})" for who, n in shares.most_common() if n >= 0.005]
    line = Text(printable(f"Critical path: {', '.join(parts)}"), no_wrap=True, overflow="ellipsis")
    return [line] if parts else []
