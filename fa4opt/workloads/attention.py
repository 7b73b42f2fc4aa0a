"""What dense shapes and ragged batches share: the work that follows from features and lengths."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from fa4opt.core.cards import BestOnH100
from fa4opt.core.dtypes import DTYPES
from fa4opt.variants.store import has_file
from fa4opt.workloads.features import MAX_SIZE, Features, octave
from fa4opt.workloads.interfaces import Workload
from fa4opt.workloads.requests import Request

MAX_DECODE_QUERIES = 16
QUERIES_PER_READ = 64  # about this many queries take as long over a key as reading it does
COLD_BYTES, MAX_CACHE_COPIES = 400 * 10**6, 500  # a timed burst has no more launches
BACKWARD_FLOPS, BACKWARD_BYTES = 2.5, 2  # as multiples of the forward's


class Attention(Features, Workload):
    """The base of `Shape` and `Batch`, each of which adds its own form of the lengths."""

    ragged: ClassVar[bool]

    if TYPE_CHECKING:  # it is a field of a batch, which an inherited property would default

        @property
        def requests(self) -> tuple[Request, ...]: ...

    @abstractmethod
    def with_requests(self, requests: Sequence[Request], **features: Any) -> Self:
        """A dense shape repeats the first request, as many times as there are requests."""

    @property
    @abstractmethod
    def lengths(self) -> dict[Request, int]:
        """How many requests have each number of queries and keys."""

    @abstractmethod
    def as_batch(self) -> Any:
        """The same work, as a `Batch`."""

    def as_run(self) -> "Attention":
        """The form whose arguments a kernel gets."""
        return self.as_batch() if self.runs_as_batch else self

    def fields(self) -> dict[str, Any]:
        """A batch has a dense shape's fields too, with the longest request's lengths."""
        dense = {"batch": self.request_count, "seqlen_q": self.max_queries}
        ragged = {"requests": self.requests} if self.ragged else {}
        return dense | {"seqlen_k": self.max_keys} | ragged | self.features.feature_values()

    def distance(self, other: "Attention") -> float:
        if type(other) is type(self):
            pairs = zip(self.coordinates(), other.coordinates(), strict=True)
        else:
            pairs = zip(self._host_coordinates(), other._host_coordinates(), strict=True)
        return sum(abs(mine - theirs) for mine, theirs in pairs) + (self.key != other.key) / 100

    @property
    def request_count(self) -> int:
        return sum(self.lengths.values())

    @property
    def max_queries(self) -> int:
        return max((queries for queries, _ in self.lengths), default=0)

    @property
    def max_keys(self) -> int:
        return max((keys for _, keys in self.lengths), default=0)

    @property
    def total_queries(self) -> int:
        return sum(queries * count for (queries, _), count in self.lengths.items())

    @property
    def total_keys(self) -> int:
        return sum(keys * count for (_, keys), count in self.lengths.items())

    @property
    def flops(self) -> float:
        """Both products, over the pairs of a query and a key that the mask leaves visible."""
        pairs = sum(self._pairs(*request) * count for request, count in self.lengths.items())
        pairs *= self._visible_share()
        pairs += self.extra_keys * self.total_queries
        forward = 2 * self.heads * (self.head_dim + self.head_dim_v) * pairs
        return forward * BACKWARD_FLOPS if self.backward else forward

    @property
    def cache_bytes(self) -> int:
        """The keys and values that some query sees."""
        keys = sum(
            self._keys_read(queries, keys) * count
            for (queries, keys), count in self.lengths.items()
            if queries
        )
        row = self.kv_heads * (self.key_width + (0 if self.latent else self.head_dim_v))
        return keys * row * DTYPES[self.dtype].bytes

    @property
    def bytes(self) -> int:
        row = self.head_dim * DTYPES[self.query_dtype].bytes
        row += self.head_dim_v * DTYPES[self.output_dtype].bytes + (4 if self.lse else 0)
        forward = self.cache_bytes + self.total_queries * self.heads * row
        return forward * BACKWARD_BYTES if self.backward else forward

    @property
    def floor_us(self) -> float:
        """The least time that an H100 could take."""
        return self.floor_us_with(None)

    def floor_us_with(self, memory_rate: float | None) -> float:
        """The same, were its memory rated at so many bytes a second."""
        reached = memory_rate and BestOnH100.SHARE_OF_MEMORY_RATE * memory_rate / 1e6
        memory_us = self.bytes / reached if reached else self._memory_us
        return max(memory_us + BestOnH100.LAUNCH_US, self._tensor_us)

    @property
    def memory_bound(self) -> bool:
        """Whether moving the bytes takes longer than the arithmetic."""
        return self._memory_us > self._tensor_us

    @property
    def _memory_us(self) -> float:
        return self.bytes / BestOnH100.BYTES_PER_US

    @property
    def _tensor_us(self) -> float:
        in_fp8 = self.query_dtype == "fp8"
        return self.flops / (BestOnH100.FP8_FLOPS_PER_US if in_fp8 else BestOnH100.FLOPS_PER_US)

    @property
    def cache_copies(self) -> int:
        """How many caches timed launches take turns on, since a layer finds its own cache cold."""
        if not self.memory_bound:
            return 1
        return min(MAX_CACHE_COPIES, math.ceil(COLD_BYTES / max(1, self.cache_bytes)))

    def _keys_read(self, queries: int, keys: int) -> int:
        visible = keys - self.first_visible_key(queries, keys)
        return min(visible, queries * self.top_k or keys) + self.extra_keys

    def _pairs(self, queries: int, keys: int) -> float:
        def seen_by_first(rows: int) -> int:
            full = min(rows, self.window or rows, self.top_k or rows)
            return full * (full + 1) // 2 + (rows - full) * full

        if not self.causal:
            return queries * min(keys, self.top_k or keys)
        return seen_by_first(keys) - seen_by_first(max(0, keys - queries))

    def _visible_share(self) -> float:
        """Under a variant's mask. It is estimated, on the longest request."""
        if not (self.lengths and has_file(self.variant)):
            return 1.0
        from fa4opt.variants.eager import visible_share

        band = (0, (self.window or MAX_SIZE) - 1) if self.causal else (-MAX_SIZE, MAX_SIZE)
        longest = max(self.lengths, key=math.prod)
        return visible_share(self.variant, self.request_count, self.heads, *longest, *band)

    def _host_coordinates(self) -> tuple[float, ...]:
        """The host does not know how many keys a request has, so those do not count."""
        most, count = self.max_queries, self.request_count
        return (
            *self.feature_coordinates(),
            20 * (most > MAX_DECODE_QUERIES) + octave(most) / 2,
            octave(self.total_queries) - octave(count),
            octave(self.group),
            octave(count * self.kv_heads) / 2,
        )


def is_fp8(key: str) -> bool:
    """Whether a workload's key is that of attention with an e4m3 cache."""
    return "-fp8" in key and ":" not in key
