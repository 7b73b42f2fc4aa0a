"""Checks a call's types, shapes and devices. Values on the device are never read."""

from collections.abc import Iterable

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import CACHE_CALLERS, DTYPES, NAMES, Call, capacity, given_tensors
from fa4opt.workloads.arguments import DESCALES
from fa4opt.workloads.quantizing import E4M3

FLOATING = ("q", "k", "v", "out", "new_k", "new_v")
_PER_REQUEST = ("key_lengths", "cache_rows", "left_padding")
_STARTS = ("query_starts", "key_starts", "new_starts")
_CHOSEN = ("chosen_keys", "chosen_counts", "extra_keys", "extra_counts")
_INDICES = (*_PER_REQUEST, *_STARTS, *_CHOSEN, "page_table")
_EXCLUSIVE = (
    ("page_table", "key_starts"),
    ("page_table", "cache_rows"),
    ("left_padding", "page_table"),
)
_NEEDS = (("new_k", "new_v"), ("new_v", "new_k"), ("new_starts", "new_k"))
_LOGITS = (torch.float32, *DTYPES)
_IN_FP8 = {"q": (E4M3, torch.bfloat16), "out": (torch.bfloat16,)}
_IN_FP8 |= dict.fromkeys(("v", "new_k", "new_v"), (E4M3,))
_IN_FP8 |= dict.fromkeys(DESCALES, (torch.float32,))


class Checker:
    def __init__(self, call: Call) -> None:
        self.call, self.options, self.given = call, call.options, given_tensors(call)

    def check_types(self) -> None:
        for field, given in self.given.items():
            if not isinstance(given, torch.Tensor):
                kind = type(given).__name__
                raise BadInput(f"{self._name(field)} must be a torch.Tensor, not {kind}")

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
        self._check_devices()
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
        if self.options.chunk < 0:
            raise BadInput(f"a chunk's size cannot be negative, as {self.options.chunk} is")

    def _check_dtypes(self) -> None:
        in_fp8, usual = self.given["k"].dtype == E4M3, self.given["q"].dtype
        for field, tensor in self.given.items():
            if field in _INDICES and tensor.dtype != torch.int32:
                raise BadInput(f"{self._name(field)} must be int32, not {tensor.dtype}")
            if in_fp8 and field in _IN_FP8 and tensor.dtype not in _IN_FP8[field]:
                raise BadInput(
                    f"with keys in {E4M3}, {self._name(field)} must be "
                    f"{' or '.join(map(str, _IN_FP8[field]))}, not {tensor.dtype}"
                )
            if not in_fp8 and field in FLOATING and (tensor.dtype != usual or usual not in DTYPES):
                raise self._unlike(FLOATING, "all be bfloat16 or all float16", "dtype")

    def _check_devices(self) -> None:
        q = self.given["q"]
        if not q.is_cuda or len({each.device for each in self.given.values()}) > 1:
            raise self._unlike(self.given, "be on one CUDA device", "device")

    def _unlike(self, fields: Iterable[str], rule: str, attribute: str) -> BadInput:
        given = [field for field in fields if field in self.given]
        *most, last = map(self._name, given)
        got = ", ".join(str(getattr(self.given[field], attribute)) for field in given)
        return BadInput(f"{', '.join(most)} and {last} must {rule}; got {got}")

    def _check_queries(self) -> int:
        q, packed = self.given["q"], "query_starts" in self.given
        self._expect("q", **self._rows("query_starts"), heads=None, head_size=None)
        sinks = self.given.get("sinks")
        if sinks is not None and (sinks.shape != q.shape[-2:-1] or sinks.dtype not in _LOGITS):
            raise BadInput(
                f"{self._name('sinks')} must hold one float32, bfloat16 or float16 logit for each "
                f"of the {q.shape[-2]} heads; got {sinks.dtype} of shape {tuple(sinks.shape)}"
            )
        if not packed:
            return q.shape[0]
        starts = self.given["query_starts"]
        if starts.ndim != 1 or not starts.shape[0]:
            raise BadInput(f"cu_seqlens_q must be (requests + 1), not {tuple(starts.shape)}")
        requests, longest = starts.shape[0] - 1, self.options.max_queries
        if longest < 0 or (longest == 0 and requests and len(q)):
            raise BadInput(f"max_seqlen_q is {longest}, but q has {len(q)} rows")
        return requests

    def _check_keys(self, requests: int) -> None:
        q, k, v = (self.given[field] for field in "qkv")
        rows = self._rows("key_starts")
        if "page_table" in self.given:
            rows = {"pages": None, "page_size": None}
        elif "batch" in rows and self.options.caller not in CACHE_CALLERS:
            rows["batch"] = requests
        self._expect("k", **rows, kv_heads=None, head_size=q.shape[-1])
        leading = dict(zip([*rows, "kv_heads"], k.shape[:-1], strict=True))
        self._expect("v", **leading, head_size=None)
        if not q.shape[-1] or not v.shape[-1]:
            raise BadInput("a head size cannot be 0")
        if "batch" in rows and "cache_rows" not in self.given and k.shape[0] < requests:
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
            elif field == "alibi_slopes":
                by_request = {"requests": requests} if self.given[field].ndim > 1 else {}
                self._expect(field, **by_request, heads=self.given["q"].shape[-2])
            elif field in DESCALES:
                self._require_broadcast(field, requests, self.given["k"].shape[-2])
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
        room = capacity(self.call)
        if not 0 <= keys <= room:
            raise BadInput(f"a request would have {keys} keys, and the cache holds 0 to {room}")

    def _rows(self, starts: str, batch: int | None = None) -> dict[str, int | None]:
        return {"total_length": None} if starts in self.given else {"batch": batch, "length": None}

    def _require_broadcast(self, field: str, *size: int) -> None:
        shape = self.given[field].shape
        pairs = zip(reversed(shape), reversed(size), strict=False)
        if len(shape) > 2 or any(actual not in (1, wanted) for actual, wanted in pairs):
            raise BadInput(
                f"{self._name(field)} must be (requests = {size[0]}, kv heads = {size[1]}) or "
                f"broadcast to that, not {tuple(shape)}"
            )

    def _expect(self, field: str, **sizes: int | None) -> None:
        """None stands for any size."""
        shape = self.given[field].shape
        fits = len(shape) == len(sizes)
        for size, actual in zip(sizes.values(), shape, strict=False):
            fits = fits and (size is None or size == actual)
        if not fits:
            form = ", ".join(
                label.replace("_", " ") + ("" if size is None else f" = {size}")
                for label, size in sizes.items()
            )
            raise BadInput(f"{self._name(field)} must be ({form}), not {tuple(shape)}")

    def _name(self, field: str) -> str:
        return NAMES[self.options.caller].get(field, field)
