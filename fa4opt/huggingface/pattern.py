"""A step's attention mask, kept in memory that is linear in the length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

Tensor = torch.Tensor
_ATEN = torch.ops.aten


class Form(NamedTuple):
    """What the host knows of a mask. It holds for every replay of a graph."""

    causal: bool  # if not, a query sees all of its run
    window: int = 0  # the keys that a query sees up to its own, or 0 for all
    reach: int = 0  # the later keys that it also sees within its span, or -1 for all
    padded: bool = False
    flush: bool = True  # the last query is the last key
    shifts: bool = True  # a document has the same mask wherever it starts
    windowed: bool = False  # it was made with a window or an overlay, which may hide nothing yet
    runs: int = 0  # a bound on the runs beyond one a row, for when they cannot be counted


class Pattern(Tensor):
    """To a model, this is SDPA's boolean mask, which is written out only if the model reads it.

    Each row's keys are divided into runs, which are documents or chunks, and into spans, such as
    images. A query sees earlier keys only in its run, and later ones only in its span.
    """

    real_keys: Tensor  # (batch, keys), false for padding
    cuts: Tensor  # (batch, keys), true where a run starts, which the first key always does
    joins: Tensor  # (batch, keys), true where a key is in the span of the one before it
    places: Tensor  # each query's own key
    settings: tuple[Any, ...]  # a `Form`, as the plain tuple that the compiler takes
    written: Tensor | None = None  # the model has read it, and may have changed it

    def __new__(cls, real: Tensor, cuts: Tensor, joins: Tensor, places: Tensor, _: Any) -> Any:
        size = real.shape[0], 1, places.shape[0], real.shape[1]
        return Tensor._make_wrapper_subclass(cls, size, dtype=torch.bool, device=real.device)

    def __init__(
        self, real: Tensor, cuts: Tensor, joins: Tensor, places: Tensor, settings: tuple[Any, ...]
    ) -> None:
        self.real_keys, self.cuts, self.joins, self.places = real, cuts, joins, places
        self.settings = settings
        self.plans: dict[Any, Any] = {}  # what the step's layers share

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pattern({tuple(self.shape)}, {Form(*self.settings)})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["real_keys", "cuts", "joins", "places"], self.settings

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], settings: Any, *_: Any) -> "Pattern":
        return Pattern(inner["real_keys"], inner["cuts"], inner["joins"], inner["places"], settings)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        moves = func is _ATEN._to_copy.default and kwargs.get("dtype") in (None, torch.bool)
        if (moves or func is _ATEN.detach.default) and first.written is None:
            *tensors, form = parts_of(first)
            real, cuts, joins, places = (each.to(kwargs.get("device")) for each in tensors)
            return Pattern(real, cuts, joins, places, tuple(form))
        args, kwargs = tree_map_only(Pattern, _written, (args, kwargs))
        return func(*args, **kwargs)


class Parts(NamedTuple):
    """A `Pattern` as a plain record."""

    real: Tensor
    cuts: Tensor
    joins: Tensor
    places: Tensor
    form: Form

    def function(self) -> Callable[..., Tensor]:
        """As a `mask_mod`."""
        real, cuts, joins, places, form = self
        runs, spans = (each.cumsum(1, dtype=torch.int32) for each in (cuts, ~joins))

        def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Tensor:
            own = places[q_idx]
            seen = runs[b, own] == runs[b, kv_idx]
            if form.causal:
                seen = seen & (kv_idx <= own)
            if form.window:
                seen = seen & (kv_idx > own - form.window)
            if form.reach:
                later = (kv_idx > own) & (spans[b, own] == spans[b, kv_idx])
                seen = seen | (later if form.reach < 0 else later & (kv_idx <= own + form.reach))
            return seen & real[b, kv_idx]

        return mask_mod

    def mask(self) -> Tensor:
        """As (batch, 1, queries, keys)."""
        sizes = len(self.real), len(self.places), self.real.shape[1]
        b, q_idx, kv_idx = (torch.arange(size, device=self.real.device) for size in sizes)
        return self.function()(b[:, None, None], None, q_idx[:, None], kv_idx)[:, None]

    def pattern(self) -> Pattern:
        return Pattern(self.real, self.cuts, self.joins, self.places, tuple(self.form))


def parts_of(mask: Pattern) -> Parts:
    return Parts(mask.real_keys, mask.cuts, mask.joins, mask.places, Form(*mask.settings))


def _written(mask: Pattern) -> Tensor:
    if type(mask.places) is not Tensor:  # the compiler is tracing, and keeps no state
        return parts_of(mask).mask()
    if mask.written is None:
        mask.written = parts_of(mask).mask()
    return mask.written
