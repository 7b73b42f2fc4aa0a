"""Single PTX instructions that the DSL lacks, or lowers to more than we want."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass._mlir.dialects import llvm
from cutlass.base_dsl.typing import as_numeric

SPIN_LIMIT = 200_000  # tries; each may sleep a while in hardware
_REGISTER_CLASSES = {"f32": "f", "i16": "h", "i32": "r", "i64": "l"}


def pure(code: str, result: Any, *args: Any) -> Any:
    """An instruction with one result and no side effects, which the compiler may move or drop.

    Operands are named as for `cute.arch.inline_ptx`, which in DSL 4.8 always assumes side effects.
    """
    values = [as_numeric(arg).ir_value() for arg in args]
    written, *read = (
        _REGISTER_CLASSES[str(t)] for t in (result.mlir_type, *(v.type for v in values))
    )
    for number, name in enumerate(["w0", *(f"r{index}" for index in range(len(args)))]):
        code = code.replace(f"{{${name}}}", f"${number}")
    constraints = ",".join([f"={written}", *read])
    return result(
        llvm.inline_asm(result.mlir_type, values, code, constraints, has_side_effects=False)
    )


def run(code: str, *args: Any, results: Sequence[Any] = ()) -> Any:
    """Instructions with side effects. `{$r0}` is the first argument, `{$w0}` the first result."""
    return cute.arch.inline_ptx(code, write_only_types=list(results), read_only_args=list(args))


def guarded(code: str, when: Boolean, *args: Any, results: Sequence[Any] = ()) -> Any:
    """As `run`, with `when` as the predicate `go`. A branch instead would divide the warp."""
    setup = f".reg .pred go; setp.ne.b32 go, {{$r{len(args)}}}, 0;"
    return run(f"{{ {setup} {code} }}", *args, Int32(when), results=results)


def vector(kind: str, first: int, count: int) -> str:
    """Names `count` arguments ("r") or results ("w") as one operand."""
    names = ", ".join(f"{{${kind}{index}}}" for index in range(first, first + count))
    return names if count == 1 else f"{{ {names} }}"


def select(condition: Boolean, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, with no branch. Both must be DSL numbers of one type."""
    return type(yes)(cutlass.select_(condition, yes, no))


def exp2(x: Float32) -> Float32:
    return pure("ex2.approx.ftz.f32 {$w0}, {$r0};", Float32, x)


def log2(x: Float32) -> Float32:
    return pure("lg2.approx.ftz.f32 {$w0}, {$r0};", Float32, x)


def tanh(x: Float32) -> Float32:
    return pure("tanh.approx.f32 {$w0}, {$r0};", Float32, x)


def multiply(a: Float32, b: Float32) -> Float32:
    """A product that is rounded. The compiler may fuse a plain one with a later sum."""
    return pure("mul.rn.f32 {$w0}, {$r0}, {$r1};", Float32, a, b)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return pure("fma.rn.ftz.f32 {$w0}, {$r0}, {$r1}, {$r2};", Float32, a, b, c)


def add_rounding_down(a: Float32, b: Float32) -> Float32:
    return pure("add.rm.ftz.f32 {$w0}, {$r0}, {$r1};", Float32, a, b)


def pack(low: Float32, high: Float32, dtype: str) -> Int32:
    """Round two floats to `dtype` and put them in one register."""
    kind = {"bf16": "bf16x2", "fp16": "f16x2"}[dtype]
    return pure(f"cvt.rn.{kind}.f32 {{$w0}}, {{$r1}}, {{$r0}};", Int32, low, high)


def pack_all(values: Sequence[Float32], dtype: str) -> list[Int32]:
    return [pack(low, high, dtype) for low, high in zip(values[::2], values[1::2], strict=True)]


def multiply_bf16_pairs(a: Int32, b: Int32) -> Int32:
    return pure("mul.rn.bf16x2 {$w0}, {$r0}, {$r1};", Int32, a, b)


def wait_parity(base: Int32, offset: int, parity: Int32, bounded: bool) -> None:
    """Wait on the mbarrier at `base + offset`.

    The offset stays a literal in the binary, where a trace reads it to name the wait.
    """
    attempt = f"mbarrier.try_wait.parity.shared::cta.b64 done, [{{$r0}}+{offset}], {{$r1}};"
    if bounded:
        loop = (
            f".reg .u32 tries; mov.u32 tries, 0; RETRY: {attempt} @done bra DONE;"
            f" add.u32 tries, tries, 1; setp.lt.u32 done, tries, {SPIN_LIMIT};"
            " @done bra RETRY; trap; DONE:"
        )
    else:
        loop = f"RETRY: {attempt} @done bra DONE; bra RETRY; DONE:"
    run(f"{{ .reg .pred done; {loop} }}", base, parity)


def arrive(base: Int32, offset: int, when: Boolean) -> None:
    guarded(f"@go mbarrier.arrive.shared::cta.b64 _, [{{$r0}}+{offset}];", when, base)


def arrive_at_peer(base: Int32, offset: int, peer: Int32, when: Boolean) -> None:
    """Arrive at the same mbarrier of the cluster's CTA `peer`, which may be this one."""
    code = (
        ".reg .b32 there; @go mapa.shared::cluster.u32 there, {$r0}, {$r1};"
        f" @go mbarrier.arrive.shared::cluster.b64 _, [there+{offset}];"
    )
    guarded(code, when, base, peer)


def send_to_peer(word: Int32, value: Int32, barrier: Int32, peer: Int32, when: Boolean) -> None:
    """Write a word of the cluster's CTA `peer`, and count its bytes at that CTA's mbarrier."""
    code = (
        ".reg .b32 word, full; @go mapa.shared::cluster.u32 word, {$r0}, {$r3};"
        " @go mapa.shared::cluster.u32 full, {$r2}, {$r3};"
        " @go st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], {$r1}, [full];"
    )
    guarded(code, when, word, value, barrier, peer)


def compute_first(a: Float32, b: Float32) -> None:
    """Keep ptxas from moving a later wait ahead of the work that yields two sums of weights.

    It moves nothing across a sleep, and this one never happens, since neither sum is negative.
    """
    code = (
        "{ .reg .pred never; setp.lt.f32 never, {$r0}, 0f00000000;"
        " setp.lt.or.f32 never, {$r1}, 0f00000000, never; @never nanosleep.u32 0; }"
    )
    run(code, a, b)


def fence_after(values: Sequence[Any]) -> None:
    """Issue the work that yields these values before anything that follows.

    ptxas moves nothing across this instruction, which only signals a profiler. Unlike
    `compute_first` it has no branch, so a warp barrier may follow it at no cost.
    """
    run("pmevent 1;", *values)


def aligned(pointer: cute.Pointer, dtype: Any, alignment: int) -> cute.Pointer:
    """Retype a shared-memory pointer and promise its alignment, at no run-time cost."""
    return cute.make_ptr(dtype, pointer.toint(), cutlass.AddressSpace.smem, assumed_align=alignment)


def shared_words(pointer: cute.Pointer, count: int, alignment: int = 4, dtype: Any = Int32) -> Any:
    return cute.make_tensor(aligned(pointer, dtype, alignment), cute.make_layout(count))


def swizzled(row: Int32, chunk: Int32) -> Int32:
    """Byte offset of a 16-byte chunk in a buffer of 128-byte rows, as TMA and WGMMA swizzle it."""
    return row * 128 + ((chunk ^ (row & 7)) << 4)


def kept(value: Int32) -> Int32:
    """A value that all lanes share, which ptxas must keep in a register, since it cannot tell how
    to compute it again. What is added is always 0: every grid here is one-dimensional."""
    return cute.arch.make_warp_uniform(value + cute.arch.block_idx()[1])


def variable(value: Any) -> cute.Tensor:
    """A mutable register, `v[0]`, so that frozen objects can carry state through loops."""
    cell = cute.make_rmem_tensor(1, type(value))
    cell[0] = value
    return cell
