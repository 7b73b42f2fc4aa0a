"""Queries and keys whose scores take a chosen course along the keys."""

import math

import torch

# Log2 units by which scores rise from one run of keys to the next. Rows scatter 15% around these,
# so they fall on both sides of any threshold. The last overflows float32 if nothing is rescaled.
STAIR_STEPS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 48)
STAIR_WIDTHS = (64, 128, 192)
RISE, RISE_WIDTH = 16, 64  # log2 units a run of keys, which passes any threshold in any tile
_CARRIER = 8  # the value in the columns of Q that carry the course


def carry_stairs(q: torch.Tensor, generator: torch.Generator) -> None:
    q.mul_(0.25)
    q[..., 0].uniform_(0.85 * _CARRIER, 1.15 * _CARRIER, generator=generator)


def stair_levels(positions: torch.Tensor, widths: torch.Tensor) -> torch.Tensor:
    """Each run of keys is a step up from the last, four times over, and then a step down."""
    return 4 - (positions // widths % 8 - 4).abs()


def stairs(
    positions: torch.Tensor, widths: torch.Tensor, steps: torch.Tensor, scale: float
) -> torch.Tensor:
    """Column 0 of K, by position and head."""
    return stair_levels(positions, widths)[..., None] * steps * math.log(2) / (_CARRIER * scale)


def carry_rise(q: torch.Tensor) -> None:
    q[..., :2] = _CARRIER


def rise(positions: torch.Tensor, scale: float) -> torch.Tensor:
    """Columns 0 and 1 of K, by position: scores rise all the way towards the first key.

    Kernels visit keys from the last to the first, so they meet a new maximum in every tile. One
    column counts runs and the other sixteens of runs, since 16 bits cannot count them all.
    """
    runs = positions // RISE_WIDTH
    step = 2 ** math.ceil(math.log2(RISE * math.log(2) / (_CARRIER * scale)))
    return torch.stack([runs % 16, runs - runs % 16], -1)[..., None, :] * -float(step)
