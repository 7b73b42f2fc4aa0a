"""Small int32 tensors on the device that outlive a call, and are never freed.

They come from the driver, because torch's allocator may be serving a CUDA graph's pool. Inductor
refuses a tensor that outlives a call there, and other graphs reuse one that was freed.
"""

from array import array
from collections.abc import Iterable

import torch
from cuda.bindings import driver

from fa4opt.runtime.loader import driver_call

KEPT_PROGRESSIONS = 16384
LONGEST_KEPT = 1025
TABLE_WORDS = 2048

_progressions: dict[tuple[torch.device, int, int, int], torch.Tensor] = {}
_tables: dict[tuple[torch.device, range, range, int], torch.Tensor] = {}


def progression(device: torch.device, first: int, step: int, count: int) -> torch.Tensor:
    """`count` values that rise by `step`, for reading only. A kept one costs no launch.

    Only so many are kept, since a growing cache asks for new ones at every step.
    """
    key = (device, first, step, count)
    if (kept := _progressions.get(key)) is not None:
        return kept
    if len(_progressions) < KEPT_PROGRESSIONS and 0 < count <= LONGEST_KEPT:
        return _progressions.setdefault(key, _row_of_table(device, first, step, count))
    if not step:
        return torch.full((count,), first, dtype=torch.int32, device=device)
    return torch.arange(first, first + count * step, step, dtype=torch.int32, device=device)


def _row_of_table(device: torch.device, first: int, step: int, count: int) -> torch.Tensor:
    """An upload takes longer than a launch, so one also brings what a growing cache asks for next:
    the next steps, or for a constant the next values."""
    rows = max(1, TABLE_WORDS // max(8, count))
    if first + rows + (step + rows) * count >= 2**31:
        rows = 1
    row = (step or first) % rows
    around = range((step or first) - row, (step or first) - row + rows)
    firsts, steps = (range(first, first + 1), around) if step else (around, range(1))
    if (table := _tables.get(key := (device, firsts, steps, count))) is None:
        values = [a + index * b for a in firsts for b in steps for index in range(count)]
        table = _tables[key] = lasting_tensor(device.index, values).view(rows, count)
    return table[row]


def lasting_tensor(device: int, values: Iterable[int]) -> torch.Tensor:
    words = array("i", values)
    memory = _DeviceWords(_upload(device, words), len(words))
    return torch.as_tensor(memory, device=torch.device("cuda", device))


class _DeviceWords:
    """Describes device memory to `torch.as_tensor`."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "<i4",
            "data": (address, False),
            "version": 2,
        }


def _upload(device: int, words: "array[int]") -> int:
    """This works during a capture too, and adds nothing to the graph: the thread's capture mode is
    relaxed, and the copy runs on a stream that is not being captured."""
    source, size = words.buffer_info()[0], len(words) * words.itemsize
    context = driver_call("cuDevicePrimaryCtxRetain", driver_call("cuDeviceGet", device))
    driver_call("cuCtxPushCurrent", context)
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = driver_call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        memory = driver_call("cuMemAlloc", size)
        stream = driver_call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        driver_call("cuMemcpyHtoDAsync", memory, source, size, stream)
        driver_call("cuStreamSynchronize", stream)
        driver_call("cuStreamDestroy", stream)
    finally:
        driver_call("cuThreadExchangeStreamCaptureMode", mode)
        driver_call("cuCtxPopCurrent")
    return int(memory)
