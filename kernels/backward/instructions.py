"""The PTX instructions that only this kernel needs. Addresses are plain integers."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..lib import ptx

POLL_LIMIT = 4_000_000  # tries, of about half a microsecond each


def transpose(word: Int32) -> Int32:
    """Transpose the 8x8 block of 16-bit elements that a warp holds."""
    return ptx.run("movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};", word, results=[Int32])


def add_floats(address: Int64, offset: int, values: Sequence[Float32], first: Boolean) -> None:
    """Add four floats to global memory. If these are the `first`, they replace what is there."""
    operands = f"v4.f32 [{{$r0}}+{offset}], {ptx.vector('r', 1, 4)}"
    code = f"@go st.relaxed.gpu.global.{operands}; @!go red.relaxed.gpu.global.add.{operands};"
    ptx.guarded(code, first, address, *values)


def add_bulk(target: Int64, source: Int32, size: int, first: Boolean) -> None:
    """As `add_floats`, for `size` bytes of shared memory, by TMA. One lane calls this."""
    bulk, operands = "async.bulk.global.shared::cta.bulk_group", f"[{{$r0}}], [{{$r1}}], {size}"
    code = f"@go cp.{bulk} {operands}; @!go cp.reduce.{bulk}.add.f32 {operands};"
    ptx.guarded(code, first, target, source)


def discard_line(address: Int64) -> None:
    """Let L2 drop 128 bytes that nobody will read, and not write them to memory."""
    ptx.run("discard.global.L2 [{$r0}], 128;", address)


def order_proxies() -> None:
    """Order this thread's own accesses to global memory with those of the TMA copies it starts."""
    ptx.run("fence.proxy.async.global;")


def wait_for_count(counter: Int64, least: Int32, nap: int, bounded: bool) -> None:
    """Spin until a counter reaches `least`, and see all that was written before it did."""
    limit = f"add.u32 tries, tries, 1; setp.gt.u32 done, tries, {POLL_LIMIT}; @done trap;"
    code = (
        "{ .reg .pred done; .reg .b32 seen, tries; mov.u32 tries, 0;"
        " RETRY: ld.acquire.gpu.global.b32 seen, [{$r0}]; setp.ge.s32 done, seen, {$r1};"
        " vote.sync.all.pred done, done, 0xffffffff; @done bra.uni DONE;"
        f" nanosleep.u32 {nap}; {limit if bounded else ''} bra.uni RETRY; DONE: }}"
    )
    ptx.run(code, counter, least)


def count_up(counter: Int64) -> None:
    """Add one, after all that this thread has written or synchronized with."""
    ptx.run("red.release.gpu.global.add.u32 [{$r0}], 1;", counter)


def draw_ticket(counter: Int64) -> Int32:
    """Add one for the whole warp, and return the value from before."""
    code = (
        "{ .reg .pred go; setp.eq.b32 go, {$r1}, 0; mov.b32 {$w0}, 0;"
        " @go atom.relaxed.gpu.global.add.u32 {$w0}, [{$r0}], 1; }"
    )
    drawn = ptx.run(code, counter, cute.arch.lane_idx(), results=[Int32])
    return cute.arch.make_warp_uniform(drawn)
