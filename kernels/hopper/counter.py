"""Tile counters for dynamic persistence.

A launch leaves its counter at zero, so launches that follow each other can share one. Launches
that may overlap must not: each stream has its own, and so has each graph.
"""

import torch

_of_stream: dict[tuple[int, int], torch.Tensor] = {}
_of_capture: dict[tuple[int, int], tuple[int, torch.Tensor]] = {}


def tile_counter(device: int) -> torch.Tensor:
    stream = torch._C._cuda_getCurrentRawStream(device)  # a Stream object is slow to make
    key = (device, stream)
    if not (stream and torch.cuda.is_current_stream_capturing()):  # stream 0 cannot be captured
        if key not in _of_stream:
            _of_stream[key] = torch.zeros(1, dtype=torch.int32, device=device)
        return _of_stream[key]

    from cuda.bindings import driver

    capture = int(driver.cuStreamGetCaptureInfo(driver.CUstream(stream))[2])
    if key not in _of_capture or _of_capture[key][0] != capture:
        # This memory belongs to the graph, and the graph zeroes it once a replay.
        _of_capture[key] = capture, torch.zeros(1, dtype=torch.int32, device=device)
    return _of_capture[key][1]
