"""FlashInfer. Each of its wrappers plans once, and compiles with nvcc at its first use."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers.modes import Call, Mode, ragged_arguments, with_caches_of
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.ragged_truth import Arguments

HEAD_DIMS = ((64, 64), (128, 128), (256, 256), (192, 128))  # of K and of V
FIXED_SPLITS = (256, 512, 1024, 2048, 4096)  # keys
WORKSPACE_BYTES = 2**30
ON_HOPPER = "prefill, fa3"  # the mode that has Hopper's own kernels

Way = Callable[[Attention, Arguments], Call]


def modes(workload: Attention) -> list[Mode]:
    def prepare(way: Way, problem: Any) -> Call:
        return way(workload, ragged_arguments(workload, problem))

    build = build_for(workload)
    return [Mode(build, name, partial(prepare, way)) for name, way in ways(workload).items()]


def build_for(workload: Attention) -> str:
    """The package and its version. Raises `RunFailed` if it cannot take the workload."""
    if not (version := installed_version("flashinfer-python")):
        raise RunFailed("flashinfer-python is not installed")
    if (workload.head_dim, workload.head_dim_v) not in HEAD_DIMS:
        raise RunFailed("FlashInfer takes head sizes 64, 128 and 256, and 192 with 128")
    if workload.sinks and (workload.softcap or not workload.page_size):
        raise RunFailed("FlashInfer takes sinks only with pages, and without soft-capping")
    return f"FlashInfer {version}"


def ways(workload: Attention) -> dict[str, Way]:
    paged = workload.page_size and workload.head_dim == workload.head_dim_v and not workload.sinks
    splittable: dict[str, Any] = {"prefill, fa2": partial(prefill, "fa2")}
    if paged and all(queries == 1 for queries, _ in workload.lengths):
        splittable["decode on tensor cores"] = _decode
    found = dict(splittable)
    if workload.batch_invariant:
        found = {
            f"{name}, fixed_split_size of {keys} keys": partial(
                prepare, fixed_split_size=-(-keys // (workload.page_size or 1))
            )
            for name, prepare in splittable.items()
            for keys in FIXED_SPLITS
        }
        found["prefill, fa2, no splits"] = partial(prefill, "fa2", disable_split_kv=True)
    elif paged and not workload.window:
        found["BatchAttention"] = holistic
    if workload.max_queries > 1 or not workload.page_size or workload.group > MAX_DECODE_QUERIES:
        found[ON_HOPPER] = partial(prefill, "fa3")  # it neither packs heads nor splits keys
    return found


def prefill(
    backend: str, workload: Attention, given: Arguments, *extras: Any, **splitting: Any
) -> Call:
    """`extras` follow the cache in the call."""
    package, memory = import_module("flashinfer"), workspace(given.q.device)
    options = _options(workload, given) | splitting
    options |= {"causal": workload.causal, "head_dim_vo": workload.head_dim_v}
    options |= {"o_data_type": given.out.dtype}
    sizes = workload.heads, workload.kv_heads, workload.head_dim
    outputs = {"out": given.out, "return_lse": workload.lse}
    if not workload.page_size:
        wrapper = package.BatchPrefillWithRaggedKVCacheWrapper(memory, backend=backend)
        wrapper.plan(given.query_starts, given.key_starts, *sizes, **options)
        return _writing(given, lambda k, v: wrapper.run(given.q, k, v, *extras, **outputs))
    if workload.sinks:
        extras = given.sinks, given.scale
        wrapper = package.BatchAttentionWithAttentionSinkWrapper(
            memory,
            backend=backend,
            q_data_type=given.q.dtype,
            kv_data_type=given.k.dtype,
            head_dim_qk=workload.head_dim,
            head_dim_vo=workload.head_dim_v,
            window_left=workload.window - 1,
        )
    else:
        wrapper = package.BatchPrefillWithPagedKVCacheWrapper(memory, backend=backend)
    wrapper.plan(given.query_starts, *_pages(given), *sizes, workload.page_size, **options)
    return _writing(given, lambda k, v: wrapper.run(given.q, (k, v), *extras, **outputs))


def _decode(workload: Attention, given: Arguments, **splitting: Any) -> Call:
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        workspace(given.q.device), use_tensor_cores=True, backend="fa2"
    )
    sizes = workload.heads, workload.kv_heads, workload.head_dim, workload.page_size
    wrapper.plan(*_pages(given), *sizes, **_options(workload, given), **splitting)
    outputs = {"out": given.out, "return_lse": workload.lse}
    return _writing(given, lambda k, v: wrapper.run(given.q, (k, v), **outputs))


def holistic(workload: Attention, given: Arguments, **scales: float) -> Call:
    wrapper = import_module("flashinfer").BatchAttention(device=given.q.device)
    starts, pages, _ = _pages(given)
    options = _options(workload, given)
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


def _options(workload: Attention, given: Arguments) -> dict[str, Any]:
    return {
        "window_left": workload.window - 1,
        "logits_soft_cap": float(workload.softcap),
        "sm_scale": given.scale,
        "q_data_type": given.q.dtype,
        "kv_data_type": given.k.dtype,
    }


def _pages(given: Arguments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The page table as FlashInfer takes it: starts, one list of pages, and the last ones' fill."""
    table, page_size = given.page_table, given.k.shape[1]
    assert table is not None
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
def workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
