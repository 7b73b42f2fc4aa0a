"""Programs that follow from a user's: cheaper forms, and how large its integers get."""

import math
from functools import cache

from fa4opt.variants.program import LONGEST, SCORE, Node, both, constant, either, node

from ..lib.hardware import LOG2_E

HUGE = 2**63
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
        return _float("mul", args[0], _float("div", constant(1.0), args[1]))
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
