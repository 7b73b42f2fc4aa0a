"""Results go to stdout, as JSON or as text; progress goes to stderr."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from pydantic_core import PydanticSerializationError, to_json
from rich.console import RenderableType

from fa4opt.core.errors import BadInput
from fa4opt.render.text import console, text

if TYPE_CHECKING:
    from fa4opt.workloads.mix import Coverage


Data = TypeVar("Data")


def emit(
    as_json: bool, data: Data, draw: Callable[[Data], Iterable[RenderableType]] = lambda _: ()
) -> None:
    if as_json:
        try:
            sys.stdout.buffer.write(to_json(data, indent=2) + b"\n")
        except PydanticSerializationError as error:
            if "surrogates" not in str(error):
                raise
            raise BadInput("a name that was given is not UTF-8, so JSON cannot hold it") from None
        sys.stdout.flush()
    else:
        out = console()
        for line in list(draw(data)):  # all of it first, so that an error leaves no half screen
            out.print(line, crop=False)


def say(message: str) -> None:
    console(stderr=True).print(text(message))


@contextmanager
def progress(first: str = "starting") -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere, a line for each message."""
    err = console(stderr=True)
    if err.is_terminal:
        with err.status(text(first)) as status:
            yield lambda message: status.update(text(message))
    else:
        yield say


def say_coverage(coverage: "Coverage") -> None:
    """Say on stderr which of a file's calls the kernel can take."""
    from fa4opt.render.reports import draw_coverage

    for line in draw_coverage(coverage):
        console(stderr=True).print(line)
