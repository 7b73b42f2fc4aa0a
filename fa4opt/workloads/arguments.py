"""What an attention kernel is called with, and the error that each of its outputs may have."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fa4opt.variants.program import Captured
from fa4opt.workloads.features import Features
from fa4opt.workloads.gate import ATTENTION_OUTPUTS, FP8_OUTPUTS, RATIO_LIMIT, Output

if TYPE_CHECKING:
    from torch import Generator, Tensor

LEAST_SINK, GREATEST_SINK = -2, 8  # from no effect to the weight of thousands of keys


class Arguments(NamedTuple):
    """Every argument of either pass. What a call has no use for is None.

    The shapes are a ragged batch's. A dense shape's tensors have a first axis for the batch.
    """

    q: Tensor  # (rows, heads, head_dim)
    k: Tensor  # (rows, kv_heads, head_dim), or (pages, page_size, kv_heads, head_dim)
    v: Tensor
    out: Tensor  # (rows, heads, head_dim_v); rows that are in no request are not written
    scale: float
    lse: Tensor | None = None  # (heads, rows), with the sink in it unless the cache is latent
    query_starts: Tensor | None = None  # (requests + 1)
    key_starts: Tensor | None = None  # (requests + 1), unless the keys are paged
    key_lengths: Tensor | None = None  # (requests)
    page_table: Tensor | None = None  # (requests, the most pages)
    sinks: Tensor | None = None  # (heads)
    # In FP8, a value is the stored one times its descale: (requests, kv_heads), with any strides.
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    clear_padding: bool = False  # rows that are in no request get an O of 0 and an LSE of -inf
    d_out: Tensor | None = None
    d_lse: Tensor | None = None
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_sinks: Tensor | None = None
    # Over a latent cache, `q` and `k` hold the latent channels and then the rotary ones, and `v` is
    # None. Or they hold only the rotary ones, and `qv` and `v` the others. A descale is one number.
    qv: Tensor | None = None
    # (rows, top_k): keys, as page * page_size + row. One that lies outside the cache is no key.
    chosen_keys: Tensor | None = None
    chosen_counts: Tensor | None = None  # (rows): only so many of each row's count
    extra_k: Tensor | None = None  # a second cache like `k`, with a page size of its own
    extra_keys: Tensor | None = None  # these two are as above, for that cache
    extra_counts: Tensor | None = None
    captured: Captured | None = None  # what a variant reads; it follows a kernel's other arguments

    @property
    def descales(self) -> tuple[Tensor | None, ...]:
        return self.q_descale, self.k_descale, self.v_descale

    def rows(self, requests: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        """The index into `q` and `out` of these requests' rows."""
        starts = self.query_starts
        return (requests, rows) if starts is None else (starts[requests] + rows,)

    def slots(self, requests: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The index into `k` and `v` of these requests' keys at these positions."""
        if self.page_table is not None:
            size = self.k.shape[1]
            return self.page_table[requests, positions // size].long(), positions % size
        starts = self.key_starts
        return (requests, positions) if starts is None else (starts[requests] + positions,)

    def with_parameters(self, features: Features, floats: Callable[[int], Tensor]) -> Arguments:
        """Add the learned tensors that some features have, and room for their gradients."""
        if not features.sinks:
            return self
        gradient = floats(features.heads) if features.backward else None
        return self._replace(sinks=floats(features.heads), d_sinks=gradient)

    def draw_parameters(self, generator: Generator) -> None:
        if (sinks := self.sinks) is not None:
            steps = sinks.uniform_(generator=generator).argsort() / max(1, len(sinks) - 1)
            sinks.copy_(LEAST_SINK + (GREATEST_SINK - LEAST_SINK) * steps)


# The order in which a bound kernel takes them. One that takes FP8 has `DESCALES` after its own.
DENSE = ("q", "k", "v", "out", "lse", "scale")
RAGGED = (*DENSE, "query_starts", "key_starts", "key_lengths", "page_table", "sinks")
DESCALES = ("q_descale", "k_descale", "v_descale")
CLEARING = (*RAGGED, *DESCALES, "clear_padding")
_CHOSEN, _EXTRA = ("chosen_keys", "chosen_counts"), ("extra_k", "extra_keys", "extra_counts")
_PAGED = ("query_starts", "key_lengths", "page_table")
LATENT = (*DENSE, *_PAGED, *_CHOSEN, *DESCALES[:2], "qv", "sinks", *_EXTRA)
DENSE_BACKWARD = (*DENSE[:5], "d_out", "d_lse", "dq", "dk", "dv", "scale", "sinks", "d_sinks")
PACKED_BACKWARD = (*DENSE_BACKWARD, "query_starts", "key_starts")

_OF_UPSTREAM = (
    "{name} has {error:.3g}x the error of upstream's arithmetic; the limit is {budget:g}x"
)
GRADIENT_OUTPUTS = (
    *(Output(name=name, budget=RATIO_LIMIT, complaint=_OF_UPSTREAM) for name in ("dq", "dk", "dv")),
    Output(
        name="d_sinks",
        budget=RATIO_LIMIT,
        optional=True,
        complaint="{name} has {error:.3g}x the error of 16-bit terms; the limit is {budget:g}x",
    ),
)


def outputs_of(features: Features) -> tuple[Output, ...]:
    if features.backward:
        return GRADIENT_OUTPUTS
    return FP8_OUTPUTS if features.dtype == "fp8" else ATTENTION_OUTPUTS
