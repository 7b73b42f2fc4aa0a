"""vLLM's attention calls on a backend that records no arguments, such as FlashInfer.

The layer's operator gives the heads, the last write to the cache gives the pages, and an
annotation around the step may give the sums of the requests' lengths.
"""

import re
from bisect import bisect_right
from dataclasses import replace
from typing import Any, NamedTuple

from fa4opt.core.dtypes import DTYPES
from fa4opt.core.errors import BadInput
from fa4opt.workloads import estimates
from fa4opt.workloads.mix import Call, Foreign
from fa4opt.workloads.operators import dtype_of
from fa4opt.workloads.ragged import Batch

LAYER = "vllm::unified_attention_with_output"
_CACHE_WRITE = "_C_cache_ops::reshape_and_cache_flash"
_SUMS = r"_([0-9]{1,9})\(sq([0-9]{1,9})sk([0-9]{1,12})sqsq([0-9]{1,18})sqsk([0-9]{1,18})\)"
_STEP = re.compile(rf"execute_[0-9]*_?context{_SUMS}_generation{_SUMS}")

ASSUMED = (
    "The arguments of some of vLLM's calls were not recorded. They are taken as causal, with no "
    "window and a plain softmax."
)
NO_LENGTHS = (
    "its backend records no lengths, as FlashInfer does not; profile vLLM once with "
    "its FLASH_ATTN backend, or write a table"
)


class _Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    dtype: str


class Steps:
    """What one thread recorded about its steps, in any order."""

    def __init__(self) -> None:
        self._layers: dict[float, _Layer] = {}  # by the time of the call
        self._steps: list[tuple[float, float, tuple[int, ...]]] = []
        self._caches: list[tuple[float, int, str]] = []
        self._batches: dict[tuple[object, ...], Call] = {}

    @staticmethod
    def concerns(name: str) -> bool:
        return name in (LAYER, _CACHE_WRITE) or name.startswith("execute_")

    def note(self, name: str, start: float, end: float, arguments: dict[str, Any]) -> None:
        dims, kinds = arguments.get("Input Dims") or [], arguments.get("Input type") or []
        if step := _STEP.match(name):
            self._steps.append((start, end, tuple(map(int, step.groups()))))
        elif name == LAYER and [*map(len, dims[:3])] == [3, 3, 3]:
            (_, heads, size), (_, kv_heads, _), (_, _, size_of_v) = dims[:3]
            self._layers[start] = _Layer(heads, kv_heads, size, size_of_v, dtype_of(kinds[0]))
        elif name == _CACHE_WRITE and len(dims) > 2 and len(dims[2]) == 4:
            kind = "fp8" if kinds[2] == "unsigned char" else dtype_of(kinds[2])
            self._caches.append((start, dims[2][1], kind))

    def finish(self) -> None:
        self._steps.sort()
        self._caches.sort()

    def call_at(self, start: float, end: float) -> Call | None:
        """The layer's call over that time, if enough was recorded."""
        step = bisect_right(self._steps, start, key=lambda each: each[0]) - 1
        cache = bisect_right(self._caches, end, key=lambda each: each[0]) - 1
        if start not in self._layers or min(step, cache) < 0 or self._steps[step][1] < start:
            return None
        known = (self._layers[start], self._steps[step][2], *self._caches[cache][1:])
        if known not in self._batches:
            self._batches[known] = _call(*known)
        return self._batches[known]


def _call(layer: _Layer, sums: tuple[int, ...], page_size: int, cache_dtype: str) -> Call:
    if layer.dtype not in DTYPES:
        return Foreign(LAYER, f"it is {layer.dtype}, not bf16 or fp16")
    try:
        prefill, decode = (estimates.from_sums(*sums[at + 1 : at + 5]) for at in (0, 5))
        batch = Batch(prefill + decode, **layer._asdict(), page_size=page_size)
    except BadInput as error:
        return Foreign(LAYER, str(error))
    if (layer.dtype, cache_dtype) == ("bf16", "fp8"):
        return replace(batch, dtype="fp8", wide_queries=True)
    if cache_dtype != layer.dtype:
        return Foreign.like(batch, f"its cache is {cache_dtype} and its queries are {layer.dtype}")
    return batch
