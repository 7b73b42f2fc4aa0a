"""Finds the tuned entries for a ragged call's class, and for the classes that are like it."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Generic, TypeVar

from fa4opt.workloads.classes import CallClass
from fa4opt.workloads.features import WIDE_WINDOW, octave

T = TypeVar("T")

WHOLE_PAGE = 16  # pages of a multiple of this many keys load alike
# How far a lent config may travel, in octaves: of the requests times their KV heads, of the query
# heads to a KV head, and of the window.
REACH = (2, 1, 1)


class ClassIndex(Generic[T]):
    """Of entries for one class, or equally near ones, the earlier comes first."""

    def __init__(self) -> None:
        self._own: dict[CallClass, list[T]] = {}
        self._lent: dict[Hashable, list[tuple[tuple[float, ...], T]]] = {}

    def __bool__(self) -> bool:
        return bool(self._own)

    def add(self, tuned_for: CallClass, entry: T, lends: bool) -> None:
        self._own.setdefault(tuned_for, []).append(entry)
        if lends:
            self._lent.setdefault(_kind(tuned_for), []).append((_place(tuned_for), entry))

    def own(self, call: CallClass) -> list[T]:
        return self._own.get(call, [])

    def nearest_first(self, call: CallClass) -> list[T]:
        """Those that lend their config, and are within reach."""
        here, near = _place(call), []
        for there, entry in self._lent.get(_kind(call), ()) if self._lent else ():
            gaps = [abs(a - b) for a, b in zip(here, there, strict=True)]
            if all(gap <= most for gap, most in zip(gaps, REACH, strict=True)):
                near.append((sum(gaps), entry))
        return [entry for _, entry in sorted(near, key=lambda pair: pair[0])]


def _kind(call: CallClass) -> Hashable:
    """All but what is known to matter little. So a new feature sets classes apart by itself."""
    features, step = call
    pages = features.page_size
    plain = replace(
        features,
        heads=1,
        kv_heads=1,
        dtype=features.dtype.replace("fp16", "bf16"),
        window=0,
        page_size=pages if pages % WHOLE_PAGE or not pages else WHOLE_PAGE,
        sinks=False,
        softcap=float(bool(features.softcap)),
        lse=False,
    )
    return plain, step.queries, step.mixed


def _place(call: CallClass) -> tuple[float, ...]:
    features, step = call
    window = min(features.window or WIDE_WINDOW, WIDE_WINDOW)
    return 2 * step.requests + octave(features.kv_heads), octave(features.group), octave(window)
