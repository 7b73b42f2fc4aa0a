"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import gc
import os
import sys
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from fa4opt import __version__
from fa4opt.cli import agents, kernels, production, tracing, tuning
from fa4opt.cli.process import prepare_streams, stoppable
from fa4opt.core.children import hide_api_key
from fa4opt.core.errors import BadInput, Fa4optError
from fa4opt.render.text import printable

JOBS = (tracing.JOB, tuning.JOB, agents.JOB, production.JOB, kernels.JOB)
# Options that name the work. If one of these came twice, part of the work would be dropped.
_NEVER_OVERRIDDEN = {"--shape", "--shapes", "--model", "--traffic", "--variant", "--grid"}
_NEVER_OVERRIDDEN |= {"--patch", "--ideas", "--drop"}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(args=list(args))[2]
        for option in given:
            flag = option.opts[0]
            repeated = given.count(option) > 1 and not option.multiple
            if repeated and flag in _NEVER_OVERRIDDEN and not getattr(option, "is_flag", False):
                raise BadInput(f"{self.name} takes one {flag}, and got {given.count(option)}")
        return super().parse_args(ctx, args)


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job in JOBS:
            summaries = {
                name: str(self.commands[name].help).split("\n")[0] for name in job.commands
            }
            with formatter.section(job.title):
                formatter.write_dl([(name.ljust(width), text) for name, text in summaries.items()])


app = typer.Typer(
    cls=_ByJob,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for job in JOBS:
    for name, command in job.commands.items():
        app.command(name, cls=_Command)(command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"fa4opt {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: bool = typer.Option(False, "--version", callback=_version, help="Print the version."),
) -> None:
    """Trace, tune and verify FlashAttention-4 kernels.

    With no GPU, trace and search replay real recordings.
    """


def main() -> None:
    hide_api_key()
    gc.set_threshold(50_000)  # imports and parsing make many objects, and hardly any garbage
    try:
        prepare_streams()
        with stoppable():
            app(prog_name="fa4opt")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (Fa4optError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
