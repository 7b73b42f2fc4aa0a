"""The arguments with which flash-attn-4 takes a mask or score function."""

import inspect
from typing import Any, NamedTuple

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.call import UNBOUNDED, Call
from fa4opt.runtime.checks import Checker
from fa4opt.runtime.variants import with_functions
from fa4opt.variants import cute
from fa4opt.variants.blocks import block_lists
from fa4opt.variants.tracing import Blocks, TracedMask


class Functions(NamedTuple):
    score_mod: Any = None
    score_mod_bwd: Any = None
    mask_mod: Any = None
    aux_tensors: Any = None
    aux_scalars: Any = None
    block_sparse_tensors: Any = None

    def added_to(self, call: Call) -> Call:
        """Each function may be in flash-attn-4's form, or in FlexAttention's."""
        if self.score_mod is None and self.score_mod_bwd is not None:
            raise BadInput("`score_mod_bwd` needs `score_mod`")
        if self.score_mod is None and self.block_sparse_tensors is None:
            if self.mask_mod is None:
                return call
            if isinstance(self.mask_mod, TracedMask):
                return with_functions(call, None, self.mask_mod)
        return _translated(self, call)


@torch._disable_dynamo
def _translated(given: Functions, call: Call) -> Call:
    Checker(call).check_types()
    score_mod, mask_mod, options = given.score_mod, given.mask_mod, call.options
    extras = cute.Extras(call.query_starts, call.key_starts, given.aux_tensors, given.aux_scalars)
    if _takes_more(score_mod, 5):
        score_mod = cute.score_function(score_mod, given.score_mod_bwd, extras)
    elif given.score_mod_bwd is not None:
        raise BadInput("`score_mod_bwd` goes only with a `score_mod` in flash-attn-4's form")
    if _takes_more(mask_mod, 4):
        if options.causal or min(options.left, options.right) < UNBOUNDED:
            raise BadInput(
                "flash-attn-4 ignores `causal` and `window_size` beside its `mask_mod`. Leave them "
                "out, or put them into that function."
            )
        mask_mod = cute.mask_function(mask_mod, extras)
    return with_functions(call, score_mod, mask_mod, _blocks(given.block_sparse_tensors, call))


def _takes_more(function: Any, count: int) -> bool:
    """Whether it cannot be called with only FlexAttention's arguments."""
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return True
    return False


def _blocks(given: Any, call: Call) -> Blocks | None:
    if given is None:
        return None
    if not hasattr(given, "mask_block_idx") or not getattr(given, "block_size", None):
        raise BadInput("`block_sparse_tensors` must be a BlockSparseTensorsTorch with a block_size")
    if call.q.ndim != 4 or call.k.ndim != 4 or call.page_table is not None:
        raise BadInput("fa4opt.flash takes `block_sparse_tensors` only with dense q, k and v")
    (batch, queries, heads, _), keys = call.q.shape, call.k.shape[1]
    return block_lists(given[:4], (batch, heads, queries, keys), tuple(given.block_size))
