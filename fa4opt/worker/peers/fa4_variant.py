"""Upstream FlashAttention-4 on a variant: with functions, and with a built-in form of its mask."""

from functools import partial
from typing import Any

import torch

from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import masks
from fa4opt.worker.peers.modes import Call, Mode
from fa4opt.workloads.attention import Attention


def modes(build: str, workload: Attention) -> list[Mode]:
    masks.require_plain("flash-attn-4", workload)
    names = {"functions": False, "built-in mask": True}
    return [Mode(build, name, partial(_prepare, workload, each)) for name, each in names.items()]


def _prepare(workload: Attention, built_in: bool, problem: Any) -> Call:
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
    from flash_attn.cute.interface import _flash_attn_bwd, _flash_attn_fwd

    from fa4opt.worker.peers.fa4_functions import functions

    given, mask = problem.given, masks.mask_of(workload, problem.given.q.device)
    options = functions(workload.variant, given.captured)
    if built_in:
        options |= _built_in(workload, mask, options)
    elif mask:
        made = masks.block_mask(workload, mask)
        lists = (made.q_num_blocks, made.q_indices, made.full_q_num_blocks, made.full_q_indices)
        options["block_sparse_tensors"] = BlockSparseTensorsTorch(
            *(lists if workload.backward else mask.lists), block_size=(masks.BLOCK, masks.BLOCK)
        )
    packed = "cu_seqlens_q" in options

    def rows(*tensors: torch.Tensor) -> list[torch.Tensor]:
        return [each.flatten(0, 1) if packed else each for each in tensors]

    if not workload.backward:
        del options["score_mod_bwd"]
        return lambda *inputs: _flash_attn_fwd(*rows(*inputs), **options)[0]
    lse = given.lse.transpose(0, 1).flatten(1).contiguous() if packed else given.lse
    saved = *rows(given.out, given.d_out), lse
    return lambda q, k, v, *_: tuple(_flash_attn_bwd(*rows(q, k, v), *saved, **options))


def _built_in(workload: Attention, mask: masks.Mask | None, options: dict[str, Any]) -> Any:
    own: dict[str, Any] = {"mask_mod": None} | (
        {} if options["score_mod"] else {"aux_tensors": None}
    )
    if mask and mask.is_causal:
        return own | {"causal": True}
    if mask and mask.sides:
        return own | dict(zip(("window_size_left", "window_size_right"), mask.sides, strict=True))
    if not mask or mask.documents is None or options["score_mod"]:
        raise RunFailed("the mask has no built-in form")
    length, requests = workload.max_keys, workload.request_count
    ends = [mask.documents + length * request for request in range(requests)]
    starts = torch.cat([*ends, mask.documents[:1] + length * requests]).int()
    longest = int(starts.diff().max())
    lengths = {"cu_seqlens_q": starts, "max_seqlen_q": longest}
    return own | lengths | {"cu_seqlens_k": starts, "max_seqlen_k": longest, "causal": True}
