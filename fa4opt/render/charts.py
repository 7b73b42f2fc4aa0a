"""The geometry of the report's charts. Its template draws them as inline SVG."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from fa4opt.knobs import changes, spell_config
from fa4opt.ledger.entries import Entry
from fa4opt.ledger.history import ShapeHistory

WIDTH, HEIGHT = 860, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 12, 36
MAX_DOTS = 1500
PAUSE_SECONDS = 600  # a longer gap is one between sittings, and is not drawn


class Dot(NamedTuple):
    x: float
    y: float
    kind: str
    title: str


class Progress(NamedTuple):
    dots: list[Dot]
    best: str  # the points of the incumbent's line
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_label: str


def progress(history: ShapeHistory) -> Progress:
    """Each trial's speed-up over the baseline. Failed and very slow ones sit on the floor."""
    entries, speedups = history.entries, history.speedups
    places, x_label = _places(entries)
    high = max(speedups.get(entry.id, 1) for entry in history.chain)
    spread = max(0.05, high - 1)
    low, high = 1 - spread / 3, high + spread / 10

    def x(place: float) -> float:
        return round(LEFT + place / (places[-1] or 1) * (WIDTH - LEFT - RIGHT), 1)

    def y(speedup: float) -> float:
        share = (high - min(high, max(low, speedup))) / (high - low)
        return round(TOP + share * (HEIGHT - TOP - BOTTOM), 1)

    every, dots, line = 1 + len(entries) // MAX_DOTS, [], []
    best = 1.0
    for index, (entry, place) in enumerate(zip(entries, places, strict=True)):
        sound = history.sound_speedup(entry) is not None
        speedup = speedups[entry.id] if sound else low
        if entry.verdict != "rejected":
            line += [f"{x(place)},{y(best)}", f"{x(place)},{y(best := speedup)}"]
        elif index % every:
            continue
        turned = spell_config(changes(history.baseline.config, entry.config))
        ratio = f"{speedup:.3f}x" if sound else ""
        title = f"#{entry.id} {entry.reason or 'baseline'} {ratio} {turned}"
        dots.append(Dot(x(place), y(speedup), entry.verdict if sound else "failed", title))
    return Progress(
        dots,
        " ".join([*line, f"{x(places[-1])},{y(best)}"]),
        [(x(tick), f"{tick:g}") for tick in _ticks(0, places[-1] or 1)],
        [(y(tick), f"{tick:.2f}x") for tick in _ticks(low, high)],
        x_label,
    )


def _places(entries: Sequence[Entry]) -> tuple[list[float], str]:
    """Time spent, in a unit that suits it. A replay takes none, so its trials are counted."""
    if entries[0].source == "measured" and all(entry.time for entry in entries):
        stamps = [datetime.fromisoformat(entry.time).timestamp() for entry in entries]
        spent = [0.0]
        for earlier, later in pairwise(stamps):
            spent.append(spent[-1] + (later - earlier) * (0 < later - earlier < PAUSE_SECONDS))
        for name, seconds in (("hours", 3600), ("minutes", 60), ("seconds", 1)):
            if spent[-1] >= 3 * seconds:
                return [each / seconds for each in spent], name
    return [*map(float, range(len(entries)))], "trials"


def _ticks(low: float, high: float) -> list[float]:
    steps = (size * 10.0**power for power in range(-2, 12) for size in (1, 2, 5))
    step = next(each for each in steps if (high - low) / each <= 7)
    return [round(n * step, 2) for n in range(-int(-low // step), int(high // step) + 1)]
