"""The one cache of calls. Host time matters, so all that depends only on a layout is kept."""

from collections.abc import Callable
from typing import Any, TypeVar

from fa4opt.runtime.call import Call, features_of, given_tensors, max_queries, tensors_of
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.features import Features

KEPT_LAYOUTS = 4096

Prepared = TypeVar("Prepared")

_kept: dict[tuple[Any, ...], Any] = {}
_latest: list[tuple[Any, Any]] = [(None, None)]


def once_for_layout(prepare: Callable[..., Prepared], call: Call, *more: Any) -> Prepared:
    """`prepare(call, *more)`, which may depend on the options and on no tensor's values."""
    layout = [
        t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors_of(call)
    ]
    key = prepare, more, call.options, layout
    last_key, last = _latest[0]  # a model's next layer repeats it, and comparing beats hashing
    if key == last_key:
        return last
    _latest[0] = key, (prepared := _once((*key[:-1], *layout), prepare, call, *more))
    return prepared


def checked_features(call: Call) -> Features:
    """A server meets new lengths at every step. Calls that differ only in those share a check."""
    return _once(key, _check, call) if (key := _without_lengths(call)) else _check(call)


def _check(call: Call) -> Features:
    Checker(call).check()
    return features_of(call)


def _once(key: tuple[Any, ...], make: Callable[..., Any], *arguments: Any) -> Any:
    if (made := _kept.get(key)) is None:
        if len(_kept) >= KEPT_LAYOUTS:
            _kept.clear()
        made = _kept[key] = make(*arguments)
    return made


def _without_lengths(call: Call) -> tuple[Any, ...] | None:
    """All that the checks and the features depend on, or None if that includes the lengths."""
    options, shapes = call.options, {}
    for field, tensor in given_tensors(call).items():
        shapes[field] = [tensor.dtype, tensor.device, *tensor.shape]
    operands = [shapes[field] for field in ("q", "k", "v", "out") if field in shapes]
    sized = call.new_k is not None or options.same_key_length is not None
    if sized or options.max_queries <= 0 or min(map(len, operands)) < 2 + 3:
        return None
    rows, keys, values, *of_out = [shape.pop(-3) for shape in operands]
    if values != keys or of_out not in ([], [rows]):
        return None
    if "page_table" in shapes:
        shapes["page_table"].pop()  # its width only bounds the lengths
    page_size = keys if "page_table" in shapes or "cache_rows" in shapes else 0
    longest = max_queries(call)
    mask = longest > 1, longest > options.right + 1
    return options._replace(max_queries=0), page_size, mask, *shapes, *map(tuple, shapes.values())
