"""PyTorch's FlexAttention on fa4opt's kernels, and some masks in its form."""

from fa4opt.flex.attention import flex_attention
from fa4opt.flex.masks import spans, tree
from fa4opt.variants.tracing import position

__all__ = ["flex_attention", "position", "spans", "tree"]
