"""Programs that say what a mask does in a whole block, from the block's corners alone.

Their places are `h`, `q` and `k` for its first head, query and key, and `h_last`, `q_last` and
`k_last`. An answer may be "unknown", but is never wrong.
"""

from functools import cache, reduce
from typing import NamedTuple

from fa4opt.variants.program import TRUE, Node, both, constant, either, negated, node

from .rewrites import reach

RANGING = frozenset("hqk")
SAFE = 2**62  # below this, no corner of a sum or a product overflows


class Interval(NamedTuple):
    """Every value in the block is from `low` to `high`, if `known` holds. For a bool, which is
    always known, `low` says that all are true, and `high` that any may be."""

    low: Node
    high: Node
    known: Node = TRUE


def _int(op: str, *args: Node) -> Node:
    return node(op, "int", *args)


def _test(op: str, a: Node, b: Node) -> Node:
    return node(op, "bool", a, b)


def _is_point(of: Interval) -> Node:
    if of.low is of.high:
        return of.known
    if of.low.kind == "bool":
        return either(of.low, negated(of.high))
    return both(of.known, _test("eq", of.low, of.high))


def _hull(corners: list[Node], known: Node) -> Interval:
    ends = (reduce(lambda a, b, op=op: _int(op, a, b), corners) for op in ("min", "max"))  # type: ignore[misc]
    return Interval(next(ends), next(ends), known)


def _verdict(known: Node, always: Node, ever: Node) -> Interval:
    return Interval(both(known, always), either(negated(known), ever))


@cache
def interval(of: Node) -> Interval:
    if not of.inputs & RANGING:
        return Interval(of, of)
    if not of.args:
        return Interval(of, _int(f"{of.op}_last"))
    args = [interval(each) for each in of.args]
    known, found = reduce(both, (each.known for each in args)), None
    if of.args[-1].kind == "bool" == of.kind:
        found = _of_logic(of.op, *args)
    elif of.args[-1].kind == "int" and of.kind == "bool":
        found = _of_comparison(of.op, known, *args)
    elif of.args[-1].kind == "int" == of.kind and max(reach(of), reach(of.args[-1])) < SAFE:
        found = _of_integers(of, known, *args)
    if found:
        return found
    # Anything else is known only where its arguments are the same all over the block.
    value = node(of.op, of.kind, *(each.low for each in args), detail=of.detail)
    known = reduce(both, map(_is_point, args))
    return _verdict(known, value, value) if of.kind == "bool" else Interval(value, value, known)


def _of_logic(op: str, a: Interval, b: Interval | None = None) -> Interval | None:
    if op == "not":
        return Interval(negated(a.high), negated(a.low))
    if op in ("and", "or") and b:
        join = both if op == "and" else either
        return Interval(join(a.low, b.low), join(a.high, b.high))
    return None


def _of_comparison(op: str, known: Node, *args: Interval) -> Interval | None:
    if op in ("lt", "le"):
        a, b = args
        return _verdict(known, _test(op, a.high, b.low), _test(op, a.low, b.high))
    if op in ("eq", "ne"):
        a, b = args
        same = both(_test("le", a.high, b.low), _test("le", b.high, a.low))
        meet = both(_test("le", a.low, b.high), _test("le", b.low, a.high))
        return _verdict(known, *((same, meet) if op == "eq" else (negated(meet), negated(same))))
    return None


def _of_integers(of: Node, known: Node, *args: Interval) -> Interval | None:
    op, a, b, zero = of.op, args[0], args[-1], constant(0)
    if op in ("add", "min", "max"):
        return Interval(_int(op, a.low, b.low), _int(op, a.high, b.high), known)
    if op == "sub":
        return Interval(_int(op, a.low, b.high), _int(op, a.high, b.low), known)
    if op == "neg":
        return Interval(_int(op, a.high), _int(op, a.low), known)
    if op == "abs":
        low = _int("max", zero, _int("max", a.low, _int("neg", a.high)))
        return Interval(low, _int("max", a.high, _int("neg", a.low)), known)
    if op == "mul":
        return _hull([_int(op, x, y) for x in a[:2] for y in b[:2]], known)
    if op in ("shr", "floordiv"):
        return _hull([_int(op, x, b.low) for x in a[:2]], both(known, _is_point(b)))
    if op in ("mod", "low"):
        # Within one period the remainder rises with its argument. Else it may be any.
        period = b.low if op == "mod" else _int("add", b.low, constant(1))
        low, high = (_int(op, x, b.low) for x in a[:2])
        rises = _test("eq", _int("sub", high, low), _int("sub", a.high, a.low))
        ends = _int("where", rises, low, zero), _int("where", rises, high, period)
        return Interval(*ends, both(both(known, _is_point(b)), _test("lt", zero, period)))
    if op == "where":
        yes, no = args[1:]
        hull = _hull([*yes[:2], *no[:2]], known)
        ends = (
            _int("where", a.low, y, _int("where", a.high, either_one, n))
            for y, n, either_one in zip(yes[:2], no[:2], hull[:2], strict=True)
        )  # type: ignore[assignment]
        return Interval(*ends, known)
    return None
