"""FlashAttention-3: its own package, and the build of it that comes with vLLM."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers.modes import Call, Mode, ragged_arguments, with_caches_of
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention
from fa4opt.workloads.dense_problem import DenseProblem
from fa4opt.workloads.ragged import Batch

VLLM_LIBRARY = "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
SPLITS = (4, 8, 16, 32, 64)  # beside its own choice, and none
KEYS_PER_SPLIT = 256  # it makes no shorter splits
MAX_PARTIAL_BYTES = 2**30


@dataclass(frozen=True)
class Build:
    name: str
    operators: Any
    from_vllm: bool  # that build has sinks, and takes only ragged calls


def modes(workload: Attention) -> list[Mode]:
    builds = [build for build in (own_package(), in_vllm()) if build]
    if not builds:
        raise RunFailed("neither flash_attn_3 nor vLLM is installed")
    if not (builds := [build for build in builds if build.from_vllm or not workload.sinks]):
        raise RunFailed("only vLLM's build of FA3 has sinks, and vLLM is not installed")
    return modes_of_builds(workload, builds)


def modes_of_builds(workload: Attention, builds: list[Build]) -> list[Mode]:
    found = []
    for build, (splits, pack) in product(builds, _choices(workload)):
        name = f"num_splits={splits}, pack_gqa={pack}"
        prepare = partial(_prepare, build, workload, splits, pack)
        found.append(Mode(build.name, name, partial(prepare, False)))
        if build.from_vllm or isinstance(workload, Batch):
            found.append(Mode(build.name, f"{name}, planned", partial(prepare, True)))
    return found


def _choices(workload: Attention) -> Iterator[tuple[int, bool | None]]:
    """Of `num_splits`, where 0 leaves it to FA3, and of `pack_gqa`."""
    decodes = any(0 < queries <= MAX_DECODE_QUERIES for queries, _ in workload.lengths)
    # It always packs heads when it splits keys, and when pages are too small for TMA.
    if workload.group > 1 and not 0 < workload.page_size < 128:
        yield from ((1, False), (1, True))
    else:
        yield 1, None
    if workload.batch_invariant:
        return  # its splits depend on the batch
    yield 0, None
    split_bytes = workload.total_queries * workload.heads * workload.head_dim_v * 4
    most = min(2 * workload.max_keys // KEYS_PER_SPLIT, MAX_PARTIAL_BYTES // split_bytes)
    yield from ((splits, None) for splits in SPLITS if decodes and splits <= most)


def _prepare(
    build: Build, workload: Attention, splits: int, pack: bool | None, planned: bool, problem: Any
) -> Call:
    shared: dict[str, Any] = {
        "is_causal": workload.causal,
        "window_size_left": workload.window - 1,
        "window_size_right": 0 if workload.window else -1,
        "num_splits": splits,
        "pack_gqa": pack,
        "sm_margin": 0,
    }
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), problem.descales, strict=True))
    if not build.from_vllm and isinstance(problem, DenseProblem):
        dense = shared | descales | {"out": problem.out, "softcap": float(workload.softcap)}
        return lambda q, k, v, *_: build.operators.fwd(q, k, v, **dense)[0]

    given = ragged_arguments(workload, problem)
    paged = given.page_table is not None
    longest = workload.max_keys
    shared |= {
        "cu_seqlens_q": given.query_starts,
        "cu_seqlens_k": given.key_starts,
        "max_seqlen_q": workload.max_queries,
        "max_seqlen_k": longest + (-longest % workload.page_size if paged else 0),
    }
    plan = None
    if planned:
        plan = _with_defaults(build.operators.get_scheduler_metadata)(
            batch_size=workload.request_count,
            num_heads=workload.heads,
            num_heads_k=workload.kv_heads,
            headdim=workload.head_dim,
            headdim_v=workload.head_dim_v,
            qkv_dtype=given.q.dtype,
            seqused_k=given.key_lengths,
            page_size=workload.page_size or None,
            max_seqlen_k_new=0,
            has_softcap=bool(workload.softcap),
            **shared,
        )
    if build.from_vllm:
        sinks = None if given.sinks is None else given.sinks.to(torch.bfloat16)
        shared |= {"s_aux": sinks, "cp_world_size": 1, "cp_rank": 0}
    forward = partial(
        _with_defaults(build.operators.fwd),
        q=given.q,
        out=given.out,
        seqused_k=given.key_lengths if paged else None,
        page_table=given.page_table,
        softmax_scale=given.scale,
        softcap=float(workload.softcap),
        is_rotary_interleaved=False,
        scheduler_metadata=plan,
        **descales,
        **shared,
    )
    return with_caches_of(given, lambda k, v: forward(k=k, v=v)[0])


def _with_defaults(operator: Any) -> Any:
    """vLLM's operators have no defaults, so give None to every argument that may be None."""
    arguments = operator.default._schema.arguments
    optional = (each.name for each in arguments if isinstance(each.type, torch.OptionalType))
    return partial(operator, **dict.fromkeys(optional))


@cache
def own_package() -> Build | None:
    try:
        import_module("flash_attn_3._C")
    except ModuleNotFoundError:
        return None
    version = getattr(sys.modules["flash_attn_3"], "__version__", installed_version("flash_attn_3"))
    return Build(f"flash_attn_3 {version}", torch.ops.flash_attn_3, from_vllm=False)


@cache
def in_vllm() -> Build | None:
    """Only the library is loaded. Importing vLLM takes long, and needs its own PyTorch."""
    for library in (Path(folder, VLLM_LIBRARY) for folder in sys.path):
        if library.is_file():
            torch.ops.load_library(str(library))
            name = f"vLLM {installed_version('vllm') or ''}".strip()
            return Build(f"{name}'s FA3", torch.ops._vllm_fa3_C, from_vllm=True)
    return None
