"""Masks under which a query also sees some later keys: images, and windows with two sides.

A causal call gives the keys up to a query's own. Read backwards, the later ones are causal too.
The two results are merged by their log-sum-exps.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fa4opt.flash import merge_attention
from fa4opt.flash.vllm import flash_attn_varlen_func

Tensor = torch.Tensor


class Images(NamedTuple):
    """A step's tokens that are in an image, each image from its last token to its first."""

    rows: Tensor  # among the step's queries
    owners: Tensor  # their requests
    places: Tensor  # among their requests' keys
    starts: Tensor
    longest: int


def images_in(
    spans: Iterable[tuple[int, int, int]], queries: Any, keys: Any, device: torch.device
) -> Images | None:
    """A span is a request, and an image's first and last key in it. The lengths are the host's."""
    ends, found = np.cumsum(queries), []
    for request, first, last in spans:
        length = int(keys[request])
        places = np.arange(min(last, length - 1), max(first, length - queries[request]) - 1, -1)
        if len(places) > 1:
            rows = places + ends[request] - length
            found.append(np.stack([rows, np.full_like(places, request), places]))
    if not found:
        return None
    lengths = [each.shape[1] for each in found]
    rows, owners, places = torch.as_tensor(np.concatenate(found, 1), device=device)
    starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
    return Images(rows, owners, places, starts, max(lengths))


def add_images(
    out: Tensor, lse: Tensor, q: Tensor, cache: Any, table: Tensor, images: Images, **options: Any
) -> None:
    """`out` and `lse` are the causal results. `cache` has the keys and the values, in pages."""
    page_size = cache[0].shape[1]
    slots = table[images.owners, images.places // page_size], images.places % page_size
    operands = _picked(q, images.rows), *(_picked(each, slots) for each in cache)
    later, later_lse = _attend_backwards(operands, images.starts, images.longest, options)
    merged, _ = merge_attention([out[images.rows], later], [lse[:, images.rows], later_lse])
    out[images.rows] = merged.to(out.dtype)


def attend_around(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, reach: int, **options: Any
) -> Tensor:
    """Each query sees its own key, and `reach` keys on either side, in packed requests."""
    earlier, lse = flash_attn_varlen_func(
        *(q, k, v, longest, starts, longest, starts),
        causal=True,
        window_size=[reach, 0],
        return_softmax_lse=True,
        **options,
    )
    if not reach:
        return earlier
    options["window_size"] = [reach - 1, 0]
    operands = [each.flip(0) for each in (q, k, v)]
    later, later_lse = _attend_backwards(operands, len(q) - starts.flip(0), longest, options)
    return merge_attention([earlier, later.flip(0)], [lse, later_lse.flip(1)])[0]


def of_further_call(options: dict[str, Any]) -> dict[str, Any]:
    """From a call's arguments, those of its `Features.further_call`."""
    return options | {"s_aux": None, "return_softmax_lse": True}


def _attend_backwards(operands: Any, starts: Tensor, longest: int, options: Any) -> Any:
    others = (starts.diff() - 1).clamp(min=0)  # with one key fewer, no query sees its own
    sizes = longest, starts, longest, starts, others
    q, k, v = operands
    return flash_attn_varlen_func(q, k, v, *sizes, causal=True, **of_further_call(options))


def _picked(tensor: Tensor, index: Any) -> Tensor:
    """PyTorch does not index every type, but it indexes their bytes."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype)
