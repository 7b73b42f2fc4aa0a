"""Dense attention: its shape, and the text that names one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

from fa4opt.core.errors import BadInput
from fa4opt.workloads import cases
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.features import LENGTHS, Features, octave, read_features
from fa4opt.workloads.gate import TARGET
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import MAX_REQUESTS, Request

MAX_TEXT = 200
_FORM = "A shape looks like b8s8192 or b4s2kq512h32kv8d64-causal-fp16."


class _SameAsKeys(int):
    """V's head size where it equals K's, so that `replace(shape, head_dim=64)` changes both."""


@dataclass(frozen=True)
class Shape(Attention):
    batch: int
    seqlen_q: int
    seqlen_k: int

    ragged = False

    @classmethod
    def of(cls, features: Features, batch: int, seqlen_q: int, seqlen_k: int) -> "Shape":
        """`features` may be a workload, whose own lengths are then dropped."""
        return cls(batch, seqlen_q, seqlen_k, **features.feature_values())

    def with_requests(self, requests: Sequence[Request], **features: Any) -> Self:
        queries, keys = requests[0]
        return replace(self, batch=len(requests), seqlen_q=queries, seqlen_k=keys, **features)

    def _size_of_v(self) -> int:
        same = self.head_dim_v in (0, self.head_dim) or isinstance(self.head_dim_v, _SameAsKeys)
        return _SameAsKeys(self.head_dim) if same else self.head_dim_v

    @cached_property
    def key(self) -> str:
        query = f"q{self.seqlen_q}" if self.seqlen_q != self.seqlen_k else ""
        return f"b{self.batch}s{self.seqlen_k}{query}{self.text(causal=False)}"

    @property
    def description(self) -> str:
        lengths = f"batch {self.batch}, {self.seqlen_q} queries, {self.seqlen_k} keys"
        return f"{lengths}, {super().description}"

    @property
    def requests(self) -> tuple[Request, ...]:
        return ((self.seqlen_q, self.seqlen_k),) * self.batch

    @property
    def lengths(self) -> dict[Request, int]:
        return {(self.seqlen_q, self.seqlen_k): self.batch}

    def as_batch(self) -> Batch:
        """The same work, as a ragged batch of equal requests."""
        if self.batch > MAX_REQUESTS:
            raise BadInput(f"a batch has at most {MAX_REQUESTS} requests, not {self.batch}")
        return Batch.of(self, self.requests)

    def coordinates(self) -> tuple[float, ...]:
        lengths = octave(self.seqlen_k), octave(self.seqlen_q) / 2
        return *self.feature_coordinates(), *lengths, octave(self.batch * self.heads) / 4

    def target_case(self) -> cases.AttentionCase:
        if self.runs_as_batch:
            return self.as_batch().target_case()
        return cases.AttentionCase(TARGET, self)

    def hard_cases(self, thorough: bool) -> list[cases.AttentionCase]:
        if self.runs_as_batch:
            return self.as_batch().hard_cases(thorough)
        return cases.hard_cases(self, thorough)

    def companions(self) -> Sequence["Shape"]:
        return [] if self.lse or self.backward else [replace(self, lse=True)]

    def _pairs(self, queries: int, keys: int) -> float:
        """By custom the area under the mask counts, which is half of a causal square."""
        if not self.causal or self.window or self.top_k:
            return super()._pairs(queries, keys)
        side = min(queries, keys)
        return side * (keys - side / 2)


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    if len(text) > MAX_TEXT:
        raise BadInput(f"a shape has at most {MAX_TEXT} characters, not {len(text)}. {_FORM}")
    try:
        features, given = read_features(text.strip().lower(), causal=False)
        for name in ("batch", "keys"):
            if name not in given:
                raise BadInput(f"it lacks the {LENGTHS[name].noun} ({LENGTHS[name].letters})")
    except BadInput as error:
        raise BadInput(f"bad shape {text!r}: {error}. {_FORM}") from None
    return Shape.of(features, given["batch"], given.get("queries", given["keys"]), given["keys"])
