"""PyTorch's FlexAttention, on fa4opt's kernels."""

from fa4opt.flex.attention import flex_attention
from fa4opt.variants.tracing import position

__all__ = ["flex_attention", "position"]
