"""Records the batches that servers run, as a table of a few dozen that `--shapes` reads.

The table has a row for each of the costliest sizes of step, and every other size counts as the
nearest of those. A comment under that row keeps the lesser size and its calls, so that a later
write can add to it, and give it a row of its own once it has become costly.
"""

import random
import re
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from fa4opt.core.errors import BadInput
from fa4opt.core.outputs import RECORDING, require_outputs
from fa4opt.core.paths import record_file
from fa4opt.core.records import read_text, replacing
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, QUERIES_PER_READ
from fa4opt.workloads.features import Features
from fa4opt.workloads.table import MAX_BYTES

KEPT_STEPS = 24  # for each kind of layer
WRITE_SECONDS = 30

_HEADER, _LESSER = "shape,calls", "# including "
_GROUP = "[0-9]{1,9}x[0-9]{1,10}over[0-9]{1,10}"
_ROW = re.compile(rf"({_LESSER})?({_GROUP}(?:\+{_GROUP})*)-(h[0-9][-.a-z0-9]*),([0-9]{{1,18}})")


class _Size(NamedTuple):
    """Steps of one size are counted together. The last three are powers of two."""

    has_prefill: bool
    most_queries: int
    requests: int
    keys: int

    @classmethod
    def of(cls, most_queries: int, requests: int, keys: int) -> "_Size":
        """Rounded up, as the bands of the classes that are tuned are."""
        powers = (most_queries - 1).bit_length(), (requests - 1).bit_length(), keys.bit_length()
        return cls(most_queries > MAX_DECODE_QUERIES, *powers)

    def distance(self, other: "_Size") -> int:
        unlike = 1000 * (self.has_prefill != other.has_prefill)
        return unlike + sum(abs(a - b) for a, b in zip(self[1:], other[1:], strict=True))


class _Row(NamedTuple):
    requests: str  # of one of these calls, each being as likely as another
    layer: str
    calls: int

    @property
    def groups(self) -> list[list[int]]:
        """Each is a number of requests, their queries and their keys."""
        return [[*map(int, re.split("x|over", group))] for group in self.requests.split("+")]

    @property
    def size(self) -> _Size:
        counts, queries, keys = np.array(self.groups).T
        return _Size.of(int(queries.max()), int(counts.sum()), int(counts @ keys))

    @property
    def cost(self) -> float:
        return self.calls * sum(n * k * (1 + q / QUERIES_PER_READ) for n, q, k in self.groups)

    def __str__(self) -> str:
        return f"{self.requests}-{self.layer},{self.calls}"


class Steps:
    """The steps that some layers have run. Its memory does not grow with their number."""

    def __init__(self, layers: Sequence[Features]) -> None:
        self._layers = Counter(layer.text(causal=True) for layer in layers)
        self._samples: dict[_Size, tuple[Any, Any]] = {}
        self.counts: Counter[_Size] = Counter()
        self.written: Counter[_Size] = Counter()  # of `counts`, those that the file has

    def note(self, queries: Any, keys: Any) -> None:
        """Each request's lengths, as NumPy arrays. Requests that only pad a graph have 0."""
        if not (requests := int(np.count_nonzero(queries))) or not (total := int(keys.sum())):
            return
        size = _Size.of(int(queries.max()), requests, total)
        if _chance.random() * (self.counts[size] + 1) < 1:
            self._samples[size] = queries.copy(), keys.copy()
        self.counts[size] += 1

    def rows(self, counts: Counter[_Size]) -> Iterator[_Row]:
        for size, count in counts.items():
            if requests := _requests_text(*(each.tolist() for each in self._samples[size])):
                yield from (_Row(requests, name, n * count) for name, n in self._layers.items())


_chance = random.Random(0)  # the engine's own generator is left as it is


def _requests_text(queries: list[int], keys: list[int]) -> str:
    """Requests whose lengths are within the same powers of two are written as their mean."""
    groups: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for q, k in zip(queries, keys, strict=True):
        if q > 0 and k > 0:
            groups.setdefault(((q - 1).bit_length(), k.bit_length()), []).append((q, k))
    parts = []
    for _, group in sorted(groups.items(), reverse=True):
        q, k = (round(sum(lengths) / len(group)) for lengths in zip(*group, strict=True))
        parts.append(f"{len(group)}x{q}over{k}")
    return "+".join(parts)


def _read(path: Path) -> list[_Row]:
    """Each row and comment with its own calls. Raises `BadInput` for any other kind of file."""
    foreign = BadInput(f"{path} is not a recording of batches; name another in FA4OPT_RECORD")
    if not path.exists():
        return []
    if not path.is_file():
        raise foreign
    header, *lines = read_text(path, "recording", MAX_BYTES, "replace").splitlines() or [_HEADER]
    found = [_ROW.fullmatch(line) for line in lines if line]
    if header != _HEADER or None in found:
        raise foreign
    rows, included = [], 0
    for lesser, requests, layer, calls in (each.groups() for each in reversed(found) if each):
        rows.append(_Row(requests, layer, int(calls) - (0 if lesser else included)))
        included = included + int(calls) if lesser else 0
    return [row for row in rows if row.calls > 0]


def _table(rows: list[_Row]) -> Iterator[str]:
    by_layer: defaultdict[str, dict[_Size, _Row]] = defaultdict(dict)
    for row in rows:
        sizes, size = by_layer[row.layer], row.size
        calls = row.calls + (sizes[size].calls if size in sizes else 0)
        chosen = row if _chance.random() * calls < row.calls else sizes[size]
        sizes[size] = chosen._replace(calls=calls)
    yield _HEADER
    for sizes in by_layer.values():
        by_cost = sorted(sizes, key=lambda size: -sizes[size].cost)
        # Decoding and prefill are tuned apart, so the costliest of each is always kept.
        firsts = {size.has_prefill: size for size in reversed(by_cost)}
        ranked = [*dict.fromkeys([*firsts.values(), *by_cost])]
        kept: dict[_Size, list[_Row]] = {size: [] for size in ranked[:KEPT_STEPS]}
        for size in ranked[KEPT_STEPS:]:
            kept[min(kept, key=size.distance)].append(sizes[size])
        for size, lesser in kept.items():
            yield str(sizes[size]._replace(calls=sum(row.calls for row in (sizes[size], *lesser))))
            yield from (f"{_LESSER}{row}" for row in lesser)


class Recorder:
    """Adds this process's calls to the file. Any number of processes may share one."""

    def __init__(self, path: Path) -> None:
        require_outputs(path, kind=RECORDING)
        _read(path)
        self._path = path.resolve()
        self._steps: list[Steps] = []

    def steps_of(self, layers: Sequence[Features]) -> Steps:
        self._steps.append(steps := Steps(layers))
        return steps

    def write(self) -> None:
        """A full disk must not stop the server, so the steps then wait for the next write."""
        if all(steps.counts.copy() == steps.written for steps in self._steps):
            return
        path = self._path
        try:
            with FileLock(path.with_name(f".{path.name}.lock"), timeout=WRITE_SECONDS):
                rows, counted = _read(path), {steps: steps.counts.copy() for steps in self._steps}
                for steps, counts in counted.items():
                    rows += steps.rows(counts - steps.written)
                with replacing(path) as draft:
                    draft.write_text("".join(f"{line}\n" for line in _table(rows)), "utf-8")
                for steps, counts in counted.items():
                    steps.written = counts
        except (OSError, BadInput) as error:
            warnings.warn(f"the batches were not recorded: {error}", stacklevel=1)

    def keep_writing(self) -> None:
        """An engine may kill its workers, so the file cannot wait for the process to end."""
        while True:
            time.sleep(WRITE_SECONDS)
            self.write()


@cache
def recorder() -> Recorder | None:
    """The process's recorder, if `FA4OPT_RECORD` names a file."""
    if not (path := record_file()):
        return None
    made = Recorder(path)
    threading.Thread(target=made.keep_writing, name="fa4opt-recorder", daemon=True).start()
    Finalize(None, made.write, exitpriority=0)  # `atexit` is not run in a worker that was forked
    return made
