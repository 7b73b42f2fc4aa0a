"""What a step's layers share, read and checked once."""

from typing import Any

import torch

from fa4opt.flash.dispatch import attend
from fa4opt.flash.fp8 import with_scales
from fa4opt.flash.launch import Prepared, layout_of, prepared_for
from fa4opt.flash.operands import Operands, Options, knob_overrides, query_bound, window_sides
from fa4opt.runtime.scalars import real_number

Tensor = torch.Tensor


class Plan:
    """`flash_attn_varlen_func` with its lengths and mask fixed. Call it for each layer.

    It saves only host time, since the kernel schedules itself on the device. It holds the tensors
    and not their values, so new lengths may be written into them between calls or replays.
    """

    def __init__(
        self,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        seqused_k: Tensor | None = None,
        page_table: Tensor | None = None,
        max_seqlen_q: int | None = None,
        causal: bool = False,
        window_size: tuple[int | None, int | None] = (None, None),
        softcap: float = 0.0,
        return_lse: bool = False,
        batch_invariant: bool = False,
        config: Any = None,
    ) -> None:
        self._layout = cu_seqlens_q, cu_seqlens_k, seqused_k, page_table
        self._options = Options(
            "fa4",
            bool(causal),
            *window_sides(window_size),
            softcap=real_number("softcap", softcap),
            lse=bool(return_lse),
            batch_invariant=bool(batch_invariant),
            max_queries=query_bound(max_seqlen_q),
            overrides=knob_overrides(config),
        )
        self._by_layout: dict[tuple[Any, ...], Prepared] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        softmax_scale: float | None = None,
        learnable_sink: Tensor | None = None,
        scales: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        call = with_scales(Operands(q, k, v, out, *self._layout, learnable_sink), scales)
        return attend(call, self._options, softmax_scale, None, self._prepared_for)

    def _prepared_for(self, call: Operands, options: Options) -> Prepared:
        key = layout_of((call.q, call.k, call.v, call.out, call.sinks, *call[-3:]))
        if (prepared := self._by_layout.get(key)) is None:
            prepared = self._by_layout[key] = prepared_for(call, options)
        return prepared
