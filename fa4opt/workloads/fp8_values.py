"""Draws the stored values of an FP8 case, and their descales."""

import math
from typing import NamedTuple

import torch

from fa4opt.workloads import scores
from fa4opt.workloads.fp8_cases import Granularity
from fa4opt.workloads.quantizing import LARGEST

# Of Q, K and V: stored values are this many times the real ones, so 448 is six deviations or more.
GAINS = (48.0, 60.0, 72.0)
SHARPNESS = 8  # times the usual scores. Rounding a bf16 Q to e4m3 then exceeds the budget.

NEEDLES = 8  # in each request; together they have a third of the weight
_NEEDLE_COLUMNS, _NEEDLE_CARRIER = 16, 2  # columns of Q that hold one value, to find the needles
_STAIR_CARRIER = 32


class Keys(NamedTuple):
    """Every key that the cache holds."""

    slots: tuple[torch.Tensor, ...]  # the index into K and V
    requests: torch.Tensor
    positions: torch.Tensor
    lengths: torch.Tensor  # of each one's request


class DescaleTables:
    """The memory behind the three descales, and the views of it that a kernel gets."""

    def __init__(self, kind: Granularity, requests: int, kv_heads: int, device: str) -> None:
        self.kind = kind
        size = (
            kv_heads if kind in ("head", "request") else 1,
            requests if kind == "request" else 1,
        )
        self.memory = torch.ones((3, *size), device=device)
        self.views = list(self.memory.mT.expand(3, requests, kv_heads))

    def fill(self, usual: tuple[float, ...], generator: torch.Generator | None) -> None:
        """With a generator, descales that may differ do so, by up to twice."""
        self.memory.zero_()
        if generator and self.kind in ("head", "request"):
            self.memory.uniform_(-0.5, 0.5, generator=generator)
        self.memory.exp2_().mul_(self.memory.new_tensor(usual)[:, None, None])


def store_normal(
    tensors: list[torch.Tensor], values: list[torch.Tensor], scaled: bool
) -> tuple[float, ...]:
    """Round values of about unit variance into Q, K and V. Returns the descales."""
    gains = [
        gain if scaled and tensor.element_size() == 1 else 1.0
        for tensor, gain in zip(tensors, GAINS, strict=True)
    ]
    for tensor, real, gain in zip(tensors, values, gains, strict=True):
        tensor.copy_(real.mul_(gain).clamp_(-LARGEST, LARGEST))
    return tuple(1 / gain for gain in gains)


def plant_needles(
    values: list[torch.Tensor], keys: Keys, scale: float, generator: torch.Generator
) -> None:
    """Give V a mean of 1, and a few keys far larger scores and values of their own.

    Products of one sign pile up in an accumulator, which then drops the low bits of each new one.
    With a mean of zero they cancel, and the loss does not show.
    """
    q, k, v = values
    spacing = (keys.lengths // NEEDLES).clamp(min=1)
    offsets = (keys.requests + 1) * (generator.initial_seed() % 1009 + 4099)
    chosen = (keys.positions + offsets) % spacing == 0
    slots = tuple(index[chosen] for index in keys.slots)
    # Other keys' scores are about normal, so their mean weight is e^(1/2).
    score = ((keys.lengths[chosen] / (2 * NEEDLES)).log() + 0.5).clamp(min=0)
    needles = k[slots] / 4
    columns = needles[..., :_NEEDLE_COLUMNS].uniform_(0.9, 1.1, generator=generator)
    columns *= score[:, None, None] / (_NEEDLE_COLUMNS * _NEEDLE_CARRIER * scale)
    q[..., :_NEEDLE_COLUMNS] = _NEEDLE_CARRIER
    k[..., :_NEEDLE_COLUMNS] = 0
    k[slots] = needles
    own = 2 * v[slots]
    v += 1
    v[slots] = own


def build_stairs(
    values: list[torch.Tensor], keys: Keys, scale: float, generator: torch.Generator
) -> float:
    """Make Q and K whole numbers whose scores rise and fall. Returns their joint descale.

    The tensor core keeps only 14 bits of a sum of e4m3 products. These sums need no more, so the
    case tests the rescaling and not that.
    """
    q, k, _ = values
    q.sign_()[..., 0].uniform_(0.85 * _STAIR_CARRIER, 1.15 * _STAIR_CARRIER, generator=generator)
    q.round_()
    widths, steps = map(keys.positions.new_tensor, (scores.STAIR_WIDTHS, scores.STAIR_STEPS))
    heads = torch.arange(k.shape[-2], device=k.device)
    steps = steps[(keys.requests[:, None] * len(heads) + heads) % len(steps)]
    levels = scores.stair_levels(keys.positions, widths[keys.requests % len(widths)])
    k.sign_()[..., 0][keys.slots] = (levels[:, None] * steps).to(k)
    return math.log(2) / (_STAIR_CARRIER * scale)
