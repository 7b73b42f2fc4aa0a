"""`bundle`, `verify` and `cache`."""

from pathlib import Path
from typing import Any

from typer import Exit

from fa4opt.cli import options as o
from fa4opt.cli.declaring import Job, option
from fa4opt.cli.output import emit, progress, say_coverage

JOB = Job("Deploy")


@JOB.command(
    option("--out -o DIR", Path, "A new folder, or an earlier bundle.", default=...),
    o.LOAD,
    option("--invariant", bool, "Build for batch-invariant mode too."),
    o.JOBS,
)
def bundle(as_json: bool, **given: Any) -> None:
    """Build all that shapes can reach, for hosts that never compile.

    This needs no GPU.
    """
    from fa4opt.commands.bundling import bundle
    from fa4opt.render.production import draw_bundle

    with progress() as say:
        made = bundle(**o.with_model(given), say=say, covered=say_coverage)
    emit(as_json, made, draw_bundle)


@JOB.command(
    option("--against GIT_REF", str, "The commit to be no slower than [default: HEAD]."),
    option("--tolerance PERCENT", float, "The loss let through [default: 1.5].", "tolerance_pct"),
    option("--markdown FILE", Path, "Write the verdicts for a pull request."),
    (*o.LOAD, o.KERNEL, o.JOBS),
)
def verify(as_json: bool, markdown: Path | None = None, **given: Any) -> None:
    """Gate the kernels, and time them against another commit.

    Exits with 1 if any shape is wrong or slower. With no shape, the core and serving suites.
    This needs a GPU.
    """
    from fa4opt.commands.verifying import verify
    from fa4opt.core.outputs import require_outputs
    from fa4opt.core.records import replacing
    from fa4opt.render.production import draw_verified, verified_markdown

    require_outputs(markdown, inputs=[given.get("shape_file")])
    with progress() as say:
        found = verify(**o.with_model(given), say=say, covered=say_coverage)
    emit(as_json, found, draw_verified)
    if markdown:
        with replacing(markdown) as draft:
            draft.write_text(verified_markdown(found), encoding="utf-8")
    raise Exit(int(not found.passed))


@JOB.command(
    option("--prune", bool, "Remove the entries that are damaged or outdated."),
    option("--max-mb N", int, "With --prune, remove the oldest until N MB remain.", min=0),
)
def cache(as_json: bool, **given: Any) -> None:
    """List or trim the build cache."""
    from fa4opt.commands.caching import cache
    from fa4opt.render.production import draw_cache

    emit(as_json, cache(**given), draw_cache)
