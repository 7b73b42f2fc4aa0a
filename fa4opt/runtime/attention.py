"""`fa4opt.attention`: the tuned kernel as a function of tensors."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.knobs import Value
from fa4opt.runtime.arguments import options_of, scale_of, whole_number
from fa4opt.runtime.call import Call, Options
from fa4opt.runtime.dispatch import attend
from fa4opt.runtime.variants import with_functions
from fa4opt.variants.tracing import Function


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    config: Mapping[str, Value] | None = None,
    deterministic: bool = False,
    dropout_p: float = 0.0,
    bias: None = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    chunk: int | None = None,
    alibi_slopes: torch.Tensor | None = None,
) -> Any:
    """Attention on (batch, length, heads, head size) tensors.

    Returns the output, or with `return_lse` the output and the natural log-sum-exp of the scaled
    scores, as (batch, heads, length) in float32. The causal mask is aligned bottom-right, and a
    query that sees no key gives 0 and -inf. Knobs in `config` override the tuned ones.

    Under the causal mask, a query sees only `window` keys, its own included. `softcap` turns each
    scaled score s into softcap * tanh(s / softcap). `sinks` holds one logit for each head, which
    joins the softmax's denominator and the log-sum-exp.

    A `window` of (left, right) needs no causal mask, and counts the keys on each side of the
    query's own. With `chunk`, a query sees only the chunk of that many keys that its own is in.
    `alibi_slopes` is (heads) or (batch, heads), and a score loses that times its key's distance.

    `score_mod(score, b, h, q_idx, kv_idx)` changes each scaled score, and `mask_mod(b, h, q_idx,
    kv_idx)` says whether it is seen, as in FlexAttention. The other masks apply as well.

    Gradients flow from both results to `q`, `k`, `v` and `sinks`. They have the same bits on every
    run with `deterministic`, or under `torch.use_deterministic_algorithms`. `dropout_p` and `bias`
    are refused. Under autocast, float32 or mixed operands are cast to its type.

    The first call with a new type, head size, mask or config compiles, unless the cache has it.
    So do the first prefill and the first decoding step. After those, no length does.
    """
    if dropout_p or bias is not None:
        refused = "dropout (`dropout_p`)" if dropout_p else "a `bias`"
        raise BadInput(f"fa4opt.attention does not support {refused}")
    if (
        window is softcap is config is chunk is None
    ):  # the usual options are made once, to save host time
        options = _USUAL[bool(causal), bool(return_lse), bool(deterministic)]
    else:
        options = _options(causal, return_lse, deterministic, window, softcap, config, chunk)
    call = Call(options, scale_of(softmax_scale), q, k, v, sinks)
    if alibi_slopes is not None:
        call = Call(*call[:6], alibi_slopes=alibi_slopes)
    if score_mod is not None or mask_mod is not None:
        call = with_functions(call, score_mod, mask_mod)
    out, lse = attend(call)
    return (out, lse) if return_lse else out


def _options(
    causal: Any, lse: Any, deterministic: Any, window: Any, softcap: Any, config: Any, chunk: Any
) -> Options:
    if not isinstance(window, (tuple, list)):
        keys = whole_number("window", window)
        if keys < 0 or (keys and not causal):
            raise BadInput(
                f"a window of {keys} keys must be positive, and needs a causal mask. "
                "One with two sides is a pair, (left, right)."
            )
        window = keys - 1, None
    modes = lse, None, deterministic, False, config
    return options_of("attention", causal, window, softcap, *modes, chunk=chunk)


_USUAL = {(a, b, c): _options(a, b, c, *[None] * 4) for a, b, c in product((False, True), repeat=3)}
