"""The program of a variant: a graph of operations on one score and its place.

It holds no value of a captured number or tensor, so one binary serves them all. Integers have 64
bits, and `floordiv` and `mod` round down, as in Python.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

Kind = Literal["bool", "int", "float"]

# A request's number, a query head, the indices within the request, and its two lengths.
PLACES = ("b", "h", "q", "k", "queries", "keys")
LONGEST = 2**26  # no index or length is larger, and a number past this is "wide"
EMPTY, PARTIAL, FULL = range(3)  # the kinds of block
NODES_FILE = "<variant>"  # in a binary's line table, where a line's number is a node's

Origin = tuple[str, int, str]  # a file, the number of a line in it, and that line's text


@dataclass(frozen=True, eq=False)
class Node:
    """Made only by `node`, so equal nodes are one object.

    `detail` is a constant's value, the index of a number, or the index and type of a tensor.
    `sloped` is its first argument, with the second as its derivative by the score.
    """

    op: str
    kind: Kind
    args: tuple["Node", ...]
    detail: Any
    inputs: frozenset[str] = field(repr=False)  # the operations of the leaves and reads below it


@lru_cache(maxsize=None, typed=True)
def _node(op: str, kind: Kind, args: tuple[Node, ...], detail: Any) -> Node:
    own = [op] if op == "read" or not args else []
    return Node(op, kind, args, detail, frozenset(own).union(*(each.inputs for each in args)))


def node(op: str, kind: Kind, *args: Node, detail: Any = None) -> Node:
    return _node(op, kind, args, detail)


def constant(value: bool | int | float) -> Node:
    kinds: dict[type, Kind] = {bool: "bool", int: "int", float: "float"}
    return node("constant", kinds[type(value)], detail=value)


SCORE, TRUE, FALSE = node("score", "float"), constant(True), constant(False)


def both(a: Node, b: Node) -> Node:
    if FALSE in (a, b):
        return FALSE
    return a if b in (TRUE, a) else b if a is TRUE else node("and", "bool", a, b)


def either(a: Node, b: Node) -> Node:
    if TRUE in (a, b):
        return TRUE
    return a if b in (FALSE, a) else b if a is FALSE else node("or", "bool", a, b)


def negated(a: Node) -> Node:
    return constant(not a.detail) if a.op == "constant" else node("not", "bool", a)


def walk(*roots: Node) -> Iterator[Node]:
    """Each node once, after its arguments."""
    seen: set[Node] = set()

    def below(top: Node) -> Iterator[Node]:
        if top not in seen:
            seen.add(top)
            for each in top.args:
                yield from below(each)
            yield top

    for root in roots:
        yield from below(root)


class Captured(NamedTuple):
    """The values that a program reads, in one call."""

    numbers: tuple[int | float, ...] = ()
    tensors: tuple[Any, ...] = ()
    # `b` is (a request's number - `skipped`) >> `halvings`, where spare requests were put in.
    skipped: int = 0
    halvings: int = 0


@dataclass(frozen=True)
class Program:
    score: Node = SCORE
    mask: Node = TRUE
    # With a block mask: the kind of a score's block. `mask` then applies only in partial blocks.
    block: Node | None = None
    block_size: tuple[int, int] = (0, 0)  # queries and keys

    @cached_property
    def visible(self) -> Node:
        if self.block is None:
            return self.mask
        return either(self.block_is(FULL), both(self.block_is(PARTIAL), self.mask))

    def also_masked(self, mask: Node) -> "Program":
        return Program(self.score, both(self.visible, mask))

    def with_score(self, score: Node) -> "Program":
        return replace(self, score=score)

    def block_is(self, kind: int) -> Node:
        assert self.block is not None
        return node("eq", "bool", self.block, constant(kind))

    @property
    def _roots(self) -> list[Node]:
        return [each for each in (self.score, self.mask, self.block) if each]

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(*self._roots))

    @cached_property
    def text(self) -> str:
        order, roots = {each: index for index, each in enumerate(self.nodes)}, self._roots
        nodes = [(n.op, n.kind, [order[each] for each in n.args], n.detail) for n in order]
        stored = {"nodes": nodes, "roots": [order[n] for n in roots], "blocks": self.block_size}
        return json.dumps(stored, separators=(",", ":"))

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:12]


@cache
def read_program(text: str) -> Program:
    stored, nodes = json.loads(text), list[Node]()
    for op, kind, args, detail in stored["nodes"]:
        detail = tuple(detail) if isinstance(detail, list) else detail
        nodes.append(node(op, kind, *(nodes[index] for index in args), detail=detail))
    score, mask, *block = (nodes[index] for index in stored["roots"])
    return Program(score, mask, block[0] if block else None, tuple(stored["blocks"]))
