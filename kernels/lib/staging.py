"""Turns a warp's 16 rows of an accumulator around in shared memory, so that they leave whole."""

from collections.abc import Callable, Sequence

import cutlass.cute as cute
from cutlass import Int32, Int64

from . import ptx
from .hardware import PANEL_COLUMNS, ROW_BYTES, WARP_PANEL_BYTES, WARP_ROWS, ceil_div
from .memory import load_shared, store_global, store_matrices

PANEL_WORDS = WARP_PANEL_BYTES // (32 * 4)  # that one lane holds


def stage(room: Int32, words: Sequence[Int32], lane: Int32) -> None:
    """Write packed pairs of an accumulator into the panels at `room`."""
    for word in range(0, len(words), 4):
        place = ptx.swizzled(lane & 15, word % PANEL_WORDS // 2 + (lane >> 4))
        store_matrices(
            room + word // PANEL_WORDS * WARP_PANEL_BYTES + place, words[word : word + 4]
        )


def store_rows(
    room: Int32,
    room_panels: int,
    words: Sequence[Int32],
    columns: int,
    top: Int32,
    end: Int32,
    address: Callable[[Int32], Int64],
    lane: Int32,
    evict_first: bool = False,
) -> None:
    """Store the rows from `top` that lie before `end`, where TMA could not be told to stop.

    Eight lanes store 128 bytes of a row, so each lane has a part of four rows.
    """
    own = [4 * turn + (lane >> 3) for turn in range(WARP_ROWS // 4)]
    rows = [top + row for row in own]
    targets = [address(row) + Int64(16 * (lane & 7)) for row in rows]
    panels = ceil_div(columns, PANEL_COLUMNS)
    for first in range(0, panels, room_panels):
        staged = range(first, min(first + room_panels, panels))
        cute.arch.sync_warp()
        stage(room, words[first * PANEL_WORDS : staged.stop * PANEL_WORDS], lane)
        cute.arch.sync_warp()
        starts = [room + index * WARP_PANEL_BYTES for index in range(len(staged))]
        loaded = [[load_shared(at + ptx.swizzled(row, lane & 7)) for row in own] for at in starts]
        for panel, chunks in zip(staged, loaded, strict=True):
            for row, target, chunk in zip(rows, targets, chunks, strict=True):
                when = row < end
                if (left := columns - panel * PANEL_COLUMNS) < PANEL_COLUMNS:
                    when &= 8 * (lane & 7) < left
                store_global(target + panel * ROW_BYTES, chunk, when, evict_first)
