"""What surrounds every command: its signals and its streams."""

import codecs
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fa4opt.core.errors import BadInput, Terminated

# One character for one, so that tables and timelines stay aligned.
_IN_ASCII = dict(zip("▁▂▃▄▅▆▇█░▒▓·→µ←↑↓─━┃├▼…≈±", "__--==##:%#.>u<^v-=||v~~+", strict=True))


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
