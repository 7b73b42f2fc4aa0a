"""Programs that follow from a user's: cheaper forms, the slope, and how large its integers get."""

import math
from functools import cache

from fa4opt.variants.program import LONGEST, SCORE, Node, both, constant, either, node

from ..lib.hardware import LOG2_E

HUGE = 2**63
ZERO, ONE = constant(0.0), constant(1.0)
# A kernel has Q times K, and the softmax scale with and without a factor of log2(e).
PRODUCT, SCALE, SCALE_LOG2 = (node(name, "float") for name in ("product", "scale", "scale_log2"))
_TYPE_REACH = {"uint8": 2**8, "int8": 2**7, "int16": 2**15, "int32": 2**31 - 1, "int64": HUGE}


def _float(op: str, *args: Node) -> Node:
    return node(op, "float", *args)


@cache
def reach(of: Node) -> int:
    """No value of this integer is larger in size, but for the most negative one of its type."""
    if of.op in ("read", "wrap"):
        own = _TYPE_REACH[of.detail[1] if of.op == "read" else of.detail]
        return min(own, reach(of.args[0])) if of.detail == "int32" else own
    if of.op == "window":
        return 2 * LONGEST
    if not of.args:
        return abs(of.detail) if of.op == "constant" else HUGE if of.op == "wide" else LONGEST
    if of.op == "cast":
        return 1 if of.args[0].kind == "bool" else HUGE
    sizes = [reach(each) for each in of.args if each.kind == "int"]
    if of.op in ("and", "or", "xor", "not"):
        return min(HUGE, 1 << max(sizes).bit_length())
    rules = {"add": sum(sizes), "sub": sum(sizes), "mul": math.prod(sizes), "shl": HUGE}
    rules |= dict.fromkeys(("neg", "abs", "floordiv"), sizes[0] + 1)
    rules |= {"shr": sizes[0], "mod": sizes[-1], "low": sizes[-1]}
    return min(HUGE, rules.get(of.op, max(sizes)))


@cache
def simplified(of: Node) -> Node:
    """A test of a distance becomes two tests, in each of which the row's part can be hoisted."""
    if of is SCORE:
        return _float("mul", PRODUCT, SCALE)
    if of.op == "sloped":
        return simplified(of.args[0])
    args = [simplified(each) for each in of.args]
    if of.op == "wrap" and of.detail == "int32" and reach(args[0]) < 2**31:
        return args[0]
    if of.op == "div" and not of.args[1].inputs & {"score", "q", "k"}:
        return _float("mul", args[0], _float("div", ONE, args[1]))
    if of.op in ("lt", "le") and args[0].kind == "int" and max(map(reach, args)) < 2**29:
        for side, join in enumerate((both, either)):
            if args[side].op == "abs":
                signed = args[side].args[0], node("neg", "int", args[side].args[0])
                pairs = ((args[0], each) if side else (each, args[1]) for each in signed)
                return join(*(node(of.op, "bool", *pair) for pair in pairs))
    return node(of.op, of.kind, *args, detail=of.detail)


@cache
def in_log2(score: Node) -> Node:
    """The simplified score times log2(e), with that factor where it costs the least."""
    if score is SCORE:
        return _float("mul", PRODUCT, SCALE_LOG2)
    if score.op == "sloped":
        return in_log2(score.args[0])
    if score.op in ("add", "sub", "neg"):
        return _float(score.op, *map(in_log2, score.args))
    if score.op == "where":
        return _float("where", simplified(score.args[0]), *map(in_log2, score.args[1:]))
    if score.op == "mul":
        steady, other = sorted(score.args, key=lambda n: len(n.inputs & {"score", "q", "k"}))
        return _float("mul", in_log2(steady), simplified(other))
    return _float("mul", simplified(score), constant(LOG2_E))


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
        "log2": _float("div", constant(LOG2_E), x),
        "tanh": _float("sub", ONE, _times(y, y)),
        "sigmoid": _times(y, _float("sub", ONE, y)),
        "sqrt": _float("div", constant(0.5), y),
        "rsqrt": _times(constant(-0.5), _times(y, _times(y, y))),
        "sin": _float("cos", x),
        "cos": _minus(_float("sin", x)),
    }[y.op]
