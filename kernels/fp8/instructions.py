"""The PTX instructions that only this kernel needs. Addresses are plain integers."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..hopper import ptx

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


def store_shared(address: Int32, words: Sequence[Int32]) -> None:
    """Write two or four words."""
    names = ", ".join(f"{{$r{1 + index}}}" for index in range(len(words)))
    cute.arch.inline_ptx(
        f"st.shared.v{len(words)}.b32 [{{$r0}}], {{ {names} }};", read_only_args=[address, *words]
    )


def zero_shared_if(address: Int32, when: Boolean) -> None:
    """Write 16 bytes of zeros. A branch instead would divide the warp."""
    cute.arch.inline_ptx(
        "{ .reg .pred go; setp.ne.b32 go, {$r1}, 0;"
        " @go st.shared.v4.b32 [{$r0}], { 0, 0, 0, 0 }; }",
        read_only_args=[address, Int32(when)],
    )


def load_transposed(address: Int32) -> Sequence[Int32]:
    """Read 16 bytes from each lane's row. Word `w` of lane `4g + t` gets byte pair `g` of the rows
    `8w + 2t` and `8w + 2t + 1`."""
    return cute.arch.inline_ptx(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];",
        write_only_types=[Int32] * 4,
        read_only_args=[address],
    )
