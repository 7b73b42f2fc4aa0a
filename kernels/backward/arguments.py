"""The launches' arguments: stand-ins for them while compiling, and the sizes that they give."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from ..lib.entry import fake_operand, fake_words
from ..lib.hardware import FLOAT_BYTES
from ..lib.integers import divide
from ..lib.products import element_type
from .geometry import Sizes
from .plan import Chunks


def measure(
    mQ: cute.Tensor,
    mK: cute.Tensor,
    statistics: cute.Tensor,
    window: Int32,
    query_starts: Any,
    key_starts: Any,
    subgroups: Int32 | int = 1,
) -> Sizes:
    requests = mQ.shape[0] if query_starts is None else query_starts.shape[0] - 1
    heads, head_chunks, _ = statistics.shape
    kv_heads = mK.shape[-2] * subgroups
    group = divide(heads, kv_heads)[0]
    grouping = (kv_heads, group, Uint32(2**32 - 1) // Uint32(group) + Uint32(1))
    rows = (mQ.shape[-3], mK.shape[-3])
    starts = query_starts, key_starts
    return Sizes(requests, heads, *grouping, Int32(subgroups), *rows, head_chunks, window, *starts)


@dataclass(frozen=True)
class Fakes:
    """Tensors of any lengths, head counts and 16-byte aligned strides. A call whose tensors
    disagree about a size is refused."""

    plan: Chunks
    requests: Any
    query_rows: Any
    key_rows: Any
    heads: Any
    kv_heads: Any

    @staticmethod
    def create(plan: Chunks) -> "Fakes":
        return Fakes(plan, *(cute.sym_int() for _ in range(5)))

    def operand(self, name: str) -> cute.Tensor:
        of_keys = name in ("K", "V")
        sizes = (self.key_rows, self.kv_heads) if of_keys else (self.query_rows, self.heads)
        dtype = element_type(self.plan.dtype)
        return fake_operand(dtype, *self._batch, *sizes, self.plan.columns(name))

    def lse(self) -> cute.Tensor:
        return fake_words(Float32, *self._batch, self.heads, self.query_rows)

    def starts(self) -> cute.Tensor | None:
        return fake_words(Int32, self.requests) if self.plan.packed else None

    def scratch(self) -> tuple[cute.Tensor, ...]:
        """The statistics, the sums and the counters."""
        chunks = cute.sym_int()
        sizes = (self.plan.statistics_bytes, self.plan.sums_bytes)
        floats = (fake_words(Float32, self.heads, chunks, size // FLOAT_BYTES) for size in sizes)
        return *floats, fake_words(Int32, cute.sym_int())

    @property
    def _batch(self) -> tuple[Any, ...]:
        return () if self.plan.packed else (self.requests,)
