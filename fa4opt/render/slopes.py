"""What `whatif` measured: rows under a timeline's, and a table of phases."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from fa4opt.render import timeline
from fa4opt.render.text import Lines, table, text, warning
from fa4opt.render.timeline import Window
from fa4opt.trace.lanes import Lane
from fa4opt.trace.model import Trace
from fa4opt.trace.sensitivity import Sensitivity, WhatIf
from fa4opt.trace.spans import WAIT
from fa4opt.trace.tables import Column
from fa4opt.trace.tracks import Track, warp_tracks

STEEP = 0.6
LABEL = "  slope"


def slope_style(site: Sensitivity) -> str:
    if not site.matters:
        return "green"
    return "bold red" if site.slope >= STEEP else "yellow"


def role_rows(trace: Trace, lanes: Sequence[Lane], window: Window, role: str | None) -> Lines:
    """The timeline's, and under each role's last the slopes of its phases, if they are known."""
    rows = timeline.role_rows(trace, lanes, window, role)
    if not (whatif := trace.header.whatif):
        return rows
    tracks = warp_tracks(trace.on_sm(window.sm), lanes)
    chosen = [track for track in tracks if timeline.is_chosen(track.name, role)]
    lines: Lines = []
    for row, slopes in zip(rows, slope_rows(whatif, chosen, window.middles), strict=True):
        lines += [row, timeline.labelled(LABEL, slopes)] if slopes else [row]
    return lines


def slope_rows(whatif: WhatIf, tracks: Sequence[Track], times: Column) -> Iterator[Text | None]:
    """For each track, the row to draw under it, if it is the last of its role and has any."""
    roles = [track.lane.role if track.lane else "" for track in tracks]
    for track, own, following in zip(tracks, roles, [*roles[1:], ""], strict=True):
        row = _slopes(whatif, track, own, times) if own and own != following else Text()
        yield row if row.plain.strip() else None


def _slopes(whatif: WhatIf, track: Track, role: str, times: Column) -> Text:
    keys = (int(track.key[span]) if span >= 0 else WAIT for span in track.at(times))
    row = Text()
    for site, length in timeline.runs(whatif.site(role, k) if k < WAIT else None for k in keys):
        if site is None:
            row.append(" " * length)
            continue
        label = f"{site.slope:.1f}" if site.matters else "0" if site.is_known else "?"
        fill = "━" if site.matters else "╌"
        row.append((label if len(label) < length else "").center(length, fill), slope_style(site))
    return row


def slope_table(whatif: WhatIf, most: int | None = None) -> Lines:
    """The `most` phases that could gain the most or are in a main loop, in the roles' order."""

    def rank(site: Sensitivity) -> tuple[bool, float]:
        worth = whatif.worth_pct(site)
        return site.in_loop or worth >= 1, worth + site.share + site.wait_share

    shown = sorted(whatif.sites, key=rank, reverse=True)[:most]
    rows, above = [], None
    for site in (each for each in whatif.sites if each in shown):
        worth = whatif.worth_pct(site)
        rows.append(
            (
                site.role if site.role != above else "",
                f"{site.name}{'' if site.in_loop else '*'}",
                site.after.removeprefix("wait "),
                site.cycles,
                text(site.slope_text, slope_style(site)),
                site.slack_text,
                f"{worth:+.1f}%" if worth else "",
                str(site.source or ""),
            )
        )
        above = site.role
    headers = ("role", "phase", "after", "cycles", "slope", "slack", "worth", "source")
    notes = "* not in a main loop. Worth: the most gained if it took no time."
    if rest := len(whatif.sites) - len(shown):
        notes += f" +{rest} in --all."
    return [table(headers, rows, "lllnrrrw"), text(notes, "dim"), *map(warning, whatif.warnings())]
