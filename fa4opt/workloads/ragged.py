"""Ragged batches, as a served model runs them: each request has its own lengths."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

from fa4opt.core.errors import BadInput
from fa4opt.workloads import cases, latent_cases
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.features import LENGTHS, Features, read_features
from fa4opt.workloads.gate import TARGET
from fa4opt.workloads.requests import Request, read_requests, write_requests

MAX_FEATURES_TEXT = 200
MAX_TOKENS = 2**31 - 1  # starts and lengths are int32 on the device
_FORM = "A batch looks like 8x256..4096-h32kv8 or 1x2048over8192+32x1over512..4096-h32kv8p16."


@dataclass(frozen=True)
class Batch(Attention):
    requests: tuple[Request, ...]
    causal: bool = field(default=True, kw_only=True)

    ragged = True

    @classmethod
    def of(cls, features: Features, requests: Iterable[Request]) -> "Batch":
        """`features` may be a workload, whose own lengths are then dropped."""
        return cls(tuple(requests), **features.feature_values())

    def with_requests(self, requests: Sequence[Request], **features: Any) -> Self:
        return replace(self, requests=tuple(requests), **features)

    def __post_init__(self) -> None:
        object.__setattr__(self, "requests", tuple((q, k) for q, k in self.requests))
        super().__post_init__()
        if not self.requests:
            raise BadInput("a batch has at least one request")
        if min(map(min, self.lengths)) < 0:
            raise BadInput("a request cannot have a negative length")
        if max(self.total_queries, 0 if self.page_size else self.total_keys) > MAX_TOKENS:
            raise BadInput(f"a packed tensor holds at most {MAX_TOKENS} rows")

    @cached_property
    def key(self) -> str:
        return f"{write_requests(self.requests)}-{self.text(causal=True)}"

    @cached_property
    def lengths(self) -> dict[Request, int]:
        return dict(Counter(self.requests))

    @property
    def description(self) -> str:
        def span(lengths: tuple[int, ...]) -> str:
            low, high = min(lengths), max(lengths)
            return f"{low} to {high}" if low != high else str(low)

        queries, keys = map(span, zip(*self.lengths, strict=True))
        count = f"{len(self.requests)} request{'s' if len(self.requests) > 1 else ''}"
        queries += " query" if queries == "1" else " queries"
        return f"{count}, {queries}, {keys} keys, {super().description}"

    def as_batch(self) -> "Batch":
        return self

    def coordinates(self) -> tuple[float, ...]:
        return self._host_coordinates()

    def target_case(self) -> cases.AttentionCase:
        return (latent_cases.LatentCase if self.latent else cases.AttentionCase)(TARGET, self)

    def hard_cases(self, thorough: bool) -> list[cases.AttentionCase]:
        return (latent_cases if self.latent else cases).hard_cases(self, thorough)

    def padding_cases(self) -> list[cases.AttentionCase]:
        """More cases, for a forward kernel that takes spare requests and `clear_padding`."""
        return cases.padding_cases(self)

    def companions(self) -> Sequence["Batch"]:
        if self.latent:
            return [replace(self.with_requests([(2, 700)]), heads=latent_cases.ODD_HEADS, lse=True)]
        return [] if self.backward else [cases.odd_group(self)]


@lru_cache(maxsize=256)
def parse_batch(text: str) -> Batch:
    try:
        requests, rest = read_requests(text.strip().lower())
        if len(rest) > MAX_FEATURES_TEXT:
            raise BadInput(f"at most {MAX_FEATURES_TEXT} characters may follow the requests")
        features, dense_sizes = read_features(rest, causal=True)
        for size in map(LENGTHS.__getitem__, dense_sizes):
            raise BadInput(f"its requests already give the {size.noun} ({size.letters})")
        if not any(queries and keys for queries, keys in requests):
            raise BadInput("no request has both queries and keys")
        return Batch.of(features, requests)
    except BadInput as error:
        raise BadInput(f"bad shape {text[:200]!r}: {error}. {_FORM}") from None
