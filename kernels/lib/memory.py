"""Loads, stores and atomics. Addresses are plain integers: 32 bits in shared memory, else 64."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from . import ptx
from .ptx import vector

Words = Sequence[Int32 | Float32]
FOUR_RESULTS = vector("w", 0, 4)
FOUR_ZEROS = "".join(f"mov.b32 {{$w{index}}}, 0; " for index in range(4))


def _type(words: Words) -> str:
    base = "f32" if isinstance(words[0], Float32) else "b32"
    return base if len(words) == 1 else f"v{len(words)}.{base}"


def store_global(address: Int64, values: Words, when: Boolean, evict_first: bool = False) -> None:
    """Write one, two or four words."""
    words = [value.bitcast(Int32) if isinstance(value, Float32) else value for value in values]
    store = "st.global.cs" if evict_first else "st.global"
    code = f"@go {store}.{_type(words)} [{{$r0}}], {vector('r', 1, len(words))};"
    ptx.guarded(code, when, address, *words)


def load_or_zero(address: Int64, offset: int, when: Boolean, cache: str) -> Sequence[Int32]:
    """Read 16 bytes, or give zeros. `cache` is "nc" for inputs, and "cg" for what SMs write."""
    code = f"{FOUR_ZEROS}@go ld.global.{cache}.v4.b32 {FOUR_RESULTS}, [{{$r0}}+{offset}];"
    return ptx.guarded(code, when, address, results=[Int32] * 4)


def load_shared(address: Int32, dtype: Any = Int32) -> Sequence[Any]:
    """Read four words."""
    base = "f32" if dtype is Float32 else "b32"
    return ptx.run(f"ld.shared.v4.{base} {FOUR_RESULTS}, [{{$r0}}];", address, results=[dtype] * 4)


def store_shared(address: Int32, words: Words) -> None:
    """Write two or four words."""
    ptx.run(f"st.shared.{_type(words)} [{{$r0}}], {vector('r', 1, len(words))};", address, *words)


def zero_shared(address: Int32, when: Any = True) -> None:
    """Write 16 bytes of zeros."""
    ptx.guarded("@go st.shared.v4.b32 [{$r0}], { 0, 0, 0, 0 };", when, address)


def _matrices(verb: str, transposed: bool) -> str:
    return f"{verb}matrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"


def store_matrices(address: Int32, words: Words, transposed: bool = False) -> None:
    """Write four 8x8 blocks of an accumulator. Each lane addresses one row of the result."""
    ptx.run(f"{_matrices('st', transposed)} [{{$r0}}], {vector('r', 1, 4)};", address, *words)


def load_matrices(address: Int32, transposed: bool = False) -> Sequence[Int32]:
    """Read 16 bytes from each lane's row, as the A operand of a product. If `transposed`, word `w`
    of lane `4g + t` gets byte pair `g` of the rows `8w + 2t` and `8w + 2t + 1`."""
    code = f"{_matrices('ld', transposed)} {FOUR_RESULTS}, [{{$r0}}];"
    return ptx.run(code, address, results=[Int32] * 4)


def atomic(operation: str, counter: Int64, operand: Int32, order: str = "relaxed") -> Int32:
    """Returns the value from before. "inc" counts 0, 1, ..., `operand`, 0. Under "acq_rel", whoever
    counts later sees all that this thread had written or synchronized with."""
    code = f"atom.{order}.gpu.global.{operation}.u32 {{$w0}}, [{{$r0}}], {{$r1}};"
    return ptx.run(code, counter, operand, results=[Int32])
