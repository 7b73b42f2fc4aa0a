"""Dense attention: its shape, and the text that names one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from fa4opt.core.errors import BadInput
from fa4opt.workloads.attention import (
    DEFAULT_HEAD_DIM,
    DEFAULT_HEADS,
    MAX_SIZE,
    SIZES,
    Attention,
    octave,
    read_features,
)
from fa4opt.workloads.gate import TARGET
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.requests import MAX_REQUESTS

if TYPE_CHECKING:
    from fa4opt.workloads import Case

__all__ = ["DEFAULT_HEADS", "DEFAULT_HEAD_DIM", "MAX_SIZE", "MAX_TEXT", "Shape", "parse_shape"]

MAX_TEXT = 200
_FORM = "A shape looks like b8s8192 or b4s2kq512h32kv8d64-causal-fp16."


class _SameAsKeys(int):
    """V's head size where it equals K's, so that `replace(shape, head_dim=64)` changes both."""


@dataclass(frozen=True)
class Shape(Attention):
    batch: int
    seqlen_q: int
    seqlen_k: int
    heads: int = DEFAULT_HEADS
    kv_heads: int = DEFAULT_HEADS
    head_dim: int = DEFAULT_HEAD_DIM
    causal: bool = False
    dtype: str = "bf16"
    lse: bool = False
    head_dim_v: int = 0  # 0 takes `head_dim`
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    page_size: int = 0
    batch_invariant: bool = False
    backward: bool = False
    deterministic: bool = False
    rising: bool = False
    wide_queries: bool = False

    def __post_init__(self) -> None:
        if self.head_dim_v in (0, self.head_dim) or isinstance(self.head_dim_v, _SameAsKeys):
            object.__setattr__(self, "head_dim_v", _SameAsKeys(self.head_dim))
        self._check_features()

    @cached_property
    def key(self) -> str:
        query = f"q{self.seqlen_q}" if self.seqlen_q != self.seqlen_k else ""
        return f"b{self.batch}s{self.seqlen_k}{query}{self._features_key('')}"

    @property
    def description(self) -> str:
        lengths = f"batch {self.batch}, {self.seqlen_q} queries, {self.seqlen_k} keys"
        return f"{lengths}, {self._features_description()}"

    @property
    def lengths(self) -> dict[tuple[int, int], int]:
        return {(self.seqlen_q, self.seqlen_k): self.batch}

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {
            "head_dim_v": int(self.head_dim_v)
        }

    def as_batch(self) -> Batch:
        """The same work, as a ragged batch of equal requests."""
        if self.batch > MAX_REQUESTS:
            raise BadInput(f"a batch has at most {MAX_REQUESTS} requests, not {self.batch}")
        shared = self.fields()
        request = shared.pop("seqlen_q"), shared.pop("seqlen_k")
        return Batch((request,) * shared.pop("batch"), **shared)

    @property
    def runs_as_batch(self) -> bool:
        """Whether it needs the arguments of a ragged batch: dense ones have no place for these."""
        return bool(self.sinks or self.page_size or self.batch_invariant) and not self.backward

    def coordinates(self) -> tuple[float, ...]:
        lengths = octave(self.seqlen_k), octave(self.seqlen_q) / 2
        return *self._feature_coordinates(), *lengths, octave(self.batch * self.heads) / 4

    def target_case(self) -> "Case":
        from fa4opt.workloads.backward_cases import BackwardCase
        from fa4opt.workloads.dense_cases import DenseCase

        if self.backward:
            return BackwardCase(TARGET, self)
        return self.as_batch().target_case() if self.runs_as_batch else DenseCase(TARGET, self)

    def hard_cases(self, thorough: bool) -> Sequence["Case"]:
        from fa4opt.workloads import backward_cases
        from fa4opt.workloads.dense_cases import hard_cases

        if self.backward:
            return backward_cases.hard_cases(self, thorough)
        if self.runs_as_batch:
            return self.as_batch().hard_cases(thorough)
        return hard_cases(self, thorough)

    def companions(self) -> Sequence["Shape"]:
        return [] if self.lse or self.backward else [replace(self, lse=True)]

    def _pairs(self, queries: int, keys: int) -> float:
        """By custom the area under the mask counts, which is half of a causal square."""
        if not self.causal or self.window:
            return super()._pairs(queries, keys)
        side = min(queries, keys)
        return side * (keys - side / 2)


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    if len(text) > MAX_TEXT:
        raise BadInput(f"a shape has at most {MAX_TEXT} characters, not {len(text)}. {_FORM}")
    try:
        return _parse(text.strip().lower())
    except BadInput as error:
        raise BadInput(f"bad shape {text!r}: {error}. {_FORM}") from None


def _parse(text: str) -> Shape:
    features, sizes = read_features(text, causal=False)
    for letter in "bs":
        if letter not in sizes:
            raise BadInput(f"it lacks the {SIZES[letter]} ({letter})")
    return Shape(sizes["b"], sizes.get("q", sizes["s"]), sizes["s"], **features)
