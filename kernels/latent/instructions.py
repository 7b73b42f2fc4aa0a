"""The PTX instructions that only this kernel needs."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..fp8.instructions import unpack_bf16
from ..lib import ptx
from ..lib.hardware import WARPGROUP_THREADS
from ..lib.ptx import vector
from ..lib.tma import EVICT_FIRST
from .plan import CONSUMERS

SCORER_BARRIER, CONSUMER_BARRIER = 1, 2
CONSUMER_THREADS = CONSUMERS * WARPGROUP_THREADS


def scorer_barrier() -> None:
    cute.arch.barrier(barrier_id=SCORER_BARRIER, number_of_threads=WARPGROUP_THREADS)


def consumer_barrier() -> None:
    cute.arch.barrier(barrier_id=CONSUMER_BARRIER, number_of_threads=CONSUMER_THREADS)


def consumer_thread() -> Int32:
    return cute.arch.thread_idx()[0] & (CONSUMER_THREADS - 1)


def any_scorer(condition: Boolean) -> Boolean:
    """A barrier that also says whether the condition holds in any of the scorer's threads."""
    code = (
        f".reg .pred found; bar.red.or.pred found, {SCORER_BARRIER}, {WARPGROUP_THREADS}, go;"
        " selp.b32 {$w0}, 1, 0, found;"
    )
    return ptx.guarded(code, condition, results=[Int32]) != 0


def bf16_to_fp16(pair: Int32, gain: int = 1) -> Int32:
    low, high = (each * gain for each in unpack_bf16(pair))
    return ptx.pack(low, high, "fp16")


def multiply_pairs(a: Int32, b: Int32) -> Int32:
    return ptx.pure("mul.rn.f16x2 {$w0}, {$r0}, {$r1};", Int32, a, b)


def load_words(address: Int64, offset: int, count: int, when: Boolean) -> Sequence[Int32]:
    """Read two or four words of an input, or give zeros."""
    zeros = "".join(f"mov.b32 {{$w{index}}}, 0; " for index in range(count))
    code = f"{zeros}@go ld.global.nc.v{count}.b32 {vector('w', 0, count)}, [{{$r0}}+{offset}];"
    return ptx.guarded(code, when, address, results=[Int32] * count)


def load_word(address: Int64, when: Boolean, otherwise: int) -> Int32:
    code = f"mov.b32 {{$w0}}, {otherwise}; @go ld.global.nc.b32 {{$w0}}, [{{$r0}}];"
    return ptx.guarded(code, when, address, results=[Int32])


def load_acquiring(address: Int64) -> Int32:
    return ptx.run("ld.acquire.gpu.global.b32 {$w0}, [{$r0}];", address, results=[Int32])


def read_floats(address: Int32, count: int = 1) -> list[Float32]:
    """From shared memory."""
    kind = "f32" if count == 1 else f"v{count}.f32"
    code = f"ld.shared.{kind} {vector('w', 0, count)}, [{{$r0}}];"
    found = ptx.run(code, address, results=[Float32] * count)
    return [found] if count == 1 else list(found)


def write_floats(address: Int32, values: Sequence[Float32], when: Boolean) -> None:
    """To shared memory."""
    kind = "f32" if len(values) == 1 else f"v{len(values)}.f32"
    code = f"@go st.shared.{kind} [{{$r0}}], {vector('r', 1, len(values))};"
    ptx.guarded(code, when, address, *values)


def store_two_transposed(address: Int32, words: Sequence[Int32]) -> None:
    """Write two 8x8 blocks. Each of the first 16 lanes addresses one row of the result."""
    code = f"stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [{{$r0}}], {vector('r', 1, 2)};"
    ptx.run(code, address, *words)


def transpose(word: Int32) -> Int32:
    """An 8x8 block of 16-bit values, of which each lane holds a pair."""
    return ptx.run("movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};", word, results=[Int32])


def copy_or_zero(
    target: Int32, source: Int64, present: Boolean, fetch_bytes: int = 128, once: bool = False
) -> None:
    """Start copying 16 bytes to shared memory, or zeros if they are not `present`. L2 evicts first
    what is read only `once`."""
    size = ptx.select(present, Int32(16), Int32(0))
    hints = (".L2::cache_hint" if once else "") + (f".L2::{fetch_bytes}B" if fetch_bytes else "")
    code = f"cp.async.cg.shared.global{hints} [{{$r0}}], [{{$r1}}], 16, {{$r2}}"
    if once:
        ptx.run(f"{code}, {{$r3}};", target, source, size, Int64(EVICT_FIRST))
    else:
        ptx.run(f"{code};", target, source, size)


def arrive_after_copies(barrier: Int32) -> None:
    ptx.run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{$r0}];", barrier)


def prefetch_line(address: Int64, when: Boolean) -> None:
    ptx.guarded("@go prefetch.global.L2 [{$r0}];", when, address)


def multicast_box(
    target: Int32, tensor_map: Int64, place: Sequence[Int32], barrier: Int32, policy: Int64
) -> None:
    """Start copying a box to the same place in both CTAs of a cluster."""
    code = (
        f"{{ .reg .b16 both; mov.b16 both, 3; cp.async.bulk.tensor.{len(place)}d.shared::cluster"
        ".global.tile.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        f" [{{$r0}}], [{{$r1}}, {vector('r', 4, len(place))}], [{{$r2}}], both, {{$r3}}; }}"
    )
    ptx.run(code, target, tensor_map, barrier, policy, *map(Int32, place))
