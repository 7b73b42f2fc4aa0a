"""Dense tensors, as (batch, length, heads, size), in the packed form that ragged kernels take."""

from collections.abc import Callable
from typing import Any

import torch

from fa4opt.core.errors import BadInput
from fa4opt.runtime.lasting import progression
from fa4opt.runtime.tensors import contiguous_copy
from fa4opt.workloads.ragged import MAX_TOKENS

Launch = Callable[..., None]


def dense_launch(ragged: Launch) -> Launch:
    """A ragged kernel's bound function, as one that takes a dense kernel's arguments."""
    launch = with_dense_queries(ragged)

    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, *descales: Any) -> None:
        batch = q.shape[0]
        lengths = progression(q.device, k.shape[1], 0, batch)
        k, v, starts = packed_keys(k, v, batch)
        launch(q, k, v, out, lse, scale, None, starts, lengths, None, None, *descales)

    return run


def with_dense_queries(ragged: Launch) -> Launch:
    """The same function for a dense `q`, `out` and `lse`, which need no `query_starts`."""

    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, _: None, *rest: Any) -> None:
        batch, length, heads, _size = q.shape
        starts = progression(q.device, 0, length, batch + 1)
        if batch == 1 and lse is None:
            ragged(q[0], k, v, out[0], None, scale, starts, *rest)
            return
        rows = out.flatten(0, 1)
        packed_lse = None if lse is None else lse.new_empty((heads, batch * length))
        ragged(q.flatten(0, 1), k, v, rows, packed_lse, scale, starts, *rest)
        if rows.data_ptr() != out.data_ptr():  # its strides allowed no view
            out.copy_(rows.view(out.shape))
        if packed_lse is not None:
            lse.copy_(packed_lse.view(heads, batch, length).transpose(0, 1))

    return run


def packed_keys(
    k: torch.Tensor, v: torch.Tensor, requests: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of the first requests' keys and values as rows, and the row at which each starts.

    There may be rows between two requests, as there are when heads come before lengths in memory.
    """
    _, length, heads, size = k.shape  # unpacking a shape is much faster than slicing it
    if requests == 1 and (end := 1 << length.bit_length()) <= MAX_TOKENS:
        return k[0], v[0], progression(k.device, 0, end, 2)  # it lasts while a cache grows
    step = length if requests == 1 else _rows_apart(k)
    if requests > 1 and (step < length or step != _rows_apart(v) or step * requests > MAX_TOKENS):
        k, v, step = contiguous_copy(k[:requests]), contiguous_copy(v[:requests]), length
    if step * requests > MAX_TOKENS:
        raise BadInput(f"k has {step * requests} rows, and at most {MAX_TOKENS} are supported")
    rows = step * (requests - 1) + length
    return (
        k.as_strided((rows, heads, size), k.stride()[1:]),
        v.as_strided((rows, heads, v.shape[3]), v.stride()[1:]),
        progression(k.device, 0, step, requests + 1),
    )


def _rows_apart(tensor: torch.Tensor) -> int:
    """From one request to the next, or 0 if that is no whole number."""
    request, row, _, _ = tensor.stride()
    rows, rest = divmod(request, row)
    return 0 if rest else rows
