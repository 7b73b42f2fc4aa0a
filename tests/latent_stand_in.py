"""The latent kernel's contract in plain PyTorch, with faults that the gate must find."""

from typing import Any

import torch

from fa4opt.workloads import arguments
from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.latent_rows import read_scaled


def _rows(given: Any, cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    index = (slots // cache.shape[1], slots % cache.shape[1], torch.zeros_like(slots))
    if given.v is not None:
        return torch.cat([given.v[index].float(), cache[index].float()], -1)
    plain = cache.shape[-1] == given.q.shape[-1]
    return cache[index].float() if plain else read_scaled(cache, index).float()


def _chosen(given: Any, row: int, fault: str) -> torch.Tensor:
    lists = [(given.k, given.chosen_keys, given.chosen_counts)]
    if given.extra_k is not None and fault != "no second cache":
        lists.append((given.extra_k, given.extra_keys, given.extra_counts))
    found = []
    for cache, keys, counts in lists:
        whole = counts is None or fault == "no counts"
        slots = keys[row, : None if whole else max(0, int(counts[row]))].long()
        if fault == "absent keys are the first":
            slots = slots.clamp(min=0)
        slots = slots[(slots >= 0) & (slots < cache.shape[:2].numel())]
        found.append(_rows(given, cache, slots.unique() if fault == "no repeats" else slots))
    return torch.cat(found)


def _queries(given: Any, causal: bool, fault: str) -> Any:
    """Each one's row, and the keys that it sees."""
    if given.chosen_keys is not None:
        yield from ((row, _chosen(given, row, fault)) for row in range(len(given.q)))
        return
    starts, size = given.query_starts.tolist(), given.k.shape[1]
    for request, length in enumerate(given.key_lengths.tolist()):
        start, end = starts[request], min(starts[request + 1], len(given.q))
        if 0 <= start < end:
            places = torch.arange(max(0, length), device=given.q.device)
            slots = given.page_table[request, places // size].long() * size + places % size
            keys = _rows(given, given.k, slots)
            for row in range(start, end):
                hidden = end - 1 - row if causal and fault != "no mask" else 0
                yield row, keys[: max(0, length - hidden)]


def latent_attention(causal: bool, *ordered: Any, fault: str = "") -> None:
    given: Any = Arguments(**dict(zip(arguments.LATENT, ordered, strict=False)))
    apart = given.v is not None
    q = torch.cat([given.qv.float(), given.q.float()], -1) if apart else given.q.float()
    of_q, of_k = (1 if each is None else float(each) for each in given.descales[:2])
    for row, keys in _queries(given, causal, fault):
        scores = q[row].double() @ keys.double().T * (given.scale * of_q * of_k)
        lse, out = scores.logsumexp(-1), scores.softmax(-1).float() @ keys[:, :512] * of_k
        if given.sinks is not None and fault != "no sinks":
            out *= (lse - given.sinks).sigmoid().nan_to_num()[:, None]
        given.out[row] = out
        if given.lse is not None:
            by_request = given.lse[None] if given.lse.ndim == 2 else given.lse
            by_request[row // by_request.shape[2], :, row % by_request.shape[2]] = lse
