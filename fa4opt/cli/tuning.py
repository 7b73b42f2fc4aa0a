"""`search` and `log`."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fa4opt.cli import endpoints
from fa4opt.cli import options as o
from fa4opt.core.errors import BadInput

DEFAULT_TRIALS = 100
DEFAULT_PATIENCE = 30


def search(
    shape: o.Shapes = None,
    shapes: o.ShapeFile = None,
    inputs: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Captured Q, K and V, as safetensors. Repeatable."),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            min=0,
            help="For each shape, in all; fewer for the cheap ones of --shapes "
            f"[default: {DEFAULT_TRIALS}, or no limit with --time].",
        ),
    ] = None,
    time: o.Time = None,
    patience: Annotated[
        int,
        Option(
            min=0, help="Fruitless Optuna trials after which a shape has converged; 0 is never."
        ),
    ] = DEFAULT_PATIENCE,
    seed: Annotated[int, Option(help="For the proposers.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. The same one resumes.")
    ] = None,
    gpus: Annotated[
        str | None, Option(metavar="0,2", help="Which of the visible GPUs [default: all].")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Compile and measure on this Ray cluster.")
    ] = None,
    peers: Annotated[bool, Option(help="Time each result beside the installed peers.")] = True,
    start: o.From = None,
    kernel: o.KernelName = None,
    device: o.Device = o.DeviceChoice.auto,
    jobs: o.Jobs = None,
    as_json: o.Json = False,
    model: o.ModelConfig = None,
    tp: o.Tp = None,
    page_size: o.PageSize = None,
    kv_cache_dtype: o.KvCacheDtype = None,
    url: endpoints.Url = None,
    llm: endpoints.Llm = None,
    tokens: endpoints.Tokens = endpoints.DEFAULT_TOKENS,
    reply_tokens: endpoints.ReplyTokens = endpoints.DEFAULT_REPLY_TOKENS,
    steps: endpoints.Steps = endpoints.DEFAULT_STEPS,
    step_time: endpoints.StepTime = endpoints.DEFAULT_STEP_TIME,
    max_error: Annotated[
        str | None,
        Option(metavar="1%", help="Also reject an error over this share of the output's norm."),
    ] = None,
) -> None:
    """Tune the knobs, behind the correctness gate.

    With no shape: the run's own shapes, else the core suite, or with no GPU the recorded shapes.
    With --endpoint, a model then proposes patches, which run with your permissions.
    """
    seconds, cards = o.seconds(time), o.gpu_indexes(gpus)
    endpoint = endpoints.endpoint_of(url, llm, reply_tokens)
    if not endpoint and (steps, step_time, tokens, reply_tokens) != endpoints.DEFAULTS:
        raise BadInput("--steps, --step-time, --tokens and --reply-tokens are for --endpoint")
    if gpus and ray:
        raise BadInput("--gpus is for this machine; give `ray start` the GPUs that a node may use")
    from fa4opt.cli.live import watching
    from fa4opt.cli.output import emit
    from fa4opt.commands import searching
    from fa4opt.commands.session import Request
    from fa4opt.render.search import draw_searched
    from fa4opt.search.loop import Budget

    request = Request(
        folder=out,
        kernel=kernel,
        start=o.value(start),
        seed=seed,
        device="cuda" if gpus and device == "auto" else o.value(device),
        jobs=jobs,
        inputs=inputs or (),
        gpus=cards,
        ray=ray,
        max_error=o.error_share(max_error),
    )
    limit = trials if trials is not None else math.inf if time else DEFAULT_TRIALS
    budget = Budget(limit, seconds, patience or math.inf)
    with watching() as live:
        run: Callable[..., searching.Searched] = searching.search
        if endpoint:
            from fa4opt.agent.driver import Limits
            from fa4opt.commands.ideas import search_with_model

            limits = Limits(steps, o.seconds(step_time), tokens=tokens)
            run = partial(search_with_model, endpoint=endpoint, limits=limits)
        found = run(
            request,
            budget,
            shapes=shape or (),
            shape_file=shapes,
            model=o.model(model, tp, page_size, kv_cache_dtype),
            peers=peers,
            watcher=live,
        )
    emit(as_json, found, lambda: draw_searched(found))


def log(
    folder: Annotated[Path, Argument(metavar="DIR")],
    accepted: Annotated[
        bool, Option("--accepted", help="Only the lineage of each winner.")
    ] = False,
    last: Annotated[int | None, Option(min=0, help="Only this many of the newest entries.")] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write the report as one self-contained page.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write every entry as a row.")] = None,
    optuna: Annotated[
        Path | None, Option(metavar="FILE.db", help="Write studies for optuna-dashboard.")
    ] = None,
    patch: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the accepted patches as one, for git apply."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show what a run accepted and rejected, and why. It works during the run."""
    from fa4opt.cli.output import emit
    from fa4opt.commands.log import log
    from fa4opt.render.search import draw_log
    from fa4opt.render.text import text

    page = None
    if html:
        from fa4opt.render.page import write_page

        page = html, write_page
    found = log(
        folder,
        accepted=accepted,
        last=last,
        abridge=not as_json,
        csv=csv,
        optuna=optuna,
        patch=patch,
        page=page,
    )
    emit(
        as_json,
        found,
        lambda: [*draw_log(found, found.entries, found.parent_configs), *map(text, found.notes)],
    )
