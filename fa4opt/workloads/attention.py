"""What dense shapes and ragged batches share: heads, masks and score changes, and their text."""

import math
import re
from abc import ABC, abstractmethod
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from fa4opt.core.dtypes import DTYPES
from fa4opt.core.errors import BadInput
from fa4opt.workloads import roofline

if TYPE_CHECKING:
    from fa4opt.workloads.ragged import Batch

MAX_SIZE = 2**30
DEFAULT_HEADS, DEFAULT_HEAD_DIM = 16, 128
MAX_DECODE_QUERIES = 16
COLD_BYTES, MAX_CACHE_COPIES = 400 * 10**6, 500  # a timed burst has no more launches
WIDE_WINDOW = 2**14  # a window of this many keys is tuned like none
BACKWARD_FLOPS, BACKWARD_BYTES = 2.5, 2  # as multiples of the forward's

_FLAGS = (
    "noncausal|causal|fp16|bf16|fp8kv(?![0-9])|fp8|lse|sinks|invariant|bwd|deterministic|rising"
)
_TOKEN = re.compile(
    rf"[-_ ]*(?:({_FLAGS})|softcap([0-9]+(?:\.[0-9]+)?)|(kv|dv|[bsqhdwp])([0-9]+)(k(?!v))?)"
)
SIZES = {"b": "batch", "s": "length", "q": "query length", "h": "heads", "kv": "KV heads"}
SIZES |= {"d": "head size", "dv": "head size of V", "w": "window", "p": "page size"}


class Attention(ABC):
    """The base of `Shape` and `Batch`, which are dataclasses that have these fields."""

    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    causal: bool  # the mask is aligned bottom-right
    window: int  # the keys that a query sees, its own included; 0 for no window
    softcap: float  # scores become softcap * tanh(score / softcap); 0 for no cap
    sinks: bool  # each head has one more logit in its denominator
    page_size: int  # 0 for keys that are not paged
    dtype: str
    lse: bool
    batch_invariant: bool  # a request gets the same bits in any batch
    backward: bool
    deterministic: bool
    rising: bool  # of the timed inputs only: scores rise all the way towards the first key
    wide_queries: bool  # in FP8, only K and V are e4m3, and Q stays bf16

    @property
    @abstractmethod
    def key(self) -> str: ...

    @property
    @abstractmethod
    def lengths(self) -> dict[tuple[int, int], int]:
        """How many requests have each number of queries and keys."""

    @abstractmethod
    def as_batch(self) -> "Batch": ...

    @abstractmethod
    def coordinates(self) -> tuple[float, ...]:
        """Where the workload lies among those of its family, for choosing a tuned config."""

    def distance(self, other: "Attention") -> float:
        """How unlike two workloads are for tuning; 0 for the same one."""
        if type(other) is type(self):
            pairs = zip(self.coordinates(), other.coordinates(), strict=True)
        else:
            pairs = zip(self._host_coordinates(), other._host_coordinates(), strict=True)
        return sum(abs(mine - theirs) for mine, theirs in pairs) + (self.key != other.key) / 100

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.heads // max(1, self.kv_heads)

    @property
    def query_dtype(self) -> str:
        return "bf16" if self.wide_queries else self.dtype

    @property
    def output_dtype(self) -> str:
        return "bf16" if self.dtype == "fp8" else self.dtype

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
        forward = 2 * self.heads * (self.head_dim + self.head_dim_v) * pairs
        return forward * BACKWARD_FLOPS if self.backward else forward

    @property
    def cache_bytes(self) -> int:
        """The keys and values that some query sees."""
        keys = sum(
            (keys - self.first_visible_key(queries, keys)) * count
            for (queries, keys), count in self.lengths.items()
            if queries
        )
        row = self.kv_heads * (self.head_dim + self.head_dim_v)
        return keys * row * DTYPES[self.dtype].bytes

    @property
    def bytes(self) -> int:
        """What a call must read and write, once each."""
        row = self.head_dim * DTYPES[self.query_dtype].bytes
        row += self.head_dim_v * roofline.OUTPUT_BYTES + (4 if self.lse else 0)
        forward = self.cache_bytes + self.total_queries * self.heads * row
        return forward * BACKWARD_BYTES if self.backward else forward

    @property
    def floor_us(self) -> float:
        """The least time that an H100 could take."""
        return max(roofline.memory_us(self.bytes), self._tensor_us)

    @property
    def _tensor_us(self) -> float:
        return roofline.tensor_us(self.flops, self.query_dtype)

    @property
    def memory_bound(self) -> bool:
        """Whether moving the bytes takes longer than the arithmetic."""
        return self.bytes / roofline.BYTES_PER_US > self._tensor_us

    @property
    def cache_copies(self) -> int:
        """How many caches timed launches take turns on, since a layer finds its own cache cold."""
        if not self.memory_bound:
            return 1
        return min(MAX_CACHE_COPIES, math.ceil(COLD_BYTES / max(1, self.cache_bytes)))

    def first_visible_key(self, queries: int, keys: int) -> int:
        """No query of such a request sees a key before this one."""
        return max(0, keys - queries - self.window + 1) if self.window else 0

    def _pairs(self, queries: int, keys: int) -> float:
        def seen_by_first(rows: int) -> int:
            full = min(rows, self.window or rows)
            return full * (full + 1) // 2 + (rows - full) * full

        if not self.causal:
            return queries * keys
        return seen_by_first(keys) - seen_by_first(max(0, keys - queries))

    def _check_features(self) -> None:
        if self.heads and (not self.kv_heads or self.heads % self.kv_heads):
            raise BadInput(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        for name in ("head_dim_v", "window", "softcap", "page_size"):
            if not 0 <= getattr(self, name) <= MAX_SIZE:
                raise BadInput(f"{name} must be from 0 to {MAX_SIZE}, not {getattr(self, name)}")
        if self.window and not self.causal:
            raise BadInput("a window ends at the query's own key, so it needs a causal mask")
        if self.wide_queries and self.dtype != "fp8":
            raise BadInput(f"wide_queries is for an fp8 cache, not {self.dtype}")
        if self.rising and self.dtype == "fp8":
            raise BadInput("e4m3 has too few values for scores that rise all the way")

    def _features_key(self, unmasked: str) -> str:
        sizes = {
            "dv": self.head_dim_v if self.head_dim_v != self.head_dim else 0,
            "w": self.window,
            "p": self.page_size,
        }
        flags = {
            "fp8kv" if self.wide_queries else self.dtype: True,
            "causal" if self.causal else unmasked: self.causal or unmasked,
            "sinks": self.sinks,
            f"softcap{Decimal(str(self.softcap)).normalize():f}"
            if self.softcap
            else "": self.softcap,
            "lse": self.lse,
            "invariant": self.batch_invariant,
            "bwd": self.backward,
            "deterministic": self.deterministic,
            "rising": self.rising,
        }
        return (
            f"h{self.heads}kv{self.kv_heads}d{self.head_dim}"
            + "".join(f"{letter}{size}" for letter, size in sizes.items() if size)
            + "".join(f"-{flag}" for flag, present in flags.items() if present)
        )

    def _features_description(self) -> str:
        size_of_v = f" ({self.head_dim_v} for V)" if self.head_dim_v != self.head_dim else ""
        parts = {
            f"{self.heads} heads ({self.kv_heads} KV) of size {self.head_dim}{size_of_v}": True,
            "bf16 queries over an fp8 cache" if self.wide_queries else self.dtype: True,
            "causal" if self.causal else "not causal": True,
            f"a window of {self.window}": self.window,
            f"pages of {self.page_size}": self.page_size,
            "with sinks": self.sinks,
            f"scores capped at {self.softcap:g}": self.softcap,
            "with LSE": self.lse,
            "batch-invariant": self.batch_invariant,
            "backward": self.backward,
            "deterministic": self.deterministic,
            "on rising scores": self.rising,
        }
        return ", ".join(part for part, present in parts.items() if present)

    def _feature_coordinates(self) -> tuple[float, ...]:
        size = octave(self.head_dim)
        return (
            100 * size,
            50 * (octave(self.head_dim_v) - size),
            100 * self.backward,
            20 * (self.backward and self.deterministic),
            5 * (self.backward and self.group > 1),
            100 * (self.dtype == "fp8") + 50 * self.wide_queries,
            10 * self.causal,
            3 * self.batch_invariant,
            3 * bool(self.softcap),
            self.page_size and 2 + octave(self.page_size) / 4,
            self.window and max(0, octave(WIDE_WINDOW) - octave(self.window)) / 2,
        )

    def _host_coordinates(self) -> tuple[float, ...]:
        """The host does not know how many keys a request has, so those do not count."""
        most, count = self.max_queries, self.request_count
        return (
            *self._feature_coordinates(),
            20 * (most > MAX_DECODE_QUERIES) + octave(most) / 2,
            octave(self.total_queries) - octave(count),
            octave(self.group),
            octave(count * self.kv_heads) / 2,
        )


def is_fp8(key: str) -> bool:
    """Whether a workload's key is that of attention with an e4m3 cache."""
    return "-fp8" in key and ":" not in key


def octave(size: int) -> float:
    return math.log2(size or 1)


def read_features(rest: str, causal: bool) -> tuple[dict[str, Any], dict[str, int]]:
    """The shared fields that lower-case text gives, and its sizes `b`, `s` and `q`.

    `causal` is the mask of a text that names none.
    """
    sizes: dict[str, int] = {}
    flags: set[str] = set()
    softcap = 0.0
    while rest:
        if not (token := _TOKEN.match(rest)):
            raise BadInput(f"cannot read {rest[:200]!r}")
        flag, cap, letter, digits, kilo = token.groups()
        rest = rest[token.end() :]
        if flag:
            flags.add(flag)
        elif cap:
            if softcap:
                raise BadInput("it gives the softcap twice")
            softcap = float(cap)
        elif letter in sizes:
            raise BadInput(f"it gives the {SIZES[letter]} ({letter}) twice")
        else:
            sizes[letter] = int(digits) * (1024 if kilo else 1)
            least = 0 if letter in "wp" else 1
            if not least <= sizes[letter] <= MAX_SIZE:
                raise BadInput(f"the {SIZES[letter]} ({letter}) must be from {least} to {MAX_SIZE}")
    for choices in (("fp16", "bf16", "fp8", "fp8kv"), ("causal", "noncausal")):
        if len(given := [flag for flag in choices if flag in flags]) > 1:
            raise BadInput(f"it is both {given[0]} and {given[1]}")
    if "fp8kv" in flags:
        flags.add("fp8")
    heads, window = sizes.pop("h", DEFAULT_HEADS), sizes.pop("w", 0)
    fields = {
        "heads": heads,
        "kv_heads": sizes.pop("kv", heads),
        "head_dim": sizes.pop("d", DEFAULT_HEAD_DIM),
        "head_dim_v": sizes.pop("dv", 0),
        "causal": "noncausal" not in flags and (causal or window > 0 or "causal" in flags),
        "window": window,
        "softcap": softcap,
        "sinks": "sinks" in flags,
        "page_size": sizes.pop("p", 0),
        "dtype": next((dtype for dtype in ("fp16", "fp8") if dtype in flags), "bf16"),
        "lse": "lse" in flags,
        "batch_invariant": "invariant" in flags,
        "backward": "bwd" in flags,
        "deterministic": "deterministic" in flags,
        "rising": "rising" in flags,
        "wide_queries": "fp8kv" in flags,
    }
    return fields, sizes
