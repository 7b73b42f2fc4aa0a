"""Zeroed counters on the device, for kernels that draw tickets or count arrivals."""

import ctypes
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from fa4opt.runtime.lasting import lasting_tensor
from fa4opt.runtime.loader import driver_call

_NOT_CAPTURING = -1
_SEMAPHORE_BYTES = 64  # no smaller than any `sem_t`
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class _Block(NamedTuple):
    """Counters that one graph at a time may hold."""

    counters: torch.Tensor
    free: ctypes.c_void_p  # a semaphore, which the driver posts when the graph is gone


class Counters:
    """Hands out int32 counters that start at zero, and that each launch must leave at zero.

    Launches that follow each other can then share them with no memset in between. Launches that
    may overlap must not, so each stream has its own, and so has each captured graph. Those of a
    graph that has been destroyed go to a later one. Ask for few sizes.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, int, int, bool], tuple[int, torch.Tensor]] = {}
        self._blocks: dict[tuple[int, int], list[_Block]] = {}

    def get(self, device: int, size: int = 1) -> torch.Tensor:
        """`size` counters for the current stream of `device`, which must be the current device."""
        stream, capture, graph = _current_stream(device)
        key = (device, stream, size, graph is None)
        kept = self._kept.get(key)
        if kept is None or kept[0] != capture:
            made = (
                self._lend(device, size, graph)
                if graph is not None
                else lasting_tensor(device, [0] * size)
            )
            kept = self._kept[key] = capture, made
        return kept[1]

    def _lend(self, device: int, size: int, graph: Any) -> torch.Tensor:
        blocks = self._blocks.setdefault((device, size), [])
        block = next((each for each in blocks if _libc.sem_trywait(each.free) == 0), None)
        if block is None:
            # It is never freed, since a graph may be destroyed while the interpreter exits.
            free = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
            _libc.sem_init(free, 0, 0)
            blocks.append(block := _Block(lasting_tensor(device, [0] * size), free))
        _post_when_destroyed(graph, block.free)
        return block.counters


def _post_when_destroyed(graph: Any, semaphore: ctypes.c_void_p) -> None:
    """That is after its last replay has ended. A callback in Python would wait for the GIL."""
    post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    unsynchronized = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.value
    token = driver_call("cuUserObjectCreate", semaphore.value, post, 1, unsynchronized)
    move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE.value
    driver_call("cuGraphRetainUserObject", graph, token, 1, move)


def _current_stream(device: int) -> tuple[int, int, Any]:
    """The stream's handle, and the id and the graph of the capture that it is in."""
    stream = torch._C._cuda_getCurrentRawStream(device)  # a Stream object is slow to make
    if stream and torch.cuda.is_current_stream_capturing():  # stream 0 cannot be captured
        _, _, capture, graph, *_ = driver.cuStreamGetCaptureInfo(driver.CUstream(stream))
        return stream, int(capture), graph
    return stream, _NOT_CAPTURING, None
