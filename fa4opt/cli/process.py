"""What surrounds every command: its signals, its streams and its memory."""

import codecs
import ctypes
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fa4opt.core.errors import BadInput, Terminated

# One character for one, so that tables and timelines stay aligned.
_IN_ASCII = dict(zip("▁▂▃▄▅▆▇█░▒▓·→µ←↑↓─━┃├▼…≈±", "__--==##:%#.>u<^v-=||v~~+", strict=True))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for `mallopt`


@contextmanager
def stoppable() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP unwind the process, so that its workers end too. Native code may
    wrap the handler's exception in one of its own, which is still a stop."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    try:
        yield
    except Exception:
        if received:
            raise Terminated(128 + received[0]) from None
        raise


@contextmanager
def opening_quickly() -> Iterator[None]:
    """For a process that starts no other, around its imports and the loading of what it keeps.

    Left alone, each library asks the system for fresh pages for every large array. Those faults
    take as long as the analysis of a trace, so all are made to reuse one heap.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin at first
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # else a collection walks every module, and one redraw takes 50 ms more
        gc.enable()


def prepare_streams() -> None:
    """Make stdout and stderr safe to print to, whatever their encoding."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115 (it lives as long as the process)
    codecs.register_error("fa4opt-ascii", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fa4opt-ascii")
    if sys.stdout is None:
        raise BadInput("stdout is closed; to discard the output, send it to /dev/null")


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    unwritable = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(each, "?") for each in unwritable), error.end
