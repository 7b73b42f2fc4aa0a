"""Writes new keys and values into a cache. Nothing here waits for the device."""

import torch

from fa4opt.runtime.call import Call, request_count
from fa4opt.runtime.lasting import progression

Tensor = torch.Tensor


def append(call: Call) -> Tensor:
    """Write after each request's keys, and return the lengths with the new ones.

    A request whose length is negative is a graph's spare one, and nothing is written for it.
    """
    k, v, starts, lengths = call.new_k, call.new_v, call.new_starts, call.key_lengths
    assert k is not None and v is not None
    requests, device = request_count(call), k.device
    if lengths is None:
        lengths = progression(device, call.options.same_key_length or 0, 0, requests)
    if starts is None:
        count = k.shape[1]
        owners, positions = progression(device, 0, 1, requests)[:, None], lengths[:, None]
        if count != 1:
            positions = (positions + progression(device, 0, 1, count)).where(positions >= 0, -1)
        if call.page_table is None and call.cache_rows is None:  # each has a row of its own
            place, real = (owners, positions.clamp(min=0)), (positions >= 0)[..., None, None]
            for cache, new in ((call.k, k), (call.v, v)):
                cache[place] = new.where(real, cache[place])
        elif k.numel():
            _write(call, owners.expand_as(positions).flatten(), positions.flatten(), k, v)
        return lengths + count

    if k.numel() and requests:
        owners, within, used = place_rows(starts, len(k))
        before = lengths[owners]
        _write(call, owners, torch.where(used & (before >= 0), before + within, -1), k, v)
    return lengths + starts.diff().clamp_(min=0) * (starts[:-1] >= 0)


def place_rows(starts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed row: its request, its place in that, and whether it is in any."""
    rows = torch.arange(count, dtype=torch.int32, device=starts.device)
    owners = torch.searchsorted(starts[1:].cummax(0).values, rows, right=True)
    owners.clamp_(max=len(starts) - 2)
    first = starts[owners]
    return owners, rows - first, (first >= 0) & (first <= rows) & (rows < starts[1:][owners])


def _write(call: Call, owners: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
    """A row whose position, page or place in the batch is negative is padding, and is not stored.

    The host cannot know which those are. So they store a real row a second time, or, if there is
    none, write the cache's first row back as it is.
    """
    if call.page_table is not None:
        size = call.k.shape[1]
        pages, slots = call.page_table[owners, positions.clamp(min=0) // size], positions % size
    else:
        pages, slots = owners if call.cache_rows is None else call.cache_rows[owners], positions
    real = pages.minimum(positions) >= 0
    any_real, first = real.max(0)
    rows = progression(k.device, 0, 1, len(real)).where(real, first)
    place = pages[rows] * any_real, slots[rows] * any_real
    for cache, new in ((call.k, k), (call.v, v)):
        cache[place] = new.flatten(0, -3)[rows].where(any_real, cache[0, 0])
