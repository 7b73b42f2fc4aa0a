"""Draws Q, K and V for a case, so that the scores take a chosen course along the keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from fa4opt.workloads.arguments import DESCALES, Arguments
from fa4opt.workloads.quantizing import LARGEST, quantize
from fa4opt.workloads.setups import Setup

# Log2 units by which scores rise from one run of keys to the next. Rows scatter 15% around these,
# so they fall on both sides of any threshold. The last overflows float32 if nothing is rescaled.
STAIR_STEPS = (1, 2, 3, 4, 6, 8, 10, 12, 16, 48)
STAIR_WIDTHS = (64, 128, 192)
RISE, RISE_WIDTH = 16, 64  # log2 units a run of keys, which passes any threshold in any tile
_CARRIER, _FP8_CARRIER = 8, 32  # the value in the columns of Q that carry the course

# Of Q, K and V in FP8: stored values are this many times the real ones, so 448 is six deviations.
GAINS = (48.0, 60.0, 72.0)
SHARPNESS = 8  # times the usual scores. Rounding a bf16 Q to e4m3 then exceeds the budget.
NEEDLES = 8  # in each request; together they have a third of the weight
_NEEDLE_COLUMNS, _NEEDLE_CARRIER = 16, 2  # columns of Q that hold one value, to find the needles


class Keys(NamedTuple):
    """Every key that K holds."""

    slots: tuple[Tensor, ...]  # the index into K and V
    requests: Tensor
    positions: Tensor
    lengths: Tensor  # of each one's request


class Operands:
    """Fills the Q, K and V of `given`, which also gets the descales of an FP8 case."""

    def __init__(self, case: Setup, given: Arguments, keys: Callable[[], Keys]) -> None:
        self._case, self._keys, self.given = case, keys, given
        self.descales: Tensor | None = None  # the memory behind all three
        if (work := case.workload).dtype == "fp8":
            heads = work.kv_heads if case.descales in ("head", "request") else 1
            requests = work.request_count if case.descales == "request" else 1
            self.descales = torch.ones((3, heads, requests), device=given.q.device)
            views = self.descales.mT.expand(3, work.request_count, work.kv_heads)
            named = [*zip(DESCALES, views, strict=True)][work.wide_queries :]
            self.given = given if case.descales == "none" else given._replace(**dict(named))
        if case.capture:
            self._store(case.capture())

    def draw(self, generator: Generator) -> None:
        q, k, v = self.given[:3]
        if self._case.capture:
            # Negating columns of V gives an output that nobody knows, and changes no score and no
            # rounding error.
            signs = torch.empty(v[:, :1].shape, device=v.device).bernoulli_(generator=generator)
            v.copy_(v.float() * (2 * signs - 1))
        elif self._case.values == "sunken":
            for tensor, value in ((q, 64), (k, -64), (v, 1)):
                tensor.fill_(value)
        elif self.descales is not None:
            self._draw_in_fp8(self.descales, generator)
        else:
            for tensor in (q, k, v):
                tensor.normal_(generator=generator)
            if self._case.values == "stairs":
                step = self._build_stairs(q.mul_(0.25), _CARRIER, generator)
                self._store_levels(k, step)
            elif self._case.workload.rising:
                self._build_rise(q, k)

    def _store(self, captured: list[Tensor]) -> None:
        if self.descales is not None:
            rows = (each.to(self.descales.device).flatten(0, 1) for each in captured)
            *captured, descales = quantize(*rows, wide_queries=self._case.workload.wide_queries)
            for table, descale in zip(self.descales, descales, strict=True):
                if descale is not None:
                    table.copy_(descale[:, None])
        for tensor, values in zip(self.given[:3], captured, strict=True):
            tensor.copy_(values.reshape(tensor.shape))

    def _draw_in_fp8(self, descales: Tensor, generator: Generator) -> None:
        case, stored = self._case, self.given[:3]
        q, k, v = (
            torch.randn(each.shape, generator=generator, dtype=torch.bfloat16, device=each.device)
            for each in stored
        )
        scaled = case.descales != "none" and case.values != "stairs"
        gains = [g if scaled and t.itemsize == 1 else 1 for t, g in zip(stored, GAINS, strict=True)]
        usual = [1 / gain for gain in gains]
        descales.zero_()
        if case.values == "stairs":
            # The tensor core keeps only 14 bits of a sum of e4m3 products. Sums of whole numbers
            # need no more, so the case tests the rescaling and not that.
            usual[1] = self._build_stairs(q.sign_(), _FP8_CARRIER, generator)
            q.round_()
            self._store_levels(k.sign_(), 1)
        elif case.descales in ("head", "request"):  # those that may differ do so, by up to twice
            descales.uniform_(-0.5, 0.5, generator=generator)
        if case.values == "needles":
            self._plant_needles(q, k, v, generator)
        elif case.values == "sharp":
            usual[1] *= SHARPNESS
        descales.exp2_().mul_(descales.new_tensor(usual)[:, None, None])
        for tensor, real, gain in zip(stored, (q, k, v), gains, strict=True):
            tensor.copy_(real.mul_(gain).clamp_(-LARGEST, LARGEST))

    def _build_stairs(self, q: Tensor, carrier: float, generator: Generator) -> float:
        """Returns the value in column 0 of K that raises a score by about one log2 unit."""
        q[..., 0].uniform_(0.85 * carrier, 1.15 * carrier, generator=generator)
        return math.log(2) / (carrier * self.given.scale)

    def _store_levels(self, k: Tensor, unit: float) -> None:
        """Each run of keys is a step up from the last, four times over, and then a step down."""
        keys, heads = self._keys(), torch.arange(k.shape[-2], device=k.device)
        widths = STAIR_WIDTHS[-1:] if self._case.workload.backward else STAIR_WIDTHS
        width = heads.new_tensor(widths)[keys.requests % len(widths)]
        levels = 4 - (keys.positions // width % 8 - 4).abs()
        turns = (keys.requests[:, None] * len(heads) + heads) % len(STAIR_STEPS)
        steps = heads.new_tensor(STAIR_STEPS)[turns]
        k[..., 0][keys.slots] = (levels[:, None] * steps * unit).to(k)

    def _build_rise(self, q: Tensor, k: Tensor) -> None:
        """Scores rise all the way towards the first key.

        Kernels visit keys from the last to the first, so they meet a new maximum in every tile. One
        column counts runs and the other sixteens of runs, since 16 bits cannot count them all.
        """
        keys = self._keys()
        runs = keys.positions // RISE_WIDTH
        step = 2 ** math.ceil(math.log2(RISE * math.log(2) / (_CARRIER * self.given.scale)))
        columns = torch.stack([runs % 16, runs - runs % 16], -1)[:, None] * -float(step)
        q[..., :2], k[..., :2][keys.slots] = _CARRIER, columns.to(k)

    def _plant_needles(self, q: Tensor, k: Tensor, v: Tensor, generator: Generator) -> None:
        """Give V a mean of 1, and a few keys far larger scores and values of their own.

        Products of one sign pile up in an accumulator, which then drops the low bits of each new
        one. With a mean of zero they cancel, and the loss does not show.
        """
        keys = self._keys()
        spacing = (keys.lengths // NEEDLES).clamp(min=1)
        offsets = (keys.requests + 1) * (generator.initial_seed() % 1009 + 4099)
        chosen = (keys.positions + offsets) % spacing == 0
        slots = tuple(index[chosen] for index in keys.slots)
        # Other keys' scores are about normal, so their mean weight is e^(1/2).
        score = ((keys.lengths[chosen] / (2 * NEEDLES)).log() + 0.5).clamp(min=0)
        needles = k[slots] / 4
        columns = needles[..., :_NEEDLE_COLUMNS].uniform_(0.9, 1.1, generator=generator)
        columns *= score[:, None, None] / (_NEEDLE_COLUMNS * _NEEDLE_CARRIER * self.given.scale)
        q[..., :_NEEDLE_COLUMNS] = _NEEDLE_CARRIER
        k[..., :_NEEDLE_COLUMNS] = 0
        k[slots] = needles
        own = 2 * v[slots]
        v += 1
        v[slots] = own
