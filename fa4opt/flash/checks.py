"""Checks a call's types, shapes and devices. Values on the device are never read."""

from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.flash import fp8
from fa4opt.flash.operands import NAMES, UNBOUNDED, Operands, Options
from fa4opt.runtime import tensors

_FLOATING = ("q", "k", "v", "out", "new_k", "new_v")
_PER_REQUEST = ("key_lengths", "cache_rows", "left_padding")
_STARTS = ("query_starts", "key_starts", "new_starts")
_EXCLUSIVE = (
    ("page_table", "key_starts"),
    ("page_table", "cache_rows"),
    ("left_padding", "page_table"),
    ("left_padding", "cache_rows"),
)
_NEEDS = (("new_k", "new_v"), ("new_v", "new_k"), ("new_starts", "new_k"))


class Checker:
    def __init__(self, operands: Operands, options: Options) -> None:
        self.options, self._names = options, NAMES[options.caller]
        self.given: dict[str, Any] = {
            field: tensor
            for field, tensor in operands._asdict().items()
            if tensor is not None or field in ("q", "k", "v")
        }

    def check_types(self) -> None:
        tensors.require_tensors(self._named(*self.given))

    def check(self) -> int:
        """Returns the number of requests."""
        self.check_types()
        self._check_combination()
        self._check_dtypes()
        requests = self._check_queries()
        self._check_keys(requests)
        self._check_indices(requests)
        if "new_k" in self.given:
            self._check_new_keys(requests)
        tensors.require_one_gpu(self._named(*self.given))
        return requests

    def _check_combination(self) -> None:
        name, given, length = self._name, self.given, self.options.same_key_length
        for one, other in _EXCLUSIVE:
            if one in given and other in given:
                raise BadInput(
                    f"fa4opt.flash does not support `{name(one)}` together with `{name(other)}`"
                )
        for one, other in _NEEDS:
            if one in given and other not in given:
                raise BadInput(f"`{name(one)}` needs `{name(other)}`")
        if "new_k" in given and "key_lengths" not in given and length is None:
            raise BadInput(f"`{name('new_k')}` needs `{name('key_lengths')}`, to say where it goes")
        if self.options.idle_sms < 0:
            raise BadInput(f"sm_margin cannot be negative, as {self.options.idle_sms} is")

    def _check_dtypes(self) -> None:
        if self.given["k"].dtype == fp8.E4M3:
            fp8.require_dtypes(self.given, self._names)
        else:
            tensors.require_one_dtype(self._named(*_FLOATING))
        for name, tensor in self._named(*_PER_REQUEST, *_STARTS, "page_table").items():
            if tensor.dtype != torch.int32:
                raise BadInput(f"{name} must be int32, not {tensor.dtype}")

    def _check_queries(self) -> int:
        q, packed = self.given["q"], "query_starts" in self.given
        self._expect("q", **self._rows("query_starts"), heads=None, head_size=None)
        if "sinks" in self.given:
            tensors.require_sinks(self._name("sinks"), self.given["sinks"], q.shape[-2])
        if not packed:
            return q.shape[0]
        starts = self.given["query_starts"]
        if starts.ndim != 1 or not len(starts):
            raise BadInput(f"cu_seqlens_q must be (requests + 1), not {tuple(starts.shape)}")
        requests, longest = len(starts) - 1, self.options.max_queries
        if longest < 0 or (longest == 0 and requests and len(q)):
            raise BadInput(f"max_seqlen_q is {longest}, but q has {len(q)} rows")
        return requests

    def _check_keys(self, requests: int) -> None:
        q, k, v = (self.given[field] for field in "qkv")
        rows = self._rows("key_starts")
        if "page_table" in self.given:
            rows = {"pages": None, "page_size": None}
        elif "batch" in rows and self.options.caller != "fa3":
            rows["batch"] = requests
        self._expect("k", **rows, kv_heads=None, head_size=q.shape[-1])
        leading = dict(zip([*rows, "kv_heads"], k.shape[:-1], strict=True))
        self._expect("v", **leading, head_size=None)
        if not q.shape[-1] or not v.shape[-1]:
            raise BadInput("a head size cannot be 0")
        if "batch" in rows and "cache_rows" not in self.given and len(k) < requests:
            raise BadInput(f"{self._name('k')} has {len(k)} rows for {requests} requests")
        if "out" in self.given:
            sizes = dict(zip([*self._rows("query_starts"), "heads"], q.shape[:-1], strict=True))
            self._expect("out", **sizes, head_size=v.shape[-1])

    def _check_indices(self, requests: int) -> None:
        for field in self.given:
            if field in _PER_REQUEST:
                self._expect(field, requests=requests)
            elif field in _STARTS:
                self._expect(field, requests_and_one=requests + 1)
            elif field == "page_table":
                self._expect(field, requests=requests, most_pages=None)
            elif field in fp8.DESCALES:
                size = requests, self.given["k"].shape[-2]
                fp8.require_descale_shape(self._name(field), self.given[field], size)
        if (length := self.options.same_key_length) is not None:
            self._require_room(length)

    def _check_new_keys(self, requests: int) -> None:
        k, v, new_k = (self.given[field] for field in ("k", "v", "new_k"))
        rows = self._rows("new_starts", batch=requests)
        self._expect("new_k", **rows, kv_heads=k.shape[-2], head_size=k.shape[-1])
        leading = dict(zip([*rows, "kv_heads"], new_k.shape[:-1], strict=True))
        self._expect("new_v", **leading, head_size=v.shape[-1])
        if "batch" in rows:
            self._require_room((self.options.same_key_length or 0) + new_k.shape[1])

    def _require_room(self, keys: int) -> None:
        room = capacity(self.given["k"], self.given.get("page_table"))
        if not 0 <= keys <= room:
            raise BadInput(f"a request would have {keys} keys, and the cache holds 0 to {room}")

    def _rows(self, starts: str, batch: int | None = None) -> dict[str, int | None]:
        return {"total_length": None} if starts in self.given else {"batch": batch, "length": None}

    def _expect(self, field: str, **sizes: int | None) -> None:
        """None stands for any size."""
        shape = self.given[field].shape
        if len(shape) != len(sizes) or any(
            size not in (None, actual) for size, actual in zip(sizes.values(), shape, strict=True)
        ):
            form = ", ".join(
                label.replace("_", " ") + ("" if size is None else f" = {size}")
                for label, size in sizes.items()
            )
            raise BadInput(f"{self._name(field)} must be ({form}), not {tuple(shape)}")

    def _name(self, field: str) -> str:
        return self._names.get(field, field)

    def _named(self, *fields: str) -> dict[str, Any]:
        return {self._name(field): self.given[field] for field in fields if field in self.given}


def capacity(k: torch.Tensor, page_table: torch.Tensor | None) -> int:
    """The most keys that a request can have."""
    return k.shape[-3] * (1 if page_table is None else page_table.shape[1])


def mask_of(options: Options, max_queries: int) -> tuple[bool, int]:
    """Whether the mask is causal, and its window with the query's own key counted, or 0."""
    window = 0 if options.left >= UNBOUNDED else options.left + 1
    if options.causal or options.right == 0:
        return True, window
    if options.right >= max_queries - 1 and not window:  # even the first query sees the last key
        return False, 0
    if max_queries <= 1:  # no key comes after a lone query's own
        return True, window
    raise BadInput(
        "fa4opt.flash does not support a `window_size` that reaches past the query's own key. "
        "Pass causal=True, or 0 as its right side."
    )
