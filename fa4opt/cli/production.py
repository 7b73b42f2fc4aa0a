"""`bundle`, `verify` and `cache`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fa4opt.cli import options as o


def bundle(
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="A new folder, or an earlier bundle.")
    ],
    shape: o.Shapes = None,
    shapes: o.ShapeFile = None,
    model: o.ModelConfig = None,
    tp: o.Tp = None,
    page_size: o.PageSize = None,
    kv_cache_dtype: o.KvCacheDtype = None,
    invariant: Annotated[
        bool, Option("--invariant", help="Build for batch-invariant mode too.")
    ] = False,
    jobs: o.Jobs = None,
    as_json: o.Json = False,
) -> None:
    """Build all that these shapes can reach, for hosts that never compile. Needs no GPU."""
    from fa4opt.cli.output import emit, progress, say_coverage
    from fa4opt.commands import bundling
    from fa4opt.render.production import draw_bundle

    with progress("starting") as say:
        made = bundling.bundle(
            out,
            shape or (),
            shape_file=shapes,
            model=o.model(model, tp, page_size, kv_cache_dtype),
            invariant=invariant,
            jobs=jobs,
            say=say,
            covered=say_coverage,
        )
    emit(as_json, made, lambda: draw_bundle(made))


def verify(
    against: Annotated[
        str, Option(metavar="GIT_REF", help="The commit to be no slower than.")
    ] = "HEAD",
    shape: o.Shapes = None,
    shapes: o.ShapeFile = None,
    model: o.ModelConfig = None,
    tp: o.Tp = None,
    page_size: o.PageSize = None,
    kv_cache_dtype: o.KvCacheDtype = None,
    tolerance: Annotated[
        float | None, Option(metavar="PERCENT", help="The loss that is let through [default: 1.5].")
    ] = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Write the verdicts for a pull request.")
    ] = None,
    kernel: o.KernelName = None,
    jobs: o.Jobs = None,
    as_json: o.Json = False,
) -> None:
    """Gate the kernels, and time them against another commit. Needs a GPU.

    Exits with 1 if any shape is wrong or slower. With no shape, the core and serving suites.
    """
    from fa4opt.cli.output import emit, progress, say_coverage
    from fa4opt.commands import verifying
    from fa4opt.core.records import replacing, require_writable
    from fa4opt.render.production import draw_verified, verified_markdown

    if markdown:
        require_writable(markdown)
    with progress("starting") as say:
        found = verifying.verify(
            against,
            shape or (),
            shape_file=shapes,
            model=o.model(model, tp, page_size, kv_cache_dtype),
            tolerance_pct=verifying.TOLERANCE_PCT if tolerance is None else tolerance,
            kernel=kernel,
            jobs=jobs,
            say=say,
            covered=say_coverage,
        )
    emit(as_json, found, lambda: draw_verified(found))
    if markdown:
        with replacing(markdown) as draft:
            draft.write_text(verified_markdown(found), encoding="utf-8")
    raise Exit(int(not found.passed))


def diff_runs(a: Path, b: Path, as_json: bool) -> None:
    from fa4opt.cli.output import emit
    from fa4opt.commands import nights
    from fa4opt.render.production import draw_nights

    found = nights.diff_runs(a, b)
    emit(as_json, found, lambda: draw_nights(found))


def cache(
    prune: Annotated[
        bool, Option("--prune", help="Remove the entries that are damaged or outdated.")
    ] = False,
    max_mb: Annotated[
        int | None,
        Option(min=0, metavar="N", help="With --prune, remove the oldest until N MB remain."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """List or trim the build cache."""
    from fa4opt.cli.output import emit
    from fa4opt.commands import caching
    from fa4opt.render.production import draw_cache

    found = caching.cache(prune=prune, max_mb=max_mb)
    emit(as_json, found, lambda: draw_cache(found))
