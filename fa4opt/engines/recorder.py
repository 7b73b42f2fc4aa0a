"""Records the batches that a server runs, as a table of a few dozen that `--shapes` reads."""

import random
import threading
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fa4opt.core.errors import BadInput
from fa4opt.core.paths import record_file
from fa4opt.core.records import replacing, require_writable
from fa4opt.workloads.attention import MAX_DECODE_QUERIES
from fa4opt.workloads.ragged import Batch

KEPT_STEPS = 24  # for each kind of layer
WRITE_SECONDS = 30
QUERIES_PER_READ = 64  # about this many queries take as long over a key as reading it does


class _Size(NamedTuple):
    """Steps of one size are counted together. The last three are powers of two."""

    has_prefill: bool
    most_queries: int
    requests: int
    keys: int

    def distance(self, other: "_Size") -> int:
        unlike = 1000 * (self.has_prefill != other.has_prefill)
        return unlike + sum(abs(a - b) for a, b in zip(self[1:], other[1:], strict=True))


@dataclass
class _Tally:
    count: int
    queries: Any  # the lengths of one of these steps, each being as likely as another
    keys: Any

    @property
    def cost(self) -> float:
        return self.count * float(self.keys @ (1 + self.queries / QUERIES_PER_READ))


class Steps:
    """The steps that some layers have run. Its memory does not grow with their number."""

    def __init__(self, layers: Sequence[Batch]) -> None:
        self._layers = Counter(layers)
        self._tallies: dict[_Size, _Tally] = {}
        self._random = random.Random(0)

    def note(self, queries: Any, keys: Any) -> None:
        """Each request's lengths, as NumPy arrays. Requests that only pad a graph have 0."""
        if not (requests := int(np.count_nonzero(queries))) or not (total := int(keys.sum())):
            return
        most = int(queries.max())
        powers = (most - 1).bit_length(), requests.bit_length(), total.bit_length()
        size = _Size(most > MAX_DECODE_QUERIES, *powers)
        tally = self._tallies.get(size)
        count = tally.count + 1 if tally else 1
        if tally and self._random.random() * count >= 1:
            tally.count = count
        else:
            self._tallies[size] = _Tally(count, queries.copy(), keys.copy())

    def calls(self) -> Counter[str]:
        """By shape. The costliest sizes are kept, and each other counts as the nearest of them."""
        tallies = sorted(self._tallies.copy().items(), key=lambda pair: -pair[1].cost)
        # Decoding and prefill are tuned apart, so the costliest of each is always kept.
        firsts = {size.has_prefill: (size, tally) for size, tally in reversed(tallies)}
        ranked = list(dict([*firsts.values(), *tallies]).items())
        kept = {size: replace(tally) for size, tally in ranked[:KEPT_STEPS]}
        for size, tally in ranked[KEPT_STEPS:]:
            kept[min(kept, key=size.distance)].count += tally.count
        calls: Counter[str] = Counter()
        for tally in kept.values():
            if requests := _requests_text(tally.queries.tolist(), tally.keys.tolist()):
                for layer, count in self._layers.items():
                    calls[f"{requests}-{layer.key.partition('-')[2]}"] += count * tally.count
        return calls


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


class Recorder:
    def __init__(self, path: Path) -> None:
        require_writable(path)
        self._path = path
        self._steps: list[Steps] = []

    def steps_of(self, layers: Sequence[Batch]) -> Steps:
        self._steps.append(steps := Steps(layers))
        return steps

    def write(self) -> None:
        """A disk that is full must not stop the server, so that is only warned of."""
        calls = sum((steps.calls() for steps in self._steps), Counter[str]())
        if not calls:
            return
        rows = "".join(f"{shape},{count}\n" for shape, count in calls.most_common())
        try:
            with replacing(self._path) as draft:
                draft.write_text(f"shape,calls\n{rows}", encoding="utf-8")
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
