"""Draws Q and a latent cache for a case. The rotary channels steer the scores, since they are
seldom part of V."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from fa4opt.workloads.arguments import Arguments
from fa4opt.workloads.features import LATENT_CHANNELS, ROTARY_CHANNELS
from fa4opt.workloads.latent_rows import store_scaled
from fa4opt.workloads.quantizing import LARGEST
from fa4opt.workloads.values import GAINS, SHARPNESS, Keys, Operands

AT_ONCE = 2**16  # keys that are rounded
CARRIER = 32


class LatentOperands(Operands):
    def __init__(self, case: Any, given: Arguments, keys: Callable[[], Keys]) -> None:
        self._case, self._keys, work = case, keys, case.workload
        scaled = work.dtype == "fp8" and case.descales != "none" and not work.row_scales
        of_q, of_k = (torch.ones(1, device=given.q.device) if scaled else None for _ in "QK")
        self.given = given._replace(q_descale=None if work.wide_queries else of_q, k_descale=of_k)

    def draw(self, generator: Generator) -> None:
        given, work = self.given, self._case.workload
        dtype = torch.float16 if work.dtype == "fp16" else torch.bfloat16
        q, k = (
            each.new_empty((*each.shape[:-1], work.head_dim), dtype=dtype).normal_(
                generator=generator
            )
            for each in (given.q, given.k)
        )
        unit = self._steer(q, k, generator)
        usual = self._case.values in ("normal", "sharp")
        gains = (1, 1 / unit) if unit else GAINS[:2] if usual else (4, 2)
        self._keep(q, (given.qv, given.q), given.q_descale, gains[0])
        caches: list[Any] = [(k, (given.v, given.k))]
        if (extra := given.extra_k) is not None:  # it holds some of the same keys, in other places
            rows = torch.arange(extra.shape[:2].numel(), device=k.device) * 7 % k.shape[:2].numel()
            caches.append((k.flatten(0, 1)[rows].unflatten(0, extra.shape[:2]), (None, extra)))
        for real, stored in caches:
            if work.row_scales:
                step = max(1, AT_ONCE // real.shape[1])
                for part, values in zip(stored[1].split(step), real.split(step), strict=True):
                    store_scaled(part, values)
            else:
                self._keep(real, stored, given.k_descale, gains[1])

    def _steer(self, q: Tensor, k: Tensor, generator: Generator) -> float | None:
        """Returns the value of which all of K are whole multiples, if there is one."""
        values, work, unit = self._case.values, self._case.workload, None
        latent = q[..., :-ROTARY_CHANNELS], k[..., :-ROTARY_CHANNELS]
        rotary = q[..., -ROTARY_CHANNELS:], k[..., -ROTARY_CHANNELS:]
        if work.row_scales:  # so that a key's scales differ
            k[..., : LATENT_CHANNELS // 4] *= 0.25
            k[..., LATENT_CHANNELS // 2 : LATENT_CHANNELS * 3 // 4] *= 1.5
        if values == "sunken":
            q.fill_(64), k.fill_(-64)
        elif values == "stairs" and work.query_dtype == "fp8":
            # The tensor core keeps 14 bits of a sum of e4m3 products. Whole numbers need no more.
            q.sign_(), k.sign_()
            unit = self._build_stairs(rotary[0], CARRIER, generator)
            self._store_levels(rotary[1], 1)
            q.round_(), k.mul_(unit)
        elif values == "stairs":
            q.mul_(0.25)
            self._store_levels(rotary[1], self._build_stairs(rotary[0], CARRIER, generator))
        elif values == "sharp":
            q.mul_(SHARPNESS if self.given.q_descale is None else 1)
        elif values == "needles":
            # Queries that sum to 0 over the latent channels do not see the mean that V gets.
            latent[0][..., 1::2] = -latent[0][..., ::2]
            self._plant_needles(*rotary, latent[1], generator)
        elif work.rising:
            self._build_rise(*rotary)
        return unit

    def _keep(self, real: Tensor, stored: Any, descale: Tensor | None, gain: float) -> None:
        """`stored` is the tensors of the latent and the rotary channels, or None and one of all."""
        if descale is not None:
            sharp = self._case.values == "sharp" and descale is self.given.q_descale
            descale.fill_((SHARPNESS if sharp else 1) / gain)
            real.mul_(gain)
        if stored[1].itemsize == 1:
            real.clamp_(-LARGEST, LARGEST)
        stored[1].copy_(real[..., -stored[1].shape[-1] :])
        if stored[0] is not None:
            stored[0].copy_(real[..., :LATENT_CHANNELS])
