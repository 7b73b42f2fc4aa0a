"""A variant's mask in the forms that peers take. All of this is done once, outside the timing."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fa4opt.core.errors import RunFailed
from fa4opt.variants import eager, files
from fa4opt.variants.program import Node
from fa4opt.variants.store import program_named
from fa4opt.worker.peers import terms
from fa4opt.workloads.attention import Attention

BLOCK = 128
AT_ONCE = 2**27  # scores


class Mask(NamedTuple):
    lists: Any  # as a `BlockMask` has them: the partial blocks, then the full ones
    # The same mask in a form that kernels have built in, if it has one.
    sides: tuple[int | None, int | None] | None  # of a window
    documents: Tensor | None  # the starts of those in one request, each of which is causal

    @property
    def is_causal(self) -> bool:
        return self.sides == (None, 0)


def require_plain(peer: str, workload: Attention) -> None:
    terms.require("with a variant", workload, called=f"{peer} with a variant")
    if workload.ragged or workload.causal:
        raise RunFailed(f"{peer} is timed with a variant only on dense shapes with no other mask")


def places(workload: Attention, device: Any, *roots: Node) -> Iterator[eager.Places]:
    """Runs of queries. Requests and heads that `roots` do not tell apart count as one."""
    read = frozenset().union(*(each.inputs for each in roots))
    queries, keys = workload.max_queries, workload.max_keys
    sizes = workload.request_count if "b" in read else 1, workload.heads if "h" in read else 1
    b, h, q, k = torch.meshgrid(
        *(torch.arange(size, device=device) for size in (*sizes, queries, keys)), indexing="ij"
    )
    b, h, q, k = b[:, :1, :1, :1], h[:1, :, :1, :1], q[:1, :1, :, :1], k[:1, :1, :1]
    for rows in q.split(max(1, AT_ONCE // (sizes[0] * sizes[1] * keys * BLOCK)) * BLOCK, 2):
        yield eager.Places(b, h, rows, k, queries, keys)


def size_of(each: eager.Places) -> torch.Size:
    return torch.broadcast_shapes(*(index.shape for index in each[:4]))


@lru_cache(maxsize=1)
def mask_of(workload: Attention, device: Any) -> Mask | None:
    if not (mask_mod := files.load(workload.variant).mask_mod):
        return None
    counts, rows = [], []
    for each in places(workload, device, program_named(workload.variant).mask):
        seen = eager.visible(mask_mod, each).expand(size_of(each)).view(torch.uint8)
        padded = pad(seen, (0, -seen.shape[3] % BLOCK, 0, -seen.shape[2] % BLOCK))
        by_row = padded.unflatten(3, (-1, BLOCK)).sum(-1, dtype=torch.int16)
        counts.append(by_row.unflatten(2, (-1, BLOCK)).sum(3))
        if seen.shape[:2] == (1, 1):
            first, last = seen.argmax(-1), seen.shape[3] - 1 - seen.flip(-1).argmax(-1)
            rows.append(torch.stack([first, last, seen.sum(-1)]).flatten(1))
    count, lists = torch.cat(counts, 2), []
    for kind in ((count > 0) & (count < BLOCK**2), count == BLOCK**2):
        lists += [
            kind.sum(-1).int(),
            kind.int().argsort(dim=-1, descending=True, stable=True).int(),
        ]
    square = rows and workload.max_queries == workload.max_keys
    return Mask(tuple(lists), *(_built_in(*torch.cat(rows, 1)) if square else (None, None)))


def _built_in(first: Tensor, last: Tensor, count: Tensor) -> tuple[Any, Any]:
    """From each query's first and last visible key, and how many it sees."""
    own, end = torch.arange(len(first), device=first.device), len(first) - 1
    left, right = int((own - first).max()), int((last - own).max())
    if not torch.equal(last - first + 1, count) or min(left, right) < 0:
        return None, None
    if torch.equal(first, (own - left).clamp(min=0)) and torch.equal(
        last, (own + right).clamp(max=end)
    ):
        return tuple(None if side == end else side for side in (left, right)), None
    if torch.equal(last, own) and torch.equal(first, own.where(first == own, 0).cummax(0).values):
        return None, own[first == own]
    return None, None


def block_mask(workload: Attention, mask: Mask, mask_mod: Any = None) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    lengths = workload.max_queries, workload.max_keys
    return BlockMask.from_kv_blocks(
        *mask.lists, BLOCK_SIZE=BLOCK, mask_mod=mask_mod, seq_lengths=lengths
    )  # type: ignore[misc]
