"""Which tiles are split into parts, so that no SM is idle while the last long tiles run.

The parts of a tile take its steps in turn. So with grouped heads, they share out the heads.
"""

from typing import NamedTuple

from ..lib.hardware import ceil_div

MOST_PARTS = 8
RELAY_QUERIES = 200  # passing a part's sums on takes about as long as visiting this many


class Split(NamedTuple):
    tiles: int  # the last ones
    parts: int  # of each


def split_all(tiles: int, queries: int, least_tiles: int) -> Split:
    """The fewest parts that make `least_tiles`, while more still save time. `queries` are those
    that a long tile visits, over all its heads."""
    parts = 1
    while tiles * parts < least_tiles and parts < MOST_PARTS:
        if 2 * parts * parts * RELAY_QUERIES > queries:
            break
        parts *= 2
    return Split(tiles, parts)


def split_last_wave(tiles: int, queries: int, ctas: int) -> Split:
    """Where all tiles are equally long, only the last wave leaves SMs idle."""
    rest = tiles % ctas

    def time(parts: int) -> float:
        waves = ceil_div(rest * parts, ctas)
        relays = parts + 2 * waves if parts > 1 else 0
        return waves * queries / parts + relays * RELAY_QUERIES

    return Split(rest, min(range(1, MOST_PARTS + 1), key=time))
