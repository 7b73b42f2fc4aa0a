"""`trace` for kernels that have no spec: a program's, or a peer's."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fa4opt.device.choice import Device
    from fa4opt.trace.model import Level


class Request(NamedTuple):
    command: list[str]
    peer: str | None
    shape: str | None
    pattern: str | None
    skip: int
    launches: int
    output: Path | None
    in_graphs: bool = False
    counters: bool = False


def trace_foreign(
    request: Request,
    limits: "tuple[Level, int, float]",
    device: "Device",
    everything: bool,
    as_json: bool,
) -> None:
    from fa4opt.cli.output import emit
    from fa4opt.commands.tracing import trace_launches
    from fa4opt.render.text import Lines, console, text
    from fa4opt.render.timeline import Selection
    from fa4opt.render.trace import draw_trace
    from fa4opt.trace.capture import Choice
    from fa4opt.trace.record import Options

    # The program writes to stderr too, so there is no spinner.
    found = trace_launches(
        request.command,
        peer=request.peer,
        shape=request.shape,
        choice=Choice(request.pattern or "", request.skip, request.launches, request.in_graphs),
        output=request.output,
        options=Options(*limits),
        device=device,
        say=lambda message: console(stderr=True).print(text(message)),
        counters=request.counters,
    )

    def draw() -> "Iterator[RenderableType]":
        for trace, summary in zip(found.traces, found.kernels, strict=True):
            notes: Lines = [text(f"Saved as {summary.path}", "dim")]
            yield from draw_trace(console(), trace, summary, Selection(), everything, notes)
        yield from map(text, found.excuses)

    emit(as_json, found.kernels[0] if request.peer else found, draw)
