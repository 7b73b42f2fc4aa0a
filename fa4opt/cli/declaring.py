"""Commands are declared from options that are values, so that each is written once.

A command's function is given `as_json`, and then as keywords only the options that were typed or
have a `default`. They are named as in `fa4opt.commands`, whose defaults stand for the rest.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from typer import Argument, Option

from fa4opt.cli.output import say
from fa4opt.core.errors import BadInput

Function = Callable[..., None]


def option(usage: str, kind: Any, doc: str, to: str = "", **settings: Any) -> Parameter:
    """`usage` is like "--output -o FILE". The keyword is `to`, or else the first flag's name.
    `settings` are Typer's, where a `default` of `...` makes the option required."""
    flags = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in flags), None)
    declared = Option(settings.pop("default", None), *flags, metavar=metavar, help=doc, **settings)
    name = to or flags[0].partition("/")[0].removeprefix("--").replace("-", "_")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


def argument(usage: str, kind: Any, to: str, required: bool = True, doc: str = "") -> Parameter:
    declared = Argument(... if required else None, metavar=usage, help=doc or None)
    return Parameter(to, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)


def take(given: dict[str, Any], *names: str) -> dict[str, Any]:
    """Move these keywords out of `given`, as far as it has them."""
    return {name: given.pop(name) for name in names if name in given}


_JSON = option("--json", bool, "Print one JSON document.", to="as_json", default=False)
_FUNCTIONS = option(
    "--variant FILE.py", Path, "Defines score_mod, mask_mod or both, for each shape."
)


def _with_variant(given: dict[str, Any]) -> dict[str, Any]:
    """With `--variant` made part of each shape's key."""
    if not (file := given.pop("variant", None)):
        return given
    from fa4opt.workloads.lists import read_mix
    from fa4opt.workloads.mix import require_covered
    from fa4opt.workloads.variants import with_variant

    texts = [given["shape"]] if "shape" in given else given.get("shapes", [])
    files = list(take(given, "shape_file").values())
    if not (texts or files) or given.keys() & {"model", "inputs", "command"}:
        raise BadInput("--variant takes its shapes only from --shape or --shapes")
    mix = read_mix(texts, files)
    require_covered(coverage := mix.coverage(), *files or texts[:1])
    keys = [each.key for each in with_variant(mix.workloads, file)]
    for each in coverage.unsupported:
        say(f"Left out {each.title}: {each.reason}")
    if files and (any(mix.gpu_us.values()) or len({*mix.calls.values()}) > 1):
        say(f"With --variant, the calls and times in {files[0]} are not used.")
    return given | ({"shape": keys[0]} if "shape" in given else {"shapes": keys})


class Job:
    """The commands under one heading of `--help`."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.commands: dict[str, Function] = {}

    def command(self, *options: Parameter | Sequence[Parameter]) -> Callable[[Function], None]:
        flat = [p for each in options for p in ([each] if isinstance(each, Parameter) else each)]
        flat += [_FUNCTIONS] if any(each.name in ("shape", "shapes") for each in flat) else []

        def declare(function: Function) -> None:
            def run(**values: Any) -> None:
                function(**_with_variant({n: v for n, v in values.items() if v not in (None, [])}))

            run.__signature__ = Signature([*flat, _JSON])  # type: ignore[attr-defined]
            run.__doc__ = function.__doc__
            self.commands[function.__name__.rstrip("_")] = run

        return declare
