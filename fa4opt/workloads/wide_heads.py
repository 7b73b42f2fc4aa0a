"""Heads of 512, whose output does not fit a warpgroup's registers. Each half of V is a launch."""

from dataclasses import replace

from fa4opt.workloads.features import Features

WIDE_HEAD, HALF = 512, 256


def launches_of(call: Features) -> list[Features]:
    is_wide = call.head_dim <= call.head_dim_v == WIDE_HEAD and not call.latent
    if is_wide and call.dtype != "fp8" and not call.backward:
        return [replace(call, head_dim_v=HALF)] * 2
    return [call]
