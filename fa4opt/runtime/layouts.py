"""The one cache of calls. Host time matters, so all that depends only on a layout is kept."""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from types import NoneType
from typing import Any, TypeVar

import torch

from fa4opt.runtime.call import Call, features_of, given_tensors, is_paged, max_queries
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.features import Features

KEPT_LAYOUTS = 4096

Prepared = TypeVar("Prepared")

_kept: dict[tuple[Any, ...], Any] = {}
_latest: dict[Any, tuple[Any, ...]] = {}  # for each function that prepares
# TorchDynamo's guard compares a tensor's shape, strides, type and device with an earlier one's.
_Guard: Any = torch._C._dynamo.guards.TensorGuards
_guard_for = partial(_Guard, dynamic_dims_sizes=None, dynamic_dims_strides=None)
_fits = _Guard.check


def once_for_layout(prepare: Callable[..., Prepared], call: Call, *more: Any) -> Prepared:
    """`prepare(call, *more)`, which may depend on the options and on no tensor's values."""
    settings = more, call.options, *map(type, call)
    if last := _latest.get(prepare):  # a model's next layer repeats it
        same, tensors_in, guards, prepared = last
        if settings == same and all(map(_fits, guards, tensors_in(call))):
            return prepared
    tensors_in = _picker(settings[2:])
    tensors = tensors_in(call)
    layout = [(each.shape, each.stride(), each.dtype, each.device) for each in tensors]
    prepared = _once((prepare, settings, *layout), prepare, call, *more)
    _latest[prepare] = settings, tensors_in, list(map(_guard_for, tensors)), prepared
    return prepared


@cache
def _picker(kinds: tuple[type, ...]) -> Callable[[Call], tuple[Any, ...]]:
    """Takes the tensors that are given, from a call whose fields have these types."""
    given = given_tensors(Call(*(None if kind is NoneType else kind for kind in kinds)))  # type: ignore[arg-type]
    return itemgetter(*map(Call._fields.index, given))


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
    page_size = keys if is_paged(call) else 0
    longest = max_queries(call)
    mask = longest > 1, longest > options.right + 1
    return options._replace(max_queries=0), page_size, mask, *shapes, *map(tuple, shapes.values())
