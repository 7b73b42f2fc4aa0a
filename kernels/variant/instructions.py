"""Each operation of a program, on the device's numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64
from cutlass._mlir.dialects import llvm

from ..lib import ptx
from ..lib.hardware import LOG2_E

STORED = {
    "bool": cutlass.Uint8,
    "uint8": cutlass.Uint8,
    "int8": cutlass.Int8,
    "int16": cutlass.Int16,
    "int32": Int32,
    "int64": Int64,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": Float32,
    "float64": cutlass.Float64,
}
TURN_HIGH, TURN_LOW = 6.2831854820251465, -1.7484555314695172e-07  # 2 pi, as two floats
_READ_WORD = "ld.global.nc.b32 {$w0}, [{$r0}];"


def _of_floats(instruction: str) -> Callable[..., Float32]:
    def run(*args: Float32) -> Float32:
        operands = ", ".join(f"{{$r{index}}}" for index in range(len(args)))
        return ptx.pure(f"{instruction} {{$w0}}, {operands};", Float32, *args)

    return run


_reciprocal = _of_floats("rcp.approx.ftz.f32")


def _tanh(x: Float32) -> Float32:
    """The hardware's own has 11 good bits, too few for a score that is then multiplied by 50."""
    return ptx.fma(_reciprocal(ptx.exp2(x * (2 * LOG2_E)) + 1.0), Float32(-2), Float32(1))


def _circular(name: str, x: Float32) -> Float32:
    turns = _of_floats("cvt.rni.f32.f32")(x * (0.5 / math.pi))
    rest = ptx.fma(turns, Float32(-TURN_LOW), ptx.fma(turns, Float32(-TURN_HIGH), x))
    return _of_floats(f"{name}.approx.ftz.f32")(rest)


def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    """`divmod`, in which a divisor of 0 counts as 1."""
    signed, unsigned = type(a), Uint32 if type(a) is Int32 else Uint64
    b = ptx.select(b == 0, signed(1), b)
    top = ptx.select(b < 0, -a, a)
    sign = top >> (signed.width - 1)
    quotient = signed(unsigned(top ^ sign) // unsigned(cute.max(b, -b))) ^ sign
    return quotient, a - quotient * b


def _shifted(instruction: str, a: Any, count: Any) -> Any:
    """In PTX, as in PyTorch, a count past the width shifts everything out."""
    code = f"{instruction}{type(a).width} {{$w0}}, {{$r0}}, {{$r1}};"
    return ptx.pure(code, type(a), a, Int32(count))


COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq")}
COMPARISONS["ne"] = lambda a, b: ~Boolean(a == b)  # it holds for NaN
_COMMON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    "where": ptx.select,
    "detach": lambda x: x,
}
ON_BOOLS = _COMMON
ON_INTEGERS = _COMMON | {
    "abs": lambda a: cute.max(a, -a),
    "min": cute.min,
    "max": cute.max,
    "floordiv": lambda a, b: _divided(a, b)[0],
    "mod": lambda a, b: _divided(a, b)[1],
    "low": operator.and_,
    "shl": lambda a, b: _shifted("shl.b", a, b),
    "shr": lambda a, b: _shifted("shr.s", a, b),
}
ON_FLOATS: dict[str, Callable[..., Any]] = _COMMON | {
    "div": operator.truediv,
    "abs": _of_floats("abs.f32"),
    "min": _of_floats("min.NaN.f32"),
    "max": _of_floats("max.NaN.f32"),
    "floor": _of_floats("cvt.rmi.f32.f32"),
    "sqrt": _of_floats("sqrt.approx.ftz.f32"),
    "rsqrt": _of_floats("rsqrt.approx.ftz.f32"),
    "exp2": ptx.exp2,
    "log2": ptx.log2,
    "tanh": _tanh,
    "sigmoid": lambda x: _reciprocal(ptx.exp2(x * -LOG2_E) + 1.0),
    "sin": lambda x: _circular("sin", x),
    "cos": lambda x: _circular("cos", x),
}


def load(address: Int64, stored: str, offset: int = 0) -> Any:
    """The element that lies `offset` elements after `address`."""
    dtype = STORED[stored]
    space, size = cutlass.AddressSpace.gmem, dtype.width // 8
    start = cute.make_ptr(dtype, address + offset * size, space, assumed_align=size)
    return dtype(cute.make_tensor(start, cute.make_layout(1))[0])


def _address(table: cute.Tensor, index: Int32) -> Int64:
    return table.iterator.toint() + 4 * Int64(Uint32(index))


def listed(table: cute.Tensor, index: Int32) -> Int32:
    """A word of a list. Those do not change during a launch, so the compiler may move the load."""
    return ptx.pure(_READ_WORD, Int32, _address(table, index))


def started(table: cute.Tensor, index: Int32) -> Callable[[], Int32]:
    """Starts to read a word of a list, and returns what waits for it.

    ptxas moves a uniform word to a uniform register at once, and so waits there. An index has no
    sign bit, but ptxas cannot tell, so it takes this one to differ from lane to lane.
    """
    address = _address(table, index + (cute.arch.lane_idx() & (index >> 31)))
    word = ptx.run(_READ_WORD, address, results=[Int32])
    return lambda: cute.arch.make_warp_uniform(word)


def hidden_unless(visible: Boolean, score: Float32) -> Float32:
    """LLVM would make one selection for each part of an `and`."""
    operands = [score.ir_value(), Boolean(visible).ir_value()]
    code = "selp.f32 $0, $1, 0fFF800000, $2;"
    return Float32(
        llvm.inline_asm(Float32.mlir_type, operands, code, "=f,f,b", has_side_effects=False)
    )


def as_unsigned(value: Any) -> Any:
    return Uint32(value) if type(value) is Int32 else Uint64(value)


@cute.jit
def branch(condition: Boolean, yes: Callable[[], None], no: Callable[[], None]) -> None:
    if condition:
        yes()
    else:
        no()


@cute.jit
def when(condition: Boolean, then: Callable[[], None]) -> None:
    if condition:
        then()
