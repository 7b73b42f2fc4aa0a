"""`try`, `brief`, `agent` and `mcp`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fa4opt.cli import options as o
from fa4opt.cli.declaring import Job, argument, option, take
from fa4opt.cli.output import emit, progress
from fa4opt.core.errors import BadInput, RunFailed
from fa4opt.render.text import printable

if TYPE_CHECKING:
    from fa4opt.commands.session import Request

JOB = Job("Let an agent work")
OUT = option("--out DIR", Path, "The run's folder. A new one needs --shape.", "folder", default=...)
REQUEST = (OUT, o.SHAPES, o.KERNEL, o.START, o.DEVICE, o.JOBS)


def _take_request(given: dict[str, Any]) -> "Request":
    from fa4opt.commands.arguments import load_family, workloads_of
    from fa4opt.commands.session import Request

    asked = take(given, "folder", "kernel", "start", "device", "jobs")
    load_family(Request(**asked).kernel_name)
    return Request(**asked, workloads=workloads_of(given.pop("shapes", ())))


@JOB.command(
    (*REQUEST, o.SETTINGS, o.PATCH),
    option("--drop PATCH", str, "Take an accepted patch out again."),
    option("--onto ENTRY", int, "Go on from this rejected entry's knobs and patch.", min=0),
    option("--why TEXT", str, "The reason, for the ledger."),
    option("--predict PERCENT", float, "The gain that you expect.", to="predicted_gain_pct"),
    option("--ideas FILE", Path, "A JSON list of ideas, judged in turn."),
    option("--rivals", bool, "Judge all of --ideas against today's incumbent, and keep the best."),
    option(
        "--look",
        Literal["trace", "whatif", "source"],
        "Only show this of the idea, or with no idea of the incumbent. It gets no verdict.",
    ),
    option("--proposer NAME", str, "Who is proposing, for the ledger [default: try]."),
    option("--build-only", bool, "Only compile. Needs no GPU."),
    option("--trace/--no-trace", bool, "Trace it, to say how the findings moved.", default=True),
    option(
        "--check-barriers/--no-check-barriers",
        bool,
        "Keep a patch whose waits and releases do not pair up from the GPU.",
        default=True,
    ),
)
def try_(as_json: bool, ideas: Path | None = None, build_only: bool = False, **given: Any) -> None:
    """Judge an idea: knob values, a patch, or both.

    It is judged on all of the run's shapes. A rejection is a success, and exits with 0.
    """
    from fa4opt.agent.idea import read_idea, read_ideas
    from fa4opt.cli.live import watching
    from fa4opt.commands.ideas import build_ideas, look_at, try_ideas
    from fa4opt.judge.patches.sources import read_patch
    from fa4opt.knobs import split_settings
    from fa4opt.render.building import draw_built_ideas
    from fa4opt.render.search import draw_answer

    one = take(given, "settings", "patch", "drop", "onto", "why", "predicted_gain_pct")
    view, queue = given.pop("look", None), []
    if ideas and one:
        raise BadInput(
            "--ideas cannot be combined with --set, --patch, --drop, --onto, --why or --predict"
        )
    if view and (ideas or build_only):
        raise BadInput("--look runs one idea, so it takes neither --ideas nor --build-only")
    if given.get("rivals") and not ideas:
        raise BadInput("--rivals is for a list of --ideas")
    if not (ideas or view or one.get("why")):
        raise BadInput("an idea needs its reason: give --why TEXT")
    if one:
        one["set"] = split_settings(one.pop("settings", []))
        one["patch"] = read_patch(one["patch"]) if "patch" in one else None
        queue = [read_idea({"why": "a look"} | one)]
    elif ideas:
        queue = read_ideas(ideas)
    if not given.pop("check_barriers"):
        queue = [each.but(check_barriers=False) for each in queue]
    request = _take_request(given)
    if build_only:
        with progress("compiling"):
            built = build_ideas(request, queue)
        return emit(as_json, built, lambda _: draw_built_ideas(built.builds))
    if view:
        with watching(quiet=True) as live:
            seen = look_at(request, queue[0] if queue else None, view, watcher=live)
        return emit(as_json, seen) if as_json else print(printable(seen.text))
    with watching(quiet=True) as live:
        tried = try_ideas(request, queue, **given, watcher=live)
    lines = (line for entry in tried.entries for line in draw_answer(entry))
    emit(as_json, tried if ideas else tried.entries[0], lambda _: lines)


@JOB.command(o.RUN, o.SHAPES)
def brief(as_json: bool, **given: Any) -> None:
    """Print what an agent needs for its next idea."""
    from fa4opt.commands.brief import brief

    made = brief(**given)
    return emit(as_json, made) if as_json else print(printable(made.text))


@JOB.command(argument("-- COMMAND", list[str], "command", False), REQUEST, o.TIME, o.ENDPOINT)
def agent(as_json: bool, time: str | None = None, **given: Any) -> None:
    """Let a coding agent, or an endpoint's model, drive the loop.

    COMMAND runs headless once a step, with a brief on stdin, and prints an idea as JSON. The agent
    and its patches run with your permissions: this is not a sandbox.
    """
    from fa4opt.cli.live import watching
    from fa4opt.commands.ideas import agent
    from fa4opt.render.search import draw_searched

    endpoint, command = o.take_endpoint(given), given.get("command", ())
    if bool(endpoint) == bool(command):
        raise BadInput("give either the agent's command after --, or --endpoint and --llm")
    if command and take(given, "tokens", "reply_tokens"):
        raise BadInput(
            "--tokens and --reply-tokens are for --endpoint; a command's are not counted"
        )
    limits, request = o.take_limits(given, time), _take_request(given)
    with watching() as live:
        found = agent(request, endpoint or command, limits, watcher=live)
    emit(as_json, found, draw_searched)


@JOB.command()
def mcp(as_json: bool) -> None:
    """Serve these commands to an MCP client, over stdio."""
    try:
        from fa4opt.commands.mcp import serve_mcp
    except ImportError as error:
        raise RunFailed(
            f"the MCP SDK is missing ({error}); fa4opt's `mcp` extra brings it"
        ) from None
    serve_mcp()
