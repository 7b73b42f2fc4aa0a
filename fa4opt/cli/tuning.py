"""`search`, `log`, `bench`, `tuned` and `record`."""

import math
from pathlib import Path
from typing import Any

from fa4opt.cli import options as o
from fa4opt.cli.declaring import Job, option, take
from fa4opt.cli.output import emit, progress, say_coverage
from fa4opt.core.errors import BadInput
from fa4opt.render.text import text

JOB = Job("Tune and measure")
DEFAULT_TRIALS = 100


@JOB.command(
    o.LOAD,
    option("--inputs FILE", list[Path], "Captured Q, K and V, as safetensors. Repeatable."),
    option("--out DIR", Path, "The run's folder. The same one resumes.", to="folder"),
    option(
        "--trials N",
        int,
        "For each shape, in all; fewer for the cheap ones of --shapes "
        f"[default: {DEFAULT_TRIALS}, or no limit with --time].",
        min=0,
    ),
    o.TIME,
    option(
        "--patience N",
        int,
        "Fruitless trials in a row after which a shape has converged; 0 is never.",
        min=0,
        default=60,
    ),
    option("--max-error 1%", str, "Also reject an error over this share of the output's norm."),
    option(
        "--seed N", int, "For a new run's random draws; a resumed one keeps its own.", default=0
    ),
    option("--peers/--no-peers", bool, "Time each result beside its peers.", default=True),
    option("--gpus 0,2", str, "Which of the visible GPUs [default: all]."),
    option("--ray ADDRESS", str, "Compile and measure on this Ray cluster."),
    (o.KERNEL, o.START, o.DEVICE, o.JOBS, *o.ENDPOINT),
)
def search(as_json: bool, time: str | None = None, gpus: str | None = None, **given: Any) -> None:
    """Tune the knobs, behind the correctness gate.

    With no shape: the run's own shapes, else the core suite, or with no GPU the recorded shapes.
    With --endpoint, a model then proposes patches, which run with your permissions.
    """
    from fa4opt.cli.live import watching
    from fa4opt.commands.searching import search
    from fa4opt.commands.session import Request
    from fa4opt.render.search import draw_searched
    from fa4opt.search.loop import Budget

    endpoint = o.take_endpoint(given)
    if not endpoint and take(given, "steps", "step_time", "tokens", "reply_tokens"):
        raise BadInput("--steps, --step-time, --tokens and --reply-tokens are for --endpoint")
    if gpus and "ray" in given:
        raise BadInput("--gpus is for this machine; give `ray start` the GPUs that a node may use")
    if gpus and given.get("device") != "recorded":
        given["device"] = "cuda"
    trials = given.pop("trials", math.inf if time else DEFAULT_TRIALS)
    budget = Budget(trials, o.seconds(time), given.pop("patience") or math.inf)
    request = Request(
        **take(given, "folder", "kernel", "start", "seed", "device", "jobs", "inputs", "ray"),
        gpus=o.gpu_indexes(gpus),
        max_error=o.error_share(given.pop("max_error", None)),
    )
    with watching() as live:
        given = o.with_model(given) | {"watcher": live}
        if endpoint:
            from fa4opt.commands.ideas import search_with_model

            found: Any = search_with_model(request, budget, endpoint, o.take_limits(given), **given)
        else:
            found = search(request, budget, **given)
    emit(as_json, found, draw_searched)


@JOB.command(
    o.RUN,
    option("--accepted", bool, "Only the lineage of each winner."),
    option("--last N", int, "Only this many of the newest entries.", min=0),
    option("--html FILE", Path, "Write the report as one self-contained page."),
    option("--csv FILE", Path, "Write every entry as a row."),
    option("--optuna FILE.db", Path, "Write studies for optuna-dashboard."),
    option("--patch FILE", Path, "Write the accepted patches as one, for git apply."),
)
def log(as_json: bool, html: Path | None = None, **given: Any) -> None:
    """Show what a run accepted and rejected, and why.

    It works during the run.
    """
    from fa4opt.commands.log import log
    from fa4opt.render.search import draw_log

    if html:
        from fa4opt.render.page import write_page

        given["page"] = html, write_page
    found = log(**given, abridge=not as_json)
    notes = map(text, found.notes)
    emit(as_json, found, lambda _: [*draw_log(found, found.entries, found.parent_configs), *notes])


@JOB.command(
    (*o.LOAD, o.KERNEL, o.START, o.SETTINGS, o.JOBS),
    option("--sustained", bool, "Time back to back, and not in bursts."),
    option("--peers NAMES", str, "Only these, as in fa3,./my-kernel [default: all]."),
    option("--rounds N", int, "Timed rounds [default: 12; 5 sustained].", min=3, max=1000),
)
def bench(as_json: bool, **given: Any) -> None:
    """Time our kernel beside FA3, FlashInfer, upstream FA4 and cuDNN.

    With no shape, the core suite. This needs a GPU.
    """
    from fa4opt.commands.benchmarking import bench
    from fa4opt.render.reports import draw_bench

    if "peers" in given:
        given["peers"] = given["peers"].replace(",", " ").split()
    with progress() as say:
        result = bench(**o.with_model(given), say=say, covered=say_coverage)
    emit(as_json, result, draw_bench)


@JOB.command(
    option("--shape SHAPE", str, "Say which config this call gets, and why."),
    option("--recheck", bool, "Gate and time the stale ones again. Needs a GPU."),
    option("--out DIR", Path, "For the ledger of --recheck [default: in runs/]."),
    (o.KERNEL, o.JOBS),
)
def tuned(as_json: bool, **given: Any) -> None:
    """List the tuned configs, and mark those that are stale.

    Each is compiled, unless the cache has it, and compared with the binary that was measured.
    """
    from fa4opt.cli.live import watching
    from fa4opt.commands.tuned import explain, tuned
    from fa4opt.render.reports import draw_explained, draw_tuned

    if "shape" in given:
        if any(take(given, "recheck", "out", "jobs").values()):
            raise BadInput("--shape only explains a choice; leave out --recheck, --out and --jobs")
        return emit(as_json, explain(**given), draw_explained)
    with watching(first="compiling") as live:
        found = tuned(**given, watcher=live)
    emit(as_json, found, lambda _: draw_tuned(found.entries))


@JOB.command(
    option("--output -o FILE", Path, "The same one resumes.", default=...),
    option("--axis KNOB=V1,V2", list[str], "One axis of the grid. Repeatable.", to="axes"),
    option("--grid FILE", Path, "A grid's definition, for --shape and --axis."),
    option("--findings N", int, "Trace the baseline and only this many of the fastest.", min=0),
    option("--workers N", int, "Tracers, each with the shape's tensors.", min=1, max=32, default=4),
    (o.SHAPE, o.KERNEL, o.JOBS),
)
def record(as_json: bool, **given: Any) -> None:
    """Measure a full grid of configs, for replay."""
    from fa4opt.commands.recording import record

    with progress() as say:
        made = record(**given, say=say)
    counts = f"{made.timed} of {made.configs} configs timed and {made.traced} traced"
    emit(as_json, made, lambda _: [text(f"{made.shape}: {counts}, in {made.path}")])
