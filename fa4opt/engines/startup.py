"""What a backend does once, before the engine serves its first request."""

from collections.abc import Iterable

import torch

from fa4opt.core.cards import SM90
from fa4opt.core.errors import BadInput
from fa4opt.engines.recorder import Steps, recorder
from fa4opt.runtime import launchers
from fa4opt.runtime.choices import AsRagged, ragged_kernel
from fa4opt.workloads.classes import SizeClass
from fa4opt.workloads.features import Features
from fa4opt.workloads.ragged import Batch
from fa4opt.workloads.wide_heads import launches_of

_DECODE, _PREFILL = SizeClass.of(8, 8, 1), SizeClass.of(1, 2048, 2048)


def refuse(needs: dict[str, object]) -> None:
    """Raise if any of these is true, naming all that are."""
    if named := [name for name, needed in needs.items() if needed]:
        raise BadInput(f"fa4opt's attention backend does not support {', '.join(named)}")


def takes_head_size(size: int) -> bool:
    kernel = ragged_kernel(SM90.name)
    call, *_ = launches_of(Features(head_dim=size))
    return bool(kernel and kernel.takes(Batch.of(call, [(1, 1)])))


def load(calls: Iterable[Features], device: torch.device) -> None:
    for call in dict.fromkeys(each for whole in calls for each in launches_of(whole)):
        for sizes in (_DECODE, _PREFILL):
            launchers.ragged_launcher(AsRagged(call, sizes), device)


def prepare(layers: Iterable[Features], device: torch.device) -> Steps | None:
    """Load the layers' binaries, so that no request waits for a compile or meets a refusal.

    Returns where to record these layers' steps, if `FA4OPT_RECORD` is set.
    """
    layers = [each for layer in layers for each in launches_of(layer)]
    load(layers, device)
    return active.steps_of(layers) if (active := recorder()) else None
