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
from fa4opt.worker.peers import terms
from fa4opt.worker.peers.modes import (
    Call,
    Mode,
    backward_mode,
    ragged_arguments,
    starts_of,
    with_caches_of,
)
from fa4opt.workloads.arguments import DESCALES, Arguments
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention

VLLM_LIBRARY = "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
SPLITS = (4, 8, 16, 32, 64)  # beside its own choice, and none
KEYS_PER_SPLIT = 256  # it makes no shorter splits
MAX_PARTIAL_BYTES = 2**30


@dataclass(frozen=True)
class Build:
    name: str
    operators: Any
    from_vllm: bool  # that build takes only ragged calls, and has no backward pass

    @property
    def peer(self) -> str:
        return "vLLM's FA3" if self.from_vllm else "flash_attn_3"


def modes(workload: Attention) -> list[Mode]:
    """In FP8 the builds are timed apart, since one is faster and the other keeps long contexts."""
    own = own_package()
    if not workload.backward:
        return _modes(workload, [own] if own and workload.dtype == "fp8" else [own, in_vllm()])
    if not own:
        raise RunFailed("flash_attn_3 is not installed, and vLLM's build of it has no backward")
    terms.require("FA3's backward", workload)
    return [backward_mode(own.name, workload, partial(_backward, own, workload))]


def modes_in_vllm(workload: Attention) -> list[Mode]:
    if not (build := in_vllm()):
        raise RunFailed("vLLM is not installed")
    return _modes(workload, [build])


def _modes(workload: Attention, candidates: list[Build | None]) -> list[Mode]:
    builds = [build for build in candidates if build]
    if not builds:
        raise RunFailed("neither flash_attn_3 nor vLLM is installed")
    if workload.wide_queries:
        raise RunFailed("FA3 takes an FP8 cache only with Q in FP8")
    if not (able := [build for build in builds if not terms.lacking(build.peer, workload)]):
        terms.require(builds[-1].peer, workload)
    found = []
    for build, (splits, pack) in product(able, _choices(workload)):
        name = f"num_splits={splits}, pack_gqa={pack}"
        prepare = partial(_prepare, build, workload, splits, pack)
        found.append(Mode(build.name, name, partial(prepare, False)))
        if build.from_vllm or workload.ragged:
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
        return  # as vLLM does under VLLM_BATCH_INVARIANT, since splits depend on the batch
    yield 0, None
    split_bytes = workload.total_queries * workload.heads * workload.head_dim_v * 4
    most = min(2 * workload.max_keys // KEYS_PER_SPLIT, MAX_PARTIAL_BYTES // split_bytes)
    yield from ((splits, None) for splits in SPLITS if decodes and splits <= most)


def _prepare(
    build: Build, workload: Attention, splits: int, pack: bool | None, planned: bool, problem: Any
) -> Call:
    shared = terms.of_fa3(workload)
    shared |= {"num_splits": splits, "pack_gqa": pack, "sm_margin": 0}
    scores = dict(zip(DESCALES, problem.given.descales, strict=True))
    scores["softcap"] = float(workload.softcap)
    if not build.from_vllm and not workload.ragged:
        dense = partial(build.operators.fwd, out=problem.given.out, **shared, **scores)
        return lambda q, k, v, *_: dense(q, k, v)[0]

    given = ragged_arguments(workload, problem)
    shared |= starts_of(workload, given)
    shared["max_seqlen_k"] += -workload.max_keys % (workload.page_size or 1)
    plan = None
    if planned:
        plan = with_defaults(build.operators.get_scheduler_metadata)(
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
        shared |= terms.of_vllm(given)
    forward = partial(
        with_defaults(build.operators.fwd),
        q=given.q,
        out=given.out,
        seqused_k=given.key_lengths if workload.page_size else None,
        page_table=given.page_table,
        softmax_scale=given.scale,
        is_rotary_interleaved=False,
        scheduler_metadata=plan,
        **scores,
        **shared,
    )
    return with_caches_of(given, lambda k, v: forward(k=k, v=v)[0])


def _backward(build: Build, workload: Attention, given: Arguments, **shared: Any) -> Call:
    shared |= {"softmax_lse": given.lse, "softcap": float(workload.softcap)}
    run = partial(build.operators.bwd, given.d_out, **shared, **terms.of_fa3(workload))

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Any:
        run(q, k, v)
        return given.dq, given.dk, given.dv

    return call


def with_defaults(operator: Any) -> Any:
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
