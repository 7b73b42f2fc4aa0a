"""Across the grid: when the SMs were occupied, and how the tiles were dealt."""

import math

import numpy as np

from fa4opt.core.records import Record
from fa4opt.trace.model import Trace
from fa4opt.trace.tables import Percentiles, run_starts, take

STRAGGLERS = 3
EVEN_SPREAD = 0.15  # tiles whose lengths vary less than this, relative to their mean, are even


class Grid(Record):
    """The three shares, of SMs x span, add up to one."""

    sms: int
    used_sms: int
    ctas: int
    tiles: int
    span_us: float
    ghz: float
    occupied_share: float
    between_share: float  # before an SM's first CTA, and between its CTAs
    tail_share: float  # after an SM's last CTA; an SM that gets none is all tail
    first_done_us: float  # when the first SM to run out of work did
    even_tiles: bool
    partial_wave_share: float  # the tail that even tiles must leave, as they do not fill the SMs
    tiles_per_cta: float
    pairing: float  # correlation between the lengths of tiles that follow each other in a CTA
    resident: float = 1  # CTAs on an SM that has any, on average
    knows_tiles: bool = True  # else each CTA counts as one, though it may be persistent
    done_us: Percentiles | None = None  # when the SMs that had work ran out of it
    stragglers: tuple[int, ...] = ()  # the SMs that end last, the very last first
    tile_percentiles: Percentiles | None = None  # in cycles

    @property
    def per_sm(self) -> int:
        return max(1, round(self.resident))

    @property
    def slots(self) -> int:
        """How many CTAs run at once."""
        return self.sms * self.per_sm

    @property
    def tile_cycles(self) -> float:
        return self.span_us * 1000 * self.ghz * self.slots * self.occupied_share / self.tiles


def analyse_grid(trace: Trace) -> Grid:
    ctas = take(trace.ctas, np.lexsort((trace.ctas["start_ns"], trace.ctas["sm"])))
    first = run_starts(ctas["sm"])
    used, span = int(first.sum()), max(1, int(ctas["end_ns"].max()))
    sms = max(used, trace.header.environment.sms)
    # CTAs may share an SM. Laying the SMs end to end lets one running maximum find the gaps.
    shift = (np.cumsum(first) - 1) * span
    reach = np.maximum.accumulate(ctas["end_ns"] + shift) - shift
    gaps = np.maximum(0, ctas["start_ns"] - np.where(first, 0, np.roll(reach, 1)))
    done = reach[np.roll(first, -1)]
    between, tail = gaps.sum() / (sms * span), 1 - done.sum() / (sms * span)

    tiles = trace.units
    lengths = tiles["cycles"].astype(float)
    per_cta = len(lengths) / int(run_starts(tiles["cta"]).sum())
    count = round(per_cta * len(ctas["cta"]))
    even = bool(lengths.std() <= EVEN_SPREAD * lengths.mean())
    lives = max(1, (ctas["end_ns"] - ctas["start_ns"]).sum())
    resident = lives / max(1, done.sum() - gaps.sum())
    slots = sms * max(1, round(resident))
    partial = 1 - count / (math.ceil(count / slots) * slots) if even else 0
    return Grid(
        sms=sms,
        used_sms=used,
        ctas=len(ctas["cta"]),
        tiles=count,
        span_us=span / 1000,
        ghz=round(ctas["cycles"].sum() / lives, 3),
        occupied_share=round(1 - between - tail, 5),
        between_share=round(between, 5),
        tail_share=round(tail, 5),
        first_done_us=int(done.min()) / 1000,
        even_tiles=even,
        partial_wave_share=round(min(partial, tail), 5),
        tiles_per_cta=round(per_cta, 2),
        pairing=0 if even else _neighbour_correlation(lengths, ~run_starts(tiles["cta"])[1:]),
        resident=round(resident, 2),
        knows_tiles=trace.unit == "tile" or len(ctas["cta"]) > slots,
        done_us=Percentiles.of(done / 1000),
        stragglers=tuple(ctas["sm"][first][np.argsort(-done)[:STRAGGLERS]].tolist()),
        tile_percentiles=Percentiles.of(lengths),
    )


def _neighbour_correlation(lengths: np.ndarray, same_cta: np.ndarray) -> float:
    earlier, later = lengths[:-1][same_cta], lengths[1:][same_cta]
    if len(earlier) < 3 or not earlier.std() or not later.std():
        return 0
    return round(float(np.corrcoef(earlier, later)[0, 1]), 3)
