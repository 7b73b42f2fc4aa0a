"""From the probes' buffer to tables, checking every record on the way."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fa4opt.binary.buffer import HEADER, RECORD_BYTES, Layout
from fa4opt.binary.program import ENTRY, EXIT, TILE, Program
from fa4opt.core.errors import RunFailed
from fa4opt.trace.model import COLUMNS
from fa4opt.trace.tables import Column, Table, run_starts, take

Buffer = NDArray[np.uint8]


class Decoded(NamedTuple):
    ctas: Table
    tiles: Table
    events: Table
    lanes: dict[int, int]
    records: int
    dropped: int = 0
    corrupt: int = 0


def elapsed(later: Column, earlier: Column, bits: int = 32) -> Column:
    """Ticks between two stamps of a counter that wraps."""
    return (later.astype(np.int64) - earlier.astype(np.int64)) & ((1 << bits) - 1)


def record_counts(buffer: Buffer, layout: Layout) -> Column:
    """How many records each recordable warp made, kept or not, by CTA."""
    made = -_headers(buffer, layout)["room"][:, layout.recorded_warps].astype(np.int64)
    made[_recorded(layout)] += layout.capacity * RECORD_BYTES
    return made // RECORD_BYTES


def longest_seconds(buffer: Buffer, layout: Layout) -> float:
    """Of any warp."""
    headers = _headers(buffer, layout)
    return float((headers["exit_ns"] - headers["entry_ns"]).astype(np.int64).max()) / 1e9


def without_cancelled(buffer: Buffer, layout: Layout) -> tuple[Buffer, Layout]:
    """The buffer of a grid with only the CTAs that ran, numbered afresh.

    The first CTA always starts. One with no stamp since then ran in an earlier launch, or never.
    """
    headers = _headers(buffer, layout)
    latest = np.maximum(headers["entry_ns"], headers["exit_ns"]).max(axis=1)
    ran = latest >= headers["entry_ns"][0].min()
    slots = _slots(buffer, layout)[ran[_recorded(layout)]]
    fewer = layout.but(
        grid=(int(ran.sum()), 1, 1),
        first_cta=int(ran[: layout.first_cta].sum()),
        recorded_ctas=len(slots),
    )
    return np.concatenate([headers[ran].view(np.uint8).ravel(), slots.ravel()]), fewer


def decode_ends(buffer: Buffer, layout: Layout, max_events: int) -> Decoded:
    """Of entry and exit probes alone. The first warp stands for its CTA."""
    headers = _headers(buffer, layout)
    ctas, _, _ = _ctas(headers)
    cta, zero = np.repeat(ctas["cta"], 2), np.zeros(2 * layout.ctas, np.int64)
    site = np.tile(np.array([ENTRY, EXIT], np.int64), layout.ctas)
    start = ctas["cycles"][cta] * (site == EXIT)
    events = {"cta": cta, "warp": zero, "site": site, "start": start, "cycles": zero}
    tiles = dict.fromkeys(COLUMNS["tiles"], zero[:0])
    return Decoded(ctas, tiles, _sample(events, ctas, max_events), {0: 0}, 2 * headers.size)


def decode(
    buffer: Buffer,
    layout: Layout,
    program: Program,
    probed: Collection[int],
    max_events: int,
    tile_sites: Collection[int] = (),
) -> Decoded:
    """`tile_sites` are waits that start a tile, in a kernel that keeps no id for it."""
    headers = _from_go(_headers(buffer, layout))
    ctas, entries, exits = _ctas(headers)
    made = record_counts(buffer, layout)[_recorded(layout)]
    if not made.any():
        raise RunFailed(
            "the probes made no records. `fa4opt inspect` on the kernel's cubin shows which waits "
            "can be probed; a kernel with none can only be timed."
        )
    kept = np.minimum(made, layout.capacity)
    rows, marks = _rows(buffer, layout, headers, kept, entries, exits)
    lanes = _lane_roles(rows, program)
    rows = take(rows, np.isin(rows["warp"], list(lanes)))
    bad = _impossible(rows, program, probed) & (rows.pop("complete") | (rows["site"] != EXIT))
    events = take(rows, ~bad | np.isin(rows["site"], (ENTRY, EXIT)))
    if tile_sites:
        marks = take(events, np.isin(events["site"], list(tile_sites)))
    marks = take(marks, marks["warp"] == marks["warp"].min(initial=layout.warps))
    tiles = _tiles(_numbered(marks, ctas) if tile_sites else marks, ctas)
    counts = (int(each.sum()) for each in (made, made - kept, bad))
    return Decoded(ctas, tiles, _sample(events, ctas, max_events), lanes, *counts)


def passed_sites(buffer: Buffer, layout: Layout) -> Column:
    """Each recorded warp's sites in order, one warp after another, with no check of them."""
    headers = _from_go(_headers(buffer, layout))
    kept = np.minimum(record_counts(buffer, layout)[_recorded(layout)], layout.capacity)
    return _rows(buffer, layout, headers, kept, *_ctas(headers)[1:])[0]["site"]


def resolution(buffer: Buffer, layout: Layout) -> tuple[int, int]:
    """The cycles that an empty probe reads, and the nanoseconds in a step of the global timer."""
    headers = _headers(buffer, layout)
    pairs, stamps = headers["empty_pair"], np.append(headers["entry_ns"], headers["exit_ns"])
    empty = np.median(elapsed(pairs[..., 1], pairs[..., 0]))
    return int(empty), int(np.gcd.reduce(stamps - stamps.min()))


def _from_go(headers: Column) -> Column:
    """A CTA that started beside the previous launch counts from the end of its wait for that."""
    if headers["go_ns"].all():
        early = headers["entry_ns"].min(axis=1) <= headers["go_ns"].min()
        for unit in ("ns", "clock"):
            headers[f"entry_{unit}"][early] = headers[f"go_{unit}"][early]
    return headers


def _numbered(waits: Table, ctas: Table) -> Table:
    """The tiles that start after these waits, numbered in order of time."""
    cta, start = waits["cta"], waits["start"] + waits["cycles"]
    lives = (ctas["end_ns"] - ctas["start_ns"]) / np.maximum(1, ctas["cycles"])
    order = np.argsort(ctas["start_ns"][cta] + start * lives[cta], kind="stable")
    return {"cta": cta, "start": start, "tile": np.argsort(order)}


def _ctas(headers: Column) -> tuple[Table, Column, Column]:
    """The table of CTAs, and each warp's entry and exit in cycles from its CTA's."""
    if not (headers["entry_ns"].all() and headers["exit_ns"].all()):
        raise RunFailed(
            "some warps left no entry or exit stamp, so the probed code did not run to its end. "
            "Check the kernel with `fa4opt bench`, and its binary with `fa4opt inspect`."
        )
    # The warps of a CTA share a clock, and start within half of its range of each other.
    entries = elapsed(headers["entry_clock"], headers["entry_clock"][:, :1]).astype(np.int32)
    entries = entries.astype(np.int64) - entries.min(axis=1, keepdims=True)
    exits = entries + _lifetimes(headers)
    origin = headers["entry_ns"].min()
    ctas = {
        "cta": np.arange(len(headers)),
        "sm": headers["sm"][:, 0].astype(np.int64),
        "start_ns": (headers["entry_ns"].min(axis=1) - origin).astype(np.int64),
        "end_ns": (headers["exit_ns"].max(axis=1) - origin).astype(np.int64),
        "cycles": exits.max(axis=1),
    }
    return ctas, entries, exits


def _recorded(layout: Layout) -> slice:
    return slice(layout.first_cta, layout.first_cta + layout.recorded_ctas)


def _slots(buffer: Buffer, layout: Layout) -> Buffer:
    shape = (layout.recorded_ctas, len(layout.recorded_warps), layout.slot_bytes)
    return buffer[layout.slots_start : layout.size].reshape(shape)


def _headers(buffer: Buffer, layout: Layout) -> Column:
    headers = buffer[: layout.slots_start].view(HEADER).reshape(layout.ctas, layout.warps).copy()
    own = _slots(buffer, layout)[..., : HEADER.itemsize].copy().view(HEADER)[..., 0]
    headers[_recorded(layout), layout.recorded_warps] = own
    return headers[:, [0, -1]] if layout.outer_warps else headers


def _lifetimes(headers: Column) -> Column:
    """Cycles from entry to exit. The global timer says how often the 32-bit clock wrapped."""
    cycles = elapsed(headers["exit_clock"], headers["entry_clock"])
    ns = (headers["exit_ns"] - headers["entry_ns"]).astype(np.int64)
    rough_ghz = 1.7  # good enough to count wraps in a launch of up to 5 s
    wraps = np.maximum(0, np.round((ns * rough_ghz - cycles) / 2**32)).astype(np.int64)
    return cycles + (wraps << 32)


def _rows(
    buffer: Buffer, layout: Layout, headers: Column, kept: Column, entries: Column, exits: Column
) -> tuple[Table, Table]:
    """Each recorded warp's entry, waits and exit in order; and its tile records apart."""
    place = (_recorded(layout), layout.recorded_warps)
    words = _slots(buffer, layout)[..., HEADER.itemsize :].view("<u8")[..., ::-1]
    raw = words[np.arange(layout.capacity) < kept[..., None]]
    slot = np.repeat(np.arange(kept.size), kept.ravel())
    before, after = raw.view("<u4").reshape(-1, 2).T
    # Threads that leave a wait one by one each write its record. The last one ends the wait.
    again = (before == np.roll(before, -1)) & ~np.roll(run_starts(slot), -1)
    again &= (before & 0xFF) != TILE
    slot, before, after = slot[~again], before[~again], after[~again]
    is_tile = (before & 0xFF) == TILE
    tile_ids, tile_waits = after[is_tile].view(np.int32), np.cumsum(~is_tile)[is_tile] - 1
    slot, before, after = slot[~is_tile], before[~is_tile], after[~is_tile]

    first = run_starts(slot)
    previous = np.where(first, headers["entry_clock"][place].ravel()[slot], np.roll(after, 1))
    steps = elapsed(after, previous)
    total = np.cumsum(steps)
    end = total - (total - steps)[first][np.cumsum(first) - 1] + entries[place].ravel()[slot]
    cycles = elapsed(after, before >> 8, bits=24)

    cta, warp = np.divmod(np.arange(kept.size), len(layout.recorded_warps))
    slots = {"cta": layout.first_cta + cta, "warp": warp << layout.warp_shift}
    marks = take(slots, slot[tile_waits])
    marks |= {"start": end[tile_waits], "tile": tile_ids.astype(np.int64)}
    slots["complete"] = (headers["room"][place] >= 0).ravel()

    # Each slot gains an entry row before its records and an exit row after them.
    counts = np.bincount(slot, minlength=kept.size) + 2
    last = np.cumsum(counts) - 1
    inner = np.arange(len(slot)) + 2 * slot + 1
    rows = {name: np.zeros(last[-1] + 1, np.int64) for name in ("site", "start", "cycles")}
    rows["site"][inner], rows["site"][last] = before & 0xFF, EXIT
    rows["start"][inner], rows["cycles"][inner] = end - cycles, cycles
    rows["start"][last - counts + 1] = entries[place].ravel()
    rows["start"][last] = exits[place].ravel()
    return rows | {name: np.repeat(column, counts) for name, column in slots.items()}, marks


def _lane_roles(rows: Table, program: Program) -> dict[int, int]:
    """A warp has the role that most of its sites belong to. One with no records is left out, and
    so is one with the role of an earlier warp in its warpgroup."""
    seen = np.bincount(rows["warp"] * 256 + rows["site"], minlength=256 * (rows["warp"].max() + 1))
    lanes: dict[int, int] = {}
    for warp, by_site in enumerate(seen.reshape(-1, 256)):
        votes = [by_site[[site.id for site in role.waits]].sum() for role in program.roles]
        role = int(np.argmax(votes))
        if votes[role] and role not in map(lanes.get, range(warp - warp % 4, warp)):
            lanes[warp] = role
    return lanes


def _impossible(rows: Table, program: Program, probed: Collection[int]) -> Column:
    """Rows that cannot follow the row before, by the binary's control flow or by the clock."""
    follows = np.zeros((256, 256), dtype=bool)
    for role in program.roles:
        for stretch in role.stretches:
            follows[stretch.start, stretch.end] = True
    for silent in program.sites.keys() - set(probed):
        follows |= follows[:, silent, None] & follows[silent]
    follows[:, [site for site in range(ENTRY + 1, EXIT) if site not in probed]] = False
    site, start = rows["site"], rows["start"]
    fine = follows[site[:-1], site[1:]] & (start[1:] >= (start + rows["cycles"])[:-1])
    return np.concatenate([[False], ~fine]) & ~run_starts(rows["cta"], rows["warp"])


def _tiles(marks: Table, ctas: Table) -> Table:
    """A tile lasts until the next one reaches the same warp, or until its CTA ends."""
    marks = take(marks, marks["tile"] >= 0)
    cta, start = marks["cta"], marks["start"]
    end = np.where(np.roll(run_starts(cta), -1), ctas["cycles"][cta], np.roll(start, -1))
    return {"cta": cta, "tile": marks["tile"], "start": start, "cycles": np.maximum(0, end - start)}


def _sample(events: Table, ctas: Table, limit: int) -> Table:
    """Keep whole SMs, evenly spread over those that were recorded: as many as fit, or one."""
    sm = ctas["sm"][events["cta"]]
    recorded = np.flatnonzero(np.bincount(sm))
    count = int(np.clip(limit * len(recorded) // len(sm), 1, len(recorded)))
    chosen = recorded[((np.arange(count) + 0.5) * len(recorded) / count).astype(int)]
    return take(events, np.isin(sm, chosen))
