"""Turns a `score_mod` and a `mask_mod` into a program and the values that it reads.

The functions are run at every call, which takes some microseconds an operation. So whatever they
capture, by whatever means, the call gets today's value.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput
from fa4opt.variants.operations import as_kind
from fa4opt.variants.program import (
    PLACES,
    SCORE,
    TRUE,
    Captured,
    Node,
    Origin,
    Program,
    constant,
    node,
)
from fa4opt.variants.store import name_of
from fa4opt.variants.values import Trace, Value

Function = Callable[..., Any]
Traced = tuple[str, str, tuple[torch.Tensor, ...]]  # a program's name, numbers in JSON, and tensors
_PLACES = {name: node(name, "int") for name in PLACES}
_program = cache(Program)
_autograd_nodes = torch.autograd._get_sequence_nr  # how many this thread has made


class Blocks(NamedTuple):
    """A block mask. `kinds` is int8, by request, head, block of queries and block of keys. Either
    of its first two axes may have length 1."""

    kinds: torch.Tensor
    size: tuple[int, int]

    @staticmethod
    def stand_in(heads: int, size: tuple[int, int]) -> "Blocks":
        """It gives the same program as any other of this size and with as many heads."""
        return Blocks(torch.empty(1, heads, 1, 1, dtype=torch.int8, device="meta"), size)


class TracedMask:
    """A `mask_mod` of one tensor, whose program is known. So a call need not trace it."""

    def __init__(
        self, make: Function, name: str, numbers: str, tensor: torch.Tensor, dtype: Any = None
    ) -> None:
        """`dtype` is the one that the program reads, if the tensor may have another."""
        self.make, self.name, self.numbers = make, name, numbers
        self._given, self._dtype = tensor, dtype or tensor.dtype

    @property
    def tensor(self) -> torch.Tensor:
        """Each call converts it anew, and so gets today's values."""
        return self._given if self._given.dtype == self._dtype else self._given.to(self._dtype)

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.make(self.tensor)(b, h, q_idx, kv_idx)


def trace_ahead(make: Function, dtype: torch.dtype, axes: int) -> tuple[str, str]:
    """The name and numbers of the mask that `make` returns for any such tensor."""
    tensor = torch.empty([2] * axes, dtype=dtype, device="meta")
    name, captured = trace(None, make(tensor), tensor.device)
    return name, json.dumps(captured.numbers)


def lengths(index: Any) -> tuple[Any, Any]:
    """The queries and keys of the request that an index is in."""
    if isinstance(index, Value):
        return Value(index.trace, _PLACES["queries"]), Value(index.trace, _PLACES["keys"])
    if not hasattr(index, "request_lengths"):  # the gate's indices have them
        raise BadInput("`position` takes the q_idx that fa4opt gives to a function")
    return index.request_lengths


def position(q_idx: Any) -> Any:
    """The index of a query's own key, where a request's last query goes with its last key."""
    queries, keys = lengths(q_idx)
    return q_idx + (keys - queries)


def trace(
    score_mod: Function | None,
    mask_mod: Function | None,
    device: torch.device,
    blocks: Blocks | None = None,
    origins: dict[Node, Origin] | None = None,
) -> tuple[str, Captured]:
    """The variant's name, which is empty if it changes nothing."""
    tracer, score, mask = Trace(device, origins), SCORE, TRUE
    place = [Value(tracer, _PLACES[name]) for name in "bhqk"]
    if mask_mod is not None:
        mask = _result(tracer, "mask_mod", mask_mod, *place)
        if mask.kind != "bool":
            raise BadInput(f"mask_mod must return a bool, not {mask.kind} values")
    if score_mod is not None:
        before = _autograd_nodes()
        score = _result(tracer, "score_mod", score_mod, Value(tracer, SCORE), *place)
        # One that returns its input as it is does no operation that could be refused.
        if _autograd_nodes() != before and torch.is_grad_enabled():
            raise BadInput(
                "fa4opt cannot compile an autograd.Function in score_mod, nor any other "
                "operation there that records gradients of its own"
            )
    if blocks is not None:
        program = _program(as_kind(score, "float"), mask, _block(tracer, blocks), blocks.size)
    elif score is SCORE and mask is TRUE:
        return "", Captured()
    else:
        program = _program(as_kind(score, "float"), mask)
    return name_of(program), Captured(tuple(tracer.numbers), tuple(tracer.tensors))


def _result(tracer: Trace, name: str, function: Function, *arguments: Value) -> Node:
    if not callable(function):
        raise BadInput(f"{name} must be a function, not {type(function).__name__}")
    if (result := function(*arguments)) is None:
        raise BadInput(f"{name} returned nothing")
    return tracer.value(result).node


def _block(tracer: Trace, blocks: Blocks) -> Node:
    """An index past an axis reads its last element, so one request's blocks serve them all."""
    indices = [_PLACES["b"], _PLACES["h"] if blocks.kinds.shape[1] > 1 else constant(0)]
    for name, size in zip("qk", blocks.size, strict=True):
        op, by = ("floordiv", size) if size & (size - 1) else ("shr", size.bit_length() - 1)
        indices.append(node(op, "int", _PLACES[name], constant(by)))
    return tracer.read(blocks.kinds, [Value(tracer, each) for each in indices]).node
