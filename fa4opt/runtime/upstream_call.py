"""Ragged calls on a card that has no ragged kernel of ours. flash-attn-4 compiles and runs them."""

import math
from typing import Any

from fa4opt.build.toolchain import installed_version
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.runtime.packing import Launch
from fa4opt.runtime.tensors import detached
from fa4opt.spec import DENSE_FIELDS
from fa4opt.workloads.families import family_of
from fa4opt.workloads.features import COMMON_FEATURES
from fa4opt.workloads.ragged import Batch

_HONOURED = ("requests", *DENSE_FIELDS, *COMMON_FEATURES, "page_size")


def upstream_launch(batch: Batch, knobs: str, idle_sms: int) -> Launch:
    """A function with the arguments of a ragged kernel's bound one."""
    unknown = [name for name in family_of(batch).fields_in_use(batch) if name not in _HONOURED]
    asked = dict.fromkeys(unknown, "set") | {"config": knobs, "sm_margin": idle_sms}
    for name in filter(asked.get, asked):
        raise BadInput(f"on this GPU the call goes to flash-attn-4, which cannot honour `{name}`")
    if not installed_version("flash-attn-4"):
        raise RunFailed(
            "on this GPU the call goes to flash-attn-4, which is not installed; "
            "fa4opt's `upstream` extra brings it"
        )
    from flash_attn.cute import interface

    settings = {
        "max_seqlen_q": batch.max_queries,
        "causal": batch.causal,
        "softcap": batch.softcap,
        "window_size_left": batch.window - 1 if batch.window else None,
        "num_splits": 0,  # it chooses
        "return_lse": batch.lse,
    }
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "page_table", "learnable_sink")

    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, *rest: Any) -> None:
        *layout, _, _, _, clear_padding = rest  # there is no FP8 here, and so no descale
        if clear_padding:
            out.zero_()
        if clear_padding and lse is not None:
            lse.fill_(-math.inf)
        # Its public functions take no `out`. The extra pins the version that this one is from.
        tensors = dict(zip(names, layout, strict=True), out=out, lse=lse)
        operands = map(detached, (q, k, v))  # or it would also work out LSE
        interface._flash_attn_fwd(*operands, softmax_scale=scale, **tensors, **settings)

    return run
