"""`doctor`, `shapes`, `knobs` and `build`."""

from typing import Any

from typer import Exit

from fa4opt.cli import options as o
from fa4opt.cli.declaring import Job, argument, option
from fa4opt.cli.output import emit, progress
from fa4opt.core.cards import ARCHS
from fa4opt.render.text import warning

JOB = Job("Check a set-up")
ARCH = option(
    "--arch ARCH",
    str,
    f"One of {', '.join(ARCHS)}. On Blackwell, --kernel defaults to upstream. "
    "[default: the kernel's first]",
)


@JOB.command(o.KERNEL)
def doctor(as_json: bool, **given: Any) -> None:
    """Show what this machine has and lacks.

    Exits with 1 if a GPU seems to be present and cannot be used.
    """
    from fa4opt.commands.doctor import doctor
    from fa4opt.render.reports import draw_diagnosis

    emit(as_json, found := doctor(**given), draw_diagnosis)
    raise Exit(int(found.broken))


@JOB.command(argument("TEXT_OR_FILE...", list[str], "words", required=False), o.MODEL, o.KERNEL)
def shapes(as_json: bool, **given: Any) -> None:
    """Show how shapes, suites, tables, profiles and models are read."""
    from fa4opt.commands.shapes import shapes
    from fa4opt.render.reports import draw_shapes

    found = shapes(given.pop("words", ()), **o.with_model(given))
    emit(as_json, found, lambda _: draw_shapes(found.mix, found))


@JOB.command(o.KERNEL, ARCH)
def knobs(as_json: bool, **given: Any) -> None:
    """List the search space."""
    from fa4opt.commands.building import knobs
    from fa4opt.render.reports import draw_knobs

    found = knobs(**given)
    caveat = [warning(found.caveat)] if found.caveat else []
    emit(as_json, found, lambda _: [*caveat, *draw_knobs(found.knobs)])


@JOB.command(o.SHAPES, o.VARIANT, ARCH)
def build(as_json: bool, **given: Any) -> None:
    """Compile a variant for each shape into the cache. Needs no GPU."""
    from fa4opt.commands.building import build
    from fa4opt.render.building import draw_builds

    with progress("compiling"):
        built = build(given.pop("shapes", ()), **given)
    emit(as_json, built, lambda _: draw_builds(built.builds))
