"""The one cache of calls. Host time matters, so all that depends only on a layout is kept."""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import torch

from fa4opt.runtime.call import TENSOR_FIELDS, Call, Options, features_of, is_paged, max_queries
from fa4opt.runtime.checks import Checker
from fa4opt.workloads.features import Features

KEPT_LAYOUTS = 4096

Prepared = TypeVar("Prepared")

_kept: dict[tuple[Any, ...], Any] = {}
_latest: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # for each function and set of options
# TorchDynamo's guard compares a tensor's shape, strides, type, device and need of gradients with an
# earlier one's. A guard of several tensors would also insist that they are not the same tensor.
_Guard: Any = torch._C._dynamo.guards.TensorGuards
_guard_for = partial(_Guard, dynamic_dims_sizes=None, dynamic_dims_strides=None)
_all_none = frozenset([None]).issuperset  # `tensor == None` would take longer than a launch
_BOUND = Options._fields.index("max_queries")


class _Given(NamedTuple):
    """Which tensors a call has. The functions take a call's."""

    fields: tuple[str, ...]
    places: tuple[int, ...]
    tensors: Callable[[Call], tuple[Any, ...]]
    absent: Callable[[Call], tuple[Any, ...]]


def once_for_layout(prepare: Callable[..., Prepared], call: Call, *more: Any) -> Prepared:
    """`prepare(call, *more)`, which may depend on the options and on no tensor's values."""
    settings = prepare, call[0], more
    if last := _latest.get(settings):  # a model's next layer repeats it
        guards, absent_in, prepared = last
        for place, fits in guards:
            if not fits(call[place]):
                break
        else:
            if _all_none(absent_in(call)):
                return prepared
    kinds = tuple(map(type, call))
    _, places, tensors_in, absent_in = _given(kinds)
    layout = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors_in(call)]
    prepared = _once((settings, kinds, *layout), prepare, call, *more)
    guards = [(place, _guard_for(call[place]).check) for place in places]
    _latest[settings] = guards, absent_in, prepared
    return prepared


@cache
def _given(kinds: tuple[type, ...]) -> _Given:
    """Of a call whose fields have these types."""
    everywhere = [*map(Call._fields.index, TENSOR_FIELDS)]
    absent = [place for place in everywhere[3:] if kinds[place] is NoneType]  # q, k and v stay
    places = tuple(place for place in everywhere if place not in absent)
    fields = tuple(Call._fields[place] for place in places)
    return _Given(fields, places, itemgetter(*places), itemgetter(*absent))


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
            _latest.clear()
        made = _kept[key] = make(*arguments)
    return made


def _without_lengths(call: Call) -> tuple[Any, ...] | None:
    """All that the checks and the features depend on, or None if that includes the lengths."""
    options, (fields, _, tensors_in, _) = call.options, _given(tuple(map(type, call)))
    shapes = [[each.dtype, each.device, *each.shape] for each in tensors_in(call)]
    operands = shapes[:3] if call.out is None else [*shapes[:3], shapes[fields.index("out")]]
    sized = call.new_k is not None or options.same_key_length is not None
    if sized or options.max_queries <= 0 or min(map(len, operands)) < 2 + 3:
        return None
    rows, keys, values, *of_out = [shape.pop(-3) for shape in operands]
    if values != keys or (of_out and of_out != [rows]):
        return None
    if call.page_table is not None:
        shapes[fields.index("page_table")].pop()  # its width only bounds the lengths
    page_size = keys if is_paged(call) else 0
    longest = max_queries(call)
    mask = longest > 1, longest > options.right + 1
    return options[:_BOUND], options[_BOUND + 1 :], page_size, mask, fields, *map(tuple, shapes)
