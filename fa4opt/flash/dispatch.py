"""Runs a call at once, or under `torch.compile` as an operator that it leaves whole."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fa4opt.flash.checks import Checker
from fa4opt.flash.fp8 import output_dtype
from fa4opt.flash.launch import Prepared, launch, prepared_for, result_sizes
from fa4opt.flash.operands import UNBOUNDED, Operands, Options
from fa4opt.flash.training import attend_with_gradients
from fa4opt.knobs import split_settings
from fa4opt.runtime.autograd import autocast
from fa4opt.runtime.custom_op import settings_text
from fa4opt.runtime.profiling import is_profiling, recorded
from fa4opt.runtime.scalars import real_number

Tensor = torch.Tensor


def attend(
    call: Operands,
    options: Options,
    softmax_scale: Any,
    max_keys: Any = None,
    prepare: Callable[[Operands, Options], Prepared] = prepared_for,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`max_keys` is the caller's bound on a request's keys, which only a profile needs."""
    scale = None if softmax_scale is None else real_number("softmax_scale", softmax_scale)
    if torch.is_autocast_enabled() and options.caller == "fa4" and call.page_table is None:
        call = Operands(*autocast(*call[:3]), *call[3:])
    if torch.compiler.is_compiling():
        if _needs_gradients(call):
            return attend_with_gradients(call, options, scale, deterministic)
        return _traced(call, options, scale)
    try:
        if _needs_gradients(call):
            return attend_with_gradients(call, options, scale, deterministic)
        prepared = prepare(call, options)
        if not is_profiling():
            return launch(prepared, call, options, scale)
        with _recorded(call, options, max_keys):
            return launch(prepared, call, options, scale)
    except (AttributeError, TypeError):  # the types are checked only now, to save host time
        Checker(call, options).check_types()
        raise


def _recorded(call: Operands, options: Options, max_keys: Any = None) -> Any:
    left, right = (-1 if side >= UNBOUNDED else side for side in (options.left, options.right))
    same_keys = options.same_key_length or 0
    if same_keys and call.new_k is not None and call.new_starts is None:
        same_keys += call.new_k.shape[1]
    return recorded(
        "fa4opt::ragged",
        *(call.q, call.k, call.v, call.query_starts, call.key_starts, call.key_lengths),
        *(call.page_table, call.sinks, options.max_queries % UNBOUNDED),
        *(max_keys if isinstance(max_keys, int) else 0, same_keys),
        *(options.causal, left, right, options.softcap, options.lse, options.batch_invariant),
    )


def _needs_gradients(call: Operands) -> bool:
    if torch.is_grad_enabled():
        for tensor in call:  # `any` takes twice as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _traced(call: Operands, options: Options, scale: float | None) -> tuple[Tensor, Tensor | None]:
    q, k, v, out = call.q, call.k, call.v, call.out
    out_size, lse_size = result_sizes(q, v)
    out = q.new_empty(out_size, dtype=output_dtype(q)) if out is None else out
    lse = q.new_empty(lse_size, dtype=torch.float32) if options.lse else None
    operator = _reading if call.new_k is None else _appending
    settings = settings_text(dict(options.overrides))
    operator(q, k, v, out, lse, list(call[4:]), scale, settings, *options[:-1])
    return out, lse


def _operator(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    other_operands: list[Tensor | None],
    scale: float | None,
    settings: str,
    caller: str,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_lse: bool,
    batch_invariant: bool,
    max_queries: int,
    same_key_length: int | None,
    idle_sms: int,
) -> None:
    options = Options(
        *(caller, causal, left, right, softcap, return_lse, batch_invariant),
        *(max_queries, same_key_length, idle_sms),
        overrides=tuple(split_settings(settings.split()).items()),
    )
    call = Operands(q, k, v, out, *other_operands)
    with _recorded(call, options) if is_profiling() else nullcontext():
        launch(prepared_for(call, options), call, options, scale, lse)


# There are two, so that the compiler treats the cache as written only by a call that writes it.
_reading = torch.library.custom_op("fa4opt::flash", _operator, mutates_args=("out", "lse"))
_appending = torch.library.custom_op(
    "fa4opt::flash_append", _operator, mutates_args=("k", "v", "out", "lse")
)
