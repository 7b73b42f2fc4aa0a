"""Runs a user's own functions on whole tensors of indices, in float64. No program is involved."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fa4opt.variants.files import load
from fa4opt.variants.tracing import Function

SAMPLES = 2**18  # of a mask, to estimate how much of it is visible

_moved: Any = WeakIdKeyDictionary()


class Places(NamedTuple):
    """Integer tensors that broadcast together."""

    b: Tensor
    h: Tensor
    q: Tensor
    k: Tensor
    queries: Any  # of the request
    keys: Any


def visible(mask_mod: Function, places: Places) -> Tensor:
    return _called(mask_mod, places)


def changed(score_mod: Function, scores: Tensor, places: Places) -> Tensor:
    return _called(score_mod, places, scores).to(scores).expand(scores.shape).contiguous()


def slopes(score_mod: Function, scores: Tensor, places: Places) -> Tensor:
    with torch.enable_grad():
        given = scores.detach().requires_grad_()
        total = changed(score_mod, given, places).sum() + 0 * given.sum()
        return torch.autograd.grad(total, given)[0]


@cache
def visible_share(
    name: str, requests: int, heads: int, queries: int, keys: int, *band: int
) -> float:
    """Of the pairs whose key is from `band[0]` to `band[1]` places before the query's own."""
    if not (mask_mod := load(name).mask_mod):
        return 1.0
    points = torch.quasirandom.SobolEngine(4, scramble=True, seed=0).draw(SAMPLES).double()
    q, k, h, b = (points * torch.tensor([queries, keys, heads, requests])).long().T
    behind = q + (keys - queries) - k
    inside = (behind >= band[0]) & (behind <= band[1])
    seen = visible(mask_mod, Places(b, h, q, k, queries, keys)) & inside
    return int(seen.sum()) / max(1, int(inside.sum()))


def _called(function: Function, places: Places, *score: Tensor) -> Tensor:
    indices, usual = [each.long().clone() for each in places[:4]], torch.get_default_dtype()
    for each in indices:
        each.request_lengths = places.queries, places.keys  # type: ignore[attr-defined]
    torch.set_default_dtype(torch.float64)
    try:
        with _Reading(places.q.device):
            return torch.as_tensor(function(*score, *indices), device=places.q.device)
    finally:
        torch.set_default_dtype(usual)


class _Reading(TorchFunctionMode):
    """Brings captured tensors to the indices' device, and reads them as single indices would."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._here, (args, kwargs or {}))
        return _Rows(args[0], ())[args[1]] if func is Tensor.__getitem__ else func(*args, **kwargs)

    def _here(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        if tensor not in _moved:
            _moved[tensor] = tensor.detach().to(self._device)
        return _moved[tensor]


class _Rows:
    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, index: Any) -> Any:
        """The gate has other lengths than a table was made for. Outside it, the last element is
        read."""
        tensor, indices = (
            self._tensor,
            (*self._indices, *(index if type(index) is tuple else [index])),
        )
        if not any(isinstance(each, Tensor) for each in indices):
            return tensor[indices]
        if len(indices) < tensor.ndim:
            return _Rows(tensor, indices)
        inside = [
            i.long().where((i >= -size) & (i < size), size - 1) if isinstance(i, Tensor) else i
            for i, size in zip(indices, tensor.shape, strict=True)
        ]
        with torch._C.DisableTorchFunction():
            found = tensor.detach()[tuple(inside)]
        return found.double() if found.is_floating_point() else found
