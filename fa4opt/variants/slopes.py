"""The derivative of a score function, as a program."""

import math
from functools import cache

from fa4opt.variants.program import SCORE, Node, constant, node

ZERO, ONE = constant(0.0), constant(1.0)


def _float(op: str, *args: Node) -> Node:
    return node(op, "float", *args)


def _times(a: Node, b: Node) -> Node:
    return ZERO if ZERO in (a, b) else a if b is ONE else b if a is ONE else _float("mul", a, b)


def _plus(a: Node, b: Node) -> Node:
    return a if b is ZERO else b if a is ZERO else _float("add", a, b)


def _minus(a: Node) -> Node:
    return a if a is ZERO else _float("neg", a)


def _choice(condition: Node, yes: Node, no: Node) -> Node:
    return yes if yes is no else _float("where", condition, yes, no)


@cache
def slope(of: Node) -> Node:
    """The derivative with respect to the score. Where it has none, this is PyTorch's choice."""
    if of.op == "sloped":
        return of.args[1]
    if of.kind != "float" or "score" not in of.inputs or of.op in ("floor", "detach", "cast"):
        return ZERO
    if of is SCORE:
        return ONE
    if of.op == "read":
        return ZERO
    if of.op == "where":
        return _choice(of.args[0], slope(of.args[1]), slope(of.args[2]))
    if len(of.args) == 1:
        return _times(_outer_slope(of, of.args[0]), slope(of.args[0]))
    (a, b), (da, db) = of.args, map(slope, of.args)
    if of.op in ("add", "sub"):
        return _plus(da, db if of.op == "add" else _minus(db))
    if of.op == "mul":
        return _plus(_times(da, b), _times(a, db))
    if of.op == "div":
        return _float("div", _plus(da, _minus(_times(of, db))), b)
    first = node("lt", "bool", *((a, b) if of.op == "min" else (b, a)))
    tied = _times(constant(0.5), _plus(da, db))
    return _choice(node("eq", "bool", a, b), tied, _choice(first, da, db))


def _outer_slope(y: Node, x: Node) -> Node:
    sign = _choice(node("lt", "bool", x, ZERO), constant(-1.0), ONE)
    return {
        "round": ONE,
        "neg": constant(-1.0),
        "abs": _choice(node("eq", "bool", x, ZERO), ZERO, sign),
        "exp2": _times(y, constant(math.log(2))),
        "log2": _float("div", constant(1 / math.log(2)), x),
        "tanh": _float("sub", ONE, _times(y, y)),
        "sigmoid": _times(y, _float("sub", ONE, y)),
        "sqrt": _float("div", constant(0.5), y),
        "rsqrt": _times(constant(-0.5), _times(y, _times(y, y))),
        "sin": _float("cos", x),
        "cos": _minus(_float("sin", x)),
    }[y.op]
