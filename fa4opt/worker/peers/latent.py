"""FlashMLA and FA3 over a latent cache, as vLLM builds them.

What a peer needs besides its launch, such as a plan or padded heads, is made outside the timing.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import fa3, terms
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.attention import Attention
from fa4opt.workloads.features import LATENT_CHANNELS, ROTARY_CHANNELS

LIBRARIES = ("vllm/_flashmla_C.abi3.so", "vllm/_flashmla_extension_C.abi3.so")
SPARSE_HEADS = 64  # its kernels for chosen keys take only multiples of this


def flashmla_modes(workload: Attention) -> list[Mode]:
    terms.require(f"FlashMLA over {'chosen' if workload.top_k else 'all'} keys", workload)
    way: Callable[[Attention, Arguments], Call]
    if workload.top_k and workload.row_scales:
        name, way = "sparse_decode_fwd", _sparse_decode
    elif workload.top_k and workload.dtype == "bf16" and not workload.extra_keys:
        name, way = "sparse_prefill_fwd", _sparse_prefill
    elif workload.top_k or workload.wide_queries:
        raise RunFailed("FlashMLA takes chosen keys in bf16 or fp8ds, and all keys in one type")
    elif len({queries for queries, _ in workload.lengths}) > 1:
        raise RunFailed("FlashMLA takes only requests with equally many queries")
    elif workload.dtype == "fp8":
        name, way = "fwd_kvcache_mla_fp8", _dense_in_fp8
    else:
        name, way = "dense_decode_fwd", _dense
    return [Mode(_flashmla(), name, lambda problem: way(workload, problem.given))]


def fa3_modes(workload: Attention) -> list[Mode]:
    if not (build := fa3.in_vllm()):
        raise RunFailed("vLLM is not installed")
    if workload.dtype == "fp8":
        raise RunFailed("FA3 takes a latent cache only in 16 bits")
    if workload.head_dim == LATENT_CHANNELS:
        raise RunFailed("FA3 takes a latent cache only at head size 576")
    terms.require("FA3 over a latent cache", workload)
    keys = workload.top_k or workload.max_keys
    split_bytes = workload.total_queries * workload.heads * LATENT_CHANNELS * 4
    most = min(2 * keys // fa3.KEYS_PER_SPLIT, fa3.MAX_PARTIAL_BYTES // split_bytes)
    return [
        Mode(
            build.name, f"qv, num_splits={splits}, planned", partial(_fa3, build, workload, splits)
        )
        for splits in (0, 1, *(each for each in (2, *fa3.SPLITS) if each <= most))
    ]


@cache
def _flashmla() -> str:
    """Load its libraries, and name the build."""
    for folder in sys.path:
        if all(Path(folder, name).is_file() for name in LIBRARIES):
            for name in LIBRARIES:
                torch.ops.load_library(str(Path(folder, name)))
            return f"vLLM {installed_version('vllm') or ''}".strip() + "'s FlashMLA"
    raise RunFailed("vLLM is not installed")


def _dense(workload: Attention, given: Arguments) -> Call:
    q = given.q.unflatten(0, (workload.request_count, -1))
    tables = (given.key_lengths, given.page_table, given.scale, workload.causal)

    def run(k: torch.Tensor, *plan: Any) -> Any:
        return torch.ops._flashmla_C.dense_decode_fwd(q, k, LATENT_CHANNELS, *tables, *plan, None)

    plan = run(given.k, None, None)[2:]
    return lambda _, k, *rest: run(k, *plan)[0]


def _dense_in_fp8(workload: Attention, given: Arguments) -> Call:
    operators, q = (
        torch.ops._flashmla_extension_C,
        given.q.unflatten(0, (workload.request_count, -1)),
    )
    rows = workload.max_queries * workload.heads
    plan = operators.get_mla_decoding_metadata_dense_fp8(given.key_lengths, rows, 1)
    others = (given.key_lengths, given.page_table, given.scale, workload.causal, *plan)
    others += (given.q_descale, given.k_descale)
    return lambda _, k, *rest: operators.fwd_kvcache_mla_fp8(q, k, LATENT_CHANNELS, *others)[0]


def _padded(given: Arguments) -> tuple[torch.Tensor, torch.Tensor]:
    """Q, and room for O."""
    q = torch.nn.functional.pad(given.q, (0, 0, 0, -given.q.shape[1] % SPARSE_HEADS))
    return q, q.new_empty(*q.shape[:-1], LATENT_CHANNELS)


def _sparse_decode(workload: Attention, given: Arguments) -> Call:
    uniform = len({queries for queries, _ in workload.lengths}) == 1
    requests = workload.request_count if uniform else workload.total_queries
    assert given.chosen_keys is not None
    q, out, keys = (
        each.unflatten(0, (requests, -1)) for each in (*_padded(given), given.chosen_keys)
    )

    logits, extra = terms.of_flashmla(given, q.shape[-2]), list[Any]([None, None])
    if given.extra_k is not None and given.extra_keys is not None:
        extra = [given.extra_k.view(torch.uint8), given.extra_keys.unflatten(0, (requests, -1))]

    def run(k: torch.Tensor, *plan: Any) -> Any:
        return torch.ops._flashmla_C.sparse_decode_fwd(
            *(q, k.view(torch.uint8), keys, None, logits, *plan, *extra, None),
            *(LATENT_CHANNELS, given.scale, out),
        )

    plan = run(given.k, None, None)[2:]
    return lambda _, k, *rest: run(k, *plan)[0][:, :, : workload.heads]


def _sparse_prefill(workload: Attention, given: Arguments) -> Call:
    assert given.chosen_keys is not None
    (q, out), run = _padded(given), torch.ops._flashmla_C.sparse_prefill_fwd
    logits = terms.of_flashmla(given, q.shape[-2])
    others = given.chosen_keys[:, None], given.scale, LATENT_CHANNELS, logits, None, out
    return lambda _, k, *rest: run(q, k.flatten(0, 1), *others)[0][:, : workload.heads]


def _fa3(build: fa3.Build, workload: Attention, splits: int, problem: Any) -> Call:
    """With chosen keys, each query is a request, and its keys are pages of one."""
    given: Any = problem.given
    starts, lengths, table = given.query_starts, given.key_lengths, given.page_table
    queries, page_size = workload.max_queries, workload.page_size
    if workload.top_k:
        starts = torch.arange(len(given.q) + 1, dtype=torch.int32, device=given.q.device)
        lengths, table = (given.chosen_keys >= 0).sum(1).int(), given.chosen_keys.clamp(min=0)
        queries = page_size = 1
    shared = terms.of_fa3(workload) | {"num_splits": splits, "sm_margin": 0, "seqused_k": lengths}
    shared |= {"cu_seqlens_q": starts, "max_seqlen_q": queries}
    shared["max_seqlen_k"] = table.shape[1] * page_size
    plan = fa3.with_defaults(build.operators.get_scheduler_metadata)(
        batch_size=len(lengths),
        num_heads=workload.heads,
        num_heads_k=1,
        headdim=ROTARY_CHANNELS,
        headdim_v=LATENT_CHANNELS,
        qkv_dtype=given.q.dtype,
        page_size=page_size,
        max_seqlen_k_new=0,
        has_softcap=False,
        **shared,
    )
    forward = partial(
        fa3.with_defaults(build.operators.fwd),
        q=given.q[..., LATENT_CHANNELS:],
        q_v=given.q[..., :LATENT_CHANNELS],
        out=given.out,
        page_table=table,
        softmax_scale=given.scale,
        softcap=0.0,
        is_rotary_interleaved=False,
        scheduler_metadata=plan,
        **terms.of_vllm(given),
        **shared,
    )

    def call(_: Any, k: torch.Tensor, *rest: Any) -> Any:
        pages = k.view(-1, page_size, *k.shape[2:])
        return forward(k=pages[..., LATENT_CHANNELS:], v=pages[..., :LATENT_CHANNELS])[0]

    return call
