"""The peers in FP8. FA3's two builds are timed apart, since one is faster and the other keeps long
contexts."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import fa3, flashinfer
from fa4opt.worker.peers.modes import Call, Mode, ragged_arguments, with_caches_of
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.ragged_truth import Arguments, Descales

XQA_PAGE_SIZES = (16, 32, 64, 128)


def _own_fa3(workload: Attention) -> list[Mode]:
    if build := fa3.own_package():
        return _fa3(workload, build)
    return _vllms_fa3(workload)


def _vllms_fa3(workload: Attention) -> list[Mode]:
    return _fa3(workload, fa3.in_vllm())


def _fa3(workload: Attention, build: fa3.Build | None) -> list[Mode]:
    if not build:
        raise RunFailed("vLLM is not installed")
    if workload.wide_queries:
        raise RunFailed("FA3 takes an FP8 cache only with Q in FP8")
    if workload.sinks and not build.from_vllm:
        raise RunFailed("only vLLM's build of FA3 has sinks")
    return fa3.modes_of_builds(workload, [build])


def _flashinfer(workload: Attention) -> list[Mode]:
    """Only its `fa3` backend takes Q in FP8. The others get the same values in bf16, untimed."""
    build = flashinfer.build_for(workload)
    ways: dict[str, Callable[[Attention, Any], Call]] = {}
    decodes = workload.max_queries <= MAX_DECODE_QUERIES
    if workload.page_size or workload.wide_queries or decodes:
        for name, way in flashinfer.ways(workload).items():
            if name != flashinfer.ON_HOPPER:
                ways[name] = partial(_with_wide_queries, way)
    single = all(queries == 1 for queries, _ in workload.lengths)
    plain = workload.head_dim == workload.head_dim_v and not workload.softcap
    if single and plain and workload.page_size in XQA_PAGE_SIZES and not workload.batch_invariant:
        ways["XQA"] = _xqa
    if plain and workload.max_queries > 1 and not (workload.wide_queries or workload.sinks):
        ways[flashinfer.ON_HOPPER] = _all_in_fp8
    if not ways:
        raise RunFailed("FlashInfer has no FP8 kernel with these features")
    return [Mode(build, name, partial(way, workload)) for name, way in ways.items()]


def _all_in_fp8(workload: Attention, problem: Any) -> Call:
    q, k, v = (each[0].contiguous() for each in problem.descales)
    # As below, but Q stays in e4m3, so its very smallest values may lose bits.
    given, power = ragged_arguments(workload, problem), 2.0 ** min(0, math.frexp(q.max())[1])
    given = given._replace(q=(given.q.float() * power).to(given.q.dtype))
    by_head = q.repeat_interleave(workload.group) / power, k, v
    return flashinfer.prefill("fa3", workload, given, *by_head)


def _with_wide_queries(way: flashinfer.Way, workload: Attention, problem: Any) -> Call:
    given, of_v = _widened(ragged_arguments(workload, problem), problem.descales)
    if way is flashinfer.holistic:
        return flashinfer.holistic(workload, given, v_scale=of_v)
    call = way(workload, given)
    return lambda *inputs: call(*inputs).mul_(of_v)  # as its wrappers apply `v_scale`


def _xqa(workload: Attention, problem: Any) -> Call:
    given, of_v = _widened(problem.given, problem.descales)
    run = partial(
        import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache,
        workspace_buffer=torch.zeros_like(flashinfer.workspace(given.q.device)[: 2**28]),
        block_tables=given.page_table,
        seq_lens=given.key_lengths,
        max_seq_len=workload.max_keys,
        bmm1_scale=given.scale,
        bmm2_scale=of_v,
        window_left=workload.window - 1,
        out=given.out,
        sinks=given.sinks,
    )
    return with_caches_of(given, lambda k, v: run(given.q, (k, v)))


def _widened(given: Arguments, descales: Descales) -> tuple[Arguments, float]:
    """The arguments with Q in bf16 and the descales of Q and K folded in, and V's descale."""
    if any(each is not None and len(each.unique()) > 1 for each in descales):
        raise RunFailed("it takes descales by head only with Q in FP8")
    q, k, v = (1.0 if each is None else float(each[0, 0]) for each in descales)
    # FlashInfer masks with a finite score, which a tiny scale would bring into range. So a power of
    # two goes into Q, where it rounds nothing.
    fraction, exponent = math.frexp(q * k)
    return given._replace(q=given.q.bfloat16() * 2.0**exponent, scale=given.scale * fraction), v


MODES: dict[str, Callable[[Attention], list[Mode]]] = {
    "fa3": _own_fa3,
    "vllm": _vllms_fa3,
    "flashinfer": _flashinfer,
}
