"""The events of a profiler's JSON trace, streamed in bounded memory and time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fa4opt.core.errors import BadInput
from fa4opt.core.text import decode

# PyTorch's profiler writes events of a few KiB, and gzip shrinks its traces 10 to 40 times.
MAX_EVENT_SIZE = 4 * 2**20
MAX_EXPANSION = 300

GZIP = b"\x1f\x8b"
_CHUNK = 2**16
_START, _NEXT = re.compile(r'^\s*\[|"traceEvents"\s*:\s*\['), re.compile(r"[^\s,]")


def read_events(path: Path) -> Iterator[Any]:
    """The items of `traceEvents`, or of the whole file if that is a list."""
    try:
        with path.open("rb") as file:
            yield from _parse(decode(_expanded(file), "replace"))
    except (BadInput, RecursionError) as error:
        cause = str(error) if isinstance(error, BadInput) else "it nests too deep"
        raise BadInput(f"{path} is over a limit for profiles: {cause}") from None
    except (ValueError, EOFError, zlib.error, OSError) as error:
        cause = getattr(error, "msg", str(error))
        raise BadInput(f"{path} is not a whole PyTorch profiler trace: {cause}") from None


def _parse(texts: Iterator[str]) -> Iterator[Any]:
    def topped_up(text: str) -> tuple[str, bool]:
        """With room for the largest event twice over, and whether the file has more."""
        while len(text) < 2 * MAX_EVENT_SIZE and (more := "".join(islice(texts, 16))):
            text += more
        return text, len(text) >= 2 * MAX_EVENT_SIZE

    parser, (text, unread) = json.JSONDecoder(parse_constant=int), topped_up("")
    if not (start := _START.search(text)):
        return
    at = start.end()
    while True:
        at = found.start() if (found := _NEXT.search(text, at)) else len(text)
        if unread and len(text) - at < MAX_EVENT_SIZE:
            (text, unread), at = topped_up(text[at:]), 0
        elif text.startswith("]", at):
            return
        else:
            try:
                event, at = parser.raw_decode(text, at)
            except json.JSONDecodeError:
                if not unread:
                    raise
                limit = MAX_EVENT_SIZE >> 20
                raise BadInput(f"an event has more than {limit} MiB, or is not JSON") from None
            yield event


def _expanded(file: BufferedReader) -> Iterator[bytes]:
    if not file.peek(2).startswith(GZIP):
        yield from iter(partial(file.read, _CHUNK), b"")
        return
    # Short reads keep gzip from reading far ahead, so the file's position says what it has used.
    size, short = 0, SimpleNamespace(read=lambda most: file.read(min(most, 2048)))
    with gzip.open(short) as unzipped:
        while chunk := unzipped.read(_CHUNK):
            yield chunk
            size += len(chunk)
            if size > MAX_EXPANSION * file.tell():
                raise BadInput(f"it expands more than {MAX_EXPANSION} times; unzip it first")
