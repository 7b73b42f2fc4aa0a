"""The PTX instructions that only this kernel needs. Addresses are plain integers."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

POLL_LIMIT = 4_000_000  # tries, of about half a microsecond each
_FOUR = "{ {$w0}, {$w1}, {$w2}, {$w3} }"


def load_floats(address: Int32) -> Sequence[Float32]:
    """Read four floats from shared memory."""
    return cute.arch.inline_ptx(
        f"ld.shared.v4.f32 {_FOUR}, [{{$r0}}];",
        write_only_types=[Float32] * 4,
        read_only_args=[address],
    )


def store_floats(address: Int32, values: Sequence[Float32]) -> None:
    """Write four floats to shared memory."""
    cute.arch.inline_ptx(
        "st.shared.v4.f32 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
        read_only_args=[address, *values],
    )


def store_transposed(address: Int32, words: Sequence[Int32]) -> None:
    """Write four 8x8 blocks of an accumulator to shared memory; each lane addresses one column."""
    cute.arch.inline_ptx(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{$r0}], { {$r1}, {$r2}, {$r3}, {$r4} };",
        read_only_args=[address, *words],
    )


def transpose(word: Int32) -> Int32:
    """Transpose the 8x8 block of 16-bit elements that a warp holds."""
    return cute.arch.inline_ptx(
        "movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};",
        write_only_types=[Int32],
        read_only_args=[word],
    )


def load_or_zero(address: Int64, offset: int, when: Boolean, cache: str) -> Sequence[Int32]:
    """Read 16 bytes, or give zeros. `cache` is "nc" for inputs, and "cg" for what SMs write."""
    zeros = "".join(f"mov.b32 {{$w{index}}}, 0; " for index in range(4))
    return cute.arch.inline_ptx(
        f"{{ .reg .pred go; setp.ne.b32 go, {{$r0}}, 0; {zeros}"
        f"@go ld.global.{cache}.v4.b32 {_FOUR}, [{{$r1}}+{offset}]; }}",
        write_only_types=[Int32] * 4,
        read_only_args=[Int32(when), address],
    )


def load_float_or_zero(address: Int64, when: Boolean) -> Float32:
    return cute.arch.inline_ptx(
        "{ .reg .pred go; setp.ne.b32 go, {$r0}, 0; mov.b32 {$w0}, 0;"
        " @go ld.global.nc.f32 {$w0}, [{$r1}]; }",
        write_only_types=[Float32],
        read_only_args=[Int32(when), address],
    )


def add_floats(address: Int64, offset: int, values: Sequence[Float32], first: Boolean) -> None:
    """Add four floats to global memory. If these are the `first`, they replace what is there."""
    operands = f"v4.f32 [{{$r1}}+{offset}], {{ {{$r2}}, {{$r3}}, {{$r4}}, {{$r5}} }}"
    cute.arch.inline_ptx(
        "{ .reg .pred first; setp.ne.b32 first, {$r0}, 0;"
        f" @first st.relaxed.gpu.global.{operands};"
        f" @!first red.relaxed.gpu.global.add.{operands}; }}",
        read_only_args=[Int32(first), address, *values],
    )


def add_bulk(target: Int64, source: Int32, size: int, first: Boolean) -> None:
    """As `add_floats`, for `size` bytes of shared memory, by TMA. One lane calls this."""
    operands = f"[{{$r1}}], [{{$r2}}], {size}"
    cute.arch.inline_ptx(
        "{ .reg .pred first; setp.ne.b32 first, {$r0}, 0;"
        f" @first cp.async.bulk.global.shared::cta.bulk_group {operands};"
        f" @!first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}; }}",
        read_only_args=[Int32(first), target, source],
    )


def copy_bulk(target: Int32, source: Int64, size: int, barrier: Int32) -> None:
    """Start copying `size` bytes to shared memory. One lane calls this."""
    cute.arch.inline_ptx(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        f" [{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];",
        read_only_args=[target, source, barrier],
    )


def order_proxies() -> None:
    """Order this thread's own accesses to global memory with those of the TMA copies it starts."""
    cute.arch.inline_ptx("fence.proxy.async.global;")


def wait_for_count(counter: Int64, least: Int32, nap: int, bounded: bool) -> None:
    """Spin until a counter reaches `least`, and see all that was written before it did."""
    limit = f"add.u32 tries, tries, 1; setp.gt.u32 done, tries, {POLL_LIMIT}; @done trap;"
    cute.arch.inline_ptx(
        "{ .reg .pred done; .reg .b32 seen, tries; mov.u32 tries, 0;"
        " RETRY: ld.acquire.gpu.global.b32 seen, [{$r0}]; setp.ge.s32 done, seen, {$r1};"
        " vote.sync.all.pred done, done, 0xffffffff; @done bra.uni DONE;"
        f" nanosleep.u32 {nap}; {limit if bounded else ''} bra.uni RETRY; DONE: }}",
        read_only_args=[counter, least],
    )


def count_up(counter: Int64) -> None:
    """Add one, after all that this thread has written or synchronized with."""
    cute.arch.inline_ptx("red.release.gpu.global.add.u32 [{$r0}], 1;", read_only_args=[counter])


def draw_ticket(counter: Int64) -> Int32:
    """Add one for the whole warp, and return the value from before."""
    drawn = cute.arch.inline_ptx(
        "{ .reg .pred go; setp.eq.b32 go, {$r1}, 0; mov.b32 {$w0}, 0;"
        " @go atom.relaxed.gpu.global.add.u32 {$w0}, [{$r0}], 1; }",
        write_only_types=[Int32],
        read_only_args=[counter, cute.arch.lane_idx()],
    )
    return cute.arch.make_warp_uniform(drawn)


def prefetch_box(tensor_map: Int64, place: Sequence[Int32]) -> None:
    """Bring the box at coordinates `place` into L2. One lane calls this."""
    coordinates = ", ".join(f"{{$r{1 + index}}}" for index in range(len(place)))
    cute.arch.inline_ptx(
        f"cp.async.bulk.prefetch.tensor.{len(place)}d.L2.global.tile"
        f" [{{$r0}}, {{ {coordinates} }}];",
        read_only_args=[tensor_map, *map(Int32, place)],
    )
