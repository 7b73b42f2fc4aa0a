"""Upstream FlashAttention-4."""

from functools import partial
from typing import Any

import torch

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import RunFailed
from fa4opt.worker.peers import fa4_variant, terms
from fa4opt.worker.peers.modes import Call, Mode, backward_mode, starts_of, with_caches_of
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.attention import MAX_DECODE_QUERIES, Attention


def modes(workload: Attention) -> list[Mode]:
    """Each is a compile, so only the choices that can win are offered."""
    if not (version := installed_version("flash-attn-4")):
        raise RunFailed("flash-attn-4 is not installed; fa4opt's `upstream` extra brings it")
    build = f"flash-attn-4 {version}"
    if workload.variant:
        return fa4_variant.modes(build, workload)
    terms.require("flash-attn-4", workload)
    if workload.backward:
        return [backward_mode(build, workload, partial(_backward, workload))]
    choices: list[dict[str, Any]] = [{}]
    if workload.max_queries > MAX_DECODE_QUERIES:
        choices += [{"pack_gqa": False}] if workload.group > 1 else []
    elif not workload.batch_invariant:
        choices += [{"num_splits": 0}]  # its own choice, which Hopper's kernel may refuse
    names = (", ".join(f"{name}={value}" for name, value in each.items()) for each in choices)
    return [
        Mode(build, name or "default", partial(_prepare, workload, choice))
        for name, choice in zip(names, choices, strict=True)
    ]


def _prepare(workload: Attention, choice: dict[str, Any], problem: Any) -> Call:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    given = problem.given
    options = terms.of_fa4(workload, given) | choice
    if not workload.ragged:
        return lambda q, k, v: _output(flash_attn_func(q, k, v, **options))
    run = partial(
        flash_attn_varlen_func,
        given.q,
        seqused_k=None if given.page_table is None else given.key_lengths,
        page_table=given.page_table,
        softmax_scale=given.scale,
        **starts_of(workload, given),
        **options,
    )
    return with_caches_of(given, lambda k, v: _output(run(k, v)))


def _backward(workload: Attention, given: Arguments, **shared: Any) -> Call:
    from flash_attn.cute.interface import _flash_attn_bwd

    shared |= {"dout": given.d_out, "lse": given.lse, "dlse": given.d_lse}
    run = partial(_flash_attn_bwd, **shared, **terms.of_fa4(workload, given))
    return lambda q, k, v, *_: run(q, k, v)


def _output(result: Any) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result
