"""The variants that arguments stand for. Each is added to whatever program the call has so far."""

from functools import cache
from typing import NamedTuple

from fa4opt.variants.program import LONGEST, Node, Program, both, node
from fa4opt.variants.store import name_of, program_named

_B, _H, _Q, _K, _QUERIES, _KEYS = (node(n, "int") for n in ("b", "h", "q", "k", "queries", "keys"))
_OWN = node("add", "int", _Q, node("sub", "int", _KEYS, _QUERIES))  # the query's own key
_AHEAD = node("sub", "int", _K, _OWN)


class Variant(NamedTuple):
    name: str = ""  # of its program; empty if it changes nothing
    numbers: tuple[int | float, ...] = ()

    def within_window(self, left: int, right: int) -> "Variant":
        """A query sees `left` keys before its own, and `right` after it."""
        name = _within_window(self.name, len(self.numbers))
        return Variant(name, (*self.numbers, -min(left, LONGEST), min(right, LONGEST)))

    def within_chunks(self, size: int) -> "Variant":
        """The keys are cut into chunks, and a query sees only that of its own key."""
        name = _within_chunks(self.name, len(self.numbers))
        return Variant(name, (*self.numbers, min(size, LONGEST)))

    def with_cap(self, cap: float) -> "Variant":
        """A soft cap, for a call whose scores change again after it."""
        return Variant(_with_cap(self.name, len(self.numbers)), (*self.numbers, 1 / cap, cap))

    def with_alibi(self, tensor: int, by_request: bool, causal: bool) -> "Variant":
        """A score loses its key's distance times a slope, which is in that float32 tensor."""
        return Variant(_with_alibi(self.name, tensor, by_request, causal), self.numbers)


def _program(name: str) -> Program:
    return program_named(name) if name else Program()


def _between(name: str, low: Node, value: Node, op: str, high: Node) -> str:
    program = _program(name)
    mask = both(node("le", "bool", low, value), node(op, "bool", value, high))
    return name_of(program.also_masked(mask))


@cache
def _within_window(name: str, first: int) -> str:
    least, most = (node("number", "int", detail=first + side) for side in range(2))
    return _between(name, least, _AHEAD, "le", most)


@cache
def _within_chunks(name: str, number: int) -> str:
    size = node("number", "int", detail=number)
    start = node("sub", "int", _OWN, node("mod", "int", _OWN, size))
    return _between(name, start, _K, "lt", node("add", "int", start, size))


@cache
def _with_cap(name: str, first: int) -> str:
    program = _program(name)
    inverse, cap = (node("number", "float", detail=first + each) for each in range(2))
    bent = node("tanh", "float", node("mul", "float", program.score, inverse))
    return name_of(program.with_score(node("mul", "float", bent, cap)))


@cache
def _with_alibi(name: str, tensor: int, by_request: bool, causal: bool) -> str:
    program, place = _program(name), (_B, _H) if by_request else (_H,)
    slope = node("read", "float", *place, detail=(tensor, "float32"))
    ahead = node("cast", "float", _AHEAD)
    bias = node("mul", "float", slope, ahead if causal else node("abs", "float", ahead))
    return name_of(
        program.with_score(node("add" if causal else "sub", "float", program.score, bias))
    )
