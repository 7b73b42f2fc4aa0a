"""Changes to the scores before the softmax: soft-capping, and sinks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..lib import ptx
from ..lib.hardware import LOG2_E
from ..lib.softmax import Softmax

LANES_A_ROW = 4


class Scores(NamedTuple):
    scale_log2: Float32  # what the softmax multiplies by: its scale or the cap, times log2(e)
    cap_scale: Float32  # the softmax scale over the cap
    sinks: Any  # a float32 for each head, or None

    def cap(self, scores: cute.Tensor) -> None:
        for index in range(cute.size(scores)):
            scores[index] = ptx.tanh(scores[index] * self.cap_scale)

    def finish(
        self, softmax: Softmax, heads: Sequence[Int32], has_first_keys: Boolean
    ) -> tuple[list[Float32], list[Float32]]:
        """As `softmax.finish`, for rows of these heads. Only a tile's first piece counts a sink."""
        if self.sinks is None:
            return softmax.finish()
        factors = []
        for row, head in enumerate(heads):
            sink = ptx.select(has_first_keys, self.sinks[head], Float32(-math.inf))
            logit = ptx.multiply(sink, Float32(LOG2_E))
            row_max = cute.arch.fmax(softmax.row_max[row], logit)
            factors.append(ptx.exp2(softmax.row_max[row] - row_max))
            own_part = ptx.exp2(logit - row_max) * (1 / LANES_A_ROW)
            softmax.row_sum[row] = ptx.fma(softmax.row_sum[row], factors[row], own_part)
            softmax.row_max[row] = row_max
        normalizers, lse = softmax.finish()
        return [each * factor for each, factor in zip(normalizers, factors, strict=True)], lse
