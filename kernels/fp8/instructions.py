"""The PTX instructions that only this kernel needs."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from ..lib import ptx

_HALVES = "{{ .reg .b16 low, high; {} }}"


def widen(word: Int32) -> list[Int32]:
    """Four e4m3 values as two pairs of fp16, which holds each of them exactly."""
    split = "mov.b32 {low, high}, {$r0};"
    return [
        ptx.pure(_HALVES.format(f"{split} cvt.rn.f16x2.e4m3x2 {{$w0}}, {half};"), Int32, word)
        for half in ("low", "high")
    ]


def narrow_floats(values: Sequence[Float32]) -> Int32:
    """Round four floats to e4m3, and put them in one register."""
    code = (
        "cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0};"
        " cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2}; mov.b32 {$w0}, {low, high};"
    )
    return ptx.pure(_HALVES.format(code), Int32, *values)


def narrow_pairs(first: Int32, second: Int32) -> Int32:
    """The same for two pairs of fp16."""
    code = (
        "cvt.rn.satfinite.e4m3x2.f16x2 low, {$r0};"
        " cvt.rn.satfinite.e4m3x2.f16x2 high, {$r1}; mov.b32 {$w0}, {low, high};"
    )
    return ptx.pure(_HALVES.format(code), Int32, first, second)


def subtract_pairs(a: Int32, b: Int32) -> Int32:
    return ptx.pure("sub.rn.f16x2 {$w0}, {$r0}, {$r1};", Int32, a, b)


def unpack_bf16(word: Int32) -> list[Float32]:
    return [(word << 16).bitcast(Float32), (word & -(2**16)).bitcast(Float32)]


def pick_bytes(a: Int32, b: Int32, selector: Int32) -> Int32:
    """Each hex digit of `selector` names a byte: 0 to 3 in `a`, and 4 to 7 in `b`."""
    return ptx.pure("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32, a, b, selector)
