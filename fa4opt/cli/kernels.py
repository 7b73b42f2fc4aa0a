"""`bench`, `tuned`, `shapes` and `doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fa4opt.cli import options as o


def bench(
    shape: o.Shapes = None,
    shapes: o.ShapeFile = None,
    settings: o.Settings = None,
    sustained: Annotated[
        bool, Option("--sustained", help="Time back to back, and not in bursts.")
    ] = False,
    start: o.From = None,
    kernel: o.KernelName = None,
    jobs: o.Jobs = None,
    as_json: o.Json = False,
    peers: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help="Only these, as in fa3,./my-kernel [default: all].",
        ),
    ] = None,
    rounds: Annotated[
        int | None,
        Option(min=3, max=1000, metavar="N", help="Timed rounds [default: 12; 5 sustained]."),
    ] = None,
    model: o.ModelConfig = None,
    tp: o.Tp = None,
    page_size: o.PageSize = None,
    kv_cache_dtype: o.KvCacheDtype = None,
) -> None:
    """Time our kernel beside FA3, FlashInfer, upstream FA4 and cuDNN.

    With no shape, the core suite. This needs a GPU.
    """
    from fa4opt.cli.output import emit, progress, say_coverage
    from fa4opt.commands import benchmarking
    from fa4opt.render.reports import draw_bench

    with progress("starting") as say:
        result = benchmarking.bench(
            shape or (),
            shape_file=shapes,
            model=o.model(model, tp, page_size, kv_cache_dtype),
            settings=settings or (),
            sustained=sustained,
            start=start,
            kernel=kernel,
            jobs=jobs,
            peers=None if peers is None else peers.replace(",", " ").split(),
            rounds=rounds,
            say=say,
            covered=say_coverage,
        )
    emit(as_json, result, lambda: draw_bench(result))


def tuned(
    recheck: Annotated[
        bool, Option("--recheck", help="Gate and time the stale ones again. Needs a GPU.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the ledger of --recheck [default: in runs/].")
    ] = None,
    kernel: o.KernelName = None,
    jobs: o.Jobs = None,
    as_json: o.Json = False,
) -> None:
    """List the tuned configs, and mark those that are stale.

    Each is compiled, unless the cache has it, and compared with the binary that was measured.
    """
    from fa4opt.cli.live import watching
    from fa4opt.cli.output import emit
    from fa4opt.commands.tuned import tuned
    from fa4opt.render.reports import draw_tuned

    with watching(first="compiling") as live:
        found = tuned(recheck=recheck, out=out, kernel=kernel, jobs=jobs, watcher=live)
    emit(as_json, found, lambda: draw_tuned(found.entries))


def shapes(
    given: Annotated[list[str] | None, Argument(metavar="TEXT_OR_FILE...")] = None,
    kernel: o.KernelName = None,
    as_json: o.Json = False,
    model: o.ModelConfig = None,
    tp: o.Tp = None,
    page_size: o.PageSize = None,
    kv_cache_dtype: o.KvCacheDtype = None,
) -> None:
    """Show how shapes, suites, tables, PyTorch profiler traces and models are read."""
    from fa4opt.cli.output import emit
    from fa4opt.commands.shapes import shapes
    from fa4opt.render.reports import draw_shapes

    found = shapes(given or (), kernel=kernel, model=o.model(model, tp, page_size, kv_cache_dtype))
    emit(as_json, found, lambda: draw_shapes(found.mix, found))


def doctor(kernel: o.KernelName = None, as_json: o.Json = False) -> None:
    """Show what this machine has and lacks.

    Exits with 1 if a GPU seems to be present and cannot be used.
    """
    from fa4opt.cli.output import emit
    from fa4opt.commands.doctor import doctor
    from fa4opt.render.reports import draw_diagnosis

    found = doctor(kernel=kernel)
    emit(as_json, found, lambda: draw_diagnosis(found))
    raise Exit(int(found.broken))
