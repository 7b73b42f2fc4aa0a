"""The view of a binary: its roles, waits and pipe load."""

from collections import Counter

from fa4opt.binary.inspection import Inspection
from fa4opt.render.text import Lines, heading, table, text, warning


def draw_inspection(found: Inspection) -> Lines:
    sizes = f"{found.instructions:,} instructions, {found.registers} registers at launch"
    lines: Lines = [heading(f"{found.arch}: {sizes}, {found.spill_bytes} bytes of spills")]
    if found.unspliceable:
        lines.append(warning(f"It cannot be spliced: {found.unspliceable}."))
    if found.caveat:
        lines.append(warning(found.caveat))
    for role in found.roles:
        lap = {stretch.start: stretch for stretch in role.main_loop}
        rows = []
        for site in role.waits:
            then = lap.get(site.id)
            loop, does, source = ("loop", " ".join(then.does), then.lines) if then else ("", "", "")
            does = f"no probe: {site.unprobed}" if site.unprobed else does
            rows.append((f"{site.offset:#06x}", site.name, loop, does, source))
        waits = table(("at", "wait", "", "then", "source"), rows, "lllwl")
        lines += ["", heading(role.name, f"{role.registers} registers{_warps(role.warps)}")]
        lines.append(waits if rows else text("No waits."))
        if loads := [f"{pipe} {c:,.0f}" for pipe, c in Counter(role.pipes).most_common() if c]:
            lines.append(text(f"An iteration needs, in cycles a warpgroup: {', '.join(loads)}."))
    if unrated := dict.fromkeys(pipe for role in found.roles for pipe in role.unrated):
        lines += ["", text(f"Not counted on {found.arch}: {', '.join(unrated)}.", "dim")]
    if found.spliced:
        lines += ["", text(f"Wrote {found.spliced}. It is for reading: its probes have no buffer.")]
    return lines


def _warps(warps: tuple[int, ...]) -> str:
    if len(warps) < 2:
        return "".join(f", warp {warp}" for warp in warps)
    if warps != tuple(range(warps[0], warps[-1] + 1)):
        return f", warps {' '.join(map(str, warps))}"
    groups = f" ({len(warps) // 4} warpgroups)" if len(warps) >= 8 else ""
    return f", warps {warps[0]}-{warps[-1]}{groups}"
