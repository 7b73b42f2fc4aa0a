"""`mcp`: the MCP server. Each tool is the command of the same name, so the two cannot drift apart.

A tool that only reads files calls its command here. One that loads a kernel's source or starts
workers runs it in a child process, so that it sees the source as it is now, and can be stopped.
"""

import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from fa4opt import __version__
from fa4opt.commands import showing
from fa4opt.commands.brief import source as read_source
from fa4opt.commands.log import log as read_log
from fa4opt.core.children import Child, Closing, kill_group
from fa4opt.core.errors import Fa4optError
from fa4opt.core.paths import SETTINGS
from fa4opt.core.remote import module_command
from fa4opt.knobs import Value
from fa4opt.ledger.run import kept_traces, read_run

STOP_SECONDS = 20
INSTRUCTIONS = (
    "Make an attention kernel faster: read `brief` and `source`, attack the top finding with a "
    "patch, check it with `build_idea`, have it judged with `try_idea`, and learn from the "
    "verdict. A rejection is a result, not an error."
)

Json = dict[str, Any]


def _command(name: str, *paths: str, **options: Any) -> list[str]:
    """Values follow `=` or `--`, so that none can be read as an option. True gives a bare flag."""
    flags = [
        f"--{option.rstrip('_').replace('_', '-')}" + ("" if each is True else f"={each}")
        for option, value in options.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    ]
    return [*module_command("fa4opt"), name, "--json", *flags, "--", *paths]


def _run(name: str, *paths: str, **options: Any) -> Json:
    command = _command(name, *paths, **options)
    child = Child(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    stdout, stderr = child.communicate()
    if child.returncode:
        raise ToolError(_complaint(stderr, child.returncode))
    return dict(json.loads(stdout))


@contextmanager
def _as_tool() -> Iterator[None]:
    try:
        yield
    except (Fa4optError, OSError) as error:
        raise ToolError(f"error: {error}") from None


def _complaint(stderr: bytes, status: int) -> str:
    said = stderr.decode(errors="replace").strip()
    if status in (1, 2) and "error: " in said:
        return said[said.rfind("error: ") :]
    return f"error: the command ended with status {status}. {said[-500:]}"


@contextmanager
def _file_of(content: str | None) -> Iterator[str | None]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace") as file:
        file.write(content or "")
        file.flush()
        yield None if content is None else file.name


def _settings(values: dict[str, Value] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (values or {}).items()]


def knobs(kernel: str | None = None) -> Json:
    """The kernel's knobs, with their values and what they do."""
    return _run("knobs", kernel=kernel)


def brief(run: str, shape: str | None = None) -> Json:
    """For the next idea: the incumbent, its findings, the knobs, what was rejected."""
    return _run("brief", run, shape=shape)


@_as_tool()
def source(run: str, file: str | None = None, onto: int | None = None) -> Json:
    """A file that a patch may edit, with the run's accepted patches in it: the kernel's own, or one
    that it imports. With no `file`, their names. `onto` adds that rejected entry's patch."""
    return read_source(Path(run), file, onto).model_dump(mode="json")


def try_idea(
    run: str,
    why: str,
    shape: str | None = None,
    set: dict[str, Value] | None = None,
    patch: str | None = None,
    drop: str | None = None,
    predicted_gain_pct: float | None = None,
    kernel: str | None = None,
    check_barriers: bool = True,
    onto: int | None = None,
) -> Json:
    """Judge one idea on all of the run's shapes: knob values, a unified diff of the kernel's files,
    or both; or `drop` an accepted patch. A new run needs `shape`, such as b8s8192. With `onto`,
    the idea adds to that rejected entry's."""
    idea: Json = {"why": why, "set": set or {}, "patch": patch, "drop": drop, "onto": onto}
    idea |= {"predicted_gain_pct": predicted_gain_pct, "check_barriers": check_barriers}
    with _file_of(json.dumps([idea])) as ideas:
        return dict(_run("try", out=run, shape=shape, kernel=kernel, ideas=ideas)["entries"][0])


def try_rivals(run: str, ideas: list[Json]) -> Json:
    """Build up to 8 ideas side by side, judge each against today's incumbent, and accept the best.
    Each has `why`, and any of `set`, `patch`, `onto` and `predicted_gain_pct`."""
    with _file_of(json.dumps(ideas)) as file:
        return _run("try", out=run, ideas=file, rivals=True)


def look(
    run: str,
    view: Literal["trace", "whatif", "source"],
    set: dict[str, Value] | None = None,
    patch: str | None = None,
    onto: int | None = None,
) -> Json:
    """Run an idea, or with none the incumbent, for no verdict: see its steps' cycles, which of its
    phases the launch waits for, or its cycles by line."""
    with _file_of(patch) as file:
        return _run("try", out=run, look=view, set=_settings(set), patch=file, onto=onto)


def build_idea(
    run: str,
    why: str,
    shape: str | None = None,
    set: dict[str, Value] | None = None,
    patch: str | None = None,
    kernel: str | None = None,
    onto: int | None = None,
) -> Json:
    """Compile an idea with no GPU. The answer has what it changes in the incumbent's binary, any
    wait or release that it lacks, and like ideas that were judged before."""
    idea = {"why": why, "set": set or {}, "patch": patch, "onto": onto}
    with _file_of(json.dumps([idea])) as ideas:
        return _run("try", out=run, shape=shape, kernel=kernel, ideas=ideas, build_only=True)


@_as_tool()
def log(run: str, last: int = 20) -> Json:
    """The run's results and its last entries."""
    if last < 0:
        raise ToolError(f"error: last must be 0 or more, not {last}")
    return read_log(Path(run), last=last).model_dump(mode="json")


def export_patch(run: str, output: str) -> Json:
    """Write the run's accepted patches as one file, for git apply."""
    return _run("log", run, patch=output, last=0)


def trace(
    shape: str,
    output: str | None = None,
    set: dict[str, Value] | None = None,
    patch: str | None = None,
    kernel: str | None = None,
) -> Json:
    """Trace the kernel on a shape, and say what limits it. `patch` is a unified diff."""
    with _file_of(patch) as file:
        options = {"output": output, "set": _settings(set), "patch": file, "kernel": kernel}
        return _run("trace", shape=shape, **options)


def whatif(
    shape: str,
    output: str | None = None,
    set: dict[str, Value] | None = None,
    patch: str | None = None,
    kernel: str | None = None,
) -> Json:
    """Delay each phase of each role in turn. A slope of 1 means that a cycle added there is a cycle
    added to the launch; with a slope of 0, speeding the phase up gains nothing."""
    with _file_of(patch) as file:
        options = {"output": output, "set": _settings(set), "patch": file, "kernel": kernel}
        return _run("whatif", shape=shape, **options)


@_as_tool()
def traces(run: str) -> Json:
    """The paths of the traces that the run has kept, by the number of their entry."""
    kept = kept_traces(Path(run), read_run(Path(run))[1])
    return {str(number): str(path) for number, path in kept.items()}


def inspect(cubin: str) -> Json:
    """A binary's roles, waits and main loops."""
    return _run("inspect", cubin)


@_as_tool()
def show(path: str, by_source: bool = False) -> Json:
    """Summarize a saved trace. `by_source` adds the cycles of each line of the kernel's code."""
    shown = showing.show_source(Path(path)) if by_source else showing.show(Path(path)).summary
    return shown.model_dump(mode="json")


@_as_tool()
def diff(a: str, b: str) -> Json:
    """Where the time went between two saved traces."""
    return showing.diff(Path(a), Path(b)).diff.model_dump(mode="json")


class _Search(Child):
    def __init__(self, command: list[str]) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the search)
        self.stopped = False
        super().__init__(command, stdin=DEVNULL, stdout=DEVNULL, stderr=self.log)

    def stop(self) -> None:
        self.stopped |= self.poll() is None
        self.terminate()
        with suppress(TimeoutExpired):
            self.wait(STOP_SECONDS)
        kill_group(self)


class Searches(Closing):
    """Searches that this server started. They end with it, and lose at most the trial in flight."""

    def __init__(self) -> None:
        self._started: dict[Path, _Search] = {}

    def search_start(
        self,
        run: str,
        shapes: list[str] | None = None,
        trials: int | None = None,
        time: str | None = None,
        shapes_file: str | None = None,
        kernel: str | None = None,
    ) -> Json:
        """Start or resume a knob search in the background. `time` is like 30m or 8h, and
        `shapes_file` is a table of shapes or a PyTorch profile."""
        if (earlier := self._started.get(Path(run).resolve())) and earlier.poll() is None:
            raise ToolError(f"a search is already running in {run}")
        options = {"shape": shapes, "shapes": shapes_file, "trials": trials, "time": time}
        command = _command("search", out=run, kernel=kernel, **options)
        self._started[Path(run).resolve()] = _Search(command)
        return {"run": run, "state": "running"}

    def search_status(self, run: str) -> Json:
        """Whether the search is running, finished, stopped or failed, and its results so far."""
        search = self._find(run)
        if (status := search.poll()) and not search.stopped:
            search.log.seek(0)
            error = _complaint(search.log.read(), status)
            return {"run": run, "state": "failed", "results": [], "error": error}
        state = "running" if status is None else "stopped" if status else "finished"
        results = log(run, last=0)["results"] if Path(run, SETTINGS).exists() else []
        return {"run": run, "state": state, "results": results}

    def search_stop(self, run: str) -> Json:
        """Stop the search. Starting it again resumes it."""
        self._find(run).stop()
        return self.search_status(run)

    def close(self) -> None:
        for search in self._started.values():
            search.stop()

    def _find(self, run: str) -> _Search:
        if search := self._started.get(Path(run).resolve()):
            return search
        raise ToolError(f"this server started no search in {run}; `log` reads any run")


def serve_mcp() -> None:
    server = MCPServer("fa4opt", instructions=INSTRUCTIONS, version=__version__)
    searches = Searches()
    background = (searches.search_start, searches.search_status, searches.search_stop)
    ideas = (knobs, brief, source, build_idea, look, try_idea, try_rivals, log, export_patch)
    tools: tuple[Any, ...] = (*ideas, trace, whatif, traces, show, diff, inspect, *background)
    for tool in tools:
        server.add_tool(tool)
    # An exception from a signal handler would wait for the thread that reads stdin. So a signal
    # ends the server at once, and the guards of its children stop them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    with searches:
        server.run()
