"""The run-time options of an installed FlashAttention-3, for decoding from a paged cache."""

from typing import Any

from fa4opt.build.function import FunctionKernel
from fa4opt.knobs import Knob
from fa4opt.spec import Support


def run(*arguments: Any, num_splits: int, sm_margin: int) -> None:
    import flash_attn_3._C  # noqa: F401 (it registers the operator)
    import torch

    q, k, v, out, _, scale, query_starts, _, key_lengths, page_table, _ = arguments
    torch.ops.flash_attn_3.fwd(
        q, k, v, out=out, softmax_scale=scale, is_causal=True,
        cu_seqlens_q=query_starts, max_seqlen_q=1, seqused_k=key_lengths, page_table=page_table,
        num_splits=num_splits, sm_margin=sm_margin,
    )  # fmt: skip


KNOBS = (
    Knob(name="num_splits", values=(0, 1, 4, 16, 32), plain=0, doc="0 leaves the splits to FA3."),
    Knob(name="sm_margin", values=(0, 4, 12), plain=0, doc="SMs that are left idle."),
)
FIELDS = ("requests", "heads", "kv_heads", "head_dim", "causal", "dtype", "page_size")
SPEC = FunctionKernel(
    "fa3-options",
    run,
    KNOBS,
    takes=Support(family="ragged", fields=FIELDS),
    allows=lambda batch, **knobs: batch.max_queries == 1 and batch.page_size > 0,
)
