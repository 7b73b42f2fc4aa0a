"""What the host does for each call, beyond what the serving kernel's does: it fills in descales."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fa4opt.runtime.lasting import lasting_tensor

ONE_AS_BITS = 0x3F800000


@cache
def _ones(device: int) -> torch.Tensor:
    """Its strides are zero, so it serves any request and head. An axis of length 1 might be given
    another stride on its way to the kernel."""
    return lasting_tensor(device, [ONE_AS_BITS]).view(torch.float32).expand(2, 2)


def with_descales(serving_call: Callable[..., None]) -> Callable[..., None]:
    def run(
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        scale: float,
        query_starts: Any,
        key_starts: Any,
        key_lengths: Any,
        page_table: Any,
        sinks: Any,
        q_descale: Any = None,
        k_descale: Any = None,
        v_descale: Any = None,
    ) -> None:
        given = (q_descale, k_descale, v_descale)
        descales = [_ones(q.get_device()) if each is None else each for each in given]
        indices = (query_starts, key_starts, key_lengths, page_table)
        serving_call(q, k, v, out, lse, scale, *indices, sinks, *descales)

    return run
