"""FlashInfer. Each of its wrappers plans once, and compiles with nvcc at its first use."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import terms
from fa4opt.worker.peers.modes import Call, Mode, ragged_arguments, with_caches_of
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention

HEAD_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))  # of K and of V
XQA_PAGE_SIZES = (16, 32, 64, 128)
WORKSPACE_BYTES = 2**30

Way = Callable[..., Call]  # takes a workload and its arguments


def modes(workload: Attention) -> list[Mode]:
    def prepare(way: Way, problem: Any) -> Call:
        return way(workload, ragged_arguments(workload, problem))

    if not (version := installed_version("flashinfer-python")):
        raise RunFailed("flashinfer-python is not installed")
    if (workload.head_dim, workload.head_dim_v) not in HEAD_DIMS:
        raise RunFailed("FlashInfer takes head sizes 64, 128 and 256, and 192 with 128")
    ways = {name: way for name, way in _ways(workload).items() if not terms.lacking(name, workload)}
    if not ways:
        raise RunFailed("FlashInfer has no kernel with these features")
    return [Mode(f"FlashInfer {version}", name, partial(prepare, ways[name])) for name in ways]


def _ways(workload: Attention) -> dict[str, Way]:
    """Those that suit its sizes."""
    square, size = workload.head_dim == workload.head_dim_v, workload.page_size
    single = all(queries == 1 for queries, _ in workload.lengths)
    ways: dict[str, Way] = {"prefill, fa2": partial(_prefill, "fa2")}
    if size and square:
        ways |= {"decode on tensor cores": _decode} if single else {}
        ways["BatchAttention"] = _holistic
    if workload.dtype != "fp8":
        # Hopper's own kernels neither pack heads nor split keys, so they lose at plain decoding.
        decodes = workload.max_queries == 1 and size and workload.group <= MAX_DECODE_QUERIES
        if not decodes or workload.batch_invariant:
            ways["prefill, fa3"] = partial(_prefill, "fa3")
        return ways
    # Only the `fa3` backend takes Q in FP8. The others get the same values in bf16, untimed.
    if not (size or workload.wide_queries or workload.max_queries <= MAX_DECODE_QUERIES):
        ways = {}
    if single and square and size in XQA_PAGE_SIZES:
        ways["XQA"] = _xqa
    ways = {name: partial(_with_wide_queries, way) for name, way in ways.items()}
    if square and workload.max_queries > 1 and not workload.wide_queries:
        ways["prefill, fa3, in FP8"] = _all_in_fp8
    return ways


def _prefill(backend: str, workload: Attention, given: Arguments, *descales: Any) -> Call:
    kind, extras = terms.prefill_wrapper(import_module("flashinfer"), workload, given)
    wrapper = kind(_workspace(given.q.device), backend=backend)
    options = terms.of_flashinfer(workload, given)
    options |= {"causal": workload.causal, "head_dim_vo": workload.head_dim_v}
    options |= {"o_data_type": given.out.dtype}
    sizes = workload.heads, workload.kv_heads, workload.head_dim
    run = partial(wrapper.run, given.q, out=given.out, return_lse=workload.lse)
    if not workload.page_size:
        wrapper.plan(given.query_starts, given.key_starts, *sizes, **options)
        return _writing(given, lambda k, v: run(k, v, *extras, *descales))
    wrapper.plan(given.query_starts, *_pages(given), *sizes, workload.page_size, **options)
    return _writing(given, lambda k, v: run((k, v), *extras, *descales))


def _decode(workload: Attention, given: Arguments) -> Call:
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        _workspace(given.q.device), use_tensor_cores=True, backend="fa2"
    )
    sizes = workload.heads, workload.kv_heads, workload.head_dim, workload.page_size
    wrapper.plan(*_pages(given), *sizes, **terms.of_flashinfer(workload, given))
    outputs = {"out": given.out, "return_lse": workload.lse}
    return _writing(given, lambda k, v: wrapper.run(given.q, (k, v), **outputs))


def _holistic(workload: Attention, given: Arguments, **scales: float) -> Call:
    wrapper = import_module("flashinfer").BatchAttention(device=given.q.device)
    starts, pages, _ = _pages(given)
    options = terms.of_flashinfer(workload, given)
    del options["window_left"]
    wrapper.plan(
        *(given.query_starts, starts, pages, given.key_lengths),
        *(workload.heads, workload.kv_heads, workload.head_dim, workload.head_dim_v),
        workload.page_size,
        causal=workload.causal,
        **options,
    )
    run = partial(wrapper.run, given.q, out=given.out, logits_soft_cap=float(workload.softcap))
    return _writing(given, lambda k, v: run((k, v), **scales))


def _xqa(workload: Attention, given: Arguments, v_scale: float) -> Call:
    run = partial(
        import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache,
        workspace_buffer=torch.zeros_like(_workspace(given.q.device)[: 2**28]),
        block_tables=given.page_table,
        seq_lens=given.key_lengths,
        max_seq_len=workload.max_keys,
        bmm1_scale=given.scale,
        bmm2_scale=v_scale,
        out=given.out,
        **terms.of_xqa(workload, given),
    )
    return with_caches_of(given, lambda k, v: run(given.q, (k, v)))


def _with_wide_queries(way: Way, workload: Attention, given: Arguments) -> Call:
    """Q is in bf16, with the descales of Q and K folded in."""
    if any(each is not None and len(each.unique()) > 1 for each in given.descales):
        raise RunFailed("it takes descales by head only with Q in FP8")
    q, k, v = (1.0 if each is None else float(each[0, 0]) for each in given.descales)
    # FlashInfer masks with a finite score, which a tiny scale would bring into range. So a power of
    # two goes into Q, where it rounds nothing.
    fraction, exponent = math.frexp(q * k)
    given = given._replace(q=given.q.bfloat16() * 2.0**exponent, scale=given.scale * fraction)
    if way in (_holistic, _xqa):
        return way(workload, given, v_scale=v)
    call = way(workload, given)
    return lambda *inputs: call(*inputs).mul_(v)  # as its wrappers apply `v_scale`


def _all_in_fp8(workload: Attention, given: Any) -> Call:
    q, k, v = (each[0].contiguous() for each in given.descales)
    # As above, but Q stays in e4m3, so its very smallest values may lose bits.
    power = 2.0 ** min(0, math.frexp(q.max())[1])
    given = given._replace(q=(given.q.float() * power).to(given.q.dtype))
    return _prefill("fa3", workload, given, q.repeat_interleave(workload.group) / power, k, v)


def _pages(given: Arguments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The page table as FlashInfer takes it: starts, one list of pages, and the last ones' fill."""
    table, page_size = given.page_table, given.k.shape[1]
    assert table is not None and given.key_lengths is not None
    counts = (given.key_lengths + page_size - 1) // page_size
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return starts, table[used], given.key_lengths - (counts - 1).clamp(min=0) * page_size


def _writing(given: Arguments, run: Any) -> Call:
    def call(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        run(k, v)
        return given.out

    return with_caches_of(given, call)


@cache
def _workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
