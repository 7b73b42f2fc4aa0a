"""PyTorch's operations, in terms of a program's. Each takes the trace, then its own arguments."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

import torch

from fa4opt.variants.program import Kind, Node, both, constant, either, negated, node
from fa4opt.variants.values import OPERATIONS, READABLE, Rows, Trace, Value, kind_of, refuse

KINDS: tuple[Kind, ...] = ("bool", "int", "float")  # in the order of promotion
LARGEST_POWER = 8  # a whole exponent up to this is compiled in, as products
_OVERFLOWING = ("add", "sub", "mul", "neg", "abs", "shl", "not")


def named(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(operation: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update(dict.fromkeys(names.split(), operation))
        return operation

    return register


def as_kind(given: Node, kind: Kind) -> Node:
    if given.kind == kind:
        return given
    if kind == "bool":
        return node("ne", "bool", given, as_kind(constant(0), given.kind))
    if given.op == "constant":
        return constant(float(given.detail) if kind == "float" else int(given.detail))
    return node("cast", kind, given)


def _promoted(trace: Trace, given: Any, least: Kind = "bool") -> tuple[list[Node], Any]:
    """The operands in one kind, and their type if that kind is the integers."""
    values = [trace.value(each) for each in given]
    kind = max(least, *(each.node.kind for each in values), key=KINDS.index)
    strong = [each.dtype for each in values if each.node.kind == "int" and not each.weak]
    dtype = reduce(torch.promote_types, strong) if strong and kind == "int" else None
    return [as_kind(each.node, kind) for each in values], dtype


def _wrapped(trace: Trace, made: Node, dtype: Any) -> Value:
    if dtype not in (None, torch.int64):
        made = node("wrap", "int", made, detail=READABLE[dtype])
    return Value(trace, made, dtype)


def _plain(op: str, least: Kind, count: int, trace: Trace, *given: Any) -> Value:
    if len(given) != count:
        raise TypeError(op)
    nodes, dtype = _promoted(trace, given, least)
    made = node(op, nodes[0].kind, *nodes)
    return _wrapped(trace, made, dtype) if op in _OVERFLOWING else Value(trace, made, dtype)


def _bitwise(op: str, trace: Trace, *given: Any) -> Value:
    nodes, dtype = _promoted(trace, given)
    if nodes[0].kind == "float":
        refuse(f"a bitwise `{op}` of floats")
    if nodes[0].kind == "bool":
        return _logical(op, trace, *(Value(trace, each) for each in nodes))
    made = node(op, "int", *nodes)
    return _wrapped(trace, made, dtype) if op in _OVERFLOWING else Value(trace, made, dtype)


def _logical(op: str, trace: Trace, *given: Any) -> Value:
    make: Any = {"and": both, "or": either, "not": negated}.get(op, partial(node, op, "bool"))
    return Value(trace, make(*(as_kind(trace.value(each).node, "bool") for each in given)))


def _compare(op: str, swapped: bool, trace: Trace, a: Any, b: Any) -> Value:
    nodes, _ = _promoted(trace, (a, b), "int")
    return Value(trace, node(op, "bool", *(nodes[::-1] if swapped else nodes)))


def _fixed(trace: Trace, number: float) -> Value:
    return Value(trace, constant(number), weak=True)


for _op in ("exp2", "log2", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos"):
    named(f"{_op} special_{_op}")(partial(_plain, _op, "float", 1))
named("neg negative")(partial(_plain, "neg", "int", 1))
named("abs absolute")(partial(_plain, "abs", "int", 1))
named("lshift bitwise_left_shift")(partial(_plain, "shl", "int", 2))
named("rshift bitwise_right_shift")(partial(_plain, "shr", "int", 2))
for _op, _other in (("and", "and"), ("or", "or"), ("xor", "xor"), ("not", "invert")):
    named(f"{_other} r{_other} bitwise_{_op}")(partial(_bitwise, _op))
    named(f"logical_{_op}")(partial(_logical, _op))
named("lt less")(partial(_compare, "lt", False))
named("le less_equal")(partial(_compare, "le", False))
named("gt greater")(partial(_compare, "lt", True))
named("ge greater_equal")(partial(_compare, "le", True))
named("eq")(partial(_compare, "eq", False))
named("ne not_equal")(partial(_compare, "ne", False))


def _arithmetic(op: str, on_bools: str, trace: Trace, a: Any, b: Any, *, alpha: Any = None) -> Any:
    a, b = trace.value(a), trace.value(b) if alpha is None else trace.value(b) * alpha
    if a.node.kind == b.node.kind == "bool":
        return _logical(on_bools, trace, a, b) if on_bools else refuse(f"`{op}` of two bools")
    return _plain(op, "int", 2, trace, a, b)


named("add")(partial(_arithmetic, "add", "or"))
named("sub subtract")(partial(_arithmetic, "sub", ""))
named("mul multiply")(partial(_arithmetic, "mul", "and"))
named("minimum min")(partial(_arithmetic, "min", "and"))
named("maximum max")(partial(_arithmetic, "max", "or"))


def _shift_for(divisor: Any) -> int | None:
    """A division by a power of two is a shift, whose count is still not compiled in."""
    is_power = type(divisor) is int and divisor > 0 and not divisor & (divisor - 1)
    return divisor.bit_length() - 1 if is_power else None


@named("floordiv floor_divide")
def _floor_divide(trace: Trace, a: Any, b: Any) -> Value:
    a = trace.value(a)
    if a.node.kind == "int" and (shift := _shift_for(b)) is not None:
        return _plain("shr", "int", 2, trace, a, shift)
    if type(b) is int and not b:
        refuse("a division by 0")
    b = trace.value(b)
    if "float" in (a.node.kind, b.node.kind):
        return (a / b).floor()
    return _plain("floordiv", "int", 2, trace, a, b)


@named("mod remainder")
def _remainder(trace: Trace, a: Any, b: Any) -> Value:
    a = trace.value(a)
    if a.node.kind == "int" and _shift_for(b) is not None:
        return _plain("low", "int", 2, trace, a, b - 1)  # the bits that a mask of ones keeps
    if type(b) is int and not b:
        refuse("a division by 0")
    b = trace.value(b)
    if "float" in (a.node.kind, b.node.kind):
        return a - a // b * b
    return _plain("mod", "int", 2, trace, a, b)


@named("truediv true_divide div divide")
def _divide(trace: Trace, a: Any, b: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _plain("div", "float", 2, trace, a, b)
    if rounding_mode == "floor":
        return _floor_divide(trace, a, b)
    a, b = trace.value(a), trace.value(b)
    size = abs(a) // abs(b)
    return _where(trace, (a < 0) ^ (b < 0), -size, size)


@named("fmod")
def _fmod(trace: Trace, a: Any, b: Any) -> Value:
    return a - _divide(trace, a, b, rounding_mode="trunc") * b


@named("pow")
def _power(trace: Trace, base: Any, exponent: Any) -> Value:
    base = trace.value(base)
    if isinstance(exponent, float):
        base = base.float()
    if isinstance(exponent, (int, float)) and exponent in range(1, LARGEST_POWER + 1):
        return reduce(mul, [base] * int(exponent))
    exponent = trace.value(exponent)
    if "float" not in (base.node.kind, exponent.node.kind):
        refuse("this power of an integer. Make one of the two a float")
    base, exponent = base.float(), exponent.float()
    size = (abs(base).log2() * exponent).exp2()
    of_negative = _where(trace, exponent % 2 == 1, -size, size)
    of_negative = _where(trace, exponent == exponent.floor(), of_negative, math.nan)
    return _where(trace, exponent == 0, 1.0, _where(trace, base < 0, of_negative, size))


@named("where")
def _where(trace: Trace, condition: Any, input: Any, other: Any) -> Value:
    chosen = as_kind(trace.value(condition).node, "bool")
    (yes, no), dtype = _promoted(trace, (input, other))
    if yes.kind == "bool":
        return Value(trace, either(both(chosen, yes), both(negated(chosen), no)))
    return Value(trace, node("where", yes.kind, chosen, yes, no), dtype)


@named("clamp clip clamp_min")
def _clamp(trace: Trace, input: Any, min: Any = None, max: Any = None) -> Value:
    """At a bound, the gradient goes to `input`."""
    made = trace.value(input)
    for bound, op, beyond in ((min, "max", "lt"), (max, "min", "gt")):
        if bound is not None:
            bound = trace.value(bound)
            if "score" in made.node.inputs:
                made = _where(trace, OPERATIONS[beyond](trace, made, bound), bound, made)
            else:
                made = OPERATIONS[op](trace, made, bound)
    return made


@named("floor")
def _floor(trace: Trace, input: Value) -> Value:
    return _plain("floor", "float", 1, trace, input) if input.node.kind == "float" else input


@named("to type")
def _to(trace: Trace, input: Value, *given: Any, dtype: Any = None, device: Any = None) -> Value:
    for each in given:
        dtype = each if isinstance(each, torch.dtype) else getattr(each, "dtype", dtype)
    if dtype is None:
        return input
    made = as_kind(input.node, kind := kind_of(dtype))
    if dtype in (torch.float16, torch.bfloat16):
        made = node("round", "float", made, detail=READABLE[dtype])
    return _wrapped(trace, made, dtype if kind == "int" else None)


def _filled(trace: Trace, like: Value, number: Any, dtype: Any = None, device: Any = None) -> Value:
    return _to(trace, trace.value(number), dtype=dtype or like.dtype)


def _new(number: int, trace: Trace, like: Value, size: Any = (), **how: Any) -> Value:
    if tuple(size):
        refuse("a new tensor that has axes")
    if (how.get("dtype") or like.dtype) is torch.bool:
        return Value(trace, constant(bool(number)))
    return _filled(trace, like, _fixed(trace, number), **how)


def _index(trace: Trace, tensor: Any, index: Any) -> Any:
    return Rows(trace, tensor, [])[index]


def _log_add_exp(a: Any, b: Any) -> Any:
    return a.maximum(b) + (-abs(a - b)).exp().log1p()


_COMPOSED: dict[str, Callable[..., Any]] = {
    "getitem index": _index,
    "pos positive clone contiguous": lambda t, x: x,
    "detach": lambda t, x: Value(t, node("detach", x.node.kind, x.node), x.dtype),
    "exp": lambda t, x: (x * _fixed(t, math.log2(math.e))).exp2(),
    "log": lambda t, x: x.log2() * _fixed(t, math.log(2)),
    "log10": lambda t, x: x.log2() * _fixed(t, math.log10(2)),
    "log1p": lambda t, x: (x + _fixed(t, 1.0)).log(),
    "expm1": lambda t, x: x.exp() - _fixed(t, 1.0),
    "tan": lambda t, x: x.sin() / x.cos(),
    "sinh": lambda t, x: (x.exp() - (-x).exp()) * _fixed(t, 0.5),
    "cosh": lambda t, x: (x.exp() + (-x).exp()) * _fixed(t, 0.5),
    "logaddexp": lambda t, x, y: _log_add_exp(t.value(x), t.value(y)),
    "softplus": lambda t, x: _log_add_exp(x, _fixed(t, 0.0)),
    "log_sigmoid": lambda t, x: -_log_add_exp(-x, _fixed(t, 0.0)),
    "square": lambda t, x: x * x,
    "reciprocal": lambda t, x: _fixed(t, 1.0) / x,
    "relu": lambda t, x, inplace=False: _where(t, x <= _fixed(t, 0), _fixed(t, 0), x),
    "silu": lambda t, x, inplace=False: x * x.sigmoid(),
    "sign": lambda t, x: _to(t, (x > 0).long() - (x < 0).long(), x.dtype),
    "ceil": lambda t, x: -(-x).floor(),
    "trunc": lambda t, x: _where(t, x < 0, x.ceil(), x.floor()),
    "isnan": lambda t, x: x != x,
    "isinf": lambda t, x: abs(x) == math.inf,
    "clamp_max": lambda t, x, max: _clamp(t, x, max=max),
    "masked_fill": lambda t, x, mask, value: _where(t, mask, value, x),
    "type_as": _to,
    "full_like": lambda t, x, fill_value, **how: _filled(t, x, fill_value, **how),
    "new_tensor": lambda t, x, data, **how: _filled(t, x, data, **how),
    "new_ones ones_like": partial(_new, 1),
    "new_zeros zeros_like": partial(_new, 0),
}
for _names, _operation in _COMPOSED.items():
    named(_names)(_operation)
for _name in ("float", "double", "half", "bfloat16", "int", "long", "bool"):
    named(_name)(partial(_to, dtype=getattr(torch, _name)))
# A tensor's reflected operators come here under their own names.
for _name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "lshift", "rshift"):
    named(f"r{_name}")(partial(lambda name, t, a, b: OPERATIONS[name](t, b, a), _name))
