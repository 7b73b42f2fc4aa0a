"""Shows calls to PyTorch's profiler, so that `--shapes` can read them from a profile.

An eager call goes through no operator, so the profiler would see only its kernel. The arguments
are recorded in the orders that `workloads/signatures.py` expects.
"""

from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from fa4opt.runtime.call import DIFFERENTIABLE, UNBOUNDED, Call, mask_of, max_queries, variant_of
from fa4opt.workloads.arguments import DENSE, RAGGED
from fa4opt.workloads.signatures import OUR_LATENT

is_profiling = torch._C._autograd._profiler_enabled
_recorded = torch._C._profiler._RecordFunctionFast  # `record_function` would keep no argument
_layout_of, _differentiable = attrgetter(*RAGGED[len(DENSE) :]), attrgetter(*DIFFERENTIABLE)


def recorded_forward(call: Call, max_keys: Any) -> AbstractContextManager[Any]:
    if variant_of(call).name:  # a profile has no place for its functions
        return nullcontext()
    options = call.options
    if call.qv is not None:
        tables = call.query_starts, call.page_table, call.chosen_keys, call.extra_keys, call.sinks
        plain = options.max_queries % UNBOUNDED, options.causal, options.lse
        return _recorded(OUR_LATENT, (call.q, call.k, *tables, *plain))
    left, right = (-1 if side >= UNBOUNDED else side for side in (options.left, options.right))
    same_keys = options.same_key_length or 0
    if same_keys and call.new_k is not None and call.new_starts is None:
        same_keys += call.new_k.shape[1]
    lengths = options.max_queries % UNBOUNDED, max_keys if type(max_keys) is int else 0, same_keys
    modes = options.causal, left, right, options.softcap, options.lse, options.batch_invariant
    return _recorded(
        "fa4opt::ragged", (call.q, call.k, call.v, *_layout_of(call), *lengths, *modes)
    )


def recorded_backward(call: Call, deterministic: bool, d_lse: Any) -> AbstractContextManager[Any]:
    if variant_of(call).name:
        return nullcontext()
    tensors = *_differentiable(call), call.query_starts, call.key_starts
    modes = *mask_of(call), call.options.softcap, max_queries(call), deterministic
    arguments = *tensors, call.key_lengths, None, *modes, None, None, None, d_lse
    return _recorded("fa4opt::trainable_backward", arguments)
